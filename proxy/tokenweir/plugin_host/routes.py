"""The paths that plugins serve themselves."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from tokenweir.apis.endpoints import Target, classify
from tokenweir.core import caller
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.plugin_host.chain import (
    Chain,
    Plugin,
    blame,
    describe,
    in_time,
    pass_on_cancellation,
)
from tokenweir.plugin_host.hookspecs import RouteHandler
from tokenweir.util.errors import Reject, StartupError

Answerer = Callable[[Exchange], Awaitable[Reply]]
_HOOK = "a route's handler"
_RULE = re.compile(r"(GET|POST|PUT|PATCH|DELETE) ((?:/[^/\s*?#%]+)+(?:/\*)?|/)")


class _Route(NamedTuple):
    plugin: Plugin
    handler: RouteHandler


class PluginRoutes:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        #: By path, and then by method.
        self.by_path: dict[str, dict[str, _Route]] = {}

    async def register(self, plugins: Sequence[Plugin], reserved: Sequence[str]) -> None:
        for plugin in plugins:
            for _, call in Chain([plugin]).steps["register_routes"]:
                try:
                    if inspect.isawaitable(routes := call()):
                        routes = await routes
                    if not isinstance(routes, Mapping):
                        raise TypeError('it must return a dict such as {"GET /status": handler}')
                    for rule, handler in routes.items():
                        self._add(rule, _Route(plugin, handler), reserved)
                except Exception as error:
                    message = f"plugin {plugin.name} failed in register_routes: {describe(error)}"
                    raise StartupError(message) from error

    def _add(self, rule: str, route: _Route, reserved: Sequence[str]) -> None:
        if not (parts := _RULE.fullmatch(str(rule))):
            raise ValueError(f'{rule!r} is not a route such as "GET /status" or "POST /files/*"')
        if not callable(route.handler):
            raise TypeError(f"the handler of {rule} is not a function")
        method, path = parts.groups()
        if path in reserved or not (_is_free("GET", path) and _is_free("POST", path)):
            raise ValueError(f"{path} is one of the proxy's own paths")
        first = self.by_path.setdefault(path, {}).setdefault(method, route)
        # The same plugin may be listed on several of the config's routes.
        if first.plugin.name != route.plugin.name:
            raise ValueError(f"plugin {first.plugin.name} has {rule} already")

    def find(self, method: str, target: Target) -> Answerer | None:
        """What answers this request, if a plugin has its path. It never has an API's."""
        if target.endpoint != "other" or not target.passthrough:
            return None
        path = target.path
        if (methods := self.by_path.get(path)) is None:
            above = [
                each for each in self.by_path if each[-1] == "*" and path.startswith(each[:-1])
            ]
            if not above:
                return None
            methods = self.by_path[max(above, key=len)]
        return functools.partial(self._answer, methods, "GET" if method == "HEAD" else method)

    async def _answer(self, methods: dict[str, _Route], method: str, exchange: Exchange) -> Reply:
        if method not in methods:
            allowed = ", ".join(methods)
            message = f"This path takes {allowed}, not {exchange.method}."
            raise Reject(message, 405, code="method_not_allowed", headers={"Allow": allowed})
        plugin, handler = methods[method]
        caller.current.set(plugin.caller)
        try:
            reply = await in_time(plugin.name, _HOOK, self._timeout, _call, handler, exchange)
            if not isinstance(reply, Reply):
                raise TypeError(f"the handler must return a Reply, not {type(reply).__name__}")
        except BaseException as error:
            pass_on_cancellation(error)
            raise blame(plugin.name, _HOOK, error) from None
        return reply


async def _call(handler: RouteHandler, exchange: Exchange) -> object:
    return await result if inspect.isawaitable(result := handler(exchange)) else result


def _is_free(method: str, path: str) -> bool:
    target = classify(method, path)
    return target.endpoint == "other" and target.passthrough
