"""One process's HTTP server: start it, swap its config, and stop it in good order."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from tokenweir import listener
from tokenweir.client_connection import http_server
from tokenweir.config import Config
from tokenweir.proxy import Proxy
from tokenweir.services import Services

# After the grace period, for error events to leave.
_LAST_WORDS = 0.5


class Server:
    def __init__(self, config: Config, sockets: list[socket.socket], services: Services) -> None:
        self.url = listener.url_of(config.listen, sockets)
        self.services = services
        self.proxy = Proxy(config, services)
        self._sockets = sockets
        self._port = sockets[0].getsockname()[1]
        self._tls = config.listen.tls()
        self._http = http_server(lambda request: self.proxy.handle(request), config)
        self._listeners: list[asyncio.AbstractServer] = []
        self._prepared: Proxy | None = None
        #: Earlier configs, each with the task that closes it after its last request.
        self._retiring: dict[Proxy, asyncio.Task[None]] = {}
        services.metrics.replicas = lambda: self.proxy.router.standings()

    async def start(self) -> None:
        self.proxy.router.refuse_loops(self._port)
        await self.proxy.start()
        for each in self._sockets:
            self._listeners.append(
                await asyncio.get_running_loop().create_server(
                    self._http, sock=each.dup(), ssl=self._tls, backlog=listener.BACKLOG
                )
            )
            each.close()
        await self.proxy.router.preload()

    async def prepare(self, config: Config) -> None:
        """Get another config ready beside the running one, or raise and leave no trace."""
        proxy = Proxy(config, self.services)
        try:
            proxy.router.refuse_loops(self._port)
            await proxy.start()
            await proxy.router.preload()
        except BaseException:
            await proxy.close()
            raise
        self._prepared = proxy

    async def settle(self, is_accepted: bool) -> None:
        """Switch to the prepared config, or drop it. Requests stay with the one they began on."""
        retired, self._prepared = self._prepared, None
        if retired is None:
            return
        if is_accepted:
            retired, self.proxy = self.proxy, retired
            if self._tls is not None:
                self.proxy.config.listen.tls(self._tls)
        self._retiring[retired] = asyncio.create_task(self._retire(retired))

    async def _retire(self, proxy: Proxy) -> None:
        await proxy.finished()
        await proxy.close()
        del self._retiring[proxy]

    async def stop(self) -> None:
        """Running requests get the grace period. A cancellation ends that early."""
        for accepting in self._listeners:
            accepting.close()
        for unused in self._sockets:
            unused.close()
        grace = self.proxy.config.timeouts.shutdown
        timer = asyncio.get_running_loop().call_later(grace, self._cut_short)
        try:
            # Let the requests that have just arrived begin.
            await asyncio.sleep(0)
            self._http.pre_shutdown()
            # aiohttp waits this long twice before it cancels a handler.
            await self._http.shutdown((grace + _LAST_WORDS) / 2)
            await self.settle(False)
            await asyncio.gather(*self._retiring.values())
        finally:
            timer.cancel()
            self._cut_short()
            for proxy in (self.proxy, *self._retiring):
                await proxy.close()
            await self.services.close()

    def _cut_short(self) -> None:
        for proxy in (self.proxy, *self._retiring):
            proxy.cut_short()


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[Server]:
    """One process that is listening, with its preloaded models loaded."""
    # First, so that a port in use is reported before minutes of downloading.
    server = Server(config, listener.bind(config.listen), Services())
    try:
        await server.start()
        yield server
    finally:
        await server.stop()
