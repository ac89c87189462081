"""Check a finished answer against its whole schema, in bounded time. These calls block."""

import atexit
import contextlib
import json
import queue
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenweir.engine.grammar.json_schemas import JsonSchema

_CPU_SECONDS = 2.0
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("validator_process.py")))
_idle: "queue.Queue[subprocess.Popen[bytes]]" = queue.Queue(maxsize=4)


class _TooCostlyError(Exception):
    pass


def problem_with(schema: JsonSchema) -> str:
    """Why no answer could be checked against the schema, or nothing."""
    if schema.problem or not schema.patterns:
        return schema.problem
    try:
        pattern = _ask("compile", list(schema.patterns))
    except _TooCostlyError:
        return "its patterns are too large"
    if pattern is None:
        return ""
    return f"{schema.patterns[pattern][-200:]} is not a regular expression, or is too large"


def miss(schema: JsonSchema, text: str) -> str:
    """The end of a sentence that says where this JSON breaks the schema, or nothing."""
    if schema.problem:
        return f"cannot be checked, since {schema.problem}"
    try:
        found = _ask("validate", schema.whole, text)
    except _TooCostlyError:
        reason = f"it takes over {_CPU_SECONDS:g} seconds, or too much memory"
        return f"cannot be checked, since {problem_with(schema) or reason}"
    if found is None:
        return ""
    path, how = found
    return f"breaks its schema at ${''.join(map(_step, path))[-200:]}: {how[:300]}"


def _step(key: str | int) -> str:
    return f".{key}" if re.fullmatch(r"[^\W\d]\w*", str(key)) else f"[{json.dumps(key)}]"


def _ask(*task: Any) -> Any:
    """Each caller gets a process to itself, so that a slow check holds up no other."""
    process = _take()
    assert process.stdin and process.stdout
    answer = b""
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([_CPU_SECONDS, *task]).encode() + b"\n")
            process.stdin.flush()
            answer = process.stdout.readline()
    finally:
        _give_back(process, is_well=answer.endswith(b"\n"))
    if not answer.endswith(b"\n"):
        raise _TooCostlyError
    return json.loads(answer)


def _take() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(queue.Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            _end(process)
        return process
    pipe = subprocess.PIPE
    return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _give_back(process: "subprocess.Popen[bytes]", is_well: bool) -> None:
    with contextlib.suppress(queue.Full):
        if is_well:
            return _idle.put_nowait(process)
    return _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


@atexit.register
def _end_idle() -> None:
    while not _idle.empty():
        _end(_idle.get_nowait())
