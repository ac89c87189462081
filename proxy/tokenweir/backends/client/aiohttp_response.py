"""Answers that come through aiohttp's client."""

import asyncio
import math
import weakref

import aiohttp

from tokenweir.backends.client.deadline import Deadline
from tokenweir.backends.client.response import (
    BROKE_OFF,
    WAIT_FOR_END,
    BufferedResponse,
    UpstreamResponse,
    fell_silent,
)
from tokenweir.net import headers, websocket
from tokenweir.util.errors import StreamCut

#: Closed by us, and waiting a moment for their last bytes.
Lingering = weakref.WeakSet[aiohttp.ClientResponse]


class AiohttpResponse(UpstreamResponse):
    def __init__(self, response: aiohttp.ClientResponse, idle: float, lingering: Lingering) -> None:
        self.status = response.status
        self.headers = headers.for_client(response.headers)
        self.length = response.content_length
        self.end_is_marked = "Transfer-Encoding" in response.headers or self.length is not None
        self._response = response
        self._content = response.content
        self._idle = idle
        self._lingering = lingering
        self._loop = asyncio.get_running_loop()
        self._deadline = Deadline(self._loop, self._expire)
        self._end_expected = False
        self._put_back = b""

    def unread(self, data: bytes) -> None:
        self._put_back = data

    async def read(self) -> bytes:
        if self._put_back:
            data, self._put_back = self._put_back, b""
            return data
        self._deadline.set(self._idle)
        try:
            return await self._content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp raises ahead of the bytes that came before the break. They are still owed.
            if arrived := self._content._read_nowait(-1):
                return arrived
            if isinstance(error, TimeoutError):
                raise fell_silent(self._idle) from None
            raise StreamCut(BROKE_OFF) from None
        finally:
            self._deadline.at = math.inf

    def interrupt(self, reason: StreamCut) -> None:
        self._content.set_exception(reason)

    def _expire(self) -> None:
        self._content.set_exception(TimeoutError())

    @property
    def at_end(self) -> bool:
        may_hold_more = self._put_back or self._content.exception()
        return self._content.at_eof() and not may_hold_more

    def expect_end(self) -> None:
        self._end_expected = True

    def _let_go(self) -> None:
        self._deadline.close()
        if self._content.is_eof():
            self._response.release()
        elif self._end_expected:
            # If the body's end follows in time, aiohttp keeps the socket for the next request.
            self._lingering.add(self._response)
            self._loop.call_later(WAIT_FOR_END, self._response.close)
        else:
            self._response.close()


class UpstreamWebSocket(BufferedResponse):
    """A WebSocket that the backend has accepted."""

    def __init__(self, handshake: aiohttp.ClientResponse, idle: float) -> None:
        super().__init__(handshake.status, headers.for_client(handshake.headers), b"")
        self._handshake = handshake
        assert handshake.connection is not None and handshake.connection.protocol is not None
        protocol = handshake.connection.protocol
        self.side = websocket.Side(protocol, idle)
        protocol.set_parser(self.side, self.side.reader)
        if not protocol.connected:  # It closed just after the handshake.
            self.side.feed_eof()

    def _let_go(self) -> None:
        self._handshake.close()
