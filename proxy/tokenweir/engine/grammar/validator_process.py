"""Validate JSON against schemas: a line of JSON comes in on stdin, and one goes out on stdout.

This is a process of its own because a validator cannot be interrupted, and a short schema or
pattern can keep one busy for years. It is run by its path and imports nothing of tokenweir's, so
that it starts quickly.
"""

import json
import resource
import signal
import sys
from decimal import Decimal
from typing import Any

import jsonschema_rs

_MOST_BYTES = 2**30
_LONGEST_WAIT = 30
# Time is the only limit, since a search that is given up would count as one that found nothing.
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**62)


def _unusable_pattern(patterns: list[str]) -> str | None:
    for pattern in patterns:
        try:
            jsonschema_rs.Draft202012Validator({"pattern": pattern})
        except ValueError:
            return pattern
    return None


def _miss(schema: Any, text: str) -> tuple[list[str | int], str] | None:
    """The place of a value that breaks the schema, and how it does."""
    validator = jsonschema_rs.Draft202012Validator(
        schema, validate_formats=True, mask="it", pattern_options=_PATTERNS
    )
    try:
        # A float would round, and then pass or fail a bound that the text does not.
        validator.validate(json.loads(text, parse_float=Decimal))
    except jsonschema_rs.ValidationError as error:
        closest = _closest(error)
        return closest.instance_path, closest.message
    except (ValueError, ArithmeticError, RecursionError):
        return [], "it cannot be read as JSON"
    return None


def _closest(error: Any) -> Any:
    """If no branch of a union fits, the miss in the one that came nearest says more."""
    branches = [
        [_closest(each) for each in errors]
        for errors in getattr(error.kind, "context", ())
        if not any(_is_of_another_kind(each, len(error.instance_path)) for each in errors)
    ]
    if not branches or not all(branches):
        return error
    return min(branches, key=len)[0]


def _is_of_another_kind(error: Any, depth: int) -> bool:
    """Whether the value has another type than its branch, or another tag."""
    keyword, further = error.schema_path[-1:], len(error.instance_path) - depth
    return (keyword, further) in ((["type"], 0), (["const"], 0), (["const"], 1))


def _serve() -> None:
    if sys.platform == "linux":
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A service manager signals every process at once, and running requests must still finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        seconds, task, *given = json.loads(line)
        # Either timer's signal ends the process, wherever it is.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.alarm(_LONGEST_WAIT)
        answer = _miss(*given) if task == "validate" else _unusable_pattern(*given)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
