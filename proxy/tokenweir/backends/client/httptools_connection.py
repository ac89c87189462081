"""One HTTP/1.1 connection on httptools, and the answer that is arriving on it."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import cast

import httptools
from aiohttp import hdrs

from tokenweir.backends.client.common import KEEP_IDLE_CONNECTIONS, seconds_to_keep
from tokenweir.backends.client.deadline import Deadline
from tokenweir.backends.client.response import (
    BROKE_OFF,
    WAIT_FOR_END,
    UpstreamResponse,
    fell_silent,
)
from tokenweir.backends.client.tls import left_unread, may_be_unsent
from tokenweir.net import headers
from tokenweir.net.direct_response import write_message
from tokenweir.net.headers import Headers
from tokenweir.util.errors import StreamCut

# Beyond this the socket is not read, which slows the server down to the client's pace.
_MOST_UNREAD = 256 * 1024
_PARSER_ERRORS = (httptools.HttpParserError, httptools.HttpParserUpgrade)
_LONGEST_HEAD = 16 * headers.MAX_LINE


class Connection(asyncio.Protocol):
    def __init__(
        self, on_free: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]
    ) -> None:
        self._on_free = on_free
        self._on_lost = on_lost
        self.loop = asyncio.get_running_loop()
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # As aiohttp's client is, for servers that someone wrote by hand.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._fields: list[tuple[str, str]] = []
        #: It is shown what arrives during a wait, which goes on if it uses that up.
        self._uses_up: Callable[[bytes], bool] | None = None
        #: What ended such a wait.
        self.left: bytes | Exception | None = None
        self._patience = 0.0
        self._waiter: asyncio.Future[None] | None = None
        self._is_paused = self._is_asked = self._is_ending = self._is_last = self._may_keep = False
        self._sent = 0
        self.tls: ssl.SSLObject | None = None
        self._keep_for = KEEP_IDLE_CONNECTIONS
        #: Bytes that have arrived since the last were taken.
        self._unread = 0
        self._deadline = Deadline(self.loop, self._expire)
        #: Of the present answer. The status is 0 until its head has come.
        self.status = 0
        self.head = Headers()
        self.has_heard = self.is_complete = self.timed_out = False
        self.is_lost = False

    def send(self, head: bytes, body: bytes, is_last: bool) -> None:
        self._is_asked, self._is_last = True, is_last
        self.has_heard = self.is_complete = False
        self.status = self._unread = 0
        self._sent = len(body)
        write_message(self._transport, head, body)

    def wait(
        self, seconds: float | None, uses_up: Callable[[bytes], bool] | None = None
    ) -> asyncio.Future[None]:
        """For more of the answer or the loss of the connection. None keeps the last deadline."""
        self._waiter = waiter = self.loop.create_future()
        self._uses_up = uses_up
        if seconds is not None:
            self._patience = seconds
            self._deadline.set(seconds)
        return waiter

    def take(self) -> bytes:
        data = b"".join(self.pieces)
        self.pieces.clear()
        self._unread = 0
        if self._is_paused and not self.is_lost:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    def release(self, end_is_near: bool) -> None:
        """Keep the connection if it is clean, or soon will be."""
        self._waiter = self._uses_up = self.left = None
        if self.is_lost:
            return
        if self.is_complete and self._may_keep and not self._transport.get_write_buffer_size():
            self._is_asked = self._is_ending = False
            if self.pieces or self._is_paused:
                self.take()
            self._deadline.set(self._keep_for)
            self._on_free(self)
        elif end_is_near and not self.is_complete:
            self._is_ending = True
            self._deadline.set(WAIT_FOR_END)
        else:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()
        self._lose()

    def _expire(self) -> None:
        # Otherwise it is the client that is slow.
        if self._waiter is not None or self._is_ending or not self._is_asked:
            self.timed_out = True
            self.abort()

    def _lose(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            self._deadline.close()
            self._on_lost(self)
            self._wake()

    def _wake(self) -> None:
        waiter, self._waiter, self._uses_up = self._waiter, None, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.tls = transport.get_extra_info("ssl_object")

    def data_received(self, data: bytes) -> None:
        self.has_heard = True
        try:
            self._parser.feed_data(data)
        except _PARSER_ERRORS:
            return self.abort()
        waiter = self._waiter
        if waiter and self._uses_up and self.pieces and not (self.is_complete or waiter.done()):
            try:
                if self._uses_up(data := self.take()):
                    self._deadline.at = self.loop.time() + self._patience
                    return None
                self.left = data
            except Exception as error:
                self.left = error
            return self._wake()
        self._unread += len(data)
        if self._unread > _MOST_UNREAD:
            if self._is_ending or (not self.status and self._unread > _LONGEST_HEAD):
                return self.abort()
            if self.pieces and self._waiter is None and not self._is_paused:
                self._is_paused = True
                self._transport.pause_reading()
        if self._is_ending and self.is_complete:
            return self.release(end_is_near=False)
        return self._wake()

    def eof_received(self) -> None:
        if self.status and not (
            hdrs.CONTENT_LENGTH in self.head or hdrs.TRANSFER_ENCODING in self.head
        ):
            self.is_complete = True
        self._lose()

    def connection_lost(self, error: Exception | None) -> None:
        if self.tls is not None and not self.is_lost:
            with contextlib.suppress(*_PARSER_ERRORS):
                self._parser.feed_data(left_unread(self.tls))
            if error is None:  # A close without TLS's own notice comes with no `eof_received`.
                self.eof_received()
        self._lose()
        del self._parser  # It refers back to this.

    # What httptools calls.

    def on_message_begin(self) -> None:
        if self.status or not self._is_asked:
            raise ValueError("an answer to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Or it is a trailer.
            self._fields.append((name.decode(), value.decode(errors="surrogateescape").rstrip()))

    def on_headers_complete(self) -> None:
        fields, self._fields = self._fields, []
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.head = status, Headers(fields)
            self._may_keep = self._parser.should_keep_alive() and not self._is_last
            if self.tls and may_be_unsent(self._sent, status):
                self._may_keep = False
            if promise := self.head.get(hdrs.KEEP_ALIVE):
                self._keep_for = seconds_to_keep(promise)

    def on_message_complete(self) -> None:
        self.is_complete = self.status > 0


class HttptoolsResponse(UpstreamResponse):
    def __init__(self, connection: Connection, idle: float) -> None:
        head = connection.head
        self.status = connection.status
        self.length = int(head[hdrs.CONTENT_LENGTH]) if hdrs.CONTENT_LENGTH in head else None
        self.end_is_marked = self.length is not None or hdrs.TRANSFER_ENCODING in head
        self.headers = headers.for_client(head)
        self._connection = connection
        self._idle = idle
        self._end_is_near = False
        self._interruption: StreamCut | None = None

    async def read(self) -> bytes:
        connection = self._connection
        while not self._is_closed:  # After that, the wire may be another request's.
            if connection.pieces:
                return connection.take()
            if connection.is_complete:
                return b""
            if connection.is_lost:
                break
            await connection.wait(self._idle)
        if connection.timed_out:
            raise fell_silent(self._idle)
        raise self._interruption or StreamCut(BROKE_OFF)

    async def read_past(self, uses_up: Callable[[bytes], bool]) -> bytes:
        connection = self._connection
        while not (connection.is_complete or connection.is_lost or self._is_closed):
            if connection.pieces:
                if not uses_up(data := connection.take()):
                    return data
                continue
            await connection.wait(self._idle, uses_up)
            if self._is_closed:
                break
            left, connection.left = connection.left, None
            if isinstance(left, Exception):
                raise left
            if left is not None:
                return left
        return await self.read()

    @property
    def at_end(self) -> bool:
        return self._connection.is_complete and not self._connection.pieces

    def unread(self, data: bytes) -> None:
        if data:
            self._connection.pieces.insert(0, data)

    def expect_end(self) -> None:
        self._end_is_near = True

    def interrupt(self, reason: StreamCut) -> None:
        if not self._is_closed:
            self._interruption = reason
            self._connection.abort()

    def _let_go(self) -> None:
        self._connection.release(self._end_is_near)
