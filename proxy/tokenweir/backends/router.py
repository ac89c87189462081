"""From the model that a client names to the replicas to try."""

import asyncio
import time
from fnmatch import fnmatchcase

from tokenweir.backends.client.common import Exhausted
from tokenweir.backends.embedded import Engine
from tokenweir.backends.on_demand import OnDemand
from tokenweir.backends.pool import Pool
from tokenweir.backends.replica import Replica
from tokenweir.config.model import Config, Destination, Route
from tokenweir.core.exchange import Exchange
from tokenweir.hub.hub import Hub
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.util.errors import Reject, StartupError

_RELIST, _RELIST_ON_MISS = 10.0, 1.0
_MODELS_IN_MESSAGE = 30
_QUEUE_A_PLACE = 4


class Router:
    def __init__(self, config: Config, hub: Hub) -> None:
        self._hub = hub
        self._keys = config.keys
        self._queue_patience = config.timeouts.queue
        self.pools = {name: Pool(name, config) for name in config.backends}
        self.routes = config.routes
        self._direct = {name: Route([], [Destination(name)], config.chain) for name in self.pools}
        self._sole = next(iter(self._direct.values())) if len(self.pools) == 1 else None
        self._listing: asyncio.Task[Exhausted | None] | None = None
        self._listed_at = 0.0
        self._holding_keys = {name for name, pool in self.pools.items() if pool.holds_key}
        # A misspelt adapter's name must not get the model without the adapter.
        has_adapters = any(getattr(each, "adapters", None) for each in config.backends.values())
        self._takes_any_name = self._sole is not None and not has_adapters
        #: Whether the model that a request names has no bearing on where it goes.
        self.is_trivial = self._takes_any_name and not self.routes

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self.pools.values() for replica in pool.replicas]

    @property
    def own_listing(self) -> Pool | None:
        """The server whose /v1/models can be relayed as it is, there being nothing to merge."""
        pool = next(iter(self.pools.values()))
        is_alone = self.is_trivial and len(pool.replicas) == 1
        return pool if is_alone and not pool.declared_models else None

    def knows(self, model: str) -> bool:
        """Whether the config or a backend names this model, rather than only a client."""
        return (
            model in self.pools
            or any(pool.listed_as(model) for pool in self.pools.values())
            or any(model in route.models for route in self.routes)
        )

    def match(self, model: str | None) -> Route | None:
        """The route for a model, going by what the backends last listed."""
        for route in self.routes:
            if any(model == each or fnmatchcase(model or "", each) for each in route.models):
                return route
        if self.routes:
            return None
        if self._takes_any_name or model is None:
            return self._sole
        if model in self.pools:
            return self._direct[model]
        for has in (Pool.serves, Pool.listed_as):
            for name, pool in self.pools.items():
                if has(pool, model):
                    return self._direct[name]
        return None

    async def route(self, model: str | None, exchange: Exchange) -> Route:
        if self.is_trivial and self._sole:
            return self._sole
        route = self.match(model)
        if route is None and model is None and not exchange._target.api.is_known:
            if self._sole is None:
                message = (
                    f"There is no {exchange.method} {exchange.path[:200]} here. With several "
                    "backends, such a path is passed on only if the request names a model."
                )
                raise Reject(message, 404, code="unknown_url")
            return self._sole
        if not self.routes and not self._sole:
            age = time.monotonic() - self._listed_at
            if self._listing is None or (
                self._listing.done() and age > (_RELIST_ON_MISS if route is None else _RELIST)
            ):
                self._listing = asyncio.create_task(self._relist())
            if route is None:
                if exhausted := await asyncio.shield(self._listing):
                    raise exhausted.with_traceback(None)
                route = self.match(model)
        if route is None:
            raise self.not_found(model, exchange)
        return route

    async def _relist(self) -> Exhausted | None:
        # With no client's headers: its key is for one of the backends, and we do not know which.
        upstreams = [pool for pool in self.pools.values() if not pool.is_embedded]
        try:
            await asyncio.gather(*(pool.models(Headers()) for pool in upstreams))
        except Exhausted as exhausted:
            return exhausted
        self._listed_at = time.monotonic()
        return None

    def may_see(self, model: str, exchange: Exchange) -> bool:
        key = self._keys.by_name.get(exchange.key_name or "")
        return key is None or key.allows(model)

    def not_found(self, model: str | None, exchange: Exchange) -> Reject:
        names = [each for route in self.routes for each in route.models] or [
            each
            for pool in self.pools.values()
            for each in (pool.name, *pool.declared_models, *pool.listed_models)
        ]
        names = [name for name in dict.fromkeys(names) if self.may_see(name, exchange)]
        shown = ", ".join(names[:_MODELS_IN_MESSAGE])
        more = " and more (see /v1/models)" if len(names) > _MODELS_IN_MESSAGE else ""
        if silent := [name for name, pool in self.pools.items() if pool.listing_failed]:
            known = [name for name in silent if self.may_see(name, exchange)]
            more += f"; the models of {', '.join(known) or 'a backend'} could not be listed"
        problem = "No model was named" if model is None else f"There is no model {model[:200]!r}"
        return Reject(f"{problem}. The models are: {shown}{more}.", 404, "model", "model_not_found")

    def holds_key(self, route: Route) -> bool:
        held = self._holding_keys
        return bool(held) and any(stop.backend in held for stop in route.destinations)

    def replica_states(self) -> list[tuple[str, str, bool]]:
        """Each server's backend and URL, and whether it is thought to be up."""
        return [(r.backend_name, r.url, r.health.is_up) for r in self.replicas if r.url]

    async def take_place(self, pool: Pool, client: str | None) -> Lease:
        limit = pool.max_concurrent or 0
        max_queue: int | None = getattr(pool.options, "max_queue", None)
        max_queue = _QUEUE_A_PLACE * limit if max_queue is None else max_queue
        return await self._hub.take_place(pool.name, client, limit, max_queue, self._queue_patience)

    def refuse_loops(self, port: int) -> None:
        for replica in self.replicas:
            if replica.address.is_local(port):
                raise StartupError(
                    f"backend {replica.backend_name} is at {replica.url}, which is where "
                    "tokenweir itself would listen; choose another port with --port"
                )

    async def start(self) -> None:
        covered = {stop.backend for route in self.routes for stop in route.destinations[:-1]}
        for name, pool in self.pools.items():
            await pool.start(self._hub, has_fallback=name in covered)

    async def preload(self) -> None:
        for replica in self.replicas:
            if isinstance(replica, OnDemand):
                await replica.preload()

    async def devices(self) -> dict[str, str | None]:
        """Where and how each embedded model runs, if it has been loaded."""
        engines = [replica for replica in self.replicas if isinstance(replica, Engine)]
        return {each.backend_name: (await each.state()).device for each in engines}

    async def close(self) -> None:
        if self._listing is not None:
            self._listing.cancel()
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
