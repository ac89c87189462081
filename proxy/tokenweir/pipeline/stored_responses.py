"""What a server has stored belongs to the key that made it, and is at the replica that made it.

A server sees only the proxy's key, so the proxy has to remember whose each id is.
"""

from typing import Any, NamedTuple

from tokenweir.apis import stored, usage
from tokenweir.apis.endpoints import Target
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.model import Config, Destination, Route
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.hub.hub import Hub
from tokenweir.hub.stored_ids import Origin
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.payload import Payload
from tokenweir.util.errors import Failure, Reject

_MOST_IDS = 10_000


def ids_in(seen: Payload) -> Any:
    """Its JSON, or of a large reply just the ids, status and usage."""
    if isinstance(seen, Reply) and len(data := seen._bytes or b"") > UNCOUNTED:
        return usage.outline(data, with_ids=True)[0]
    return seen._peek()


class Home(NamedTuple):
    destination: Destination
    #: None if the backend no longer has it.
    replica: Replica | None


class StoredIds:
    """The ids in one request and its reply."""

    def __init__(
        self, config: Config, router: Router, hub: Hub, target: Target, exchange: Exchange
    ) -> None:
        self._redis = config.redis
        self._router = router
        self._hub = hub
        self._target = target
        self._exchange = exchange
        #: With `keys`, no plugin can change whose the request is.
        self._key = exchange.key_name
        self._used: list[str] = []
        self._noted: set[str] = set()
        #: Where the request's ids were made.
        self.origin: Origin | None = None

    @property
    def _owner(self) -> str:
        return str(self._key or self._exchange.key_name or "")

    @property
    def matters(self) -> bool:
        """Not with one server and no keys."""
        replicas = self._router.replicas
        return bool(self._owner or len(replicas) > 1 or replicas[0].pinned)

    async def check(self) -> None:
        """Raise a 404 for an id that is not this key's, and find the `origin` of the others."""
        target = self._target
        references = list(stored.references(target.path, target.stored_id, self._exchange.body))
        if len(references) > _MOST_IDS:
            raise Reject(
                f"A request may refer to at most {_MOST_IDS:,} stored items.", param="input"
            )
        owner = self._owner
        self._used = [each.name for each in references if each.rule != "loose"]
        names, self.origin = [each.name for each in references], None
        try:
            found = await self._hub.look_up_ids(owner, names, self._redis) if names else []
        except Failure:
            if self._used:
                raise
            return  # The request has all its history with it, so it can do without Redis.
        for reference, (origin, is_anothers) in zip(references, found, strict=True):
            if origin is None and owner and (is_anothers or reference.rule == "own"):
                raise stored.not_found(reference)
            if reference.rule != "loose":
                self.origin = self.origin or origin

    def home(self, route: Route) -> Home | None:
        """None if the request is now for another backend, which then has the last word."""
        origin = self.origin
        if origin is None or origin.backend not in self._router.pools:
            return None
        stops = [stop for stop in route.destinations if stop.backend == origin.backend]
        if self._target.stored_id is not None:
            stops = [Destination(origin.backend)]
        replicas = self._router.pools[origin.backend].replicas
        replica = next((each for each in replicas if each.url == origin.url), None)
        return Home(stops[0], replica) if stops else None

    async def note(self, json: Any, model: str | None, replica: Replica) -> None:
        """Remember the ids in a reply or an event, before the client can use them."""
        made = stored.made_in(self._exchange.body, json)
        if ids := [each.name for each in made if each.name not in self._noted]:
            # What the request used, such as a conversation, is now this key's and fresh too.
            ids += [] if self._noted else self._used
            self._noted.update(ids)
            origin = Origin((model or "")[:256] or None, replica.backend_name, replica.url)
            await self._hub.record_ids(self._owner, ids[:_MOST_IDS], origin, self._redis)
