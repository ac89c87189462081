"""run the proxy"""

import argparse
from pathlib import Path

from tokenweir.config.source import ConfigSource
from tokenweir.process import eventloop, output, tuning
from tokenweir.process.signals import signals
from tokenweir.supervisor.main import serve
from tokenweir.util.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a YAML config file")
    backend = parser.add_mutually_exclusive_group()
    backend.add_argument("--upstream", metavar="URL", help="stand in front of this server")
    backend.add_argument(
        "--model", help="run this model: hf:OWNER/REPO[:QUANT], its link, or a path"
    )
    parser.add_argument("--host", help="the address to listen on (default 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port to listen on (default 8000)")
    parser.add_argument(
        "--watch", action="store_true", help="reload when the config or a plugin's file changes"
    )
    parser.add_argument(
        "--inspect",
        action="store_true",
        help="show recent exchanges, with what each plugin did, on a page for this machine alone",
    )
    parser.add_argument(
        "--inspect-port",
        type=int,
        metavar="PORT",
        help="as --inspect, on this port (default: a free one)",
    )


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.config or arguments.upstream or arguments.model):
        raise StartupError("say what to serve: a config file, --upstream URL or --model MODEL")
    given = {name: getattr(arguments, name) for name in ("host", "port")}
    listen = {name: value for name, value in given.items() if value is not None}
    inspector_port = arguments.inspect_port
    if inspector_port is None and arguments.inspect:
        inspector_port = 0
    output.set_up()
    tuning.set_up()
    source = ConfigSource(arguments.config, arguments.upstream, arguments.model, listen)
    eventloop.run_server(serve(source, arguments.watch, inspector_port), signals.listen)
