"""The responses that the proxy made by translating: in Redis if it is set, and else in memory.

A response holds only its own turn, and names the one before it. Reading a conversation counts as
a use of all its turns, so one that goes on is the last to be evicted.
"""

import collections
import time
from typing import Any, NamedTuple

from tokenweir.hub.redis_pool import RedisPool, Unusable
from tokenweir.util.errors import Failure

# A key over its own limit loses its own responses. Over the other limit, the key that holds the
# most does, so whatever the others do, each key keeps up to an equal share.
_BYTES_A_KEY = 128 * 1024 * 1024
_BYTES_IN_ALL = 512 * 1024 * 1024
# Since the last use. As long as OpenAI keeps a response.
_SECONDS_KEPT = 30 * 24 * 3600
_OVERHEAD = 512

# Each key has a hash of its responses, each after its parent's id and a space, and a set of their
# ids by last use. All keys share a set of their sizes, a set of their last uses, and a total.
_PRELUDE = """
local owner, id, now, kept = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local overhead, root = tonumber(ARGV[5]), 'tokenweir:responses/'
local sizes, active, total = root .. 'sizes', root .. 'active', root .. 'total'
local function data(key) return root .. 'data/' .. key end
local function used(key) return root .. 'used/' .. key end
local function size_of(key) return tonumber(redis.call('ZSCORE', sizes, key) or 0) end
local function resize(key, by)
  redis.call('ZINCRBY', sizes, by, key)
  redis.call('INCRBY', total, by)
end
local function forget(key)
  redis.call('DECRBY', total, size_of(key))
  redis.call('UNLINK', data(key), used(key))
  redis.call('ZREM', sizes, key)
  redis.call('ZREM', active, key)
end
local function drop(key, name)
  local size = redis.call('HSTRLEN', data(key), name)
  redis.call('ZREM', used(key), name)
  if redis.call('HDEL', data(key), name) == 0 then return 0 end
  resize(key, -size - overhead)
  return 1
end
local function evict(key)
  local oldest = redis.call('ZRANGE', used(key), 0, 0)[1]
  if oldest then drop(key, oldest) else forget(key) end
end
local function renew()
  redis.call('ZADD', active, now, owner)
  for _, name in ipairs({data(owner), used(owner), sizes, active, total}) do
    redis.call('EXPIRE', name, kept)
  end
end
for _, key in ipairs(redis.call('ZRANGEBYSCORE', active, 0, now - kept)) do forget(key) end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', used(owner), 0, now - kept)) do
  drop(owner, name)
end
"""
_KEEP = """
drop(owner, id)
redis.call('HSET', data(owner), id, ARGV[6])
redis.call('ZADD', used(owner), now, id)
resize(owner, #ARGV[6] + overhead)
renew()
while size_of(owner) > tonumber(ARGV[7]) do evict(owner) end
while tonumber(redis.call('GET', total)) > tonumber(ARGV[8]) do
  local largest = redis.call('ZRANGE', sizes, -1, -1)[1]
  if largest then evict(largest) else redis.call('SET', total, 0) end
end
"""
_READ = """
local found = {}
repeat
  local value = redis.call('HGET', data(owner), id)
  if not value then break end
  found[#found + 1] = value
  redis.call('ZADD', used(owner), now, id)
  id = string.match(value, '^%S*')
until id == '' or ARGV[6] == '0'
if #found > 0 then renew() end
return found
"""
_DELETE = "return drop(owner, id)"


class Turn(NamedTuple):
    #: The id of the response that it continues, or empty.
    parent: str
    data: bytes


class ResponseStore:
    """With Redis, the memory holds only what was made while Redis was down."""

    def __init__(self) -> None:
        self._memory = _Memory()

    async def keep(self, key: str, id: str, turn: Turn, redis: RedisPool | None) -> None:
        if _size(turn) > _BYTES_A_KEY:
            return
        if redis is not None:
            value = b"%b %b" % (turn.parent.encode(), turn.data)
            try:
                await _run(redis, _KEEP, key, id, value, _BYTES_A_KEY, _BYTES_IN_ALL)
            except Failure:
                pass
            else:
                return
        self._memory.keep(key, id, turn)

    async def read(
        self, key: str, id: str, with_earlier: bool, redis: RedisPool | None
    ) -> list[Turn]:
        """Newest first. If the last still names a parent, that one is gone or was not asked for."""
        turns: list[Turn] = []
        while id and (with_earlier or not turns):
            if turn := self._memory.use(key, id):
                turns.append(turn)
            elif redis and (values := await _run(redis, _READ, key, id, int(with_earlier))):
                halves = (value.split(b" ", 1) for value in values)
                turns += [Turn(parent.decode(), data) for parent, data in halves]
            else:
                break
            id = turns[-1].parent
        return turns

    async def delete(self, key: str, id: str, redis: RedisPool | None) -> bool:
        was_shared = redis is not None and bool(await _run(redis, _DELETE, key, id))
        return self._memory.delete(key, id) or was_shared


class _Memory:
    def __init__(self) -> None:
        #: Each key's turns, with the time of their last use. Least recently used first, at both
        #: levels.
        self._by_key: collections.OrderedDict[
            str, collections.OrderedDict[str, tuple[Turn, float]]
        ] = collections.OrderedDict()
        self._sizes: collections.Counter[str] = collections.Counter()
        self._total = 0

    def keep(self, key: str, id: str, turn: Turn) -> None:
        self.delete(key, id)
        self._by_key.setdefault(key, collections.OrderedDict())[id] = turn, time.time()
        self._by_key.move_to_end(key)
        self._sizes[key] += _size(turn)
        self._total += _size(turn)
        while self._sizes[key] > _BYTES_A_KEY:
            self._evict(key)
        while self._total > _BYTES_IN_ALL:
            self._evict(self._sizes.most_common(1)[0][0])

    def use(self, key: str, id: str) -> Turn | None:
        self._expire(key)
        if id not in self._by_key.get(key, ()):
            return None
        own = self._by_key[key]
        turn, _ = own.pop(id)
        own[id] = turn, time.time()
        self._by_key.move_to_end(key)
        return turn

    def delete(self, key: str, id: str) -> bool:
        self._expire(key)
        if is_there := id in self._by_key.get(key, ()):
            self._drop(key, id)
        return is_there

    def _expire(self, key: str) -> None:
        """Also of the key that has been idle longest, which may never come back."""
        limit = time.time() - _SECONDS_KEPT
        for each in (key, next(iter(self._by_key), key)):
            while (own := self._by_key.get(each)) and next(iter(own.values()))[1] <= limit:
                self._evict(each)

    def _evict(self, key: str) -> None:
        self._drop(key, next(iter(self._by_key[key])))

    def _drop(self, key: str, id: str) -> None:
        size = _size(self._by_key[key].pop(id)[0])
        self._sizes[key] -= size
        self._total -= size
        if not self._by_key[key]:
            del self._by_key[key], self._sizes[key]


def _size(turn: Turn) -> int:
    return len(turn.data) + _OVERHEAD


async def _run(redis: RedisPool, script: str, key: str, id: str, *more: object) -> Any:
    values = (key, id, time.time(), _SECONDS_KEPT, _OVERHEAD, *more)
    try:
        async with redis.use():
            return await redis.client.eval(_PRELUDE + script, 0, *values)
    except Unusable:
        # A 404 would make a client give up its conversation.
        message = "Redis, which holds the stored responses, does not answer."
        raise Failure(message, 503, code="redis_down", headers={"Retry-After": "2"}) from None
