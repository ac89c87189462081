"""The hub keeps what all workers share. It lives in the main process."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from tokenweir.keys import Quota
from tokenweir.shared.engine_host import EngineHost
from tokenweir.shared.gate import Gate
from tokenweir.shared.lease import Lease

if TYPE_CHECKING:
    from tokenweir.shared.quotas import Quotas


class Hub(EngineHost):
    """Limits come with each call, so that old and new configs can use it side by side.

    A worker has a stand-in with the same async methods, which calls these over a `Link`.
    """

    def __init__(self, gather_metrics: Callable[[], Awaitable[bytes]] | None = None) -> None:
        super().__init__()
        self._gather_metrics = gather_metrics
        self._quotas: Quotas | None = None
        self._gates: dict[str, Gate] = {}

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

    async def all_metrics(self) -> bytes | None:
        """Those of all workers together, or None if there are no workers."""
        return await self._gather_metrics() if self._gather_metrics else None

    async def close(self) -> None:
        await super().close()
        if self._quotas is not None:
            await self._quotas.close()
