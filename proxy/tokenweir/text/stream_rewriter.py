"""Rewrite each text of a stream with a scanner of its own, and send what it held when it ends."""

import io
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from tokenweir.apis.deltas import SEQUENCE_NUMBER, Owner, Piece, Reading, is_delta
from tokenweir.apis.shapes import read_event
from tokenweir.apis.texts import INCIDENTAL, Kind, Text, incidental_texts, remove_tokens
from tokenweir.net.event import Event
from tokenweir.text.event_template import EventTemplate
from tokenweir.text.pacing import SLICE, Feeder, Pacer
from tokenweir.util.errors import Failure

#: The characters that one stream may make us keep: far more than any model writes in a reply.
MAX_KEPT = 2**25
# A lane's objects take about as much memory as this many characters.
_COST_OF_A_LANE = 2048
_TRIES, _TRY_EVERY = 4, 16


@dataclass(slots=True, eq=False)
class _Lane:
    scanner: Feeder
    latest: Piece
    #: What came in and what went out, where closing events will repeat the text.
    history: tuple[io.StringIO, io.StringIO] | None = None
    #: What the scanner held after the latest piece.
    held: int = 0


class StreamRewriter:
    def __init__(
        self,
        new_scanner: Callable[[bool], Feeder],
        kinds: Collection[Kind],
        keep_tokens: bool = False,
    ) -> None:
        """`new_scanner` is told whether its text is JSON."""
        self._new_scanner = new_scanner
        self._kinds = kinds
        self._keep_tokens = keep_tokens
        self._has_incidental_kinds = any(kind in kinds for kind in INCIDENTAL)
        self._lanes: dict[tuple[Owner, Hashable], _Lane] = {}
        self._open: dict[Owner, dict[Hashable, _Lane]] = {}
        # A replacement may differ from call to call, and closing events must agree with the deltas.
        self._rewritten: dict[tuple[Kind, str], str] = {}
        self._is_repeating = False
        self._has_named_events = False
        self._added = 0
        self._kept = 0
        self._pacer = Pacer()
        self._next_number: int | None = None
        #: Of the last event, if it only added to one text. Other kinds of text have no lane.
        self._template: EventTemplate | None = None
        self._template_lane: _Lane | None = None
        self._unlike_in_a_row = 0

    def push_if_alike(self, event: Event) -> bool:
        """Rewrite an event that differs from the last only in its text. Others are for `push`."""
        template, lane = self._template, self._template_lane
        if template is None or not (old := template.text_of(event)):
            return False
        if len(old) > SLICE or self._kept > MAX_KEPT:
            return False
        self._unlike_in_a_row = 0
        if lane is not None:
            new = lane.scanner.feed(old, False)
            self._note(lane, old, new)
            if new != old:
                template.fill(event, new)
        return True

    async def push(self, event: Event) -> list[Event]:
        """The events to send now that `event` has come."""
        self._template = None
        may_be_repeated = not event._lent and (
            event._continues is not None or is_delta(event._event)
        )
        json = event.json
        if not json:
            return [event]
        if not self._keep_tokens:
            remove_tokens(json)
        self._has_named_events = event.event is not None
        reading = read_event(json)
        self._is_repeating = reading.is_repeated
        if not reading.pieces and event.is_error:
            self._open.clear()  # What is held may be most of a match.
        if self._has_incidental_kinds:
            reading.wholes += incidental_texts(json, event.is_error)
        events = self._close_interrupted(reading.pieces)
        if may_be_repeated:
            self._make_template(event, reading)
        for piece in reading.pieces:
            if piece.text.kind in self._kinds:
                lane, old = self._lane_of(piece), piece.text.value
                if len(old) > SLICE:
                    new = await self._pacer.feed(lane.scanner, old, last=False)
                else:
                    new = lane.scanner.feed(old, last=False)
                self._note(lane, old, new)
                piece.text.value = new
        for ended in reading.ended:
            events += self._close_owned_by(ended, reading.pieces)
        for text in reading.wholes:
            if text.kind in self._kinds:
                await self._rewrite_whole(text)
        if self._kept > MAX_KEPT:
            message = f"The reply is too long to rewrite: over {MAX_KEPT} characters were held."
            raise Failure(message, 502, code="reply_too_large")
        self._renumber(json, events)
        return [*events, event]

    def finish(self) -> list[Event]:
        """What is still held when a stream ends without saying that its texts have."""
        events = self._close_owned_by((), [])
        self._number(events, self._next_number)
        return events

    def _make_template(self, event: Event, reading: Reading) -> None:
        self._unlike_in_a_row = unlike = self._unlike_in_a_row + 1
        # Some servers put something new in every event, and trying would then only cost time.
        if unlike > _TRIES and unlike % _TRY_EVERY:
            return
        if len(reading.pieces) != 1 or reading.wholes or reading.ended:
            return
        (piece,) = reading.pieces
        is_plain = type(piece.text) is Text and SEQUENCE_NUMBER not in event.json
        # An event that has lost its logprobs is no model for one that still has them.
        if is_plain and not event.is_error and event._current_bytes() is event._bytes:
            self._template = EventTemplate.of(event, piece.text.value)
            self._template_lane = self._lane_of(piece) if piece.text.kind in self._kinds else None

    def _lane_of(self, piece: Piece) -> _Lane:
        lane = self._lanes.get((piece.owner, piece.name))
        if lane is None:
            lane = _Lane(self._new_scanner(piece.is_json), piece)
            self._lanes[piece.owner, piece.name] = lane
            self._kept += _COST_OF_A_LANE
        lane.latest = piece
        self._open.setdefault(piece.owner, {})[piece.name] = lane
        return lane

    def _note(self, lane: _Lane, old: str, new: str) -> None:
        held = lane.scanner.held
        self._kept += held - lane.held
        lane.held = held
        if self._is_repeating:
            lane.history = lane.history or (io.StringIO(), io.StringIO())
            self._kept += lane.history[0].write(old) + lane.history[1].write(new)

    def _close_interrupted(self, pieces: list[Piece]) -> list[Event]:
        """Chat has no end of reasoning but the answer's start, which must not overtake it."""
        said = [(piece.owner, piece.text.kind) for piece in pieces]
        interrupted = {
            lane: None
            for owner, _ in said
            for lane in self._open.get(owner, {}).values()
            if (kind := lane.latest.text.kind) != "arguments" and (owner, kind) not in said
        }
        return self._close(list(interrupted), [])

    def _close_owned_by(self, ended: Owner, present: list[Piece]) -> list[Event]:
        lanes = [
            lane
            for owner, owned in self._open.items()
            if all(dict(owner).get(name, value) == value for name, value in ended)
            for lane in owned.values()
        ]
        return self._close(lanes, present)

    def _close(self, lanes: list[_Lane], present: list[Piece]) -> list[Event]:
        events = []
        for lane in lanes:
            piece = lane.latest
            del self._open[piece.owner][piece.name]
            if not self._open[piece.owner]:
                del self._open[piece.owner]
            rest = lane.scanner.feed("", last=True)
            self._note(lane, "", rest)
            if lane.history:
                old, new = (each.getvalue() for each in lane.history)
                self._remember(piece.text.kind, old, new)
            if any(piece is each for each in present):
                piece.text.value += rest
            elif rest:
                json = piece.carrier(rest)
                events.append(
                    Event(json=json, event=json.get("type") if self._has_named_events else None)
                )
        return events

    async def _rewrite_whole(self, text: Text) -> None:
        old = text.value
        if (text.kind, old) not in self._rewritten:
            new = await self._pacer.feed(self._new_scanner(text.is_json), old, last=True)
            self._remember(text.kind, old, new)
        text.value = self._rewritten[text.kind, old]

    def _remember(self, kind: Kind, old: str, new: str) -> None:
        self._rewritten[kind, old] = new
        self._kept += len(old) + len(new)

    def _renumber(self, json: dict[str, Any], added: list[Event]) -> None:
        if type(number := json.get(SEQUENCE_NUMBER)) is int:
            self._number(added, number + self._added)
            self._added += len(added)
            json[SEQUENCE_NUMBER] = number + self._added
            self._next_number = number + self._added + 1

    def _number(self, events: list[Event], first: int | None) -> None:
        if first is not None:
            for number, event in enumerate(events, first):
                event.json[SEQUENCE_NUMBER] = number
