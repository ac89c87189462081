"""Rewrite each text of a stream with a scanner of its own, and send what it held when it ends."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenweir.event import Event
from tokenweir.text.pieces import Owner, Piece, read_event
from tokenweir.text.places import Kind, Text


class Feeder(Protocol):
    def feed(self, piece: str, last: bool) -> str: ...


@dataclass(slots=True, eq=False)
class _Lane:
    scanner: Feeder
    latest: Piece
    #: What came in and what went out, where closing events will repeat the text.
    history: list[tuple[str, str]] = field(default_factory=list)


class StreamRewriter:
    def __init__(self, new_scanner: Callable[[bool], Feeder], kinds: Collection[Kind]) -> None:
        """`new_scanner` is told whether its text is JSON."""
        self._new_scanner = new_scanner
        self._kinds = kinds
        self._lanes: dict[tuple[Owner, Hashable], _Lane] = {}
        self._open: dict[Owner, dict[Hashable, _Lane]] = {}
        # A replacement may differ from call to call, and closing events must agree with the deltas.
        self._rewritten: dict[tuple[Kind, str], str] = {}
        self._is_repeating = False
        self._has_named_events = False
        self._added = 0
        self._next_number: int | None = None

    def push(self, event: Event) -> list[Event]:
        """The events to send now that `event` has come."""
        json = event.json
        if not json:
            return [event]
        self._has_named_events = event.event is not None
        self._is_repeating = str(json.get("type")).startswith("response.")
        reading = read_event(json)
        if not reading.pieces and event.is_error:
            self._open.clear()  # What is held may be most of a match.
        events = self._close_interrupted(reading.pieces)
        for piece in reading.pieces:
            if piece.text.kind in self._kinds:
                piece.text.value = self._feed(self._lane_of(piece), piece.text.value, last=False)
        for ended in reading.ended:
            events += self._close_owned_by(ended, reading.pieces)
        for text in reading.wholes:
            if text.kind in self._kinds:
                self._rewrite_whole(text)
        self._renumber(json, events)
        return [*events, event]

    def finish(self) -> list[Event]:
        """What is still held when a stream ends without saying that its texts have."""
        events = self._close_owned_by((), [])
        self._number(events, self._next_number)
        return events

    def _lane_of(self, piece: Piece) -> _Lane:
        lane = self._lanes.get((piece.owner, piece.name))
        if lane is None:
            lane = _Lane(self._new_scanner(piece.is_json), piece)
            self._lanes[piece.owner, piece.name] = lane
        lane.latest = piece
        self._open.setdefault(piece.owner, {})[piece.name] = lane
        return lane

    def _feed(self, lane: _Lane, old: str, last: bool) -> str:
        new = lane.scanner.feed(old, last)
        if self._is_repeating:
            lane.history.append((old, new))
        return new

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
            rest = self._feed(lane, "", last=True)
            if lane.history:
                old, new = map("".join, zip(*lane.history, strict=True))
                self._rewritten[piece.text.kind, old] = new
            if any(piece is each for each in present):
                piece.text.value += rest
            elif rest:
                json = piece.carrier(rest)
                events.append(
                    Event(json=json, event=json.get("type") if self._has_named_events else None)
                )
        return events

    def _rewrite_whole(self, text: Text) -> None:
        old = text.value
        if (text.kind, old) not in self._rewritten:
            self._rewritten[text.kind, old] = self._new_scanner(text.is_json).feed(old, last=True)
        text.value = self._rewritten[text.kind, old]

    def _renumber(self, json: dict[str, Any], added: list[Event]) -> None:
        if type(number := json.get("sequence_number")) is int:
            self._number(added, number + self._added)
            self._added += len(added)
            json["sequence_number"] = number + self._added
            self._next_number = number + self._added + 1

    def _number(self, events: list[Event], first: int | None) -> None:
        if first is not None:
            for number, event in enumerate(events, first):
                event.json["sequence_number"] = number
