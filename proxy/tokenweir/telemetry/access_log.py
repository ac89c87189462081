"""One line on stdout for each request. It never holds a prompt, a query or a credential."""

import collections
import functools
import json
import logging
import threading
import time
from typing import Any, Literal

import msgspec

from tokenweir.core.exchange import Exchange
from tokenweir.process.output import ATOMIC_WRITE, write_all

Format = Literal["text", "json"]
log = logging.getLogger("tokenweir")
_MOST_WAITING = 100_000
_LONGEST_TEXT = 200


class Entry(msgspec.Struct, gc=False):
    time: Any
    method: str
    path: str
    status: int | None
    outcome: str | None
    id: str
    x_request_id: str | None
    client: str | None
    key: str | None
    model: str | None
    backend: str | None
    replica: str | None
    retries: int | None
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    ttft_ms: int | None
    duration_ms: int
    parent: str | None


def entry_for(
    exchange: Exchange, model: str | None, client: str | None, request_id: str | None, attempts: int
) -> Entry:
    stats, backend = exchange.stats, exchange.backend
    return Entry(
        time.time_ns(),
        exchange.method,
        (exchange._client_target or exchange._target).path[:_LONGEST_TEXT],
        exchange.status,
        exchange.outcome,
        exchange.id,
        None if request_id is None or request_id == exchange.id else request_id[:_LONGEST_TEXT],
        client,
        exchange.key_name,
        model and model[:_LONGEST_TEXT],
        backend.name if backend else None,
        backend.url if backend else None,
        attempts - 1 if attempts > 1 else None,
        stats.input_tokens,
        stats.cached_tokens,
        stats.output_tokens,
        None if stats.ttft is None else round(stats.ttft * 1000),
        round(stats.duration * 1000),
        exchange._parent.id if exchange._parent else None,
    )


class AccessLog:
    """A thread formats and writes, so that a reader that falls behind holds up no request."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Format, Entry]] = collections.deque()
        self._dropped = 0
        self._has_work = threading.Event()
        self._writer: threading.Thread | None = None
        self._is_closed = False

    def add(self, form: Format, entry: Entry) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self._dropped += 1
            return
        self._waiting.append((form, entry))
        if not self._has_work.is_set():
            self._has_work.set()
        if self._writer is None:
            self._writer = threading.Thread(target=self._run, name="access log", daemon=True)
            self._writer.start()

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        if self._writer is not None:
            self._writer.join(1)

    def _run(self) -> None:
        while self._has_work.wait():
            if not self._is_closed:
                time.sleep(0.05)
            self._has_work.clear()
            is_last, batch = self._is_closed, b""
            while self._waiting:
                line = _line(*self._waiting.popleft())
                if len(batch) + len(line) > ATOMIC_WRITE:
                    write_all(1, batch)
                    batch = b""
                batch += line
            write_all(1, batch)
            if self._dropped:
                log.warning("Stdout was not read, so %d access-log lines are lost", self._dropped)
                self._dropped = 0
            if is_last:
                return


def _line(form: Format, entry: Entry) -> bytes:
    second, millisecond = divmod(entry.time // 1_000_000, 1000)
    entry.time = _second(second) + _MILLISECONDS[millisecond]
    if form == "json":
        return f"{json.dumps(msgspec.structs.asdict(entry), separators=(',', ':'))}\n".encode()
    fields = msgspec.structs.astuple(entry)
    return (
        f"{entry.time} {_opening(*fields[1:5])} id={entry.id}"
        f"{'' if entry.x_request_id is None else _labelled(6, entry.x_request_id)}"
        f"{_labelled(7, *fields[7:13])}"
        f"{'' if entry.input_tokens is None else f' input_tokens={entry.input_tokens}'}"
        f"{'' if entry.cached_tokens is None else f' cached_tokens={entry.cached_tokens}'}"
        f" output_tokens={entry.output_tokens}"
        f"{'' if entry.ttft_ms is None else f' ttft_ms={entry.ttft_ms}'}"
        f" duration_ms={entry.duration_ms}"
        f"{'' if entry.parent is None else f' parent={entry.parent}'}\n"
    ).encode()


_MILLISECONDS = [f".{count:03}Z" for count in range(1000)]
_LABELS = [f" {name}=" for name in Entry.__struct_fields__]


@functools.lru_cache(maxsize=256)
def _opening(method: str, path: str, status: int | None, outcome: str | None) -> str:
    return f"{_word(method)} {_word(path)} {status} outcome={outcome}"


@functools.lru_cache(maxsize=1024)
def _labelled(first: int, *values: object) -> str:
    """These fields of an entry, from the one at that place on. Most lines repeat them."""
    pairs = zip(_LABELS[first:], values, strict=False)
    return "".join(f"{label}{_word(value)}" for label, value in pairs if value is not None)


@functools.lru_cache(maxsize=1)
def _second(since_epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(since_epoch))


def _word(value: object) -> str:
    """Clients choose some of these, and must not be able to forge a field or a line."""
    text = str(value)
    is_plain = text.isascii() and text.isprintable() and not any(mark in text for mark in ' "=')
    return text if is_plain and text else json.dumps(text)
