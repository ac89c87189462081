"""A client for the usual case alone: a POST that is in memory, with no HTTP proxy on the way.

It takes a fraction of the CPU that aiohttp's does.
"""

import asyncio
import functools
import socket
import time
from collections.abc import Callable
from typing import Any

import aiohappyeyeballs
from aiohttp import hdrs
from aiohttp.connector import _SSL_CONTEXT_VERIFIED
from yarl import URL

from tokenweir.backends.client import common
from tokenweir.backends.client.common import Peer
from tokenweir.backends.client.httptools_connection import Connection, HttptoolsResponse
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.net import headers
from tokenweir.net.headers import Headers

_TRUST_ADDRESSES = 10.0


class HttptoolsClient:
    def __init__(self, peer: Peer, config: Config) -> None:
        self._peer = peer
        self._timeouts = config.timeouts
        #: The most recently used is last, and is used next.
        self._free: dict[Connection, None] = {}
        self._open: set[Connection] = set()
        self._addresses: asyncio.Task[Any] | None = None
        self._look_up_after = 0.0
        #: How often the last open connection has ended. A server that is replaced ends them all.
        self.breaks = 0

    async def post(
        self, url: URL, sent: Headers, body: bytes, may_reuse: bool
    ) -> tuple[UpstreamResponse, str]:
        """The answer, and its Content-Encoding."""
        opening, host = _opening(url)
        fields = Headers(((hdrs.HOST, host), (hdrs.CONTENT_LENGTH, str(len(body)))))
        fields.extend(sent)
        head = headers.head(opening, fields)
        is_reused = may_reuse and bool(self._free)
        connection = self._free.popitem()[0] if is_reused else await self._connect(url)
        began = time.monotonic()
        try:
            if not connection.is_lost:
                connection.send(head, body, is_last=not may_reuse and common.is_sent_once(sent))
                await connection.wait(self._timeouts.first_byte)
            while not (connection.status or connection.is_lost):
                await connection.wait(None)
        except BaseException:
            connection.abort()
            raise
        if connection.status:
            encoding = connection.head.get(hdrs.CONTENT_ENCODING, "")
            return HttptoolsResponse(connection, self._timeouts.idle), encoding
        if connection.timed_out:
            raise common.too_slow(self._peer.name, self._timeouts.first_byte)
        if connection.has_heard:
            raise common.no_answer(self._peer.name, "what it sent was not one")
        raise common.hung_up(self._peer.name, began if is_reused else None)

    async def _connect(self, url: URL) -> Connection:
        loop = asyncio.get_running_loop()
        new_connection = functools.partial(Connection, self._free.setdefault, self._forget)
        try:
            async with asyncio.timeout(self._timeouts.connect):
                if self._peer.socket_path:
                    _, connection = await loop.create_unix_connection(
                        new_connection, self._peer.socket_path
                    )
                else:
                    _, connection = await self._connect_by_tcp(new_connection, url)
        except OSError as error:
            self._look_up_after = 0.0
            name, reason = self._peer.name, common.why_no_connection(error)
            raise common.exhaustion(name, error) or common.unreachable(name, reason) from None
        if not connection.is_lost:
            self._open.add(connection)
        return connection

    async def _connect_by_tcp(
        self, new_connection: Callable[[], Connection], url: URL
    ) -> tuple[object, Connection]:
        loop, finding = asyncio.get_running_loop(), self._look_up(url)
        found = finding.result() if finding.done() else await asyncio.shield(finding)
        tls: dict[str, Any] = {}
        if url.scheme == "https":
            tls = {"ssl": self._peer.tls or _SSL_CONTEXT_VERIFIED}
            tls["server_hostname"] = (url.raw_host or "").rstrip(".")
        elif len(found) == 1 and found[0][0] == socket.AF_INET:
            # There is nothing to race. With TLS, uvloop would log an error if this were cancelled.
            return await loop.create_connection(new_connection, *found[0][4])
        connected = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25)
        return await loop.create_connection(new_connection, sock=connected, **tls)

    def _look_up(self, url: URL) -> asyncio.Task[Any]:
        """Once for all the connections of a burst."""
        if self._addresses is None or time.monotonic() > self._look_up_after:
            self._look_up_after = time.monotonic() + _TRUST_ADDRESSES
            host, loop = self._peer.pinned or url.raw_host, asyncio.get_running_loop()
            finding = loop.getaddrinfo(host, url.port, type=socket.SOCK_STREAM)
            self._addresses = asyncio.ensure_future(finding)
        return self._addresses

    def _forget(self, connection: Connection) -> None:
        self._free.pop(connection, None)
        self._open.discard(connection)
        # TLS mostly ends at a gateway, whose connections say nothing of the server behind it.
        self.breaks += not self._open and connection.tls is None

    def close(self) -> None:
        for connection in list(self._open):
            connection.abort()


@functools.lru_cache(maxsize=256)
def _opening(url: URL) -> tuple[str, str]:
    return f"POST {url.raw_path_qs} HTTP/1.1", url.host_port_subcomponent or ""
