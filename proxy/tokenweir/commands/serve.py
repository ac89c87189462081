"""run the proxy"""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path

import prometheus_client

from tokenweir import eventloop
from tokenweir.config import load_config
from tokenweir.errors import StartupError
from tokenweir.server import serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a YAML config file")
    backend = parser.add_mutually_exclusive_group()
    backend.add_argument("--upstream", metavar="URL", help="stand in front of this server")
    backend.add_argument("--model", help="run this model: hf:OWNER/REPO[/FILE.gguf] or a path")
    parser.add_argument("--host", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port to listen on (default 8000)")


def run(arguments: argparse.Namespace) -> None:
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
