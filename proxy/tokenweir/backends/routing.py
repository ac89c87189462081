"""From the model that a client names to the replicas to try."""

import asyncio
import time
from fnmatch import fnmatchcase

from tokenweir.backends.pool import Pool
from tokenweir.backends.replica import Replica
from tokenweir.backends.residency import Residency
from tokenweir.config import Config, Destination, Route
from tokenweir.errors import Reject, StartupError
from tokenweir.exchange import Exchange
from tokenweir.headers import Headers

_RELIST, _RELIST_ON_MISS = 10.0, 1.0
_MODELS_IN_MESSAGE = 30


class Router:
    def __init__(self, config: Config) -> None:
        residency = Residency(config.max_loaded_models)
        self.pools = {name: Pool(name, config, residency) for name in config.backends}
        self.routes = config.routes
        self._direct = {name: Route([], [Destination(name)], config.chain) for name in self.pools}
        self._sole = next(iter(self._direct.values())) if len(self.pools) == 1 else None
        self._listing: asyncio.Task[None] | None = None
        self._listed_at = 0.0
        #: Whether the model that a request names has no bearing on where it goes.
        self.is_trivial = self._sole is not None and not self.routes

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self.pools.values() for replica in pool.replicas]

    @property
    def own_listing(self) -> Pool | None:
        """The server whose /v1/models can be relayed as it is, there being nothing to merge."""
        pool = next(iter(self.pools.values()))
        return pool if self.is_trivial and not pool.declared_models else None

    def knows(self, model: str) -> bool:
        """Whether the config or a backend names this model, rather than only a client."""
        return (
            model in self.pools
            or any(pool.serves(model) for pool in self.pools.values())
            or any(model in route.models for route in self.routes)
        )

    def match(self, model: str | None) -> Route | None:
        """The route for a model, going by what the backends last listed."""
        for route in self.routes:
            if any(model == each or fnmatchcase(model or "", each) for each in route.models):
                return route
        if self.routes:
            return None
        if self._sole or model is None:
            return self._sole
        serving = (name for name, pool in self.pools.items() if pool.serves(model))
        return self._direct.get(next(serving, model) if model not in self.pools else model)

    async def route(self, model: str | None, exchange: Exchange) -> Route:
        route = self.match(model)
        if not self.routes and not self._sole:
            age = time.monotonic() - self._listed_at
            if self._listing is None or (
                self._listing.done() and age > (_RELIST_ON_MISS if route is None else _RELIST)
            ):
                self._listing = asyncio.create_task(self._relist())
            if route is None:
                await asyncio.shield(self._listing)
                route = self.match(model)
        if route is None and model is None and exchange.endpoint == "other":
            route = self._sole
        if route is None:
            raise self.not_found(model)
        return route

    async def _relist(self) -> None:
        # With no client's headers: its key is for one of the backends, and we do not know which.
        upstreams = [pool for pool in self.pools.values() if not pool.is_embedded]
        await asyncio.gather(*(pool.models(Headers()) for pool in upstreams))
        self._listed_at = time.monotonic()

    def not_found(self, model: str | None) -> Reject:
        names = [each for route in self.routes for each in route.models] or [
            each
            for pool in self.pools.values()
            for each in (pool.name, *pool.declared_models, *pool.listed_models)
        ]
        names = list(dict.fromkeys(names))
        shown = ", ".join(names[:_MODELS_IN_MESSAGE])
        more = " and more (see /v1/models)" if len(names) > _MODELS_IN_MESSAGE else ""
        if silent := [name for name, pool in self.pools.items() if pool.listing_failed]:
            more += f"; the models of {', '.join(silent)} could not be listed"
        problem = "No model was named" if model is None else f"There is no model {model[:200]!r}"
        return Reject(f"{problem}. The models are: {shown}{more}.", 404, "model", "model_not_found")

    def holds_key(self, route: Route) -> bool:
        return any(self.pools[stop.backend].holds_key for stop in route.destinations)

    def attempts(self, route: Route) -> list[tuple[Replica, str | None]]:
        """Each replica to try, in order, with the name that the model has there."""
        return [
            (replica, stop.upstream_model)
            for stop in route.destinations
            for replica in self.pools[stop.backend].least_busy_first()
        ]

    def refuse_loops(self, port: int) -> None:
        for replica in self.replicas:
            if replica.address.is_local(port):
                raise StartupError(
                    f"backend {replica.backend_name} is at {replica.url}, which is where "
                    "tokenweir itself would listen; choose another port with --port"
                )

    async def start(self) -> None:
        for replica in self.replicas:
            await replica.start()

    async def close(self) -> None:
        if self._listing is not None:
            self._listing.cancel()
        await asyncio.gather(*(replica.close() for replica in self.replicas))
