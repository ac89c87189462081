"""An embedded model or a `command`, as the hub keeps it: loaded when wanted, unloaded when not."""

import asyncio
import contextlib
import dataclasses
import hashlib
import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from tokenweir.hub.engine_process import EngineProcess, Runnable
from tokenweir.hub.lease import Lease
from tokenweir.hub.model_swapping import ModelSwapper
from tokenweir.process.keeper import ServerCommand
from tokenweir.util.errors import StartupError, Unreachable


class EngineState(NamedTuple):
    is_ready: bool
    device: str | None
    context: int | None
    is_serving: bool


def identity_of(options: Runnable) -> str:
    """What the running process depends on. While this stays the same, a reload keeps it."""
    if isinstance(options, ServerCommand):
        run = options.arguments, sorted(options.env.items()), options.folder, options.address
        return hashlib.sha256(repr(run).encode()).hexdigest()  # It may hold secrets.
    fixed = dataclasses.replace(
        options,
        preload=None,
        idle_unload=None,
        max_concurrent=None,
        max_queue=None,
        shared_cache=False,
    )
    files = [Path(each) for each in (options.model, *options.files)]
    return repr((fixed, [file.stat().st_mtime_ns for file in files if file.exists()]))


class HostedEngine:
    def __init__(self, name: str, options: Runnable, swapper: ModelSwapper) -> None:
        self._name = name
        self._cleanup = contextlib.ExitStack()
        if isinstance(options, ServerCommand):
            self.address = options.address
        else:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tokenweir-"))
            self.address = os.path.join(folder, "engine")
        self._process = EngineProcess(name, options, self.address, swapper, self._note_use)
        self._swapper = swapper
        self._idle_timer: asyncio.TimerHandle | None = None
        #: The options of each running config that has this model, oldest first.
        self.wanted_by: list[Runnable] = []

    @property
    def _options(self) -> Runnable:
        return self.wanted_by[-1]

    @property
    def state(self) -> EngineState:
        """A model that is merely not loaded is ready to be."""
        process = self._process
        is_due = self._options.preload and (self._swapper.holds(process) or not process.device)
        is_ready = process.is_serving if is_due else not process.seconds_to_retry
        is_ready = is_ready and not process.is_down
        return EngineState(is_ready, process.device, process.context, process.is_serving)

    async def preload(self) -> None:
        # After a reload, a model that was unloaded for idleness stays so.
        if self._process.device is None:
            try:
                (await self.use()).release()
            except Unreachable:
                problem = f"{self._process.problem}{self._process.detail}"
                raise StartupError(f"backend {self._name}: {problem}") from None
        self._note_use()

    async def use(self, has_fallback: bool = False) -> Lease:
        """Wait until it is serving. It then stays loaded until the lease is released."""
        # First, so that a model that cannot load does not push out one that can.
        if self._process.seconds_to_retry:
            raise self._load_failure()
        if has_fallback and self._process.is_down:
            message = f"The process of backend {self._name} has stopped, and is being restarted."
            raise Unreachable(message, 503, code="engine_restarting")
        self._process.options = self._options
        await self._swapper.enter(self._process)
        try:
            await self._process.settled()
            if self._process.problem:
                raise self._load_failure()
        except BaseException:
            self._leave()
            raise
        return Lease(self._leave)

    def _load_failure(self) -> Unreachable:
        message = f"Backend {self._name} could not load its model: {self._process.problem}"
        message += ". The proxy's log has more." if self._process.detail else ""
        retry = {"Retry-After": str(math.ceil(self._process.seconds_to_retry))}
        return Unreachable(message, 503, code="model_load_failed", headers=retry)

    def _leave(self) -> None:
        self._swapper.leave(self._process)
        self._note_use()

    def _note_use(self) -> None:
        unload, process = self._swapper.unload_if_unused, self._process
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        # A model is not idle while it loads, even if those who asked for it have given up.
        if not self.wanted_by or process.is_starting:
            return
        if process.problem and not self._options.preload:
            unload(process)
        elif idle := self._options.idle_unload:
            self._idle_timer = asyncio.get_running_loop().call_later(idle, unload, process)

    async def close(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        await self._process.close()
        self._swapper.forget(self._process)
        self._cleanup.close()
