"""aiohttp's client, for every kind of request and every way to a server."""

import asyncio
import contextvars
import functools
import time
import weakref
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from tokenweir.backends.client import common
from tokenweir.backends.client.aiohttp_response import AiohttpResponse, Lingering, UpstreamWebSocket
from tokenweir.backends.client.common import KEEP_IDLE_CONNECTIONS, Peer
from tokenweir.backends.client.dns import Pinned
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.client.tls import left_unread, may_be_unsent
from tokenweir.config.model import Config
from tokenweir.net import headers, websocket
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.util.errors import Failure

_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)
_HUNG_UP = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError)
_reused_at = contextvars.ContextVar[float | None]("reused_at", default=None)


class _Protocol(ResponseHandler):
    _tls = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._tls = transport.get_extra_info("ssl_object")

    def connection_lost(self, error: BaseException | None) -> None:
        if self._tls and self.transport and (rest := left_unread(self._tls)):
            self.data_received(rest)
        super().connection_lost(error)


class _Pool(aiohttp.TCPConnector):
    """Notes, for the task that asks, when it was given a connection that had served before."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        # What a server said while nothing was asked must not pass for the next answer.
        while (
            (protocol := connection.protocol) is not None  # An empty one is false.
            and protocol in self._used
            and protocol.should_close
        ):
            connection.close()
            connection = await super().connect(*arguments, **options)
        _reused_at.set(time.monotonic() if connection.protocol in self._used else None)
        self._used.add(connection.protocol)
        return connection


class AiohttpClient:
    def __init__(self, peer: Peer, config: Config) -> None:
        self._peer = peer
        self._timeouts = config.timeouts
        self._lingering = Lingering()
        resolver = Pinned(peer.pinned) if peer.pinned else None
        tcp: dict[str, Any] = {"limit": 0, "ssl": peer.tls or True, "resolver": resolver}
        connector: aiohttp.BaseConnector
        unpooled: aiohttp.BaseConnector
        if peer.socket_path:
            connector = aiohttp.UnixConnector(peer.socket_path, limit=0)
            unpooled = aiohttp.UnixConnector(peer.socket_path, limit=0, force_close=True)
        else:
            connector = _Pool(keepalive_timeout=KEEP_IDLE_CONNECTIONS, **tcp)
            unpooled = aiohttp.TCPConnector(force_close=True, **tcp)
            protocol: Any = functools.partial(_Protocol, loop=asyncio.get_running_loop())
            connector._factory = unpooled._factory = protocol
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
        self._unpooled_session = new_session(connector=unpooled)
        # aiohttp would silently repeat a PUT or a DELETE, however long the server had worked on it.
        # It has no public way to turn that off.
        self._session._retry_connection = self._unpooled_session._retry_connection = False

    async def request(
        self,
        method: str,
        url: URL,
        sent: Headers,
        body: bytes | Upload,
        may_reuse: bool,
        patience: float | None,
    ) -> tuple[UpstreamResponse, str]:
        """The answer, and its Content-Encoding."""
        timeout = self._session.timeout
        if patience:
            timeout = aiohttp.ClientTimeout(connect=timeout.connect, sock_read=patience)
        try:
            async with asyncio.timeout(self._timeouts.first_byte) as waiting:
                _reused_at.set(None)
                if "Upgrade" in sent:
                    websocket.ask_to_upgrade(sent)
                if isinstance(body, Upload):
                    # The wait for an answer starts when the upload has ended.
                    body.on_progress = lambda: waiting.reschedule(
                        asyncio.get_running_loop().time() + self._timeouts.first_byte
                    )
                    if body.length is not None:
                        sent["Content-Length"] = str(body.length)
                response = await (self._session if may_reuse else self._unpooled_session).request(
                    method,
                    url,
                    headers=sent,
                    data=_Bytes(body) if body and isinstance(body, bytes) else body or None,
                    allow_redirects=False,
                    proxy=self._peer.proxy,
                    timeout=timeout,
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(body, Upload) and body.error:
                raise body.error from None
            raise self._failure(error) from None
        finally:
            if isinstance(body, Upload):
                body.on_progress = None
        if "Upgrade" in sent:
            return self._as_socket(response), ""
        size = len(body) if isinstance(body, bytes) else 0
        if url.scheme == "https" and may_be_unsent(size, response.status):
            assert response._protocol is not None
            response._protocol.force_close()
        if promise := response.headers.get("Keep-Alive"):
            # aiohttp has this for a whole pool only, and no public way to change it.
            self._connector._keepalive_timeout = common.seconds_to_keep(promise)
        answer = AiohttpResponse(response, self._timeouts.idle, self._lingering)
        return answer, response.headers.get("Content-Encoding", "")

    def _as_socket(self, response: aiohttp.ClientResponse) -> UpstreamResponse:
        protocol = response.connection and response.connection.protocol
        if response.status == 101 and protocol is not None and protocol.upgraded:
            return UpstreamWebSocket(response, self._timeouts.idle)
        response.close()
        message = f"{self._peer.name} answered the WebSocket handshake with {response.status}."
        raise Failure(message, response.status if 400 <= response.status < 600 else 502)

    def _failure(self, error: Exception) -> Exception:
        """In our own words, since aiohttp's may quote the URL or the headers."""
        name = self._peer.name
        if isinstance(error, aiohttp.ClientConnectorError) and (
            exhausted := common.exhaustion(name, error.os_error)
        ):
            return exhausted
        if isinstance(error, _NEVER_SENT):
            return common.unreachable(name, _reason(error))
        if isinstance(error, aiohttp.SocketTimeoutError):
            return common.slow_probe(name)
        if isinstance(error, TimeoutError):
            return common.too_slow(name, self._timeouts.first_byte)
        if isinstance(error, _HUNG_UP):
            return common.hung_up(name, _reused_at.get())
        return common.no_answer(name, type(error).__name__)

    async def close(self) -> None:
        for response in self._lingering:
            response.close()
        await self._unpooled_session.close()
        await self._session.close()


class _Bytes(aiohttp.BytesPayload):
    """A body of any size. aiohttp's own warns above 1 MiB."""

    def __init__(self, body: bytes) -> None:
        aiohttp.Payload.__init__(self, body)
        self._size = len(body)


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        return "the HTTP proxy that the environment names did not connect to it"
    if not isinstance(error, aiohttp.ClientConnectorError):
        return common.why_no_connection(TimeoutError())
    return common.why_no_connection(error.os_error)
