"""The `tokenweir` command."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import logging
import sys
from pathlib import Path

import prometheus_client

from tokenweir import eventloop
from tokenweir.config import load_config
from tokenweir.errors import StartupError
from tokenweir.report import describe_config, describe_installed
from tokenweir.server import serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenweir", description="A programmable proxy for OpenAI-compatible model servers."
    )
    version = importlib.metadata.version("tokenweir")
    parser.add_argument("--version", action="version", version=f"tokenweir {version}")
    commands = parser.add_subparsers(dest="command", required=True)

    serving = commands.add_parser("serve", help="run the proxy")
    serving.add_argument("config", nargs="?", type=Path, help="a YAML config file")
    backend = serving.add_mutually_exclusive_group()
    backend.add_argument("--upstream", metavar="URL", help="stand in front of this server")
    backend.add_argument("--model", help="run this model: hf:OWNER/REPO[/FILE.gguf] or a path")
    serving.add_argument("--host", help="the address to listen on (default 127.0.0.1)")
    serving.add_argument("--port", type=int, help="the port to listen on (default 8000)")

    checking = commands.add_parser("check", help="load a config and its plugins; serve nothing")
    checking.add_argument("config", type=Path, help="a YAML config file")

    commands.add_parser("plugins", help="list the installed plugins, with hooks and options")
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    if not (arguments.config or arguments.upstream or arguments.model):
        raise StartupError("say what to serve: a config file, --upstream URL or --model MODEL")
    config = load_config(arguments.config, upstream=arguments.upstream, model=arguments.model)
    given = {name: getattr(arguments, name) for name in ("host", "port")}
    try:
        overrides = {name: value for name, value in given.items() if value is not None}
        config.listen = dataclasses.replace(config.listen, **overrides)
    except ValueError as error:
        raise StartupError(f"--{error}") from None
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    _raise_open_file_limit()
    eventloop.run(serve(config))


def _raise_open_file_limit() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1024."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        if arguments.command == "serve":
            _serve(arguments)
        elif arguments.command == "check":
            print(f"{arguments.config} is valid\n{describe_config(load_config(arguments.config))}")
        else:
            print(describe_installed())
    except StartupError as error:
        sys.exit(f"tokenweir: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
