"""The hub keeps what all workers share. It lives in the main process."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from tokenweir.engine.options import EngineOptions
from tokenweir.keys import Quota
from tokenweir.shared.engines import EngineState, HostedEngine, identity_of
from tokenweir.shared.gate import Gate
from tokenweir.shared.lease import Lease
from tokenweir.shared.residency import Residency

if TYPE_CHECKING:
    from tokenweir.shared.quotas import Quotas


class Hub:
    """Limits come with each call, so that old and new configs can use it side by side.

    A worker has a stand-in with the same async methods, which calls these over a `Link`.
    """

    def __init__(self, gather_metrics: Callable[[], Awaitable[bytes]] | None = None) -> None:
        self._gather_metrics = gather_metrics
        self._quotas: Quotas | None = None
        self._gates: dict[str, Gate] = {}
        self._residency = Residency()
        self._engines: dict[str, HostedEngine] = {}
        #: Each kept engine's `max_loaded_models`, oldest first. The newest holds.
        self._caps: dict[object, int | None] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def admit(self, key: str, quota: Quota, tokens: int, redis: str | None) -> Lease:
        if self._quotas is None:
            from tokenweir.shared.quotas import Quotas  # Its libraries take a while to load.

            self._quotas = Quotas()
        return await self._quotas.admit(key, quota, tokens, redis)

    async def take_place(
        self, backend: str, client: str, limit: int, max_queue: int, patience: float
    ) -> Lease:
        if backend not in self._gates:
            self._gates[backend] = Gate(backend)
        return await self._gates[backend].enter(client, limit, max_queue, patience)

    async def keep_engine(self, name: str, options: EngineOptions, most: int | None) -> Lease:
        """The value is the engine's id and socket. It is closed when no config keeps it."""
        identity = f"{name} {identity_of(options)}"
        self._caps[mine := object()] = self._residency.limit = most
        if identity not in self._engines:
            self._engines[identity] = HostedEngine(name, options, self._residency)
        engine = self._engines[identity]
        engine.wanted_by.append(options)

        def release() -> None:
            del self._caps[mine]
            self._residency.limit = next(reversed(self._caps.values()), None)
            engine.wanted_by.remove(options)
            if not engine.wanted_by:
                self._closing.add(task := asyncio.create_task(self._engines.pop(identity).close()))
                task.add_done_callback(self._closing.discard)

        return Lease(release, (identity, engine.socket_path))

    async def preload_engine(self, identity: str) -> None:
        await self._engines[identity].preload()

    async def use_engine(self, identity: str) -> Lease:
        return await self._engines[identity].use()

    async def engine_state(self, identity: str) -> EngineState:
        return self._engines[identity].state

    async def all_metrics(self) -> bytes | None:
        """Those of all workers together, or None if there are no workers."""
        return await self._gather_metrics() if self._gather_metrics else None

    async def close(self) -> None:
        await asyncio.gather(*self._closing)
        if self._quotas is not None:
            await self._quotas.close()
