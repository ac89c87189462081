"""A chain of plugins: checked and ordered by pluggy once, then called as plain functions."""

import asyncio
import copy
import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CoroutineType
from typing import Any, NamedTuple, Self

import pluggy

from tokenweir.core import caller
from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply, check_status
from tokenweir.core.store import Store
from tokenweir.plugin_host import hookspecs
from tokenweir.util.errors import Failure, Reject, StartupError, suggest

log = logging.getLogger("tokenweir")
FINISH_TIMEOUT = 10.0
_HOLD_UP_A_REQUEST = ("on_request", "on_pick", "on_forward", "on_response", "on_stream")


@dataclass(frozen=True, eq=False)
class Plugin:
    """One entry of a chain."""

    name: str
    instance: object
    built_in: bool = False
    #: Whether it is known never to use `store` or `ask`, so that its hooks need not set the caller.
    only_edits: bool = False

    @functools.cached_property
    def caller(self) -> caller.Caller:
        return caller.Caller(self.name, Store(self.name))


class Step(NamedTuple):
    plugin: str
    #: Takes all the hook's arguments, by position.
    call: Callable[..., Any]


class Chain:
    def __init__(self, plugins: Sequence[Plugin], timeout: float | None = None) -> None:
        """Raises ValueError when a plugin's hooks are not as the specification has them."""
        self.plugins = tuple(plugins)
        #: How long a hook may keep a request waiting.
        self.timeout = timeout
        self.has_own_plugins = not all(plugin.built_in for plugin in plugins)
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        manager.add_hookspecs(hookspecs)
        for position, plugin in enumerate(plugins):
            _register(manager, plugin, str(position))
        self.steps = {hook: self._resolve(getattr(manager.hook, hook)) for hook in hookspecs.HOOKS}
        self._own_steps = self.steps
        own = {plugin.name for plugin in plugins if not plugin.built_in}
        #: The name of each `on_stream` hook that is not a built-in's.
        self.own_stages = [step.plugin for step in self.steps["on_stream"] if step.plugin in own]
        self._without: dict[frozenset[caller.Caller], Chain] = {}
        self._finishing: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return " > ".join(plugin.name for plugin in self.plugins) or "(no plugins)"

    def with_steps(self, steps: dict[str, list[Step]]) -> Self:
        """A copy that runs these in place of some hooks' own, for tracing to wrap them."""
        other = copy.copy(self)
        other.steps = self.steps | steps
        return other

    def without(self, callers: Iterable[caller.Caller]) -> "Chain":
        if (chain := self._without.get(left_out := frozenset(callers))) is None:
            kept = [plugin for plugin in self.plugins if plugin.caller not in left_out]
            self._without[left_out] = chain = Chain(kept, self.timeout)
            chain._finishing = self._finishing
        return chain

    def _resolve(self, hook: pluggy.HookCaller) -> list[Step]:
        direction = -1 if hook.name in hookspecs.REVERSED else 1
        ordered = sorted(
            hook.get_hookimpls(),
            key=lambda impl: (not impl.tryfirst, impl.trylast, direction * int(impl.plugin_name)),
        )
        offered = tuple(inspect.signature(getattr(hookspecs, hook.name)).parameters)
        steps = []
        for impl in ordered:
            plugin, call = self.plugins[int(impl.plugin_name)], _positional(impl, offered)
            # The built-ins' waits have limits of their own, which spares them the timer.
            may_hang = inspect.iscoroutinefunction(impl.function) and not plugin.built_in
            if may_hang and self.timeout and hook.name in _HOLD_UP_A_REQUEST:
                call = functools.partial(in_time, plugin.name, hook.name, self.timeout, call)
            if hook.name == "on_startup":
                call = functools.partial(call, plugin.caller.store)
            if not plugin.only_edits:
                call = functools.partial(_call_as, plugin.caller, call)
            steps.append(Step(plugin.name, call))
        return steps

    async def inbound(self, hook: str, exchange: Exchange) -> Reply | None:
        """Run `on_request` or `on_forward`, up to the first plugin that answers."""
        for plugin, call in self.steps[hook]:
            try:
                result = call(exchange)
                if type(result) is CoroutineType:
                    result = await result
                if result is not None and (reply := await _reply_from(result)) is not None:
                    return reply
            except BaseException as error:
                pass_on_cancellation(error)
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
            except BaseException as error:
                pass_on_cancellation(error)
                raise blame(plugin, "on_pick", error) from None
        return 0

    async def outbound(self, exchange: Exchange, reply: Reply) -> Reply:
        for plugin, call in self.steps["on_response"]:
            try:
                status, result = reply.status, call(exchange, reply)
                if result is not None and (other := await _reply_from(result)) is not None:
                    reply = Reply._from_wire(
                        other._current_bytes() or b"", other.status, other.headers.copy()
                    )
                if reply.status != status:
                    check_status(reply.status)
            except BaseException as error:
                pass_on_cancellation(error)
                raise blame(plugin, "on_response", error) from None
        return reply

    def suspects(self, *hook_names: str) -> str:
        """Who may have left something unusable behind, when no exception points at a plugin."""
        steps = [step for hook in hook_names for step in self._own_steps[hook]]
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
                    async with asyncio.timeout(FINISH_TIMEOUT):
                        await result
            except BaseException as error:
                pass_on_cancellation(error)
                log.exception("Plugin %s failed in %s", plugin, hook)

    async def start(self) -> None:
        """Run `on_startup`. If that fails or is cancelled, those that had started are shut down."""
        starting = self.steps["on_startup"]
        for position, (plugin, call) in enumerate(starting):
            try:
                if inspect.isawaitable(result := call()):
                    await result
            except BaseException as error:
                if isinstance(error, GeneratorExit):
                    pass_on_cancellation(error)  # A task that is being discarded cannot wait.
                unstarted = {step.plugin for step in starting[position:]}
                started = [each for each in self.plugins if each.name not in unstarted]
                await Chain(started).notify("on_shutdown")
                pass_on_cancellation(error)
                raise StartupError(
                    f"plugin {plugin} failed in on_startup: {describe(error)}"
                ) from error


def pass_on_cancellation(error: BaseException) -> None:
    """Raise `error` if our own task is ending. All else, even SystemExit, is a hook's failure."""
    if isinstance(error, asyncio.CancelledError):
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise error
    # Python raises this one in our own frame, when it discards the task.
    elif isinstance(error, GeneratorExit) and not getattr(error.__traceback__, "tb_next", None):
        raise error


def timed_out(plugin: str, hook: str, seconds: float) -> Failure:
    message = f"Plugin {plugin} waited in {hook} for over {seconds:g} s (timeouts.hook)."
    log.error("%s", message)
    return Failure(message, 504, code="plugin_timeout")


def _call_as(plugin: caller.Caller, call: Callable[..., Any], *arguments: object) -> Any:
    caller.current.set(plugin)
    return call(*arguments)


async def in_time(
    plugin: str, hook: str, seconds: float, call: Callable[..., Any], *arguments: object
) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call(*arguments)
    except TimeoutError:
        if not limit.expired():
            raise
    raise timed_out(plugin, hook, seconds)


def blame(plugin: str, hook: str, error: BaseException) -> Reject:
    """What the client is told of an exception in a hook. Its text may be private, so is logged."""
    if isinstance(error, Reject):
        error.plugin = plugin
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
            mistake = (
                f"{attribute} needs @hookimpl above it" if attribute in hookspecs.HOOKS else None
            )
        if mistake:
            raise ValueError(f"plugin {plugin.name}: {mistake}")
    if not vars(marked):
        raise ValueError(f"plugin {plugin.name} has no hooks; mark each with @hookimpl")
    try:
        manager.register(marked, key)
    except pluggy.PluginValidationError as error:
        raise ValueError(f"plugin {plugin.name}: {error}") from error


def _mistake(hook: str, function: Callable[..., Any], wrapper: bool) -> str | None:
    if hook not in hookspecs.HOOKS:
        return f"there is no hook {hook}; {suggest(hook, hookspecs.HOOKS)}"
    if wrapper:
        return f"{hook} is a pluggy wrapper, which cannot wait for async hooks; use a plain hook"
    offered = inspect.signature(getattr(hookspecs, hook)).parameters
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
