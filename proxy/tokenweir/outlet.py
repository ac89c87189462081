"""The client's end of a stream: events that are ready together leave in one write."""

import asyncio
import contextlib
import time

from aiohttp import web

from tokenweir.event import Event

_FULL = 256 * 1024
_HEARTBEAT_GAP = 0.5


class Outlet:
    def __init__(self, response: web.StreamResponse, keepalive: float) -> None:
        self._response = response
        self._keepalive = keepalive
        self._loop = asyncio.get_running_loop()
        self._frames: list[bytes] = []
        self._size = 0
        self._after_id = False
        #: Whether the client has been given anything but comments.
        self.has_events = False
        self._written_at = time.monotonic()
        self._withheld_since: float | None = None
        self._overdue: asyncio.Handle | None = None
        self._late_write: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(keepalive, self._cover_silence)

    def put(self, event: Event) -> bool:
        """Queue an event. True means that the caller should `flush()` before it adds more."""
        frame = event._encode(self._after_id)
        self.has_events = self.has_events or b"data:" in frame
        if event.id is not None:
            self._after_id = True
        self._frames.append(frame)
        self._size += len(frame)
        if self._overdue is None:
            # The relay flushes before each read. This runs only if a plugin waits before then.
            self._overdue = self._loop.call_soon(self._write_late)
        return self._size > _FULL or self._late_write is not None

    async def flush(self) -> None:
        """Write what is queued, and wait if the client is not keeping up."""
        if (late := self._late_write) is not None:
            await late
            self._late_write = None
        if self._frames:
            await self._response.write(self._take())

    def note_read(self, now: float) -> None:
        """The chain has handled a read. If it keeps dropping a backend's heartbeat, stand in."""
        if self._frames or self._written_at > now:
            self._withheld_since = None
        elif self._withheld_since is None:
            self._withheld_since = now
        elif now - max(self._withheld_since, self._written_at) >= _HEARTBEAT_GAP:
            self._queue_keepalive()

    async def end(self, last: bytes) -> None:
        self._frames.append(last)
        await self._response.write_eof(self._take())

    def close(self) -> None:
        for pending in (self._timer, self._overdue, self._late_write):
            if pending is not None:
                pending.cancel()

    def _take(self) -> bytes:
        data = b"".join(self._frames)
        self._frames.clear()
        self._size = 0
        self._written_at = time.monotonic()
        if self._overdue is not None:
            self._overdue.cancel()
            self._overdue = None
        return data

    def _write_late(self) -> None:
        self._overdue = None
        if self._late_write is None or self._late_write.done():
            self._late_write = self._loop.create_task(self._write_all())

    async def _write_all(self) -> None:
        # A hang-up also cancels the handler, which deals with it.
        with contextlib.suppress(ConnectionError):
            while self._frames:
                await self._response.write(self._take())

    def _queue_keepalive(self) -> None:
        self._frames.append(b":\n" if self._after_id else b":\n\n")

    def _cover_silence(self) -> None:
        wait = self._written_at + self._keepalive - time.monotonic()
        if wait <= 0.001:
            wait = self._keepalive
            if not self._frames:
                self._queue_keepalive()
                self._write_late()
        self._timer = self._loop.call_later(wait, self._cover_silence)
