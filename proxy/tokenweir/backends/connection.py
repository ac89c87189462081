"""HTTP to a backend, and its answer as the rest of the proxy sees it."""

import abc
import asyncio
import os
import ssl
import weakref

import aiohttp
from yarl import URL

from tokenweir import headers
from tokenweir.config import Timeouts
from tokenweir.errors import Failure, StreamCut, Unreachable
from tokenweir.headers import Headers

# uvicorn and llama-server close an idle connection after five seconds; we let go of it first.
_KEEP_IDLE_CONNECTIONS = 4.0
_WAIT_FOR_END = 1.0


class Answer(abc.ABC):
    """A status, headers, and a body to read."""

    status: int
    #: Those that the client should get.
    headers: Headers
    #: The size of the body, if it is known.
    length: int | None

    @abc.abstractmethod
    async def read(self) -> bytes:
        """The bytes that have arrived; b"" at the end. Raises StreamCut if the body breaks off."""

    @property
    @abc.abstractmethod
    def at_end(self) -> bool:
        """Whether the whole body has been read."""

    @abc.abstractmethod
    def expect_end(self) -> None:
        """Nothing more of interest will come, so `close()` need not interrupt the backend."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the backend. If it is still working on the answer, that stops it."""

    async def read_all(self) -> bytes:
        pieces = []
        while not self.at_end and (piece := await self.read()):
            pieces.append(piece)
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

    def expect_end(self) -> None:
        pass

    def close(self) -> None:
        self._body = b""


class _LiveAnswer(Answer):
    def __init__(
        self, response: aiohttp.ClientResponse, idle: float, connection: "Connection"
    ) -> None:
        self.status = response.status
        self.headers = headers.for_client(response.headers)
        self.length = None if "Content-Encoding" in response.headers else response.content_length
        self._response = response
        self._content = response.content
        self._idle = idle
        self._connection: Connection | None = connection
        self._loop = asyncio.get_running_loop()
        self._waiting_since: float | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._end_expected = False

    async def read(self) -> bytes:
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

    def _check_idle(self) -> None:
        waited = 0 if self._waiting_since is None else self._loop.time() - self._waiting_since
        if waited >= self._idle - 0.001:
            self._content.set_exception(TimeoutError())
        else:
            self._watchdog = self._loop.call_later(self._idle - waited, self._check_idle)

    @property
    def at_end(self) -> bool:
        return self._content.at_eof() and self._content.exception() is None

    def expect_end(self) -> None:
        self._end_expected = True

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        connection.open_answers -= 1
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._content.is_eof():
            self._response.release()
        elif self._end_expected:
            connection.close_later(self._response)
        else:
            self._response.close()


class Connection:
    """A pool of connections to one server."""

    def __init__(self, name: str, timeouts: Timeouts, socket_path: str | None = None) -> None:
        self._name = name
        self._timeouts = timeouts
        #: Answers that are still being read.
        self.open_answers = 0
        self._lingering: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()
        connector: aiohttp.BaseConnector
        if socket_path:
            connector = aiohttp.UnixConnector(socket_path, limit=0)
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_IDLE_CONNECTIONS)
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=timeouts.connect),
            # A jar would hand one client's cookies to the next.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
            max_line_size=64 * 1024,
            max_field_size=64 * 1024,
        )

    async def request(self, method: str, url: URL, sent: Headers, body: bytes = b"") -> Answer:
        sent["Accept-Encoding"] = "identity"
        name = f"Backend {self._name}"
        try:
            async with asyncio.timeout(self._timeouts.first_byte):
                response = await self._session.request(
                    method, url, headers=sent, data=_payload(body), allow_redirects=False
                )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            message = f"{name} cannot be reached: {_reason(error)}."
            raise Unreachable(message, 502, code="backend_unreachable") from None
        except TimeoutError:
            waited = f"{self._timeouts.first_byte:g} s (timeouts.first_byte)"
            message = f"{name} did not answer within {waited}."
            raise Failure(message, 504, code="backend_timeout") from None
        except aiohttp.ClientError as error:
            # Not the error's text, which may quote the URL or headers.
            message = f"{name} gave no HTTP answer ({type(error).__name__})."
            raise Failure(message, 502, code="backend_error") from None
        if response.headers.get("Content-Encoding", "").lower() not in headers.UNPACKED_ENCODINGS:
            response.close()
            message = f"{name} used a Content-Encoding that it was not offered."
            raise Failure(message, 502, code="backend_error")
        self.open_answers += 1
        return _LiveAnswer(response, self._timeouts.idle, self)

    def close_later(self, response: aiohttp.ClientResponse) -> None:
        """If the body's end follows in time, aiohttp keeps the socket for the next request."""
        self._lingering.add(response)
        asyncio.get_running_loop().call_later(_WAIT_FOR_END, response.close)

    async def close(self) -> None:
        for response in self._lingering:
            response.close()
        await self._session.close()


class _Bytes(aiohttp.BytesPayload):
    """A body of any size. aiohttp's own warns above 1 MiB."""

    def __init__(self, body: bytes) -> None:
        aiohttp.Payload.__init__(self, body)
        self._size = len(body)


def _payload(body: bytes) -> aiohttp.Payload | None:
    return _Bytes(body) if body else None


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name does not resolve"
    if not isinstance(error, aiohttp.ClientConnectorError):
        return "connecting took too long (timeouts.connect)"
    if isinstance(error.os_error, ssl.SSLError):
        return "the TLS handshake failed"
    return os.strerror(error.errno).lower() if error.errno else "the connection failed"
