"""What plugins keep in their stores: in Redis if it is set, and else in memory.

Each plugin has limits of its own. Values make room for newer ones. A counter may be someone's
budget, so it stays until it expires, and a new one is refused if there is no room.
"""

import collections
import itertools
import math
import time
from typing import NamedTuple, cast

from tokenweir.core.store import Operation
from tokenweir.hub.redis_pool import RedisPool, Unusable
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure

_BYTES_OF_VALUES = 32 * 2**20
_MOST_COUNTERS = 100_000
_OVERHEAD = 256
_SWEEP_GAP = 1.0
_TOLD_AT_ONCE = 20

# Each plugin has a hash of values and one of counters, a set of names by expiry and one of values
# by last use, and the values' size. The reply is the entry, and the seconds that it has left.
_SCRIPT = """
local values, counters, ends, used, size = unpack(KEYS)
local kind, name, data, ttl = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local overhead, most_bytes, most_counters = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function drop_value(name)
  local length = redis.call('HSTRLEN', values, name)
  if length > 0 then
    redis.call('HDEL', values, name)
    redis.call('ZREM', used, name)
    redis.call('DECRBY', size, length + #name + overhead)
  end
end
local function drop(name)
  drop_value(name)
  redis.call('HDEL', counters, name)
  redis.call('ZREM', ends, name)
end
local function end_of(name) return tonumber(redis.call('ZSCORE', ends, name) or math.huge) end
local function reply(entry) return {entry, tostring(end_of(name) - now)} end
if end_of(name) <= now then drop(name) end
for _, old in ipairs(redis.call('ZRANGEBYSCORE', ends, 0, now, 'LIMIT', 0, 20)) do drop(old) end
local count, value = redis.call('HGET', counters, name), redis.call('HGET', values, name)
if kind == 'incr' then
  if value and not string.match(value, '^-?%d') then return reply(false) end
  if not count and redis.call('HLEN', counters) >= most_counters then return {false, 'full'} end
  if value then
    drop_value(name)
    redis.call('HSET', counters, name, value)
  elseif not count and ttl then
    redis.call('ZADD', ends, now + ttl, name)
  end
  return reply(redis.call('HINCRBYFLOAT', counters, name, data))
end
if kind == 'get' or (kind == 'add' and (count or value)) then
  if value then redis.call('ZADD', used, now, name) end
  return reply(count or value)
end
drop(name)
if kind ~= 'delete' then
  redis.call('HSET', values, name, data)
  redis.call('ZADD', used, now, name)
  if ttl then redis.call('ZADD', ends, now + ttl, name) end
  redis.call('INCRBY', size, #data + #name + overhead)
  while tonumber(redis.call('GET', size)) > most_bytes do
    local oldest = redis.call('ZPOPMIN', used)[1]
    if oldest then drop(oldest) else redis.call('SET', size, 0) end
  end
end
return reply(false)
"""


class _Entry(NamedTuple):
    data: bytes
    expires: float


class PluginStore:
    """With Redis, the memory holds the counters' last known totals, to go on from in an outage."""

    def __init__(self, plugin: str, redis: RedisPool | None) -> None:
        self._plugin = plugin
        self._redis = redis
        #: Least recently used first.
        self._values: collections.OrderedDict[bytes, _Entry] = collections.OrderedDict()
        self._size = 0
        self._counters: dict[bytes, _Entry] = {}
        self._swept_at = -math.inf
        #: What was added to each counter while Redis was down.
        self._untold: dict[bytes, float] = {}

    async def use(self, operation: Operation) -> bytes | None:
        if self._redis is None:
            return self._in_memory(operation)
        kind, name, data, _ = operation
        try:
            for untold in [name, *itertools.islice(self._untold, _TOLD_AT_ONCE)]:
                await self._tell(untold)
            return await self._in_redis(operation)
        except Unusable:
            if kind != "incr" and not (kind == "get" and self._find(name)):
                message = f"Redis, which holds the store of plugin {self._plugin}, does not answer."
                retry = {"Retry-After": "2"}
                raise Failure(message, 503, code="redis_down", headers=retry) from None
        total = self._in_memory(operation)
        if kind == "incr":
            self._untold[name] = self._untold.get(name, 0) + jsonio.loads(data)
        return total

    async def _tell(self, name: bytes) -> None:
        entry = self._find(name)
        if (amount := self._untold.pop(name, None)) is None or entry is None:
            return
        ttl = None if entry.expires == math.inf else entry.expires - time.time()
        try:
            await self._in_redis(Operation("incr", name, jsonio.dumps(amount), ttl))
        except Unusable:
            self._untold[name] = self._untold.get(name, 0) + amount
            raise

    async def _in_redis(self, operation: Operation) -> bytes | None:
        assert self._redis is not None
        kind, name, data, ttl = operation
        parts = ("values", "counters", "ends", "used", "size")
        names = [f"tokenweir:store/{self._plugin}/{part}" for part in parts]
        values = (kind, name, data, ttl or "", _OVERHEAD, _BYTES_OF_VALUES, _MOST_COUNTERS)
        async with self._redis.use(f"store/{self._plugin}"):
            reply = await self._redis.client.eval(_SCRIPT, len(names), *names, *values)
        found, left = cast(tuple[bytes | None, bytes], reply)
        if left == b"full":
            raise self._full()
        if found and (name in self._counters or (kind == "incr" and self._has_room())):
            self._counters[name] = _Entry(found, time.time() + float(left))
        if not (found and found[:1] in b"-0123456789"):
            self._drop(name)
        return found

    def _in_memory(self, operation: Operation) -> bytes | None:
        kind, name, data, ttl = operation
        entry, expires = self._find(name), time.time() + (ttl or math.inf)
        if kind == "incr":
            return self._add_to(name, entry or _Entry(b"0", expires), jsonio.loads(data))
        if kind == "get" or (kind == "add" and entry):
            return entry.data if entry else None
        self._drop(name)
        if kind != "delete":
            self._values[name] = _Entry(data, expires)
            self._size += len(name) + len(data) + _OVERHEAD
            while self._size > _BYTES_OF_VALUES:
                self._drop(next(iter(self._values)))
        return None

    def _add_to(self, name: bytes, entry: _Entry, amount: float) -> bytes | None:
        if type(before := jsonio.loads(entry.data)) not in (int, float):
            return None
        if name not in self._counters:
            if not self._has_room():
                raise self._full()
            self._drop(name)
        self._counters[name] = entry = _Entry(jsonio.dumps(before + amount), entry.expires)
        return entry.data

    def _find(self, name: bytes) -> _Entry | None:
        if entry := self._values.get(name):
            self._values.move_to_end(name)
        if (entry := entry or self._counters.get(name)) and entry.expires <= time.time():
            self._drop(name)
            return None
        return entry

    def _drop(self, name: bytes) -> None:
        self._counters.pop(name, None)
        self._untold.pop(name, None)
        if entry := self._values.pop(name, None):
            self._size -= len(name) + len(entry.data) + _OVERHEAD

    def _has_room(self) -> bool:
        now = time.time()
        if len(self._counters) >= _MOST_COUNTERS and now - self._swept_at >= _SWEEP_GAP:
            self._swept_at = now
            for name in [name for name, entry in self._counters.items() if entry.expires <= now]:
                self._drop(name)
        return len(self._counters) < _MOST_COUNTERS

    def _full(self) -> Failure:
        message = f"Plugin {self._plugin} has {_MOST_COUNTERS:,} counters, and no room for another."
        return Failure(message, 503, code="store_full")
