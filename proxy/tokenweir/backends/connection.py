"""HTTP to one server."""

import asyncio
import contextvars
import functools
import os
import re
import ssl
import time
import weakref
from typing import Any

import aiohttp
from yarl import URL

from tokenweir import headers
from tokenweir.backends.answer import Answer, Ledger, LiveAnswer, SocketAnswer
from tokenweir.backends.discovery import Pinned
from tokenweir.config import Config
from tokenweir.errors import Failure, Unreachable
from tokenweir.headers import Headers
from tokenweir.upload import Upload

# uvicorn and llama-server close an idle connection after five seconds; we let go of it first.
KEEP_IDLE_CONNECTIONS = 4.0
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)
# A close that crossed our request shows within a round trip. A later one is the request's doing.
_CROSSING_TIME = 1.0
_reused_at = contextvars.ContextVar("reused_at", default=0.0)


class _Pool(aiohttp.TCPConnector):
    """Notes, for the task that asks, when it was given a connection that had served before."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        _reused_at.set(time.monotonic() if connection.protocol in self._used else 0.0)
        self._used.add(connection.protocol)
        return connection


class Connection:
    """A pool of connections to one server."""

    def __init__(
        self,
        name: str,
        config: Config,
        *,
        socket_path: str | None = None,
        tls: ssl.SSLContext | None = None,
        proxy: URL | None = None,
        pinned: str = "",
    ) -> None:
        """`pinned` is an IP address to use in place of the URL's host name."""
        self._name = f"Backend {name}"
        self._timeouts = config.timeouts
        self._max_message = config.max_body
        self._proxy = proxy
        self.answers = Ledger()
        resolver = Pinned(pinned) if pinned else None
        tcp: dict[str, Any] = {"limit": 0, "ssl": tls or True, "resolver": resolver}
        connector: aiohttp.BaseConnector
        if socket_path:
            connector = aiohttp.UnixConnector(socket_path, limit=0)
        else:
            connector = _Pool(keepalive_timeout=KEEP_IDLE_CONNECTIONS, **tcp)
        self._connector = connector
        new_session = functools.partial(
            aiohttp.ClientSession,
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=config.timeouts.connect),
            # A jar would hand one client's cookies to the next.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
            max_line_size=headers.MAX_LINE,
            max_field_size=headers.MAX_LINE,
        )
        self._session = new_session()
        self._socket_session = new_session(middlewares=[_refuse_redirect], connector_owner=False)
        self._unpooled_session = new_session(
            connector=aiohttp.TCPConnector(force_close=True, **tcp)
        )

    async def request(
        self,
        method: str,
        url: URL,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> Answer:
        """`patience` is a shorter limit on the server's silence, once it is connected."""
        timeout = self._session.timeout
        if patience:
            timeout = aiohttp.ClientTimeout(connect=timeout.connect, sock_read=patience)
        sent["Accept-Encoding"] = "identity"
        try:
            async with asyncio.timeout(self._timeouts.first_byte) as waiting:
                if "Upgrade" in sent:
                    return await self._open_socket(url, sent)
                if isinstance(body, Upload):
                    # The wait for an answer starts when the upload has ended.
                    body.on_progress = lambda: waiting.reschedule(
                        asyncio.get_running_loop().time() + self._timeouts.first_byte
                    )
                    if body.length is not None:
                        sent["Content-Length"] = str(body.length)
                response = await self._send(method, url, sent, body, timeout)
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(body, Upload) and body.error:
                raise body.error from None
            raise self._failure(error) from None
        finally:
            if isinstance(body, Upload):
                body.on_progress = None
        if promise := response.headers.get("Keep-Alive"):
            self._heed_keep_alive(promise)
        try:
            return LiveAnswer(response, self._timeouts.idle, self.answers)
        except KeyError:
            response.close()
            message = f"{self._name} used a Content-Encoding that it was not offered."
            raise Failure(message, 502, code="backend_error") from None

    async def _send(
        self,
        method: str,
        url: URL,
        sent: Headers,
        body: bytes | Upload,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        options: dict[str, Any] = {
            "headers": sent,
            "data": _Bytes(body) if body and isinstance(body, bytes) else body or None,
            "allow_redirects": False,
            "proxy": self._proxy,
            "timeout": timeout,
        }
        _reused_at.set(0.0)
        try:
            # An upload can be read only once, so it cannot risk a connection that is closing.
            if isinstance(body, bytes) or not isinstance(self._connector, _Pool):
                return await self._session.request(method, url, **options)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            # llama-server closes a connection after each stream, having promised to keep it.
            if time.monotonic() - _reused_at.get() > _CROSSING_TIME:
                raise
        return await self._unpooled_session.request(method, url, **options)

    def _heed_keep_alive(self, header: str) -> None:
        """Let go of idle connections before the time that the server announces."""
        if seconds := re.search(r"timeout=(\d{1,6})", header):
            # aiohttp has this for a whole pool only, and no public way to change it.
            self._connector._keepalive_timeout = min(KEEP_IDLE_CONNECTIONS, 0.8 * int(seconds[1]))

    async def _open_socket(self, url: URL, sent: Headers) -> Answer:
        offered = ",".join(sent.getall("Sec-WebSocket-Protocol", ())).replace(",", " ").split()
        socket = await self._socket_session.ws_connect(
            url,
            headers=headers.without_handshake(sent),
            protocols=offered,
            autoping=False,
            autoclose=False,
            max_msg_size=self._max_message,
            proxy=self._proxy,
        )
        return SocketAnswer(socket, self.answers)

    def _failure(self, error: Exception) -> Failure:
        """In our own words, since aiohttp's may quote the URL or the headers."""
        if isinstance(error, _NEVER_SENT):
            message = f"{self._name} cannot be reached: {_reason(error)}."
            return Unreachable(message, 502, code="backend_unreachable")
        if isinstance(error, aiohttp.SocketTimeoutError):
            return Failure(f"{self._name} was slow to say what it is.", 504, code="backend_timeout")
        if isinstance(error, TimeoutError):
            waited = f"{self._timeouts.first_byte:g} s (timeouts.first_byte)"
            return Failure(
                f"{self._name} did not answer within {waited}.", 504, code="backend_timeout"
            )
        if isinstance(error, aiohttp.WSServerHandshakeError):
            message = f"{self._name} answered the WebSocket handshake with {error.status}."
            return Failure(message, error.status if 400 <= error.status < 600 else 502)
        message = f"{self._name} gave no HTTP answer ({type(error).__name__})."
        return Failure(message, 502, code="backend_error")

    async def close(self) -> None:
        for response in self.answers.lingering:
            response.close()
        await self._socket_session.close()
        await self._unpooled_session.close()
        await self._session.close()


async def _refuse_redirect(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A WebSocket handshake would follow one, and take our key along."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise aiohttp.WSServerHandshakeError(response.request_info, (), status=response.status)
    return response


class _Bytes(aiohttp.BytesPayload):
    """A body of any size. aiohttp's own warns above 1 MiB."""

    def __init__(self, body: bytes) -> None:
        aiohttp.Payload.__init__(self, body)
        self._size = len(body)


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        problem = getattr(error.certificate_error, "verify_message", "")
        return f"its TLS certificate is not trusted ({problem}); for a private one, set ca_file"
    if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        return "the HTTP proxy that the environment names did not connect to it"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name does not resolve"
    if not isinstance(error, aiohttp.ClientConnectorError):
        return "connecting took too long (timeouts.connect)"
    if isinstance(error.os_error, ssl.SSLError):
        return "the TLS handshake failed"
    return os.strerror(error.errno).lower() if error.errno else "the connection failed"
