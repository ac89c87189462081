"""try each backend, and print what it honours; this generates a few tokens"""

import argparse
from pathlib import Path

from tokenweir.process import eventloop
from tokenweir.util.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a YAML config file")
    parser.add_argument("--upstream", metavar="URL", help="try this server")
    parser.add_argument(
        "--backend", action="append", default=[], metavar="NAME", help="try only this backend"
    )
    parser.add_argument("--model", help="the name to ask for (default: the config's, or the first)")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for a request (default 120)"
    )


def run(arguments: argparse.Namespace) -> None:
    from tokenweir.debug.probe.command import probe  # So that `serve` does not load it.

    if not (arguments.config or arguments.upstream):
        raise StartupError("say what to probe: a config file or --upstream URL")
    if not arguments.timeout > 0:
        raise StartupError("--timeout must be more than 0 seconds")
    eventloop.run(probe(arguments))
