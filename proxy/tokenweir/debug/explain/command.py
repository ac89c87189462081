"""From the command's arguments to what it prints."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from tokenweir.config.load import load_config
from tokenweir.debug.explain.dry_run import STAND_IN, dry_run
from tokenweir.debug.explain.saved_request import SavedRequest, guess_path, parse_request
from tokenweir.debug.explain.terminal import Printer
from tokenweir.debug.tracing.display import UNLIMITED, Display, Limits, escape_controls
from tokenweir.debug.tracing.inject import parse_headers
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.recording import Recording
from tokenweir.util.errors import StartupError

_A_FEW_SCREENS = Limits(string=400, items=12, body=12_000, changes=40, trace=2**20)


async def explain(arguments: argparse.Namespace) -> None:
    request = _read(arguments.request)
    config = load_config(arguments.config)
    masker = Masker.of(config)
    formatter = _SafeFormatter(masker)
    for handler in logging.root.handlers:
        handler.setFormatter(formatter)
    if not arguments.send:
        logging.root.setLevel(logging.WARNING)
    notes = []
    try:
        request.headers.update(parse_headers(arguments.header))
        request.path = arguments.path or request.path
        if request.path is None:
            request.path = guess_path(request)
            if request.path != "/v1/chat/completions":
                notes.append(f"Going by its fields, this is for {request.path}; else give --path.")
        display = Display(masker, UNLIMITED if arguments.full else _A_FEW_SCREENS)
        trace = await dry_run(
            config, request, arguments.key, arguments.send, display, formatter.follow
        )
    except ValueError as error:
        raise StartupError(escape_controls(masker.url(str(error)))) from None
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(trace), indent=2))
        return
    if name := trace.summary.key if config.keys else None:
        is_made_up = name == STAND_IN and arguments.key is None
        made_up = "With a key that has no limits; give --key NAME to be one of the clients."
        notes.append(made_up if is_made_up else f"With the key {escape_controls(name)}.")
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    lines = Printer(has_colour, arguments.full).lines(trace)
    print("\n".join([*notes, *([""] if notes else []), *lines]))


def _read(name: str) -> SavedRequest:
    try:
        if name == "-":
            return parse_request(sys.stdin.buffer.read(), Path.cwd())
        return parse_request(Path(name).read_bytes(), Path(name).parent)
    except OSError as error:
        raise StartupError(f"cannot read {name[:200]}: {error.strerror}") from None
    except ValueError as error:
        source = "standard input" if name == "-" else name
        raise StartupError(escape_controls(f"{source}: {error}")) from None


class _SafeFormatter(logging.Formatter):
    """A plugin's traceback may quote the request, or a key."""

    def __init__(self, masker: Masker) -> None:
        super().__init__("%(levelname)s %(message)s")
        self._masker: Callable[[], Masker] = lambda: masker

    def follow(self, recording: Recording) -> None:
        """From now on, also mask the credentials that this exchange carries."""
        self._masker = recording.learnt_masker

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(self._masker().text(super().format(record)))
