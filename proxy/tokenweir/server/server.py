"""One process's HTTP server: start it, swap its config, and stop it in good order."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable

from aiohttp import web

from tokenweir.config.keys import Key
from tokenweir.config.model import Config
from tokenweir.pipeline.services import Services
from tokenweir.process import tuning
from tokenweir.process.watchdog import watchdog
from tokenweir.server import listener
from tokenweir.server.app import HEALTH_PATHS, App
from tokenweir.server.plain_connection import PlainServer
from tokenweir.util.errors import Reject, StartupError

log = logging.getLogger("tokenweir")
# After the grace period, for error events to leave.
_LAST_WORDS = 0.5
# How long the `on_shutdown` hooks of a replaced config may block the event loop.
_CLOSE_PATIENCE = 10.0
_PRELOAD_PATIENCE = 3600.0


class Server:
    def __init__(self, config: Config, sockets: list[socket.socket], services: Services) -> None:
        self.url = listener.url_of(config.listen, sockets)
        self.services = services
        self.app = App(config, services)
        self._sockets = sockets
        self._port = sockets[0].getsockname()[1]
        self._tls = config.listen.tls()
        self._http = PlainServer(self._handle, config)
        self._listeners: list[asyncio.AbstractServer] = []
        self._prepared: App | None = None
        #: Earlier configs, each with the task that closes it after its last request.
        self._retiring: dict[App, asyncio.Task[None]] = {}
        services.metrics.replicas = lambda: self.app.router.replica_states()

    async def start(self) -> None:
        self.app.router.refuse_loops(self._port)
        await self.app.start()
        for each in self._sockets:
            # Each connection inherits these. A token must not wait for the last one's ACK.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._listeners.append(
                await asyncio.get_running_loop().create_server(
                    self._http, sock=each.dup(), ssl=self._tls, backlog=listener.BACKLOG
                )
            )
            each.close()
        await self.app.router.preload()

    def _handle(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        """A key that a reload revokes, adds or changes does not wait for its models to load."""
        old, new = self.app, self._prepared
        if new is None or not new.config.keys or request.path in HEALTH_PATHS:
            return old.handle(request)
        is_unchanged = old.config.keys and _key_of(request, old) == _key_of(request, new)
        return (old if is_unchanged else new).handle(request)

    async def prepare(self, config: Config) -> None:
        """Get another config ready beside the running one. `settle` or `prepare` comes next."""
        app = App(config, self.services)
        # In a task of its own, which can be left behind if a plugin ignores its cancellation.
        starting = asyncio.create_task(self._start_beside(app))
        try:
            await asyncio.wait([starting], timeout=watchdog.patience)
            if not starting.done():
                raise StartupError(f"the plugins did not start within {watchdog.patience:.0f} s")
            starting.result()
        except BaseException:
            starting.cancel()
            starting.add_done_callback(lambda _: self._retire(app))
            raise
        # Only now, so that a model which a superseded reload was loading goes on loading.
        self.settle(is_accepted=False)
        self._prepared = app
        try:
            await asyncio.wait_for(app.router.preload(), _PRELOAD_PATIENCE)
        except TimeoutError:
            raise StartupError(f"the models did not load within {_PRELOAD_PATIENCE:g} s") from None

    async def _start_beside(self, app: App) -> None:
        app.router.refuse_loops(self._port)
        with watchdog.interruptible():
            await app.start()

    def settle(self, is_accepted: bool) -> None:
        """Switch to the prepared config, or drop it. Requests stay with the one they began on."""
        retired, self._prepared = self._prepared, None
        if retired is None:
            return
        if is_accepted:
            retired, self.app = self.app, retired
            self._http.timeouts = self.app.config.timeouts
        self._retire(retired)
        if is_accepted and self._tls is not None:
            self.app.config.listen.tls(self._tls)

    def _retire(self, app: App) -> None:
        self._retiring[app] = asyncio.create_task(self._close_when_finished(app))

    async def _close_when_finished(self, app: App) -> None:
        await app.finished()
        try:
            with watchdog.interruptible(_CLOSE_PATIENCE, is_dispensable=False):
                await app.close()
        except StartupError as error:
            log.error("A replaced config did not shut down: %s", error)
        finally:
            del self._retiring[app]
            # Later, since this task still refers to the plugins.
            asyncio.get_running_loop().call_later(0.1, tuning.free_old_plugins)

    async def stop(self) -> None:
        """Running requests get the grace period. A cancellation ends that early."""
        for accepting in self._listeners:
            accepting.close()
        for unused in self._sockets:
            unused.close()
        self.settle(is_accepted=False)
        grace = self.app.config.timeouts.shutdown
        timer = asyncio.get_running_loop().call_later(grace, self._cut_short)
        try:
            # Let the requests that have just arrived begin.
            await asyncio.sleep(0)
            await self._http.shutdown(grace + _LAST_WORDS)
            await asyncio.gather(*self._retiring.values(), return_exceptions=True)
        finally:
            timer.cancel()
            self._cut_short()
            for app in (self.app, *self._retiring):
                await app.close()
            await self.services.close()

    def _cut_short(self) -> None:
        for app in (self.app, *self._retiring):
            app.cut_short()


def _key_of(request: web.BaseRequest, app: App) -> Key | None:
    keys = app.config.keys
    try:
        return keys.by_name[keys.authenticate(request.headers.copy())]
    except Reject:
        return None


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
