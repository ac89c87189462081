import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from tokenweir import (
    Event,
    Exchange,
    Reject,
    Reply,
    TokenBypass,
    carries_output,
    choices_of,
    hookimpl,
    is_blank,
)

log = logging.getLogger("tokenweir.trim_empty")
_ENDPOINTS = ("chat", "completions")
# A backend that sends blank chunks as its heartbeat must not fill our memory with them.
_MAX_HELD = 256


@dataclass
class TrimEmpty:
    """Remove the blank chunks at the start and end of each choice of a stream."""

    interior: bool = False
    on_empty: Literal["pass", "error"] = "pass"

    @hookimpl
    def on_response(self, exchange: Exchange, reply: Reply) -> None:
        # By what the backend sent: a reply that was filtered down to nothing is not a blank one.
        if exchange.stats.has_output or exchange.endpoint not in _ENDPOINTS or reply.is_error:
            return
        if choices_of(reply.json) and not carries_output(reply.json):
            self._found_blank_reply(exchange)

    @hookimpl
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        if exchange.endpoint not in _ENDPOINTS:
            return events
        bypass = TokenBypass(events)
        return bypass.around(self._trim(exchange, events, bypass))

    async def _trim(
        self, exchange: Exchange, events: AsyncIterator[Event], bypass: TokenBypass
    ) -> AsyncIterator[Event]:
        trimmer = _Trimmer(self.interior)
        is_blank_so_far = True
        # A client that stops reading at the finish reason would miss an error sent after it.
        endings: list[Event] = []
        async for event in events:
            if event.continues in trimmer.flowing and not (trimmer.held or is_blank_so_far):
                yield event
                continue
            kept = trimmer.push(event)
            if is_blank_so_far:
                if exchange.stats.has_output or carries_output(event.json) or event.is_error:
                    is_blank_so_far = False
                    kept = endings + kept
                elif self.on_empty == "error" and event.json and len(endings) < _MAX_HELD:
                    endings += kept
                    continue
            bypass.is_open = not (is_blank_so_far or trimmer.held or trimmer.openers)
            for each in kept:
                yield each
        if is_blank_so_far:
            self._found_blank_reply(exchange)
        for each in trimmer.unsent_openers():
            yield each

    def _found_blank_reply(self, exchange: Exchange) -> None:
        log.warning("Request %s got a blank reply", exchange.id)
        if self.on_empty == "error":
            raise Reject("The model's reply was blank.", 502, code="blank_reply")


class _Trimmer:
    def __init__(self, interior: bool) -> None:
        self._interior = interior
        #: The choices that have had output and are not finished.
        self.flowing: set[int] = set()
        #: The choices of which the client has had a chunk.
        self._introduced: set[int] = set()
        #: For each choice not yet introduced, a blank chunk (that with the role) and its role.
        self.openers: dict[int, tuple[Event, Any]] = {}
        #: Blank chunks that are interior if more output follows, and trailing if none does.
        self.held: dict[int, list[Event]] = {}

    def push(self, event: Event) -> list[Event]:
        """The events to send now that `event` has come."""
        chunk = event.json
        if is_blank(chunk) and not (event.comments or event.event):
            self._hold(event)
            return []
        kept: list[Event] = []
        for choice in choices_of(chunk):
            index = _index_of(choice)
            if index not in self._introduced:
                if min(self.openers, default=index) < index or choice.get("logprobs"):
                    kept += self._needed_openers(index, choice, chunk)
                self._introduce(choice, index)
            is_idle = index in self.held or index not in self.flowing
            if is_idle and carries_output({"choices": [choice]}):
                self.flowing.add(index)
                kept += self.held.pop(index, ())
            if choice.get("finish_reason"):
                self.flowing.discard(index)
                self.held.pop(index, None)
        kept.append(event)
        return kept

    def unsent_openers(self) -> list[Event]:
        """A choice that was blank throughout, with no finish reason, still has to appear."""
        return list(dict.fromkeys(event for event, _ in self.openers.values()))

    def _hold(self, event: Event) -> None:
        flowing = []
        for choice in choices_of(event.json) or [{}]:
            index = _index_of(choice)
            _, role = self.openers.get(index, (None, None))
            if index in self.flowing:
                flowing.append(index)
            elif choice and index not in self._introduced and not role:
                self.openers[index] = (event, _delta_of(choice).get("role"))
        # A chunk that also opens another choice stays out, or that choice's role would come twice.
        if flowing and not self._interior and len(flowing) >= len(event.json["choices"]):
            held = self.held.setdefault(flowing[0], [])
            if len(held) < _MAX_HELD:
                held.append(event)

    def _needed_openers(self, index: int, choice: dict[str, Any], chunk: Any) -> list[Event]:
        """openai-python's stream helper fails unless choices first appear in order."""
        present = [_index_of(choice) for choice in choices_of(chunk)]
        earlier = [n for n in self.openers if n < index and n not in present]
        # It also counts twice the logprobs of a choice's first chunk.
        if choice.get("logprobs") and "delta" in choice and index in self.openers:
            earlier.append(index)
        openers = []
        for number in sorted(earlier):
            opener, _ = self.openers.pop(number)
            self._introduced.add(number)
            own = [each for each in choices_of(opener.json) if _index_of(each) == number]
            openers.append(Event(json={**opener.json, "choices": own}))
        return openers

    def _introduce(self, choice: dict[str, Any], index: int) -> None:
        self._introduced.add(index)
        _, role = self.openers.pop(index, (None, None))
        delta = _delta_of(choice)
        if role and not delta.get("role"):
            delta.pop("role", None)
            choice["delta"] = {"role": role, **delta}


def _delta_of(choice: dict[str, Any]) -> dict[str, Any]:
    delta = choice.get("delta")
    return delta if isinstance(delta, dict) else {}


def _index_of(choice: dict[str, Any]) -> int:
    index = choice.get("index")
    return index if isinstance(index, int) else 0
