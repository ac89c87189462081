"""Cut the bytes of a stream into events, in linear time wherever the reads happen to end."""

import re
from collections.abc import Sequence

from tokenweir.net.event import CR, LF, Event
from tokenweir.util.errors import StreamCut

# Atomic, so that one CRLF is never taken for two line ends.
_BLANK_LINE = re.compile(rb"((?>\r\n|\r|\n){2})")


class Framer:
    def __init__(self, max_event: int) -> None:
        self._max_event = max_event
        #: The start of an event that is not complete yet.
        self.partial = bytearray()
        #: Whether the rest of the body is of no interest, so that `last_events` comes next.
        self.has_ended = False

    def feed(self, data: bytes) -> list[Event]:
        """The events that `data` completes."""
        frames = self.split(data)
        return [Event._from_line(each) if isinstance(each, bytes) else each for each in frames]

    def split(self, data: bytes) -> Sequence[Event | bytes]:
        """As `feed`, but a frame that is a lone `data: ` line is just the bytes after that."""
        partial = self.partial
        if partial:
            ends_a_frame = _has_blank_line(bytes(partial[-2:]) + data)
            partial += data
            if len(partial) > self._max_event:
                raise StreamCut(f"The backend sent an event of over {self._max_event} bytes.")
            if not ends_a_frame:
                return []
            data = bytes(partial)
            partial.clear()
        events: Sequence[Event | bytes]
        if CR in data:
            *pieces, rest = _BLANK_LINE.split(data)
            frames = zip(pieces[::2], pieces[1::2], strict=True)
            events = [Event._from_frame(frame + end) for frame, end in frames]
        elif data.startswith(b"data: "):
            whole, blank_line, rest = data.rpartition(b"\n\n")
            if not (rest or LF in whole):  # As when tokens come one by one.
                return [whole[6:]]
            events = lines = whole[6:].split(b"\n\ndata: ") if blank_line else []
            if LF in b"".join(lines):
                events = [frame for each in lines for frame in _frames_in(each)]
        else:
            *pieces, rest = data.split(b"\n\n")
            events = [Event._from_frame(frame + b"\n\n") for frame in pieces]
        partial += rest
        return events

    async def last_events(self) -> Sequence[Event | bytes]:
        return self.finish()

    def finish(self) -> list[Event]:
        """What is left when the body has ended: some servers omit the last blank line."""
        if not self.partial:
            return []
        rest = bytes(self.partial)
        event = Event._from_frame(rest)
        if event._peek() or event._other_lines:
            return [Event._from_frame(rest.rstrip(b"\r\n") + b"\n\n")]
        if event._bytes is None or is_done(event):
            return [event]
        raise StreamCut("The backend's stream ended in the middle of an event.")


def _frames_in(after_data: bytes) -> Sequence[Event | bytes]:
    if LF not in after_data:
        return [after_data]
    return [Event._from_frame(each + b"\n\n") for each in (b"data: " + after_data).split(b"\n\n")]


def _has_blank_line(data: bytes) -> bool:
    return b"\n\n" in data or (CR in data and _BLANK_LINE.search(data) is not None)


def is_done(event: Event) -> bool:
    return event._bytes is not None and event._bytes.startswith(b"[DONE]")


def is_keepalive(event: Event) -> bool:
    """Whether a frame says nothing at all: blank lines, or comments without text."""
    if event._bytes is not None:
        return False
    return not (event.event or event.id or event._other_lines or any(event.comments))
