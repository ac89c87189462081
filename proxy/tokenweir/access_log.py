"""One line on stdout for each request. It never holds a prompt, a query or a credential."""

import collections
import datetime
import json
import logging
import os
import threading
import time
from typing import Any, Literal

from tokenweir.exchange import Exchange

Format = Literal["text", "json"]
log = logging.getLogger("tokenweir")
_MOST_WAITING = 100_000
_LONGEST_TEXT = 200
# A pipe takes this much in one piece, so the lines of several workers do not mix.
_ATOMIC_WRITE = 4096


def entry_for(
    exchange: Exchange, model: str | None, client: str | None, request_id: str | None, attempts: int
) -> dict[str, Any]:
    stats, backend = exchange.stats, exchange.backend
    return {
        "method": exchange.method,
        "path": exchange.path,
        "status": exchange.status,
        "outcome": exchange.outcome,
        "id": exchange.id,
        "x_request_id": None if request_id == exchange.id else request_id,
        "client": client,
        "key": exchange.key_name,
        "model": model,
        "backend": backend and backend.name,
        "replica": backend and backend.url,
        "retries": attempts - 1 if attempts > 1 else None,
        "input_tokens": stats.input_tokens,
        "cached_tokens": stats.cached_tokens,
        "output_tokens": stats.output_tokens,
        "ttft_ms": stats.ttft and round(stats.ttft * 1000),
        "duration_ms": round(stats.duration * 1000),
    }


class AccessLog:
    """A thread formats and writes, so that a reader that falls behind holds up no request."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Format, float, dict[str, Any]]] = collections.deque()
        self._dropped = 0
        self._has_work = threading.Event()
        self._writer: threading.Thread | None = None
        self._is_closed = False

    def add(self, form: Format, entry: dict[str, Any]) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self._dropped += 1
            return
        self._waiting.append((form, time.time(), entry))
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
                if len(batch) + len(line) > _ATOMIC_WRITE:
                    _write(batch)
                    batch = b""
                batch += line
            _write(batch)
            if self._dropped:
                log.warning("Stdout was not read, so %d access-log lines are lost", self._dropped)
                self._dropped = 0
            if is_last:
                return


def _write(data: bytes) -> None:
    try:
        while data:
            data = data[os.write(1, data) :]
    except OSError:
        pass  # Nobody is reading.


def _line(form: Format, when: float, entry: dict[str, Any]) -> bytes:
    moment = datetime.datetime.fromtimestamp(when, datetime.UTC).isoformat(timespec="milliseconds")
    fields = {"time": moment.replace("+00:00", "Z")} | {
        name: value[:_LONGEST_TEXT] if type(value) is str else value
        for name, value in entry.items()
    }
    if form == "json":
        return f"{json.dumps(fields, separators=(',', ':'))}\n".encode()
    leading = [_word(fields.pop(name)) for name in ("time", "method", "path", "status")]
    named = [f"{name}={_word(value)}" for name, value in fields.items() if value is not None]
    return f"{' '.join(leading + named)}\n".encode()


def _word(value: object) -> str:
    """Clients choose some of these, and must not be able to forge a field or a line."""
    if type(value) is not str:
        return str(value)
    is_plain = value.isascii() and value.isprintable() and not any(c in value for c in ' "=')
    return value if is_plain and value else json.dumps(value)
