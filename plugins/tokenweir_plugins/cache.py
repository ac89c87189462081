import hashlib
import json
import pickle
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from fnmatch import translate
from typing import Any, Literal, NamedTuple

import msgspec
from cachetools import TTLCache

from tokenweir import (
    Assembler,
    Event,
    Exchange,
    Mebibytes,
    Reply,
    Seconds,
    carries_output,
    choices_of,
    counter,
    hookimpl,
)

_ENDPOINTS = ("chat", "completions", "responses", "messages", "embeddings", "rerank")
# Any other header may be a credential or change the answer, so it is part of the key.
_INCIDENTAL_HEADERS = (
    *("accept", "accept-encoding", "cache-control", "connection", "content-*", "host", "pragma"),
    *("transfer-encoding", "expect", "user-agent", "x-stainless-*", "idempotency-key"),
    *("x-request-id", "x-client-request-id", "x-correlation-id", "x-amzn-trace-id"),
    *("traceparent", "tracestate", "baggage", "sentry-trace", "b3", "x-b3-*"),
)
_FAILED = (None, "", "error", "abort", "cancelled")
_ENTRY_OVERHEAD = 512
_SMALLEST_SHARE = 4096


class _Entry(NamedTuple):
    #: Pickled, so that its size is known and no plugin can edit it.
    reply: bytes
    stored_at: float


@dataclass
class _Share:
    """One client key's part of the cache."""

    entries: TTLCache[bytes, _Entry]
    #: The size of its replies that are under way and will be stored.
    recording: int = 0

    def shrink_to(self, room: int) -> None:
        self.entries.expire()
        while self.entries.currsize > room:
            self.entries.popitem()


@dataclass
class _Notes:
    client: list[tuple[str, str]]
    wishes: str
    key: bytes | None = None
    reply: bytes | None = None
    share: _Share | None = None
    #: This request's part of `share.recording`.
    recorded: int = 0

    def release(self) -> None:
        if self.share:
            self.share.recording -= self.recorded
        self.recorded = 0


@dataclass
class Cache:
    """Answer a request that the same client has made before, whole or streamed, from memory."""

    when: Literal["requested", "always"] = "requested"
    ttl: Seconds = 3600
    max_mib: Mebibytes = 64
    ignore_headers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("ttl", "max_mib"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name}: must be more than 0")
        ignored = map(translate, [*_INCIDENTAL_HEADERS, *self.ignore_headers])
        self._is_ignored = re.compile("|".join(ignored), re.IGNORECASE).match
        self._room = int(self.max_mib * 2**20)
        # Equal shares. If one key could use another's spare room, its own misses would tell it
        # when the other stores a reply, and how large that is.
        self._shares: TTLCache[str | None, _Share] = TTLCache(
            max(1, self._room // _SMALLEST_SHARE), self.ttl
        )
        self._room_for_each = self._room
        self._lookups = counter(
            "cache_lookups_total", "Requests, by hit, miss or bypass.", ["result"]
        )

    @hookimpl(tryfirst=True)
    def on_request(self, exchange: Exchange) -> None:
        # Now, since a client's credentials may be gone by on_forward.
        wishes = ",".join(exchange.headers.getall("Cache-Control", ())).lower()
        exchange.state[id(self)] = _Notes(self._headers(exchange), wishes)

    @hookimpl(trylast=True)
    def on_forward(self, exchange: Exchange) -> Reply | None:
        if exchange.endpoint not in _ENDPOINTS:
            return None
        notes: _Notes = exchange.state[id(self)]
        max_age = re.search(r"max-age=(\d{1,15})", notes.wishes)
        is_wanted = (max_age or self.when == "always") and "no-store" not in notes.wishes
        # Audio differs between a whole reply and a stream, so no one entry serves both.
        if not is_wanted or not exchange.is_repeatable or exchange.body.get("audio"):
            notes.key = None
            self._report(exchange, "bypass")
            return None
        notes.key = self._key(exchange, notes)
        notes.share = self._share_of(exchange)
        entry = None if "no-cache" in notes.wishes else notes.share.entries.get(notes.key)
        age = time.monotonic() - entry.stored_at if entry else 0
        if entry is None or (max_age and age >= int(max_age[1])):
            self._report(exchange, "miss")
            return None
        notes.key = None
        self._report(exchange, "hit")
        return Reply(pickle.loads(entry.reply), headers={"Age": str(int(age))})

    @hookimpl(tryfirst=True)
    def on_response(self, exchange: Exchange, reply: Reply) -> None:
        notes = exchange.state.get(id(self))
        is_success = notes and notes.key and reply.status == 200 and not reply.is_error
        if notes and is_success and _is_finished(exchange, reply.json):
            pickled = pickle.dumps(reply.json)
            notes.reply = pickled if self._reserve(notes, len(pickled)) else None

    @hookimpl(tryfirst=True)
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        notes = exchange.state.get(id(self))
        return self._record(exchange, notes, events) if notes and notes.key else events

    @hookimpl(tryfirst=True)
    def on_finish(self, exchange: Exchange) -> None:
        # Only now is it known that nothing failed, and that the answer was the backend's.
        notes = exchange.state.pop(id(self), None)
        if notes is None:
            return
        notes.release()
        if notes.key and notes.reply and exchange.outcome == "ok":
            entry, share = _Entry(notes.reply, time.monotonic()), self._share_of(exchange)
            if _size_of(entry) <= self._room_for_each:
                share.entries[notes.key] = entry
                share.shrink_to(self._room_for_each)

    def _share_of(self, exchange: Exchange) -> _Share:
        """The key's share, which lasts for `ttl` from now."""
        name = exchange.key_name
        share = self._shares.get(name) or _Share(TTLCache(self._room, self.ttl, getsizeof=_size_of))
        self._shares[name] = share
        before, self._room_for_each = self._room_for_each, self._room // (len(self._shares) or 1)
        if self._room_for_each < before:
            for each in list(self._shares.values()):
                each.shrink_to(self._room_for_each)
        return share

    def _reserve(self, notes: _Notes, size: int) -> bool:
        """Count more of a reply against its key. If there is no room, give up on storing it."""
        assert notes.share is not None
        notes.share.recording += size
        notes.recorded += size
        has_room = notes.share.recording <= self._room_for_each
        if not has_room:
            notes.release()
        return has_room

    async def _record(
        self, exchange: Exchange, notes: _Notes, events: AsyncIterator[Event]
    ) -> AsyncIterator[Event]:
        assembler: Assembler | None = Assembler()
        async for event in events:
            if assembler and self._reserve(notes, len(event.data or "")):
                assembler.add(event)
            else:
                assembler = None
            yield event
        if assembler and _is_finished(exchange, whole := assembler.json):
            if "choices" in whole and not whole.get("usage"):
                read, written = exchange.stats.input_tokens or 0, exchange.stats.output_tokens
                whole["usage"] = {"prompt_tokens": read, "completion_tokens": written}
                whole["usage"]["total_tokens"] = read + written
            notes.reply = pickle.dumps(whole)

    def _key(self, exchange: Exchange, notes: _Notes) -> bytes:
        assert exchange.backend is not None
        # Only the top is sorted: further in, as in a schema, order can change the answer.
        asked = sorted(exchange.body.keys() - {"stream", "stream_options"})
        client = [exchange.key_name, notes.client, self._headers(exchange)]
        request = [
            exchange.backend.name,
            exchange.path,
            exchange.query,
            {name: exchange.body[name] for name in asked},
        ]
        return hashlib.sha256(_encoded([client, request])).digest()

    def _headers(self, exchange: Exchange) -> list[tuple[str, str]]:
        pairs = [(name.lower(), str(value)) for name, value in exchange.headers.items()]
        return sorted(
            (pair for pair in pairs if not self._is_ignored(pair[0])), key=lambda pair: pair[0]
        )

    def _report(self, exchange: Exchange, result: str) -> None:
        exchange.response_headers["X-Cache"] = result
        self._lookups.labels(result).inc()


def _encoded(value: Any) -> bytes:
    """MessagePack escapes nothing, so it is far quicker on an agent's long prompt."""
    try:
        return msgspec.msgpack.encode(value)
    except (TypeError, ValueError, OverflowError):  # NaN, a lone surrogate or a huge integer.
        return json.dumps(value).encode()


def _is_finished(exchange: Exchange, reply: Any) -> bool:
    if exchange.endpoint in ("embeddings", "rerank"):
        return bool(reply)
    if not (carries_output(reply)):
        return False
    if exchange.endpoint == "responses":
        return reply.get("status") in ("completed", "incomplete")
    reasons = [choice.get("finish_reason") for choice in choices_of(reply)]
    return all(reason not in _FAILED for reason in reasons or [reply.get("stop_reason")])


def _size_of(entry: _Entry) -> int:
    return len(entry.reply) + _ENTRY_OVERHEAD
