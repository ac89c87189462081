"""A client's connection that serves plain requests by itself, one at a time.

At the first request that is not plain, aiohttp takes over for the rest of the connection.
"""

import asyncio
import contextlib
import contextvars
import math
from typing import Any, cast

from aiohttp import StreamReader, web

from tokenweir.backends.client.deadline import Deadline
from tokenweir.config.model import Config
from tokenweir.net.direct_response import DirectResponse
from tokenweir.pipeline.client_connection import Connection, Handler, HttpServer
from tokenweir.server.plain_request import LARGEST_BODY, Arrived, HeadReader

# How long the rest of a body is awaited after its reply. A close before that could lose the reply.
_LINGER = 10.0


class PlainConnection(Connection):
    handler: Handler
    is_plain = True
    #: The task of the request that is being served, or that aiohttp last served.
    serving: asyncio.Task[Any] | None = None
    #: The body that is arriving, and how much of it is still to come.
    _arriving: StreamReader | None = None
    _missing = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp's part, a task and a timer, waits until it has a request to serve."""
        self.transport = cast(asyncio.Transport, transport)
        self._manager.connection_made(self, self.transport)  # type: ignore[union-attr]
        self._event_loop = asyncio.get_running_loop()
        self.idle = Deadline(self._event_loop, self.force_close)
        self.idle.set(self.keepalive_timeout)
        # A request that follows at once is begun by the last one's task, and must inherit nothing.
        self._context = contextvars.copy_context()
        self._heads = HeadReader(self)
        #: What the client has sent of further requests, while one is being served.
        self._early = bytearray()
        if not self.is_plain:
            self._hand_over(transport)

    def _hand_over(self, transport: asyncio.BaseTransport) -> None:
        self.is_plain = False
        self._context.copy().run(super().connection_made, transport)
        self.keep_alive(True)  # Stops aiohttp's timer, since `idle` is running.

    def connection_lost(self, error: BaseException | None) -> None:
        super().connection_lost(error)
        self.idle.close()
        del self._heads  # It refers back to this, as does a body that is still arriving.
        self._arriving = None
        if self.is_plain and self.serving is not None:
            self.serving.cancel()

    def data_received(self, data: bytes) -> None:
        if not self.is_plain:
            return super().data_received(data)
        if not data or self.transport is None:
            return None
        start = 0
        if self.serving is None:
            if self.is_last:
                return None
            if (found := self._heads.read(data)) is None:
                self._hand_over(self.transport)
                return super().data_received(data)
            request, start = found
            length, self.idle.at = request.content_length, math.inf
            if len(data) - start >= length:
                request.content = Arrived(data[start : (start := start + length)])
            else:
                request.content = StreamReader(self, LARGEST_BODY, loop=self._event_loop)
                self._arriving, self._missing = request.content, length
            self.serving = self._event_loop.create_task(
                self._serve(request), context=self._context.copy()
            )
        if self._arriving is not None:
            self._arriving.feed_data(piece := data[start : start + self._missing])
            self._missing -= len(piece)
            start += len(piece)
            if not self._missing:
                self._arriving.feed_eof()
                self._arriving = None
        if start < len(data):
            self._early += data[start:]
            if len(self._early) > LARGEST_BODY:
                self.transport.pause_reading()
        return None

    async def _serve(self, request: Any) -> None:
        is_kept = False
        try:
            try:
                response: Any = await self.handler(request)
            except Exception as error:
                response = self.handle_error(request, 500, error)
            if type(response) is not DirectResponse:
                await response.prepare(request)
                await response.write_eof()
            if self._arriving is not None:
                await asyncio.wait_for(self._arriving.wait_eof(), _LINGER)
            is_kept = bool(response.keep_alive) and self.transport is not None
        except (ConnectionError, TimeoutError):
            pass
        except Exception:
            self.log_exception("Unhandled exception")
        finally:
            self.serving = None
            if self.is_last or not is_kept:
                self.force_close()
        self.idle.set(self.keepalive_timeout)
        if self._early and self.transport is not None:
            early, self._early = bytes(self._early), bytearray()
            self.transport.resume_reading()
            self.data_received(early)

    async def shutdown(self, timeout: float | None = 15.0) -> None:
        """Let the present request end first, since aiohttp's shutdown stops reading its body."""
        self.is_last = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if self.serving is not None:
                    await asyncio.wait([self.serving])
                self.close()
                await super().shutdown(None)
        if self.serving is not None:
            self.serving.cancel()
        self.force_close()


class PlainServer(HttpServer):
    connection_class = PlainConnection

    def __init__(self, handler: Handler, config: Config) -> None:
        super().__init__(self._take_over, config)
        self._handler = handler

    def __call__(self) -> Connection:
        connection: Any = super().__call__()
        connection.handler = self._handler
        return connection  # type: ignore[no-any-return]

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        """A connection stays listed until its request has ended, so that a shutdown waits."""
        if handler.serving is None or handler.serving.done():
            handler.serving = None
            super().connection_lost(handler, exc)
        else:
            handler.serving.add_done_callback(lambda _: self.connection_lost(handler, exc))

    async def _take_over(self, request: web.BaseRequest) -> web.StreamResponse:
        """Once aiohttp has a request, it also times the waits for further ones."""
        connection: Any = request.protocol
        connection.idle.close()
        connection.serving = asyncio.current_task()
        return await self._handler(request)
