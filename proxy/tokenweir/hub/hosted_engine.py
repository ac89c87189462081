"""An embedded model as the hub keeps it: loaded when it is wanted, and unloaded when it is not."""

import asyncio
import dataclasses
import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from tokenweir.config.engine import EngineOptions
from tokenweir.hub.engine_process import EngineProcess
from tokenweir.hub.lease import Lease
from tokenweir.hub.model_swapping import ModelSwapper
from tokenweir.util.errors import StartupError, Unreachable


class EngineState(NamedTuple):
    is_ready: bool
    device: str | None
    context: int | None


def identity_of(options: EngineOptions) -> str:
    """What the running process depends on. While this stays the same, a reload keeps it."""
    fixed = dataclasses.replace(
        options,
        preload=None,
        idle_unload=None,
        max_concurrent=None,
        max_queue=None,
        shared_cache=False,
    )
    files = [Path(each) for each in (options.model, options.chat_template) if each]
    return repr((fixed, [file.stat().st_mtime_ns for file in files if file.exists()]))


class HostedEngine:
    def __init__(self, name: str, options: EngineOptions, swapper: ModelSwapper) -> None:
        self._name = name
        self._folder = tempfile.TemporaryDirectory(prefix="tokenweir-")
        self.socket_path = os.path.join(self._folder.name, "engine")
        self._process = EngineProcess(name, options, self.socket_path, swapper)
        self._swapper = swapper
        self._idle_timer: asyncio.TimerHandle | None = None
        #: The options of each running config that has this model, oldest first.
        self.wanted_by: list[EngineOptions] = []

    @property
    def _options(self) -> EngineOptions:
        return self.wanted_by[-1]

    @property
    def state(self) -> EngineState:
        """A model that is merely not loaded is ready to be."""
        process = self._process
        is_due = self._options.preload and (self._swapper.holds(process) or not process.device)
        is_ready = process.is_serving if is_due else not process.seconds_to_retry
        return EngineState(is_ready and not process.is_down, process.device, process.context)

    async def preload(self) -> None:
        # After a reload, a model that was unloaded for idleness stays so.
        if self._process.device is None:
            try:
                (await self.use()).release()
            except Unreachable:
                raise StartupError(f"backend {self._name}: {self._process.problem}") from None
        self._note_use()

    async def use(self, has_fallback: bool = False) -> Lease:
        """Wait until it is serving. It then stays loaded until the lease is released."""
        # First, so that a model that cannot load does not push out one that can.
        if self._process.seconds_to_retry:
            raise self._load_failure()
        if has_fallback and self._process.is_down:
            message = f"The engine of backend {self._name} has stopped, and is being restarted."
            raise Unreachable(message, 503, code="engine_restarting")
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
        retry = {"Retry-After": str(math.ceil(self._process.seconds_to_retry))}
        return Unreachable(message, 503, code="model_load_failed", headers=retry)

    def _leave(self) -> None:
        self._swapper.leave(self._process)
        if self.wanted_by:
            self._note_use()

    def _note_use(self) -> None:
        unload, process = self._swapper.unload_if_unused, self._process
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if process.problem and not self._options.preload:
            unload(process)
        elif idle := self._options.idle_unload:
            self._idle_timer = asyncio.get_running_loop().call_later(idle, unload, process)

    async def close(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        await self._process.close()
        self._swapper.forget(self._process)
        self._folder.cleanup()
