"""A whole proxy in memory, between a test and a scripted backend."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from aiohttp import web

from tokenweir.apis.endpoints import Endpoint
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.mock import MockReplica
from tokenweir.config.load import config_from
from tokenweir.config.model import Config
from tokenweir.config.plugins import DEFAULTS, plugin_in
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.pipeline.client_connection import http_server
from tokenweir.pipeline.observer import Observer
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.plugin_host.chain import Chain, Plugin
from tokenweir.server.app import App
from tokenweir.server.memory_transport import MemoryTransport
from tokenweir.testing import builders
from tokenweir.testing.result import Asked, Result
from tokenweir.testing.script import Script, play

T = TypeVar("T")
Apis = Sequence[Endpoint] | None
#: A script for each further request in turn, or for each model that they name.
AskedScripts = Sequence[Script] | Mapping[str, Script]
_PATIENCE = 30.0
# Short enough to wait for in a test of STALL.
_IDLE = 1.0
# Each further request has a task of its own.
_further: ContextVar[tuple[int, Asked, str] | None] = ContextVar("further", default=None)


class Rig:
    """Use it in a `with`. Plugins start on the way in, and keep their state between requests.

    `plugins` is one plugin or a list: instances, classes, modules, or entries as in YAML.
    `apis` is what the backend speaks, if not all. Further keywords are keys of the config.
    """

    def __init__(self, plugins: object = (), *, apis: Apis = None, **config: Any) -> None:
        if apis is not None:
            if "backends" in config:
                raise ValueError("with `backends`, give `apis` to each of those instead")
            config["backends"] = {builders.MODEL: {"mock": True, "apis": list(apis)}}
        self._finished: list[Exchange] = []
        self._asked: list[Asked] = []
        entries = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
        self._config = _config_with(entries, config)
        self._handlers: list[asyncio.Task[Any] | None] = []

    def __enter__(self) -> Self:
        # With a factory, the runner leaves the thread's own event loop alone.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._stack = contextlib.AsyncExitStack()
        try:
            self._wait_for(self._start())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._wait_for(self._stack.aclose())
        finally:
            _outside_a_loop(self._runner.close)

    def send(
        self,
        request: str | Mapping[str, Any] = "Hello",
        *,
        backend: Script | None = None,
        asked: AskedScripts | None = None,
        endpoint: Endpoint = "chat",
        headers: Mapping[str, str] | None = None,
        path: str | None = None,
        **fields: Any,
    ) -> Result:
        """POST a prompt, or a whole body. Further keywords, such as `stream`, are added to it."""
        if not path and endpoint not in builders.PATHS:
            raise ValueError(f"endpoint is one of {', '.join(builders.PATHS)}; else give a path")
        body = builders.request(request, endpoint) if isinstance(request, str) else request
        data = json.dumps({**body, **fields}).encode()
        if isinstance(asked, str | Reply):
            raise TypeError("`asked` is a list of scripts, or a dict of them by model")
        path = path or builders.PATHS[endpoint]
        return self._wait_for(self._exchange("POST", path, headers or {}, data, backend, asked))

    def get(
        self, path: str, *, backend: Script | None = None, headers: Mapping[str, str] | None = None
    ) -> Result:
        return self._wait_for(self._exchange("GET", path, headers or {}, b"", backend))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        if not hasattr(self, "_runner"):
            work.close()
            raise RuntimeError("write `with Rig(...) as rig:`, so that the plugins get started")
        return _outside_a_loop(lambda: self._runner.run(work))

    async def _start(self) -> None:
        self._app = await self._stack.enter_async_context(App(self._config).running())
        self._app.services.new_observer = lambda _, __, exchange: _Keeper(
            exchange, self._finished, self._asked
        )
        self._server = http_server(self._handle, self._config)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._handlers.append(asyncio.current_task())
        return await self._app.handle(request)

    async def _exchange(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        script: Script | None,
        asked: AskedScripts | None = None,
    ) -> Result:
        transport = MemoryTransport(self._server)
        backend = _Backend(script, asked, transport.close, self._config.timeouts.idle)
        for pool in self._app.router.pools.values():
            for replica in pool.replicas:
                if isinstance(replica, MockReplica):
                    backend.stand_in_for(replica)
        self._finished.clear()
        self._asked.clear()
        try:
            async with asyncio.timeout(_PATIENCE):
                await transport.exchange(method, path, headers, body)
                if handlers := list(filter(None, self._handlers)):
                    await asyncio.wait(handlers)
                for chain in self._config.chains:
                    await chain.finished()
        except TimeoutError:
            raise TimeoutError(f"the request had not ended after {_PATIENCE:g} s") from None
        finally:
            self._handlers.clear()
        if backend.mistake:
            raise backend.mistake
        sent = backend.request
        exchange = self._finished[-1] if self._finished else None
        return Result(
            *transport.received(method),
            exchange,
            sent.body if sent else None,
            sent.headers if sent else None,
            sent.path if sent else None,
            self._asked.copy(),
        )


def run(
    plugins: object,
    request: str | Mapping[str, Any] = "Hello",
    *,
    apis: Apis = None,
    **options: Any,
) -> Result:
    """Start `plugins`, send one request as `Rig.send` does, and stop them."""
    with Rig(plugins, apis=apis) as rig:
        return rig.send(request, **options)


@dataclasses.dataclass
class _Backend:
    script: Script | None
    asked: AskedScripts | None
    hang_up: Callable[[], None]
    idle: float
    request: Exchange | None = None
    #: A fault of the script, which the test should hear of as an exception and not as a 500.
    mistake: Exception | None = None

    def stand_in_for(self, replica: MockReplica) -> None:
        def answer(request: Exchange) -> UpstreamResponse:
            try:
                if (script := self._script_for(request)) is not None:
                    return play(script, request, self.hang_up, self.idle)
            except (TypeError, ValueError) as mistake:
                self.mistake = mistake
            return replica.improvise(request)

        replica.answer = answer

    def _script_for(self, request: Exchange) -> Script | None:
        if (further := _further.get()) is None:
            self.request = request
            return self.script
        number, asked, model = further
        asked.sent, asked.sent_headers, asked.sent_path = (
            request.body,
            request.headers,
            request.path,
        )
        if self.asked is None:
            return self.script
        if isinstance(self.asked, Mapping):
            if model not in self.asked:
                raise ValueError(f"{asked.plugin} asked {model!r}, for which `asked` has no script")
            return self.asked[model]
        if number >= len(self.asked):
            raise ValueError(f"`asked` has no script for further request number {number + 1}")
        return self.asked[number]


@dataclasses.dataclass
class _Keeper(Observer):
    """A plugin could keep the exchange too, but would change which paths pass through."""

    exchange: Exchange
    kept: list[Exchange]
    asked: list[Asked]

    def read(self, body: RequestBody) -> None:
        if self.exchange.parent is not None:
            number = [each.exchange for each in self.asked].index(self.exchange)
            _further.set((number, self.asked[number], body.model or ""))

    def asks(self, further: Exchange, plugin: str) -> None:
        self.asked.append(Asked(plugin, further))

    def finished(self, response: web.StreamResponse | None) -> None:
        if self.exchange.parent is None:
            self.kept.append(self.exchange)


def _config_with(entries: list[Any], keys: dict[str, Any]) -> Config:
    is_named = [isinstance(entry, str | dict | os.PathLike) for entry in entries]
    keys = {"backends": {builders.MODEL: {"mock": True}}, "access_log": "off", **keys}
    keys["timeouts"] = {"idle": _IDLE, **keys.get("timeouts", {})}
    keys["plugins"] = [entry for entry, named in zip(entries, is_named, strict=True) if named]
    config = config_from(json.dumps(keys, default=os.fspath, ensure_ascii=False).encode(), None)
    loaded = iter(config.chain.plugins)
    shared = []
    for entry, named in zip(entries, is_named, strict=True):
        count = len(DEFAULTS) if entry == "defaults" else 1
        shared += [next(loaded) for _ in range(count)] if named else [_plugin_from(entry)]
    for route in config.routes:
        left_out = set(config.chain.plugins) - set(route.chain.plugins)
        own = [plugin for plugin in route.chain.plugins if plugin not in config.chain.plugins]
        kept = [plugin for plugin in shared if plugin not in left_out]
        route.chain = Chain(kept + own, config.timeouts.hook)
    return dataclasses.replace(config, chain=Chain(shared, config.timeouts.hook))


def _plugin_from(entry: object) -> Plugin:
    found = plugin_in(entry)
    name = getattr(found, "__name__", type(found).__name__)
    return Plugin(name, found() if inspect.isclass(found) else found)


def _outside_a_loop(call: Callable[[], T]) -> T:
    """An async test has a loop running in its thread already."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()
    return call()
