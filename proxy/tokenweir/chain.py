"""A chain of plugins: checked and ordered by pluggy once, then called as plain functions."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from types import CoroutineType, FrameType
from typing import Any, NamedTuple

import pluggy

from tokenweir import hooks
from tokenweir.errors import Failure, Reject, StartupError, suggest
from tokenweir.event import Event
from tokenweir.exchange import Backend, Exchange
from tokenweir.reply import Reply

log = logging.getLogger("tokenweir")
FINISH_TIMEOUT = 10.0


@dataclass(frozen=True, eq=False)
class Plugin:
    """One entry of a chain."""

    name: str
    instance: object
    built_in: bool = False


class Step(NamedTuple):
    plugin: str
    #: Takes all the hook's arguments, by position.
    call: Callable[..., Any]


class Chain:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        """Raises ValueError when a plugin's hooks are not as the specification has them."""
        self.plugins = tuple(plugins)
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        for position, plugin in enumerate(plugins):
            _register(manager, plugin, str(position))
        self.steps = {hook: self._resolve(getattr(manager.hook, hook)) for hook in hooks.HOOKS}
        self._finishing: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return " > ".join(plugin.name for plugin in self.plugins) or "(no plugins)"

    def _resolve(self, caller: pluggy.HookCaller) -> list[Step]:
        direction = -1 if caller.name in hooks.REVERSED else 1
        ordered = sorted(
            caller.get_hookimpls(),
            key=lambda impl: (not impl.tryfirst, impl.trylast, direction * int(impl.plugin_name)),
        )
        offered = tuple(inspect.signature(getattr(hooks, caller.name)).parameters)
        return [
            Step(self.plugins[int(impl.plugin_name)].name, _positional(impl, offered))
            for impl in ordered
        ]

    async def inbound(self, hook: str, exchange: Exchange) -> Reply | None:
        """Run `on_request` or `on_forward`, up to the first plugin that answers."""
        for plugin, call in self.steps[hook]:
            try:
                result = call(exchange)
                if type(result) is CoroutineType:
                    result = await result
                if result is not None and (reply := await _reply_from(result)) is not None:
                    return reply
            except Exception as error:
                raise blame(plugin, hook, error) from None
        return None

    async def pick(self, exchange: Exchange, replicas: list[Backend]) -> int:
        """The place of the replica that the first plugin with a view chose, or else 0."""
        for plugin, call in self.steps["on_pick"]:
            try:
                if inspect.isawaitable(chosen := call(exchange, replicas.copy())):
                    chosen = await chosen
                if chosen is not None:
                    if chosen not in replicas:
                        raise ValueError("on_pick must return one of `replicas`, or None")
                    return replicas.index(chosen)
            except Exception as error:
                raise blame(plugin, "on_pick", error) from None
        return 0

    async def outbound(self, exchange: Exchange, reply: Reply) -> Reply:
        for plugin, call in self.steps["on_response"]:
            try:
                result = call(exchange, reply)
                if result is not None and (other := await _reply_from(result)) is not None:
                    reply = Reply._from_wire(
                        other._current_bytes() or b"", other.status, other.headers.copy()
                    )
            except Exception as error:
                raise blame(plugin, "on_response", error) from None
        return reply

    def suspects(self, *hook_names: str) -> str:
        """Who may have left something unusable behind, when no exception points at a plugin."""
        steps = [step for hook in hook_names for step in self.steps[hook]]
        built_in = {plugin.name for plugin in self.plugins if plugin.built_in}
        names = dict.fromkeys(step.plugin for step in steps if step.plugin not in built_in)
        return " or ".join(names or [step.plugin for step in steps])

    def finish(self, exchange: Exchange) -> None:
        """Run `on_finish` in a task of its own, which a hang-up does not cancel."""
        if self.steps["on_finish"]:
            task = asyncio.create_task(self.notify("on_finish", exchange))
            self._finishing.add(task)
            task.add_done_callback(self._finishing.discard)

    async def finished(self) -> None:
        await asyncio.gather(*self._finishing)

    async def notify(self, hook: str, *arguments: object) -> None:
        """Run a hook for every plugin. It is too late to fail, so errors are only logged."""
        for plugin, call in self.steps[hook]:
            try:
                if inspect.isawaitable(result := call(*arguments)):
                    await asyncio.wait_for(result, FINISH_TIMEOUT)
            except Exception:
                log.exception("Plugin %s failed in %s", plugin, hook)

    async def start(self) -> None:
        """Run `on_startup`. If one fails, the plugins that had started are shut down."""
        starting = self.steps["on_startup"]
        for position, (plugin, call) in enumerate(starting):
            try:
                if inspect.isawaitable(result := call()):
                    await result
            except Exception as error:
                unstarted = {step.plugin for step in starting[position:]}
                started = [each for each in self.plugins if each.name not in unstarted]
                await Chain(started).notify("on_shutdown")
                raise StartupError(
                    f"plugin {plugin} failed in on_startup: {describe(error)}"
                ) from error


class StreamStages:
    """The `on_stream` hooks of one exchange, each feeding the next with nothing in between."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._generators: list[tuple[str, AsyncGenerator[Event, None]]] = []
        self._frames: dict[FrameType, str] = {}

    async def connect(
        self, exchange: Exchange, events: AsyncIterator[Event]
    ) -> AsyncIterator[Event]:
        for plugin, call in self._chain.steps["on_stream"]:
            try:
                result = call(exchange, events)
                if result is not events and inspect.iscoroutine(result):
                    result = await result
                if result is events:
                    continue
                if not isinstance(result, AsyncIterable):
                    raise TypeError("on_stream must yield events or return an async iterator")
            except Exception as error:
                raise blame(plugin, "on_stream", error) from None
            generator: Any = result if inspect.isasyncgen(result) else _generator_of(result)
            events = generator
            self._generators.append((plugin, generator))
            self._frames[generator.ag_frame] = plugin
        return events

    def blame(self, error: Exception) -> Reject:
        """An exception passes through every later stage; the innermost one raised it."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        culprits = [self._frames[frame] for frame in frames if frame in self._frames]
        plugin = culprits[-1] if culprits else self._chain.suspects("on_stream")
        return blame(plugin, "on_stream", error)

    async def close(self) -> None:
        self._frames.clear()
        for plugin, generator in reversed(self._generators):
            try:
                # A later plugin may have left a read running in a task of its own.
                if not getattr(generator, "ag_running", False):
                    await generator.aclose()
            except Exception:
                log.exception("Plugin %s failed while its stream was closed", plugin)


def blame(plugin: str, hook: str, error: BaseException) -> Reject:
    """What the client is told of an exception in a hook. Its text may be private, so is logged."""
    if isinstance(error, Reject):
        error._plugin = plugin
        return error
    log.error("Plugin %s failed in %s", plugin, hook, exc_info=error)
    message = f"Plugin {plugin} failed in {hook} with {type(error).__name__}; see the proxy's log."
    return Failure(message, 500, code="plugin_error")


def describe(error: BaseException) -> str:
    """An exception in a plugin's code on one line, with the place where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if not frame.filename.startswith("<")]
    located = own and not isinstance(error, SyntaxError)
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if located else ""
    return f"{type(error).__name__}: {error}{place}"


async def _generator_of(events: AsyncIterable[Event]) -> AsyncGenerator[Event, None]:
    async for event in events:
        yield event


async def _reply_from(result: object) -> Reply | None:
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, Reject):
        raise result
    if result is not None and not isinstance(result, Reply):
        raise TypeError(f"the hook must return a Reply or None, not {type(result).__name__}")
    return result


def _positional(impl: pluggy.HookImpl, offered: tuple[str, ...]) -> Callable[..., Any]:
    function = impl.function
    if impl.argnames == offered:
        return function
    wanted = [offered.index(name) for name in impl.argnames]
    return lambda *arguments: function(*[arguments[position] for position in wanted])


class _Hooks:
    """A plugin's hooks, for pluggy to hold. It would take two equal dataclasses for one plugin."""


def _register(manager: pluggy.PluginManager, plugin: Plugin, key: str) -> None:
    marked = _Hooks()
    for attribute in dir(plugin.instance):
        options = manager.parse_hookimpl_opts(plugin.instance, attribute)
        if options is not None:
            function = getattr(plugin.instance, attribute)
            setattr(marked, attribute, function)
            wrapper = options.get("wrapper") or options.get("hookwrapper")
            mistake = _mistake(options.get("specname") or attribute, function, bool(wrapper))
        else:
            mistake = f"{attribute} needs @hookimpl above it" if attribute in hooks.HOOKS else None
        if mistake:
            raise ValueError(f"plugin {plugin.name}: {mistake}")
    if not vars(marked):
        raise ValueError(f"plugin {plugin.name} has no hooks; mark each with @hookimpl")
    try:
        manager.register(marked, key)
    except pluggy.PluginValidationError as error:
        raise ValueError(f"plugin {plugin.name}: {error}") from error


def _mistake(hook: str, function: Callable[..., Any], wrapper: bool) -> str | None:
    if hook not in hooks.HOOKS:
        return f"there is no hook {hook}; {suggest(hook, hooks.HOOKS)}"
    if wrapper:
        return f"{hook} is a pluggy wrapper, which cannot wait for async hooks; use a plain hook"
    offered = inspect.signature(getattr(hooks, hook)).parameters
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in offered:
            return f"{hook} has no argument {name}; it takes ({', '.join(offered)})"
        if parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY:
            return f"{hook} must take {name} as a plain argument, without * or a default"
    if hook != "on_stream" and inspect.isasyncgenfunction(function):
        return f"{hook} must not yield; only on_stream does"
    if inspect.isgeneratorfunction(function):
        return f"{hook} must not be a plain generator; only on_stream yields, as `async def`"
    return None
