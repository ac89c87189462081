"""Find out why a conversation's turn missed the server's prefix cache."""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from cachetools import TTLCache

from tokenweir import (
    CacheMiss,
    Exchange,
    Fingerprint,
    Prompt,
    Reject,
    Seconds,
    Served,
    Store,
    counter,
    hookimpl,
)

log = logging.getLogger("tokenweir")
_SECRET = "TOKENWEIR_PREFIX_SECRET"
_MOST_LINES_A_MINUTE = 60
_MOST_PARTS_AT_HAND = 256
#: In bytes.
_HUGE = 2**19
_Result = TypeVar("_Result")


class _Turn(msgspec.Struct, array_like=True):
    id: str
    served: Served
    fingerprint: Fingerprint


@dataclass
class PrefixWatch:
    """Log and count each turn of a conversation that missed the prefix cache, with the cause."""

    ttl: Seconds = 3600

    def __post_init__(self) -> None:
        if self.ttl <= 0:
            raise ValueError("ttl: must be more than 0")
        # Workers inherit it from the main process, and it never reaches the store.
        secret = os.environ.setdefault(_SECRET, secrets.token_hex())
        self._secret = hashlib.sha256(os.fsencode(secret)).digest()
        self._turns = counter(
            "prefix_turns_total", "Turns, by new, extended or a miss's cause.", ["key", "result"]
        )
        self._tokens = counter(
            "prefix_recomputed_tokens_total", "Tokens computed again, by cause.", ["key", "cause"]
        )
        #: For each key, so that a new conversation's system prompt need not be hashed again.
        self._latest: TTLCache[str, Fingerprint] = TTLCache(128, self.ttl)
        self._lines: TTLCache[tuple[str, int], int] = TTLCache(10_000, 60)

    @hookimpl
    def on_finish(self, exchange: Exchange) -> Awaitable[None] | None:
        """The client has its reply by now, and the body is as the server was sent it."""
        served = Served.of(exchange) if exchange.generates else None
        return self._follow(exchange, served) if served else None

    async def _follow(self, exchange: Exchange, served: Served) -> None:
        key, store = exchange.key_name or "", exchange.store
        # Hashing a huge prompt here would hold up other requests' streams.
        run: Callable[..., Any] = asyncio.to_thread if _is_huge(exchange) else _here
        if (prompt := await run(Prompt.of, exchange.body, key)) is None:
            return
        # Redis may be down, or the fingerprint too large. Either way the next turn counts as new.
        with contextlib.suppress(Reject, ValueError):
            last = await _last_turn(store, prompt)
            parting = prompt.parting(last.fingerprint, self._secret) if last else None
            miss = CacheMiss.of(parting, last.served, served) if last else None
            self._turns.labels(key, miss.cause if miss else "extended" if last else "new").inc()
            if last and miss:
                self._tokens.labels(key, miss.cause).inc(miss.tokens or 0)
                self._log(exchange, last, miss)
            earlier = last.fingerprint if last else self._latest.get(key)
            fingerprint = await run(prompt.fingerprint, self._secret, earlier, parting)
            if len(fingerprint.parts) < _MOST_PARTS_AT_HAND:
                self._latest[key] = fingerprint
            name, *others = prompt.names
            await store.set(name, _Turn(exchange.id, served, fingerprint), self.ttl)
            for other in others:
                await store.set(other, name, self.ttl)

    def _log(self, exchange: Exchange, last: _Turn, miss: CacheMiss) -> None:
        minute = (exchange.key_name or "", int(time.monotonic() // 60))
        self._lines[minute] = lines = self._lines.get(minute, 0) + 1
        if lines <= _MOST_LINES_A_MINUTE:
            who = f" of key {exchange.key_name}" if exchange.key_name else ""
            more = " (more this minute are only counted)" * (lines == _MOST_LINES_A_MINUTE)
            log.warning(
                "prefix_watch: request %s%s, the turn after %s, missed the cache: %s%s",
                *(exchange.id, who, last.id, miss, more),
            )


async def _last_turn(store: Store, prompt: Prompt) -> _Turn | None:
    for name in prompt.earlier_names:
        if isinstance(kept := await store.get(name), str):
            kept = await store.get(kept)
        if kept is not None and prompt.follows((turn := msgspec.convert(kept, _Turn)).fingerprint):
            return turn
    return None


def _is_huge(exchange: Exchange) -> bool:
    size = exchange.headers.get("Content-Length", "")
    return (exchange.stats.input_tokens or 0) > _HUGE // 4 or (
        size.isdecimal() and int(size) > _HUGE
    )


async def _here(work: Callable[..., _Result], /, *arguments: Any) -> _Result:
    return work(*arguments)
