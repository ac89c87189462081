"""Parse the command line, and run the subcommand that it names."""

import argparse
import importlib.metadata
import logging
import os
import sys
from typing import Any

from tokenweir.cli import check, explain, new_plugin, plugin_commands, plugins, probe, schema, serve
from tokenweir.util.errors import StartupError

_COMMANDS = {
    "serve": serve,
    "check": check,
    "explain": explain,
    "probe": probe,
    "plugins": plugins,
    "new-plugin": new_plugin,
    "schema": schema,
}


def _parser(known: dict[str, Any]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenweir", description="A programmable proxy for OpenAI-compatible model servers."
    )
    version = importlib.metadata.version("tokenweir")
    parser.add_argument("--version", action="version", version=f"tokenweir {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in known.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__))
    return parser


def run() -> None:
    known: dict[str, Any] = _COMMANDS
    # Only then, so that a package which fails to import cannot break the proxy's own commands.
    if not _COMMANDS.keys() & sys.argv[1:2]:
        known = known | plugin_commands.installed() | _COMMANDS
    arguments = _parser(known).parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        known[arguments.command].run(arguments)
    except StartupError as error:
        sys.exit(f"tokenweir: {error}")
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
