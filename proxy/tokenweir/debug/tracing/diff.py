"""What differs between two states of a request or a reply."""

import bisect
import difflib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tokenweir.debug.tracing.display import Display, parsed
from tokenweir.debug.tracing.masking import is_credential_field
from tokenweir.debug.tracing.recording import Note, Snapshot
from tokenweir.debug.tracing.trace import Change, Step
from tokenweir.net.headers import Headers
from tokenweir.util import jsonio

Path = tuple[str | int, ...]
_ABSENT: Any = object()
_DEEPEST = 32
# Aligning takes quadratic time at worst. Beyond this, items are compared by position.
_MOST_ALIGNED = 4000
_SHORT_TEXT, _CONTEXT_WORDS, _CONTEXT = 120, 5, 40
_GAP = "\N{HORIZONTAL ELLIPSIS}"


def add_changes(step: Step | Note, changes: Iterable[Change], display: Display) -> None:
    changes = iter(changes)
    step.changes += itertools.islice(changes, max(display.limits.changes - len(step.changes), 0))
    step.has_more_changes |= next(changes, None) is not None


def compare(before: Snapshot, after: Snapshot, display: Display) -> Iterator[Change]:
    if before.status != after.status:
        yield Change("status", display.json(before.status), display.json(after.status))
    yield from compare_headers(before.headers, after.headers, display, "header")
    if before.body != after.body:
        old, new = (parsed(side.body) if side.body else _ABSENT for side in (before, after))
        yield from compare_values(old, new, display)


def compare_headers(
    before: Headers, after: Headers, display: Display, label: str
) -> Iterator[Change]:
    if before == after:
        return
    display.masker.learn(after)
    for name in {name.lower(): name for name in [*before, *after]}.values():
        old, new = (", ".join(side.getall(name, ())) for side in (before, after))
        if old != new:
            masked = [each and display.masker.header(name, each) for each in (old, new)]
            shown = (display.json(each) if each else None for each in masked)
            yield Change(display.line(f"{label} {name}"), *shown)


def compare_values(before: Any, after: Any, display: Display, label: str = "") -> Iterator[Change]:
    for path, old, new in _differences(before, after, ()):
        place = display.line(" ".join(filter(None, [label, _spelt(path)])) or "body", 300)
        parent, name = ["", "", *(key for key in path if isinstance(key, str))][-2:]
        sides: Iterable[tuple[Any, Any]] = [(old, new)]
        if isinstance(old, str) and isinstance(new, str) and not is_credential_field(name, parent):
            sides = _excerpts(display.masker.text(old), display.masker.text(new))
        for pair in sides:
            shown = (None if x is _ABSENT else display.json(x, under=(name, parent)) for x in pair)
            yield Change(place, *shown)


def _spelt(path: Path) -> str:
    steps = (
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{json.dumps(key)}]"
        for key in path
    )
    return "".join(steps).removeprefix(".")


def _differences(before: Any, after: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if before is _ABSENT or after is _ABSENT:
        yield path, before, after
    # Encodings are compared, since to Python 1, 1.0 and true are equal.
    elif jsonio.dumps(before) == jsonio.dumps(after):
        return
    elif isinstance(before, dict) and isinstance(after, dict) and len(path) < _DEEPEST:
        for key in before | after:
            old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
            yield from _differences(old, new, (*path, key))
    elif isinstance(before, list) and isinstance(after, list) and len(path) < _DEEPEST:
        for i, j in _unequal_items(before, after):
            old, new = (_ABSENT if i is None else before[i]), (_ABSENT if j is None else after[j])
            yield from _differences(old, new, (*path, (i if j is None else j) or 0))
    else:
        yield path, before, after


def _unequal_items(before: list[Any], after: list[Any]) -> Iterator[tuple[int | None, int | None]]:
    """Aligned, so that one message put first does not show as a change to all the others."""
    old, new = list(map(jsonio.dumps, before)), list(map(jsonio.dumps, after))
    start, end = _shared_ends(old, new)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    runs: list[Any] = [("replace", 0, len(old), 0, len(new))]
    if max(len(old), len(new)) <= _MOST_ALIGNED:
        runs = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for kind, i1, i2, j1, j2 in runs:
        if kind != "equal":
            sides = range(start + i1, start + i2), range(start + j1, start + j2)
            yield from itertools.zip_longest(*sides)


def _excerpts(before: str, after: str) -> Iterator[tuple[str, str]]:
    """Of long texts, each place that differs, with a little of what is around it."""
    if max(len(before), len(after)) <= _SHORT_TEXT or before == after:
        yield before, after
        return
    start, end = (max(shared - _CONTEXT, 0) for shared in _shared_ends(before, after))
    before, after = before[start : len(before) - end], after[start : len(after) - end]
    groups: list[Any] = []
    if max(len(before), len(after)) <= 4 * _MOST_ALIGNED:
        old, new = re.findall(r"\s*\S+|\s+", before), re.findall(r"\s*\S+|\s+", after)
        matcher = difflib.SequenceMatcher(None, old, new)
        # A text that was written anew reads better whole than in scraps.
        groups = list(matcher.get_grouped_opcodes(_CONTEXT_WORDS)) if matcher.ratio() > 0.5 else []
    if not groups:
        old, new, groups = [before], [after], [[("replace", 0, 1, 0, 1)]]
    for group in groups:
        (_, i1, _, j1, _), (_, _, i2, _, j2) = group[0], group[-1]
        lead, trail = _GAP * bool(start or i1), _GAP * bool(end or i2 < len(old))
        yield lead + "".join(old[i1:i2]) + trail, lead + "".join(new[j1:j2]) + trail


def _shared_ends(one: str | list[bytes], other: str | list[bytes]) -> tuple[int, int]:
    """How long their common start and end are. By bisection, as a loop over megabytes is slow."""
    lengths = range(1, min(len(one), len(other)) + 1)
    start = bisect.bisect_left(lengths, True, key=lambda n: one[:n] != other[:n])
    rest = lengths[: len(lengths) - start]
    return start, bisect.bisect_left(rest, True, key=lambda n: one[-n:] != other[-n:])
