"""Taps before, between and after the `on_stream` hooks, and what each hook did between two."""

import array
import collections
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, NamedTuple

from tokenweir.apis.chat import without_identity
from tokenweir.apis.deltas import Piece
from tokenweir.apis.shapes import Assembler, read_event
from tokenweir.debug.tracing.diff import add_changes, compare_values
from tokenweir.debug.tracing.trace import Change, Step, Token
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.event import Event

MOST_TOKENS = 16_384
_MOST_CHARACTERS = 256 * 1024
# An event that a plugin holds back for longer than this counts as dropped.
_MOST_HELD = 4096
_MOST_ASSEMBLED = 8 * 2**20
_SAMPLES = 3


class _Seen(NamedTuple):
    #: Kept so that no other event gets its id.
    event: Event
    number: int
    frame: bytes
    #: The part and the text of each piece.
    said: list[tuple[str, str]]


class Tap:
    """Notes the events that leave one step, and compares them with those that entered it."""

    def __init__(self, tracer: Tracer, step: Step, before: "Tap | None") -> None:
        self.step = step
        self.is_full = False
        self._tracer = tracer
        self._before = before
        #: What has passed here and not yet the next tap. None while there is no next tap.
        self._held: dict[int, _Seen] | None = None
        self._said: list[tuple[str, str]] = []
        self._times = array.array("d")
        self._assembler = Assembler()
        self._characters = self._bytes = self._count = 0
        self._counts: collections.Counter[str] = collections.Counter()
        self._on_connecting = step.changes
        self._samples: list[Change] = []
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
                    self._tracer.fault(self.step, error)
                raise
            finally:
                self._waited += (arrived := time.perf_counter()) - asked
            # What cannot be sent is for the relay to report, as it does without a tap.
            with contextlib.suppress(Exception):
                self._see(event)
            self._worked += time.perf_counter() - arrived
            yield event

    def _see(self, event: Event) -> None:
        frame, held = event._encode(), self._before and self._before._held
        entered = held.pop(id(event), None) if held else None
        self._count += 1
        if entered is not None and entered.frame == frame:
            said = entered.said
        else:
            json = event._peek()
            pieces = read_event(json).pieces if isinstance(json, dict) else []
            said = [(_part(piece), piece.text.value) for piece in pieces]
            if self._before is not None:
                self._note("edited" if entered else "added", entered, frame)
            if event.is_error:
                error = json.get("error") or json or frame.decode(errors="replace")
                self.step.verdict, self.step.note = "failed", self._tracer.display.json(error)
        self._bytes += len(frame)
        if self._held is not None:
            self._held[id(event)] = _Seen(event, self._count, frame, said)
        elif self._bytes <= _MOST_ASSEMBLED:
            self._assembler.add(event)
        if held and len(held) > _MOST_HELD:
            self._note("dropped", held.pop(next(iter(held))), None)
        for piece in said:
            self._characters += len(piece[1])
            self.is_full = len(self._said) >= MOST_TOKENS or self._characters > _MOST_CHARACTERS
            if not self.is_full:
                self._said.append(piece)
                self._times.append(self._tracer.exchange.stats.duration)

    def _note(self, kind: str, entered: _Seen | None, frame: bytes | None) -> None:
        self._counts[kind] += 1
        if self._counts[kind] > _SAMPLES:
            return
        display, label = self._tracer.display, f"event {entered.number if entered else self._count}"
        if entered and frame:
            changes = compare_values(_content(entered.frame), _content(frame), display, label)
            self._samples += itertools.islice(changes, display.limits.changes)
        else:
            content = _content(entered.frame if entered else frame or b"")
            shown = display.json(without_identity(content))
            self._samples.append(Change(label, *((shown, None) if entered else (None, shown))))

    def report(self, is_over: bool) -> None:
        """Bring the step up to date. What is still held at the end was dropped."""
        step, before = self.step, self._before
        if is_over:
            self._error = None  # Its traceback leads back here.
        if before is None:
            step.note = step.note if step.verdict else f"{self._count:,} events"
            return
        step.seconds = max(self._waited - before._waited - before._worked, 0)
        if is_over and before._held:
            for entered in before._held.values():
                self._note("dropped" if self._has_ended else "held back", entered, None)
            before._held.clear()
        step.changes, display = self._on_connecting.copy(), self._tracer.display
        texts = before.texts(), self.texts()
        if is_over and not (self.is_full or before.is_full):
            add_changes(step, compare_values(*texts, display), display)
        # A single event may hold a part of a secret, which would not be recognised.
        if all(display.masker.text(text) == text for side in texts for text in side.values()):
            add_changes(step, self._samples, display)
        step.has_more_changes |= any(count > _SAMPLES for count in self._counts.values())
        if not step.verdict and self._counts:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in self._counts.items())
            step.note = f"{before._count:,} events in, {self._count:,} out: {counts}"

    def whole(self) -> tuple[Any, str]:
        """At the last tap: the reply that the events add up to, and a note that says so."""
        counted = f"{self._count:,} events" if self._bytes <= _MOST_ASSEMBLED else "its first 8 MiB"
        try:
            return self._assembler.json, f"a stream, put together here from {counted}"
        except Exception:
            return None, "a stream whose events make no reply"

    def texts(self) -> dict[str, str]:
        return {part: "".join(pieces) for part, pieces in self._by_part().items()}

    def tokens(self) -> list[Token]:
        mask = self._tracer.display.masker.pieces
        masked: dict[str, Iterator[str]] = {
            part: iter(mask(pieces)) for part, pieces in self._by_part().items()
        }
        return [
            Token(round(seconds, 4), part, next(masked[part]))
            for seconds, (part, _) in zip(self._times, self._said, strict=True)
        ]

    def _by_part(self) -> dict[str, list[str]]:
        parts = collections.defaultdict(list)
        for part, text in self._said:
            parts[part].append(text)
        return parts


def _part(piece: Piece) -> str:
    number = piece.owner[0][1] if piece.owner else 0
    return f"{piece.text.kind}_{number}" if number and type(number) is int else piece.text.kind


def _content(frame: bytes) -> Any:
    event = Event._from_frame(frame)
    data = event.json or event.data
    # An event's name says nothing more where its data repeats it.
    name = None if event.event == event.json.get("type") else event.event
    fields = {"comments": event.comments, "event": name, "id": event.id, "data": data}
    fields = {name: value for name, value in fields.items() if value}
    return data if fields.keys() == {"data"} else fields
