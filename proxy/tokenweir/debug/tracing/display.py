"""Values as text to show: masked first, then cut down to a size that people can read."""

import contextlib
import json
import re
from typing import Any, NamedTuple

from tokenweir.debug.tracing.masking import Masker, is_credential_field
from tokenweir.net.headers import Headers, sendable
from tokenweir.util import jsonio

_ATTACHMENT = re.compile(r"data:[\w/+.-]+;base64,|[A-Za-z0-9+/]{2000}")
_START_OF_ATTACHMENT = 48
_DEEPEST = 64
_FEWEST_MEMBERS = 64
_LONGEST_LINE = 2000
_NO_ROOM = "\N{HORIZONTAL ELLIPSIS} too large to show"


class Limits(NamedTuple):
    #: Characters of a string, items of an array, and characters of one body.
    string: int
    items: int
    body: int
    #: Of one step.
    changes: int
    #: Characters of all that one exchange shows.
    trace: int


UNLIMITED = Limits(*[2**60] * 5)


class _TooLarge(Exception):
    pass


class Display:
    """One for each exchange, since it counts what has been shown."""

    def __init__(self, masker: Masker, limits: Limits) -> None:
        self.masker = masker
        self.limits = limits
        self._room = limits.trace

    def line(self, text: str, most: int = _LONGEST_LINE) -> str:
        # A header's name may be of a subclass, which msgspec does not write.
        return _cut(self.masker, str(text), most)

    def headers(self, headers: Headers) -> list[tuple[str, str]]:
        self.masker.learn(headers := sendable(headers))
        return [
            (self.line(name, 200), self._spend(self.line(self.masker.header(name, value))))
            for name, value in headers.items()
        ]

    @property
    def spent(self) -> int:
        return self.limits.trace - self._room

    def body(self, data: bytes) -> str:
        try:
            return self.json(jsonio.loads(data, "replace"), indent=2)
        except (ValueError, RecursionError):
            return self.text(data.decode(errors="replace"))

    def text(self, text: str) -> str:
        return self._spend(_cut(self.masker, text, self.limits.body))

    def json(self, value: Any, indent: int | None = None, under: tuple[str, str] = ("", "")) -> str:
        """`under` is the name of the member that holds the value, and that of its parent."""
        limits = self.limits._replace(body=min(self.limits.body, self._room))
        while limits.items and limits.body > 0:
            with contextlib.suppress(_TooLarge):
                shown = _Copier(self.masker, limits).copy(value, *under)
                return self._spend(json.dumps(shown, ensure_ascii=False, indent=indent))
            limits = limits._replace(string=max(limits.string // 4, 80), items=limits.items // 2)
        return _NO_ROOM

    def _spend(self, text: str) -> str:
        self._room -= len(text)
        return text if self._room >= 0 else _NO_ROOM


def parsed(body: bytes) -> Any:
    """Its JSON, or else its text."""
    try:
        return jsonio.loads(body, "replace")
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def masked(value: Any, masker: Masker) -> Any:
    """A copy that is masked, and otherwise the same value for value."""
    try:
        return _Copier(masker, UNLIMITED).copy(value)
    except RecursionError:
        return _NO_ROOM


def is_attachment(text: str) -> bool:
    return len(text) > 200 and _ATTACHMENT.match(text) is not None


class _Copier:
    def __init__(self, masker: Masker, limits: Limits) -> None:
        self._masker = masker
        self._limits = limits
        self._room = limits.body
        self._is_whole = limits.string == UNLIMITED.string

    def copy(self, value: Any, name: str = "", parent: str = "", depth: int = 0) -> Any:
        most = self._limits.items
        if isinstance(value, str):
            value = self._string(value, name, parent)
        self._room -= 2 * depth + len(name) + (len(value) + 8 if isinstance(value, str) else 20)
        if self._room < 0:
            raise _TooLarge
        if depth > _DEEPEST and isinstance(value, list | dict) and not self._is_whole:
            return _NO_ROOM
        if isinstance(value, list):
            if (left_out := len(value) - most) > 1:
                # The end of a conversation matters as much as its start.
                value = [*value[: most // 2], _more(left_out, "items"), *value[-most // 2 :]]
            return [self.copy(item, name, parent, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        copied = {}
        for count, (key, member) in enumerate(value.items()):
            if count >= max(most, _FEWEST_MEMBERS):
                copied["\N{HORIZONTAL ELLIPSIS}"] = _more(len(value) - count, "members")
                break
            key = _cut(self._masker, key, self._limits.string)
            copied[key] = self.copy(member, key, name, depth + 1)
        return copied

    def _string(self, text: str, name: str, parent: str) -> str:
        if text and is_credential_field(name, parent):
            return self._masker.credential(text)
        is_cut = not self._is_whole and is_attachment(text)
        most = _START_OF_ATTACHMENT if is_cut else self._limits.string
        return _cut(self._masker, text, most)


def _cut(masker: Masker, text: str, most: int) -> str:
    if len(text) <= most:
        return masker.text(text)
    # With enough beyond the cut to recognise a secret that it would halve.
    start, _ = masker.pieces([text[:most], text[most : most + masker.longest]])
    return start + _more(len(text) - most, "characters")


def _more(count: int, things: str) -> str:
    return f"\N{HORIZONTAL ELLIPSIS} {count:,} more {things}"


def escape_controls(text: str) -> str:
    """Spell out, as JSON would, whatever a terminal might obey or hide. Line ends stay."""
    return re.sub(
        "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda found: f"\\u{ord(found[0]):04x}",
        text,
    )
