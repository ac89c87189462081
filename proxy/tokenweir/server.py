"""The listener: start everything, hand each request on, and stop in good order."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tokenweir import headers, jsonio
from tokenweir.backends.catalog import health, upstream_metrics
from tokenweir.backends.routing import Router
from tokenweir.chain import Chain
from tokenweir.config import Config, Listen
from tokenweir.endpoints import classify
from tokenweir.errors import StartupError
from tokenweir.metrics import Metrics
from tokenweir.passage import Passage
from tokenweir.report import describe_running

_BACKLOG = 4096


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with the line that it stopped at, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("tokenweir.http")
_http_log.addFilter(_is_our_fault)


class Proxy:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.router = Router(config)
        self.metrics = Metrics()
        self.url = ""

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        target = classify(request.method, request.rel_url.raw_path)
        if target.passthrough and request.method in ("GET", "HEAD"):
            if target.path in ("/health", "/v1/health"):
                status, report = await health(self.router)
                body = jsonio.dumps(report)
                return web.Response(body=body, status=status, content_type="application/json")
            if target.path == "/metrics":
                theirs = await upstream_metrics(self.router, request.headers.copy())
                plain_text = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
                return web.Response(body=self.metrics.render() + theirs, headers=plain_text)
        return await Passage(self.config, self.router, self.metrics, request, target).run()


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[Proxy]:
    """A proxy that is listening, with its embedded models loaded."""
    async with contextlib.AsyncExitStack() as stack:
        # First, so that a port in use is reported before minutes of downloading.
        sockets = [stack.enter_context(listener) for listener in _bind(config.listen)]
        proxy = Proxy(config)
        stack.push_async_callback(proxy.router.close)
        host, port = config.listen.host, sockets[0].getsockname()[1]
        proxy.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        proxy.router.refuse_loops(port)

        every_plugin = Chain(config.plugins)
        await every_plugin.start()
        stack.push_async_callback(every_plugin.notify, "on_shutdown")
        for chain in config.chains:
            stack.push_async_callback(chain.finished)

        server = web.Server(
            proxy.handle,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            logger=_http_log,
            # This also ends a connection whose headers never finish.
            keepalive_timeout=config.timeouts.request,
            max_line_size=headers.MAX_LINE,
            max_field_size=headers.MAX_LINE,
        )
        # aiohttp waits this long twice before it cancels a handler.
        runner = web.ServerRunner(server, shutdown_timeout=config.timeouts.shutdown / 2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        for listener in sockets:
            await web.SockSite(runner, listener.dup(), backlog=_BACKLOG).start()
            listener.close()
        await proxy.router.start()
        yield proxy


async def serve(config: Config) -> None:
    """Serve until SIGINT or SIGTERM. A second signal does not wait for running requests."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    if os.name == "posix":
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        async with running(config) as proxy:
            # What start-up made lives for good, so spare the collector from walking it.
            gc.freeze()
            gc.set_threshold(20_000)
            print(describe_running(config, proxy.router, proxy.url), flush=True)
            await loop.create_future()


def _bind(listen: Listen) -> list[socket.socket]:
    """One socket for each address of the host, as `localhost` may have two."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys((family, str(address[0])) for family, *_, address in found)
        for family, host in sorted(addresses):
            port = sockets[0].getsockname()[1] if sockets else listen.port
            try:
                sockets.append(socket.create_server((host, port), family=family))
            except OSError as error:
                # IPv6 may be switched off though the name has such an address.
                if not sockets or error.errno == errno.EADDRINUSE:
                    raise
    except OSError as error:
        for opened in sockets:
            opened.close()
        if error.errno == errno.EADDRINUSE:
            problem = "the port is in use; stop what is using it, or choose another with --port"
        else:
            problem = error.strerror or str(error)
        raise StartupError(f"cannot listen on {listen.host}:{listen.port}: {problem}") from None
    return sockets
