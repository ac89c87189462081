"""Read a stream's text without parsing each event, as most differ from the last in text alone."""

import re
from typing import NamedTuple

import msgspec

from tokenweir.apis.deltas import Piece
from tokenweir.apis.shapes import Assembler, read_event
from tokenweir.net.event import Event
from tokenweir.util import jsonio

# These differ in every event of some servers, and are no part of the reply.
_VARYING = re.compile(rb',\s?"(?:obfuscation|sequence_number)":\s?(?:"[\w-]*"|\d+)')
_decode_text = msgspec.json.Decoder(str).decode
#: The part and the text of each piece in an event.
Pieces = list[tuple[str, str]]


class Template(NamedTuple):
    """An event's frame on each side of its one text. A run of them adds up as one event would."""

    start: bytes
    end: bytes
    part: str
    has_varying: bool

    def text_in(self, frame: bytes) -> str:
        """Empty if the frame is not this one."""
        start, end, _, has_varying = self
        if has_varying:
            frame = _VARYING.sub(b"", frame)
        if not (frame.startswith(start) and frame.endswith(end)):
            return ""
        try:
            return _decode_text(frame[len(start) : -len(end)])
        except ValueError:
            return ""

    def filled(self, text: str) -> Event:
        return Event._from_frame(self.start + jsonio.dumps(text) + self.end)


class TextReader:
    def __init__(self) -> None:
        self._template: Template | None = None
        self._misses = 0

    def read(self, event: Event, frame: bytes) -> tuple[Pieces, Template | None]:
        """The event's pieces, and its template if it is known to fit one."""
        if (template := self._template) and (text := template.text_in(frame)):
            self._misses = 0
            return [(template.part, text)], template
        pieces = _pieces(event)
        self._misses += 1
        # Only at 2, 4, 8 and so on, since in some streams no two events are alike.
        if self._misses > 1 and self._misses.bit_count() == 1:
            self._template = _template_of(frame, pieces) or template
        return pieces, None


def _template_of(frame: bytes, pieces: Pieces) -> Template | None:
    if len(pieces) != 1:
        return None
    ((part, text),), steady = pieces, _VARYING.sub(b"", frame)
    start, found, end = steady.rpartition(jsonio.dumps(text))
    if not (found and end):
        return None
    template = Template(start, end, part, steady != frame)
    # The same bytes may be another member's, and members such as `logprobs` add up too.
    both = template.filled("\0\1")
    if both.is_error or _pieces(both) != [(part, "\0\1")]:
        return None
    apart, together = Assembler(), Assembler()
    apart.add(template.filled("\0"))
    apart.add(template.filled("\1"))
    together.add(both)
    return template if apart.json == together.json else None


def _pieces(event: Event) -> Pieces:
    json = event._peek()
    pieces = read_event(json).pieces if isinstance(json, dict) else []
    return [(_part(piece), piece.text.value) for piece in pieces]


def _part(piece: Piece) -> str:
    number = piece.owner[0][1] if piece.owner else 0
    return f"{piece.text.kind}_{number}" if number and type(number) is int else piece.text.kind
