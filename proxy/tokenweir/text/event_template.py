"""Most events of a stream are the one before with another text, and need not be parsed again."""

from typing import Self

import msgspec

from tokenweir.net.event import Event
from tokenweir.util import jsonio

_decode = msgspec.json.Decoder(str).decode
_encode = msgspec.json.Encoder().encode


class EventTemplate:
    """An event's bytes, cut open where its text is."""

    __slots__ = ("_after", "_before", "_name", "_text_at")

    def __init__(self, name: str | None, before: bytes, after: bytes) -> None:
        self._name, self._before, self._after = name, before, after
        self._text_at = slice(len(before), -len(after))

    @classmethod
    def of(cls, event: Event, text: str) -> Self | None:
        """None unless it is certain which of the event's bytes are `text`."""
        # Without escapes, a string has only one spelling.
        if not (data := event._bytes) or b"\\" in data or event._other_lines:
            return None
        before, found, after = data.partition(spelling := _encode(text))
        # Two places may overlap: the text `:` is twice in `"content":":"`.
        is_only_place = found and data.rfind(spelling) == len(before)
        return cls(event._event, before, after) if is_only_place else None

    def text_of(self, event: Event) -> str | None:
        """None if the event differs from this one in anything else."""
        data = event._bytes
        if event._lent or event._event != self._name or event._other_lines or not data:
            return None
        if not (data.startswith(self._before) and data.endswith(self._after)):
            return None
        try:
            return _decode(data[self._text_at])
        except ValueError:
            return None

    def fill(self, event: Event, text: str) -> None:
        """Give an event that fits another text."""
        if text.isascii() and event._is_one_line:
            event._replace_line(self._before + _encode(text) + self._after, bool(text))
        else:
            event.data = (self._before + jsonio.dumps(text) + self._after).decode(errors="replace")
