"""Taps before, between and after the `on_stream` hooks, and what each hook did between two."""

import collections
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from tokenweir.apis.content import is_blank
from tokenweir.apis.deltas import SEQUENCE_NUMBER
from tokenweir.apis.shapes import Assembler, read_event
from tokenweir.debug.tracing.recording import Note, Said, Sample, StreamEdits
from tokenweir.debug.tracing.render import event_content
from tokenweir.debug.tracing.templates import Pieces, Template, TextReader
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.event import Event
from tokenweir.util import jsonio

MOST_TOKENS = 16_384
_MOST_CHARACTERS = 256 * 1024
# An event that a plugin holds back for longer than this counts as dropped.
_MOST_HELD = 4096
_MOST_ASSEMBLED = 8 * 2**20
_SAMPLES = 3
# The memory that a piece takes apart from its text: a tuple, a string and a time.
_A_PIECE = 150


class Assembly:
    """The reply that a stream's events add up to."""

    def __init__(self) -> None:
        self._assembler = Assembler()
        self._count = self._bytes = 0
        #: The texts of the latest events, which all fit this template, and are added as one.
        self._run: list[str] = []
        self._template: Template | None = None

    def add(self, event: Event, template: Template | None = None, text: str = "") -> None:
        self._count += 1
        self._bytes += len(event._bytes or b"")
        if self._bytes > _MOST_ASSEMBLED:
            return
        if template is not self._template:
            self._end_run()
            self._template = template
        if template is None:
            self._assembler.add(event)
        else:
            self._run.append(text)

    def _end_run(self) -> None:
        run, self._run = self._run, []
        if run and self._template:
            self._assembler.add(self._template.filled("".join(run)))

    def whole(self) -> tuple[bytes, str]:
        """The reply so far, and a note on where it comes from."""
        counted = f"{self._count:,} events" if self._bytes <= _MOST_ASSEMBLED else "its first 8 MiB"
        try:
            self._end_run()
            reply = self._assembler.json
        except Exception:
            return b"", "a stream whose events make no reply"
        return jsonio.dumps(reply) if reply else b"", f"a stream, put together here from {counted}"


#: An event, which is kept so that no other gets its id, and its number, frame, pieces and template.
_Seen = tuple[Event, int, bytes, Pieces, Template | None]


class Tap:
    """Notes the events that leave one step, and compares them with those that entered it."""

    def __init__(self, tracer: Tracer, note: Note, before: "Tap | None") -> None:
        self.note = note
        self.said = Said([], [])
        #: Filled only at the first tap and at the last.
        self.assembly = Assembly()
        self._tracer = tracer
        self._before = before
        self._reader = TextReader()
        #: What has passed here and not yet the next tap. None while there is no next tap.
        self._held: dict[int, _Seen] | None = None
        self._characters = self._count = 0
        self._counts: collections.Counter[str] = collections.Counter()
        self._samples: list[Sample] = []
        #: Whether any event differs in nothing but how much of the text it carries.
        self._has_moved_text = False
        self._waited = self._worked = 0.0
        self._error: Exception | None = None
        self._has_ended = False
        if before is not None:
            before._held = {}

    async def watch(self, events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
        while True:
            asked = time.perf_counter()
            try:
                event = await anext(events)
            except StopAsyncIteration:
                self._has_ended = True
                return
            except Exception as error:
                self._error = error
                # A hang-up shows at the source, which also writes to the client.
                if self._before is None and isinstance(error, ConnectionError):
                    raise
                if self._before is None or error is not self._before._error:
                    self._tracer.fault(self.note, error)
                raise
            finally:
                self._waited += (arrived := time.perf_counter()) - asked
            try:  # noqa: SIM105 (`suppress` would add a tenth to a token's cost)
                self._see(event)
            except Exception:
                pass  # What cannot be sent is for the relay to report, as it does without a tap.
            self._worked += time.perf_counter() - arrived
            yield event

    def _see(self, event: Event) -> None:
        frame, held = event._encode(), self._before and self._before._held
        entered = held.pop(id(event), None) if held else None
        self._count += 1
        if entered is not None and entered[2] == frame:
            _, _, _, said, template = entered
        else:
            said, template = self._reader.read(event, frame)
            if template and entered and entered[4] == template and entered[3] != said:
                self._has_moved_text = True
            elif self._before is not None:
                self._note("edited" if entered else "added", entered, frame)
            if template is None and event.is_error and not self.note.error:
                error = event._current_bytes() if event._peek() else None
                self.note.verdict, self.note.error = "failed", self._tracer.keep(error or frame)
        if self._held is not None:
            self._held[id(event)] = event, self._count, frame, said, template
        if held and len(held) > _MOST_HELD:
            self._note("dropped", held.pop(next(iter(held))), None)
        for piece in said:
            self._add(piece)
        if self._held is None or self._before is None:
            self.assembly.add(event, template, said[0][1] if template else "")

    def _add(self, piece: tuple[str, str]) -> None:
        pieces, times, is_full = self.said
        self._characters += (length := len(piece[1]))
        if len(pieces) < MOST_TOKENS and self._characters <= _MOST_CHARACTERS:
            pieces.append(piece)
            times.append(self._tracer.exchange.stats.duration)
            self._tracer.recording.size += _A_PIECE + length
        elif not is_full:
            self.said = self.said._replace(is_full=True)

    def _note(self, kind: str, entered: _Seen | None, frame: bytes | None) -> None:
        number, before = entered[1:3] if entered else (self._count, None)
        if kind != "held back" and _differ_in_text_alone(before, frame):
            self._has_moved_text = True
            return
        self._counts[kind] += 1
        if self._counts[kind] > _SAMPLES:
            self.note.has_more_changes = True
        else:
            sides = (each and self._tracer.keep(each) for each in (before, frame))
            self._samples.append(Sample(number, *sides))

    def report(self, is_over: bool) -> None:
        """Bring the note up to date. What is still held at the end was dropped."""
        note, before = self.note, self._before
        if is_over:
            self._error = None  # Its traceback leads back here.
        if before is None:
            if not note.verdict or note.error:
                note.note = "" if note.error else f"{self._count:,} events"
            return
        note.seconds = max(self._waited - before._waited - before._worked, 0)
        if is_over and before._held:
            for entered in before._held.values():
                self._note("dropped" if self._has_ended else "held back", entered, None)
            before._held.clear()
        note.stream = StreamEdits(before.said, self.said, self._samples, is_over)
        done = [f"{count:,} {kind}" for kind, count in self._counts.items()]
        if self._has_moved_text:
            done.insert(0, self._fate_of_text(before.said, is_over))
        if not note.verdict and done:
            note.note = f"{before._count:,} events in, {self._count:,} out: {', '.join(done)}"

    def _fate_of_text(self, entered: Said, is_over: bool) -> str:
        if not is_over or entered.is_full or self.said.is_full:
            return "text moved between chunks, or edited"
        is_same = entered.texts() == self.said.texts()
        return "the same text in other chunks" if is_same else "text edited"


def _differ_in_text_alone(before: bytes | None, after: bytes | None) -> bool:
    """A plugin that holds text back changes most events, and the whole text says whether it did
    more than that."""
    sides = [event_content(frame) for frame in (before, after) if frame]
    if not all(isinstance(side, dict) for side in sides):
        return False
    pieces = [read_event(side).pieces for side in sides]
    texts = [[piece.text.value for piece in side] for side in pieces]
    for piece in (piece for side in pieces for piece in side):
        piece.text.value = ""
    if len(sides) == 2:
        return texts[0] != texts[1] and _without_blanks(sides[0]) == _without_blanks(sides[1])
    return bool(texts[0]) and ("choices" not in sides[0] or is_blank(_without_blanks(sides[0])))


def _without_blanks(value: Any, name: str = "") -> Any:
    """Also without the numbers of events and of calls, which follow from the cutting."""
    if isinstance(value, list):
        items = [_without_blanks(item, name) for item in value]
        return items if name == "choices" else [item for item in items if item != {}]
    if not isinstance(value, dict):
        return value
    left_out = (SEQUENCE_NUMBER, "index") if name == "tool_calls" else (SEQUENCE_NUMBER,)
    members = {key: _without_blanks(value[key], key) for key in value if key not in left_out}
    return {key: member for key, member in members.items() if member not in ("", None, {}, [])}
