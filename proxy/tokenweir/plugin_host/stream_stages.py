"""The `on_stream` hooks of one exchange, each feeding the next with nothing in between."""

import asyncio
import inspect
import logging
import operator
import traceback
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from types import FrameType
from typing import Any

from tokenweir.core import caller
from tokenweir.core.exchange import Exchange
from tokenweir.core.token_bypass import TokenBypass
from tokenweir.net.event import Event
from tokenweir.plugin_host.chain import Chain, blame, pass_on_cancellation, timed_out
from tokenweir.util.errors import Reject

log = logging.getLogger("tokenweir")
_LOOKS_A_TIMEOUT = 4
_is_open = operator.attrgetter("is_open")


class StreamStages:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._generators: list[tuple[str, AsyncGenerator[Event, None]]] = []
        self._frames: dict[FrameType, str] = {}
        self._bypasses: list[TokenBypass] = []
        #: Whether every stage has a bypass, open or not. Not until all are connected, since a
        #: hook may read events before it returns.
        self.may_be_bypassed = False
        #: What to call after a token that has gone by.
        self.comments: list[Callable[[], str | None]] = []

    async def connect(
        self, exchange: Exchange, events: AsyncIterator[Event]
    ) -> AsyncIterator[Event]:
        own, last_caller = self._chain.own_stages, None
        for plugin, call in self._chain.steps["on_stream"]:
            try:
                result = call(exchange, events)
                if result is not events and inspect.iscoroutine(result):
                    result = await result
                if result is events:
                    continue
                if not isinstance(result, AsyncIterable):
                    raise TypeError("on_stream must yield events or return an async iterator")
            except BaseException as error:
                pass_on_cancellation(error)
                raise blame(plugin, "on_stream", error) from None
            if isinstance(result, TokenBypass) and result._events is events:
                self._bypasses.append(result)
                self.comments += [result._comment] if result._comment else []
                result = result._stage
            generator: Any = result if inspect.isasyncgen(result) else _generator_of(result)
            self._frames[generator.ag_frame] = plugin
            if plugin in own:
                last_caller = caller.current.get()
                # Stages take turns in one task. One alone can stay the caller throughout.
                generator = _run_as(last_caller, generator) if len(own) > 1 else generator
            events = generator
            self._generators.append((plugin, generator))
        if last_caller:
            caller.current.set(last_caller)
        self.may_be_bypassed = len(self._bypasses) == len(self._generators)
        return events

    def are_bypassed(self) -> bool:
        return self.may_be_bypassed and all(map(_is_open, self._bypasses))

    @property
    def may_hang(self) -> bool:
        return self._chain.has_own_plugins and bool(self._generators)

    async def in_time(self, work: Awaitable[None], awaited: Callable[[], object]) -> None:
        """Await `work`, and fail if `awaited` names one and the same wait for the whole timeout."""
        if (seconds := self._chain.timeout) is None:
            return await work
        limit = asyncio.timeout(None)
        watching = asyncio.create_task(_expire_when_stuck(limit, awaited, seconds))
        try:
            async with limit:
                return await work
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            watching.cancel()
        raise timed_out(self._chain.suspects("on_stream"), "on_stream", seconds)

    def blame(self, error: BaseException) -> Reject:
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
            except BaseException as error:
                pass_on_cancellation(error)
                log.exception("Plugin %s failed while its stream was closed", plugin)


async def _expire_when_stuck(
    limit: asyncio.Timeout, awaited: Callable[[], object], seconds: float
) -> None:
    """Looking now and then costs far less than a timeout around each event."""
    before, looks = None, 0
    while looks < _LOOKS_A_TIMEOUT:
        await asyncio.sleep(seconds / _LOOKS_A_TIMEOUT)
        now = awaited()
        before, looks = now, looks + 1 if now is before and now is not None else 0
    limit.reschedule(0)


async def _run_as(
    plugin: caller.Caller | None, stage: AsyncGenerator[Event, None]
) -> AsyncGenerator[Event, None]:
    current = caller.current
    reader = current.get()
    try:
        current.set(plugin)
        async for event in stage:
            current.set(reader)
            yield event
            reader = current.get()
            current.set(plugin)
    except GeneratorExit:
        current.set(plugin)
        await stage.aclose()
        raise
    finally:
        current.set(reader)


async def _generator_of(events: AsyncIterable[Event]) -> AsyncGenerator[Event, None]:
    async for event in events:
        yield event
