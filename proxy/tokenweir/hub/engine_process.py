"""An embedded engine, or the keeper of a `command`: started anew if it dies or hangs."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable

from tokenweir.config.engine import EngineOptions
from tokenweir.hub.model_swapping import ModelSwapper
from tokenweir.process.child import Child
from tokenweir.process.keeper import Keeper, ServerCommand
from tokenweir.util.errors import StartupError

log = logging.getLogger("tokenweir")
_MAX_BACKOFF = 30.0
_STABLE_AFTER = 60.0
#: What the hub can run.
Runnable = EngineOptions | ServerCommand


class EngineProcess:
    def __init__(
        self,
        name: str,
        options: Runnable,
        address: str,
        swapper: ModelSwapper,
        on_attempt: Callable[[], None],
    ) -> None:
        """`on_attempt` is called after each attempt to load it, but for a restart that succeeds."""
        self._name = name
        #: A reload may change those that do not affect a running process.
        self.options = options
        self.address = address
        self._swapper = swapper
        self._on_attempt = on_attempt
        #: Where and how the model runs, in words, and its context. Known once it has loaded.
        self.device: str | None = None
        self.context: int | None = getattr(options, "context", None)
        #: Why the last attempt to load it failed, if it did.
        self.problem: str | None = None
        #: More on that, which may hold paths and secrets and so is not for clients.
        self.detail = ""
        self.is_serving = False
        self._has_died = False
        self._child: Child | None = None
        self._attempted = asyncio.Event()
        self._backoff = self._not_before = 0.0
        self._life: asyncio.Task[None] | None = None

    @property
    def seconds_to_retry(self) -> float:
        """How long a failure to load still stands."""
        return max(0, self._not_before - time.monotonic()) if self.problem else 0

    @property
    def is_down(self) -> bool:
        """Whether it is being restarted, or looks as if it soon will be."""
        if self.is_serving and self._child is not None:
            return self._child.pulse.is_faltering
        return self._has_died

    @property
    def is_starting(self) -> bool:
        return self._swapper.holds(self) and not (self.is_serving or self._has_died or self.problem)

    async def settled(self) -> None:
        """Wait until it is serving, or an attempt to load it has failed."""
        if not self.is_serving:
            await self._attempted.wait()

    def load(self) -> None:
        self.problem = None
        self._life = asyncio.create_task(self._live())

    def unload(self) -> asyncio.Task[None]:
        assert self._life is not None
        if self.is_serving:
            log.info("Backend %s is unloading its model", self._name)
        self.is_serving = self._has_died = False
        # A second cancellation would end the wait for the process, which still has its port.
        if not self._life.cancelling():
            self._life.cancel()
        return self._life

    async def close(self) -> None:
        self.is_serving, self.problem = False, "tokenweir is stopping"
        self.detail = ""
        self._attempted.set()
        if self._life is not None:
            await asyncio.wait([self.unload()])

    async def _live(self) -> None:
        while True:
            await asyncio.sleep(self._not_before - time.monotonic())
            async with contextlib.AsyncExitStack() as stack:
                process, is_restart = None, self._has_died
                try:
                    process = await self._launch(stack)
                except (StartupError, OSError) as error:
                    self._fail(str(error))
                attempted, self._attempted = self._attempted, asyncio.Event()
                attempted.set()
                if process is None or not is_restart:
                    asyncio.get_running_loop().call_soon(self._on_attempt)
                if process is not None:
                    await self._watch(process)

    async def _launch(self, stack: contextlib.AsyncExitStack) -> Child:
        self.detail = ""
        async with self._swapper.loading:
            if self._swapper.unloading:
                await asyncio.wait(self._swapper.unloading)
            process = await self._spawn()
            stack.push_async_callback(process.end)
            assert process.stdout is not None
            report = json.loads(await process.stdout.readline() or "{}")
        if "device" not in report:
            ending = await asyncio.shield(process.ending)
            self.detail = report.get("detail", "")
            raise StartupError(report.get("error") or f"the engine {ending} while loading")
        if not self.options.preload:
            log.info("Backend %s has loaded its model, %s", self._name, report["device"])
        self.device, self.context = report["device"], report["context"]
        self.is_serving, self.problem = True, None
        self._child, self._has_died = process, False
        return process

    async def _spawn(self) -> Child:
        options = self.options
        if isinstance(options, ServerCommand):
            log.info("Backend %s is starting %s", self._name, options.program)
            return await Keeper.start(self._name, options)
        log.info("Backend %s is loading %s", self._name, options.model)
        text = json.dumps(dataclasses.asdict(options), default=str)
        return await Child.spawn("tokenweir.engine", self.address, text, stdout=PIPE)

    def _fail(self, problem: str) -> None:
        self.problem = problem
        # At start-up the command itself says so, and stops.
        if self.device or not self.options.preload:
            log.error("Backend %s could not load its model: %s%s", self._name, problem, self.detail)
        self._backoff = min(max(2 * self._backoff, 1), _MAX_BACKOFF)
        self._not_before = time.monotonic() + self._backoff

    async def _watch(self, process: Child) -> None:
        started = time.monotonic()
        ending = await asyncio.shield(process.ending)
        self.is_serving, self._has_died = False, True
        if time.monotonic() - started > _STABLE_AFTER:
            self._backoff = 0.0
        log.error(
            "The process of backend %s %s; restarting it in %g s", self._name, ending, self._backoff
        )
        self._not_before = time.monotonic() + self._backoff
        self._backoff = min(max(2 * self._backoff, 0.5), _MAX_BACKOFF)
