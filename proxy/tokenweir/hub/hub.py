"""The hub keeps what all workers share. It lives in the main process."""

from collections.abc import Awaitable, Callable

from tokenweir.config.keys import Quota
from tokenweir.core.store import Operation
from tokenweir.hub.engine_host import EngineHost
from tokenweir.hub.lease import Lease
from tokenweir.hub.plugin_stores import PluginStore
from tokenweir.hub.quotas import Quotas
from tokenweir.hub.redis_pool import RedisPool
from tokenweir.hub.request_queue import RequestQueue
from tokenweir.hub.response_store import ResponseStore, Turn
from tokenweir.hub.stored_ids import Found, IdTable, Origin


class Hub(EngineHost):
    """Limits come with each call, so that old and new configs can use it side by side.

    A worker has a stand-in with the same async methods, which calls these over a `Rpc`.
    """

    def __init__(self, gather_metrics: Callable[[], Awaitable[bytes]] | None = None) -> None:
        super().__init__()
        self._gather_metrics = gather_metrics
        self._quotas = Quotas()
        self._ids = IdTable()
        self._responses = ResponseStore()
        self._stores: dict[tuple[str, str | None], PluginStore] = {}
        self._redis: dict[str, RedisPool] = {}
        self._queues: dict[str, RequestQueue] = {}

    async def admit(self, key: str, quota: Quota, redis: str | None) -> Lease:
        return await self._quotas.admit(key, quota, self._link_to(redis))

    async def reserve(self, claim: str, prompt: int, most_output: int | None) -> None:
        await self._quotas.reserve(claim, prompt, most_output)

    async def record_ids(self, key: str, ids: list[str], origin: Origin, redis: str | None) -> None:
        await self._ids.record(key, ids, origin, self._link_to(redis))

    async def look_up_ids(self, key: str, ids: list[str], redis: str | None) -> list[Found]:
        return await self._ids.look_up(key, ids, self._link_to(redis))

    async def keep_response(self, key: str, id: str, turn: Turn, redis: str | None) -> None:
        await self._responses.keep(key, id, turn, self._link_to(redis))

    async def read_responses(
        self, key: str, ids: list[str], with_earlier: bool, redis: str | None
    ) -> list[list[Turn]]:
        link = self._link_to(redis)
        return [await self._responses.read(key, id, with_earlier, link) for id in ids]

    async def delete_response(self, key: str, id: str, redis: str | None) -> bool:
        return await self._responses.delete(key, id, self._link_to(redis))

    async def use_store(self, plugin: str, operation: Operation, redis: str | None) -> bytes | None:
        if (plugin, redis) not in self._stores:
            self._stores[plugin, redis] = PluginStore(plugin, self._link_to(redis))
        return await self._stores[plugin, redis].use(operation)

    def _link_to(self, redis: str | None) -> RedisPool | None:
        if redis is not None and redis not in self._redis:
            self._redis[redis] = RedisPool(redis)
        return None if redis is None else self._redis[redis]

    async def take_place(
        self, backend: str, client: str | None, limit: int, max_queue: int, patience: float
    ) -> Lease:
        if backend not in self._queues:
            self._queues[backend] = RequestQueue(backend)
        return await self._queues[backend].enter(client, limit, max_queue, patience)

    async def all_metrics(self) -> bytes | None:
        """Those of all workers together, or None if there are no workers."""
        return await self._gather_metrics() if self._gather_metrics else None

    async def close(self) -> None:
        await super().close()
        await self._quotas.close()
        for link in self._redis.values():
            await link.close()
