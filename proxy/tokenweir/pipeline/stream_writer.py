"""The client's end of a stream: events that are ready together leave in one write."""

import asyncio
import time
import types
from collections.abc import Coroutine, Generator
from typing import Any

from aiohttp import web

from tokenweir.apis.base import Api
from tokenweir.net.direct_response import LAST_CHUNK, DirectResponse
from tokenweir.net.event import Event, comment_lines
from tokenweir.pipeline.translation import Translation
from tokenweir.util.errors import Reject

_FULL = 256 * 1024
_HEARTBEAT_GAP = 0.5


class StreamWriter:
    """It writes to the transport itself, since aiohttp's way needs an await."""

    def __init__(self, request: web.BaseRequest, keepalive: float, api: Api) -> None:
        self._api = api
        self._request = request
        self._protocol = request.protocol
        self._keepalive = keepalive
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self._size = 0
        self._after_id = self._is_chunked = False
        self._head = self._last_with_data = self._seen_by_timer = b""
        #: What the stream is waiting for, or last was.
        self.awaited: object = None
        self._written_at = time.monotonic()
        self._withheld_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def open(self, prepared: web.StreamResponse | DirectResponse) -> None:
        if isinstance(prepared, DirectResponse):
            self._is_chunked, self._head = True, prepared.head
        self._timer = self._loop.call_later(self._keepalive, self._cover_silence)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    async def finish(self, error: Reject | None, terminator: bytes) -> bytes:
        """All that is still to be written."""
        if error is not None:
            self.put(self._api.error_event(error, self._last_events))
        self.close()
        return self.take() + (b"" if error else terminator)

    async def end(self, response: web.StreamResponse, last: bytes) -> None:
        if not self._is_chunked:
            return await response.write_eof(last)
        if not self._send(last, time.monotonic(), LAST_CHUNK):
            if not self._protocol.writing_paused:
                raise ConnectionResetError
            await self._request.writer.drain()
        return None

    @property
    def has_events(self) -> bool:
        """Whether the client has been given a part of the reply."""
        return bool(self._last_events)

    @property
    def _last_events(self) -> bytes:
        """The latest that the client has been given, or nothing if it has had only comments."""
        queued = b"".join(self._pieces)
        return queued if b"data:" in queued else self._last_with_data

    @property
    def is_held_up(self) -> bool:
        return self._protocol.writing_paused

    def put(self, event: Event) -> bool:
        """Queue an event. True means that the caller should `flush()` before it adds more."""
        if event._is_one_line and not event._lent:
            frame: Any = event._bytes
            self._pieces += (b"data: ", frame, b"\n\n")
        else:
            self._pieces.append(frame := event._encode(self._after_id))
            if event._id is not None:
                self._after_id = True
        self._size += len(frame)
        return self._size > _FULL

    def put_token(self, data: bytes) -> None:
        self._pieces += (b"data: ", data, b"\n\n")

    def put_frame(self, event: Event) -> None:
        """One that is as it was read."""
        self._pieces.append(event._frame or event._encode())
        self._after_id |= event._id is not None

    def put_comment(self, text: str) -> None:
        self._pieces += (comment_lines(text), b"" if self._after_id else b"\n")

    def write_tokens(self, now: float) -> bool:
        """Whether there was something to write, and the client is keeping up."""
        if not self._pieces or self._timer is None:
            return False
        self._last_with_data = data = self.take()
        return self._send(data, now)

    @types.coroutine
    def writing_at_each_pause(self, work: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
        """Await `work`. Whenever it waits, for a backend or in a plugin, what is queued leaves."""
        thrown: BaseException | None = None
        while True:
            try:
                self.awaited = awaited = work.send(None) if thrown is None else work.throw(thrown)
            except StopIteration:
                return
            finally:
                thrown = None
            if self._pieces or self._head:
                self._write()
            try:
                yield awaited
            except BaseException as error:
                thrown = error

    async def flush(self) -> None:
        """Write what is queued, and wait if the client is not keeping up."""
        self._write()
        await self._request.writer.drain()

    def note_read(self, now: float) -> bool:
        """The chain has handled a read. True means that the caller should `flush()`."""
        if self._pieces or self._written_at > now:
            self._withheld_since = None
        elif self._withheld_since is None:
            self._withheld_since = now
        elif now - max(self._withheld_since, self._written_at) >= _HEARTBEAT_GAP:
            # The chain keeps dropping a backend's heartbeat, so stand in for it.
            self._queue_keepalive()
        return self._protocol.writing_paused

    def take(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._size = 0
        return data

    def _write(self) -> None:
        if self._timer is not None and ((data := self.take()) or self._head):
            if b"data:" in data:
                self._last_with_data = data
            self._send(data, time.monotonic())

    def _send(self, data: bytes, now: float, ending: bytes = b"") -> bool:
        self._written_at = now
        # A hang-up also cancels the handler, which deals with it.
        if (transport := self._protocol.transport) is None or transport.is_closing():
            return False
        if self._is_chunked:
            head, self._head = self._head, b""
            data = b"%b%x\r\n%b\r\n%b" % (head, len(data), data, ending) if data else head + ending
        transport.write(data)
        if self._protocol.writing_paused:
            self._size = _FULL  # So that a plugin with events of its own is held up too.
            return False
        return True

    def _queue_keepalive(self) -> None:
        self._pieces.append(b":\n" if self._after_id else b":\n\n")

    def _sign_of_life(self) -> bytes | None:
        return self._api.keepalive(self._last_events)

    def _cover_silence(self) -> None:
        """Coding agents count only events, so for them a backend's comments are silence too."""
        now = time.monotonic()
        if self._last_with_data is not self._seen_by_timer:
            self._seen_by_timer = self._last_with_data
        elif not self._pieces and (event := self._sign_of_life()):
            self._pieces.append(event)
            self._write()
            self._last_with_data = self._seen_by_timer  # It is no part of the reply.
        if (wait := self._written_at + self._keepalive - now) <= 0.001:
            wait = self._keepalive
            if not self._pieces:
                self._queue_keepalive()
            self._write()
        self._timer = self._loop.call_later(min(wait, self._keepalive), self._cover_silence)


class TranslatingWriter(StreamWriter):
    """For a chain that sees chat, and a client that spoke another API."""

    def __init__(
        self, request: web.BaseRequest, keepalive: float, api: Api, translation: Translation
    ) -> None:
        super().__init__(request, keepalive, api)
        self._translation = translation
        self._has_events = False

    @property
    def has_events(self) -> bool:
        return self._has_events

    def put(self, event: Event) -> bool:
        self._has_events |= event._bytes is not None
        if frames := self._translation.frames(event):
            self._pieces.append(frames)
            self._size += len(frames)
        return self._size > _FULL

    def put_frame(self, event: Event) -> None:
        self.put(event)

    def put_token(self, data: bytes) -> None:
        if frames := self._translation.token_frames(data):
            self._pieces.append(frames)

    async def finish(self, error: Reject | None, terminator: bytes) -> bytes:
        self.close()
        return self.take() + await self._translation.last_frames(error)

    def _sign_of_life(self) -> bytes:
        return self._translation.keepalive()
