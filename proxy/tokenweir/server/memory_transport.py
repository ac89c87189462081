"""An HTTP connection to the proxy that exists only in memory."""

import asyncio
import http.client
import io
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from tokenweir.net.headers import Headers


class MemoryTransport(asyncio.Transport):
    """The proxy's end of one connection, which carries one request."""

    def __init__(self, server: web.Server) -> None:
        super().__init__({"peername": ("127.0.0.1", 0), "sockname": ("127.0.0.1", 0)})
        self._protocol = server()
        self._written = io.BytesIO()
        self._is_closing = False
        self._closed = asyncio.Event()

    async def exchange(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        sent = Headers({"Host": "localhost", "Connection": "close"})
        if body:
            sent.update({"Content-Type": "application/json", "Content-Length": str(len(body))})
        sent.update(headers)
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in sent.items())]
        self._protocol.connection_made(self)
        self._protocol.data_received("\r\n".join([*lines, "", ""]).encode() + body)
        try:
            await self._closed.wait()
        finally:
            self.close()

    def received(self, method: str) -> tuple[int | None, Headers, bytes]:
        """The status, headers and body, as far as they got."""
        if not self._written.tell():
            return None, Headers(), b""
        response = http.client.HTTPResponse(self, method=method)  # type: ignore[arg-type]
        response.begin()
        try:
            body = response.read()
        except http.client.IncompleteRead as cut:
            body = cut.partial
        return response.status, Headers(response.getheaders()), body

    def makefile(self, mode: str) -> io.BytesIO:
        """All that `http.client` asks of a socket."""
        return io.BytesIO(self._written.getvalue())

    def write(self, data: Any) -> None:
        if not self._is_closing:
            self._written.write(data)

    def get_write_buffer_size(self) -> int:
        return 0

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._report_closed)

    def abort(self) -> None:
        self.close()

    def pause_reading(self) -> None:
        """The whole request has been handed over already."""

    def resume_reading(self) -> None:
        """As `pause_reading`."""

    def _report_closed(self) -> None:
        self._protocol.connection_lost(None)
        self._closed.set()
