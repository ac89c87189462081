"""Plugins' stores in a real Redis."""

import asyncio

import pytest

from store_cases import *  # noqa: F403
from test_redis import redis  # noqa: F401 (a fixture)
from tokenweir import Reject, Store
from tokenweir.hub import redis_pool
from tokenweir.hub.hub import Hub


@pytest.fixture
def new_store(redis, stack):  # noqa: F811
    def make(name="plugin"):
        """Each is on a machine of its own."""
        store, hub = Store(name), Hub()
        stack.push_async_callback(hub.close)
        store._connect(hub, redis.url)
        return store

    return make


async def test_counting_goes_on_in_an_outage_and_is_added_afterwards(
    new_store,
    redis,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setattr(redis_pool, "_RETRY_AFTER", 0.05)
    one, other = new_store(), new_store()
    assert [await one.incr("n", 5, ttl=60), await other.incr("n")] == [5, 6]
    redis.stop()
    assert [await other.incr("n", 10), await other.get("n"), await other.incr("new")] == [16, 16, 1]
    for call in (other.get("value"), other.set("value", 1)):
        with pytest.raises(Reject, match="Redis"):
            await call
    await redis.start()  # With nothing in it.
    await asyncio.sleep(0.06)
    assert await other.incr("n") == 11
    assert [await one.get("n"), await one.get("new")] == [11, 1]
