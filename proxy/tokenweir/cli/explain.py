"""show what each plugin would do to a request"""

import argparse
from pathlib import Path

from tokenweir.process import eventloop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML config file")
    parser.add_argument(
        "request", help="a file with the request's JSON or a curl command; - for standard input"
    )
    parser.add_argument("--send", action="store_true", help="send it, and show the way back too")
    parser.add_argument("--path", help="such as /v1/embeddings (default: going by the request)")
    parser.add_argument("--key", metavar="NAME", help="be the client that has this key")
    parser.add_argument(
        "-H", "--header", action="append", default=[], metavar="'NAME: VALUE'", help="add a header"
    )
    parser.add_argument("--full", action="store_true", help="shorten nothing")
    parser.add_argument("--json", action="store_true", help="print the trace as JSON")


def run(arguments: argparse.Namespace) -> None:
    from tokenweir.debug.explain.command import explain  # So that `serve` does not load it.

    eventloop.run(explain(arguments))
