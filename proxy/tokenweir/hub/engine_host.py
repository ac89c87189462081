"""The hub's embedded models and commands, each kept for as long as a running config has it."""

import asyncio

from tokenweir.hub.engine_process import Runnable
from tokenweir.hub.hosted_engine import EngineState, HostedEngine, identity_of
from tokenweir.hub.lease import Lease
from tokenweir.hub.model_swapping import ModelSwapper


class EngineHost:
    def __init__(self) -> None:
        self._swapper = ModelSwapper()
        self._engines: dict[str, HostedEngine] = {}
        #: Each kept engine's `max_loaded_models`, oldest first. The newest holds.
        self._caps: dict[object, int | None] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def keep_engine(self, name: str, options: Runnable, most: int | None) -> Lease:
        """The value is the engine's id and address. It is closed when no config keeps it."""
        identity = f"{name} {identity_of(options)}"
        self._caps[mine := object()] = self._swapper.limit = most
        if identity not in self._engines:
            self._engines[identity] = HostedEngine(name, options, self._swapper)
        engine = self._engines[identity]
        engine.wanted_by.append(options)

        def release() -> None:
            del self._caps[mine]
            self._swapper.limit = next(reversed(self._caps.values()), None)
            engine.wanted_by.remove(options)
            if not engine.wanted_by:
                self._closing.add(task := asyncio.create_task(self._engines.pop(identity).close()))
                task.add_done_callback(self._closing.discard)

        return Lease(release, (identity, engine.address))

    async def preload_engine(self, identity: str) -> None:
        await self._engines[identity].preload()

    async def use_engine(self, identity: str, has_fallback: bool) -> Lease:
        return await self._engines[identity].use(has_fallback)

    async def engine_state(self, identity: str) -> EngineState:
        return self._engines[identity].state

    async def close(self) -> None:
        await asyncio.gather(*self._closing)
