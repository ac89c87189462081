"""A backend's answer, as the rest of the proxy sees it."""

import abc
import asyncio
import math
import weakref
from collections.abc import Callable

import aiohttp

from tokenweir import codings, headers
from tokenweir.errors import StreamCut
from tokenweir.headers import Headers

_WAIT_FOR_END = 1.0


class Ledger:
    """One server's answers that are not done with."""

    def __init__(self) -> None:
        self.open = 0
        #: Closed by us, and waiting a moment for their last bytes.
        self.lingering: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()


class Answer(abc.ABC):
    """A status, headers, and a body to read."""

    status: int
    #: Those that the client should get.
    headers: Headers
    #: The size of the body, if it is known.
    length: int | None
    #: False when only the closing of the connection ends the body, as a cut would too.
    end_is_marked = True
    #: Called when an answer that a server is sending gets closed.
    on_close: Callable[[], None] | None = None

    @abc.abstractmethod
    async def read(self) -> bytes:
        """The bytes that have arrived; b"" at the end. Raises StreamCut if the body breaks off."""

    @property
    @abc.abstractmethod
    def at_end(self) -> bool:
        """Whether the whole body is known to have been read."""

    @abc.abstractmethod
    def expect_end(self) -> None:
        """Nothing more of interest will come, so `close()` need not interrupt the backend."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the backend. If it is still working on the answer, that stops it."""

    @abc.abstractmethod
    def unread(self, data: bytes) -> None:
        """Put back what was read, for the next `read()`."""

    def interrupt(self, reason: StreamCut) -> None:  # noqa: B027 (most have nothing to interrupt)
        """Make the read that waits for the backend, or the next one, raise `reason`."""

    async def read_all(self, enough: float = math.inf) -> bytes:
        """The rest of the body, or less if that is more than `enough`."""
        pieces, size = [], 0
        while size <= enough and not self.at_end and (piece := await self.read()):
            pieces.append(piece)
            size += len(piece)
        return b"".join(pieces)


class StoredAnswer(Answer):
    """An answer that is already in memory."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status = status
        self.headers = headers
        self.length = len(body)
        self._body = body

    async def read(self) -> bytes:
        body, self._body = self._body, b""
        return body

    @property
    def at_end(self) -> bool:
        return not self._body

    def unread(self, data: bytes) -> None:
        self._body = data

    def expect_end(self) -> None:
        pass

    def close(self) -> None:
        self._body = b""


class LiveAnswer(Answer):
    def __init__(self, response: aiohttp.ClientResponse, idle: float, ledger: Ledger) -> None:
        self.status = response.status
        self.headers = headers.for_client(response.headers)
        encoding = response.headers.get("Content-Encoding", "")
        self._unpack = codings.unpacking(encoding, self._read_as_sent) if encoding else None
        self.length = None if encoding else response.content_length
        self.end_is_marked = "Transfer-Encoding" in response.headers or self.length is not None
        self._response = response
        self._content = response.content
        self._idle = idle
        self._ledger: Ledger | None = ledger
        ledger.open += 1
        self._loop = asyncio.get_running_loop()
        self._waiting_since: float | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._end_expected = False
        self._put_back = b""

    def unread(self, data: bytes) -> None:
        self._put_back = data

    async def read(self) -> bytes:
        if self._put_back:
            data, self._put_back = self._put_back, b""
            return data
        try:
            return await (self._unpack or self._read_as_sent)()
        except codings.BadCoding:
            raise StreamCut("The backend's compressed reply is damaged or cut short.") from None

    async def _read_as_sent(self) -> bytes:
        # One timer, renewed when it fires, costs far less than a timeout around each read.
        self._waiting_since = self._loop.time()
        if self._watchdog is None and not self._content.is_eof():
            self._watchdog = self._loop.call_later(self._idle, self._check_idle)
        try:
            return await self._content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp raises ahead of the bytes that came before the break. They are still owed.
            if arrived := self._content._read_nowait(-1):
                return arrived
            if isinstance(error, TimeoutError):
                message = f"The backend sent nothing for {self._idle:g} s (timeouts.idle)."
                raise StreamCut(message, 504) from None
            raise StreamCut("The backend's reply broke off before its end.") from None
        finally:
            self._waiting_since = None

    def interrupt(self, reason: StreamCut) -> None:
        self._content.set_exception(reason)

    def _check_idle(self) -> None:
        waited = 0 if self._waiting_since is None else self._loop.time() - self._waiting_since
        if waited >= self._idle - 0.001:
            self._content.set_exception(TimeoutError())
        else:
            self._watchdog = self._loop.call_later(self._idle - waited, self._check_idle)

    @property
    def at_end(self) -> bool:
        may_hold_more = self._put_back or self._unpack or self._content.exception()
        return self._content.at_eof() and not may_hold_more

    def expect_end(self) -> None:
        self._end_expected = True

    def close(self) -> None:
        ledger, self._ledger = self._ledger, None
        if ledger is None:
            return
        ledger.open -= 1
        if self.on_close is not None:
            self.on_close()
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._content.is_eof():
            self._response.release()
        elif self._end_expected:
            # If the body's end follows in time, aiohttp keeps the socket for the next request.
            ledger.lingering.add(self._response)
            self._loop.call_later(_WAIT_FOR_END, self._response.close)
        else:
            self._response.close()


class SocketAnswer(StoredAnswer):
    """A WebSocket that the backend has accepted."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, ledger: Ledger) -> None:
        # aiohttp has no public way to the handshake's headers, or to drop the socket at once.
        self._handshake = socket._response
        super().__init__(
            101, headers.without_handshake(headers.for_client(self._handshake.headers)), b""
        )
        self.socket = socket
        self._ledger: Ledger | None = ledger
        ledger.open += 1

    def close(self) -> None:
        if self._ledger is not None:
            self._ledger.open -= 1
            self._ledger = None
            self._handshake.close()
