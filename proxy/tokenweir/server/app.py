"""One config at work: its plugins and backends, and the requests that began under it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

from aiohttp import web

from tokenweir.apis.endpoints import Target, classify
from tokenweir.backends.engine_metrics import engine_metrics
from tokenweir.backends.reports import health, upstream_metrics
from tokenweir.backends.router import Router
from tokenweir.config.model import Config
from tokenweir.core import caller
from tokenweir.pipeline import origins
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.route_handler import RouteHandler
from tokenweir.pipeline.services import Services
from tokenweir.plugin_host.chain import Chain
from tokenweir.plugin_host.routes import PluginRoutes
from tokenweir.telemetry.metrics import only_of_key
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

HEALTH_PATHS = ("/health", "/v1/health")
_OWN_PATHS = (*HEALTH_PATHS, "/metrics")


class App:
    def __init__(self, config: Config, services: Services | None = None) -> None:
        self.config = config
        self._stack = contextlib.AsyncExitStack()
        if services is None:
            self._stack.push_async_callback((services := Services()).close)
        self.services = services
        self.router = Router(config, services.hub)
        self._stack.push_async_callback(self.router.close)
        self._routes = PluginRoutes(config.timeouts.hook)
        self._under_way: set[RequestHandler | asyncio.Task[object] | None] = set()

    async def start(self) -> None:
        """Enough to take requests, which then wait for `router.preload`."""
        every_plugin = Chain(self.config.plugins)
        for plugin in every_plugin.plugins:
            plugin.caller.store._connect(self.services.hub, self.config.redis)
        await every_plugin.start()
        self._stack.push_async_callback(every_plugin.notify, "on_shutdown")
        await self._routes.register(every_plugin.plugins, _OWN_PATHS)
        # Or the listener, and so every request, would inherit the last plugin as its caller.
        caller.current.set(None)
        for chain in self.config.chains:
            self._stack.push_async_callback(chain.finished)
        await self.router.start()
        await self._stack.enter_async_context(self.services.unseen_output.polling_by(self.router))

    async def close(self) -> None:
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with self._stack:
            await self.start()
            await self.router.preload()
            yield self

    async def finished(self) -> None:
        """Wait for the requests that are under way, however long they take."""
        while self._under_way:
            await asyncio.sleep(0.1)

    def cut_short(self) -> None:
        for each in self._under_way:
            if isinstance(each, RequestHandler):
                each.cut_short()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection: Any = request.protocol
        connection.send_timeout = self.config.timeouts.send  # It may be older than the config.
        target = classify(request.method, request.rel_url.raw_path)
        if request.method == "OPTIONS" and (allowed := origins.preflight(self.config, request)):
            return allowed
        is_ours = target.path in _OWN_PATHS and request.method in ("GET", "HEAD")
        handler: RequestHandler | None
        if is_ours:
            handler = None
        elif self._routes.by_path and (answerer := self._routes.find(request.method, target)):
            handler = RouteHandler(self.config, self.router, self.services, request, target)
            handler.answerer = answerer
        else:
            handler = RequestHandler(self.config, self.router, self.services, request, target)
        self._under_way.add(work := handler or asyncio.current_task())
        try:
            response = await (handler.run() if handler else self._report(request, target))
        finally:
            self._under_way.remove(work)
        if connection.is_last:
            response.force_close()
        return response

    async def _report(self, request: web.BaseRequest, target: Target) -> web.Response:
        sent = {"Content-Type": "application/json"}
        try:
            sent |= origins.admit(self.config, request) or {}
            if target.path == "/metrics":
                status, body = 200, await self._metrics_for(request)
                sent["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
            else:
                status, report = await health(self.router)
                body = jsonio.dumps(report)
        except Reject as refusal:
            status, body = refusal.status, jsonio.dumps(refusal.json)
            sent |= refusal.headers
        return web.Response(body=body, status=status, headers=sent)

    async def _metrics_for(self, request: web.BaseRequest) -> bytes:
        keys, client = self.config.keys, request.headers.copy()
        name = keys.authenticate(client) if keys else None
        if any(pool.holds_key for pool in self.router.pools.values()):
            origins.guard_held_key(self.config, request)
        sees_all = name is None or keys.by_name[name].all_metrics
        theirs = b""
        if sees_all:
            theirs = await engine_metrics(self.router) + await upstream_metrics(self.router, client)
        ours = await self.services.hub.all_metrics() or self.services.metrics.render()
        return ours + theirs if sees_all or name is None else only_of_key(ours, name)
