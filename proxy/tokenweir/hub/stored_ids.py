"""Whose each stored response is, and which replica has it: in memory, and in Redis if it is set."""

import collections
import hashlib
import time
from typing import NamedTuple

import msgspec

from tokenweir.hub.redis_pool import RedisPool, Unusable
from tokenweir.util.errors import Failure

# Each key has a limit of its own, so that none can push out another's ids.
_MOST_A_KEY = 100_000
_TOLD_AT_ONCE = 100
# As long as OpenAI keeps a response.
_SECONDS_KEPT = 30 * 24 * 3600
# Each id is a hash from its keys to its origin, and each key has a set of its ids by last use.
_RECORD = """
local owner, origin, now, kept, most = ARGV[1], ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
for n = 2, #KEYS do
  redis.call('HSET', KEYS[n], owner, origin)
  redis.call('EXPIRE', KEYS[n], kept)
  redis.call('ZADD', KEYS[1], now, KEYS[n])
end
redis.call('EXPIRE', KEYS[1], kept)
while redis.call('ZCARD', KEYS[1]) > most do
  redis.call('HDEL', redis.call('ZPOPMIN', KEYS[1])[1], owner)
end
"""


class Origin(NamedTuple):
    #: As the client named it, which decides the chain.
    model: str | None
    backend: str
    url: str | None


class Found(NamedTuple):
    #: None unless the id is this key's.
    origin: Origin | None
    is_anothers: bool


class IdTable:
    def __init__(self) -> None:
        #: What Redis has not been told yet.
        self._untold: collections.deque[tuple[str, list[bytes], Origin]] = collections.deque(
            maxlen=_MOST_A_KEY
        )
        #: Least recently used first.
        self._by_key: dict[str, collections.OrderedDict[bytes, Origin]] = collections.defaultdict(
            collections.OrderedDict
        )

    async def record(
        self, key: str, ids: list[str], origin: Origin, redis: RedisPool | None
    ) -> None:
        own, digests = self._by_key[key], list(map(_digest, ids))
        for digest in digests:
            own[digest] = origin
            own.move_to_end(digest)
        while len(own) > _MOST_A_KEY:
            own.popitem(last=False)
        if redis is not None:
            self._untold.append((key, digests, origin))
            await self._tell(redis)

    async def _tell(self, redis: RedisPool) -> None:
        """Newest first, since a client is waiting for that one. Then a few that an outage left."""
        for _ in range(min(len(self._untold), _TOLD_AT_ONCE)):
            if not self._untold:
                return
            key, digests, origin = untold = self._untold.pop()
            names = [f"tokenweir:ids/{key}", *map(_redis_name, digests)]
            values = (key, msgspec.json.encode(origin), time.time(), _SECONDS_KEPT, _MOST_A_KEY)
            try:
                async with redis.use(key):
                    await redis.client.eval(_RECORD, len(names), *names, *values)
            except Unusable:
                self._untold.append(untold)
                return

    async def look_up(self, key: str, ids: list[str], redis: RedisPool | None) -> list[Found]:
        digests = list(map(_digest, ids))
        found = [self._find(key, digest) for digest in digests]
        if redis is None or all(each.origin for each in found):
            return found
        try:
            async with redis.use(key):
                steps = redis.client.pipeline(transaction=False)
                for digest in digests:
                    steps.hgetall(_redis_name(digest))
                shared = await steps.execute()
        except Unusable:
            # A 404 would make a client give up its conversation.
            message = "Redis, which knows whose each stored response is, does not answer."
            raise Failure(message, 503, code="redis_down", headers={"Retry-After": "2"}) from None
        for place, owners in enumerate(shared):
            if owners and not found[place].origin:
                own = owners.get(key.encode())
                found[place] = Found(own and msgspec.json.decode(own, type=Origin), not own)
        return found

    def _find(self, key: str, digest: bytes) -> Found:
        if origin := self._by_key[key].get(digest):
            return Found(origin, False)
        return Found(None, any(digest in ids for ids in self._by_key.values()))


def _digest(id: str) -> bytes:
    """Ids can be long, and are themselves the right to read."""
    return hashlib.blake2b(id.encode(errors="replace"), digest_size=16).digest()


def _redis_name(digest: bytes) -> str:
    return f"tokenweir:id/{digest.hex()}"
