"""What a plugin's store does, in memory and in Redis alike. A test module gives `new_store`."""

import asyncio

import pytest

from tokenweir import Reject
from tokenweir.hub import plugin_stores


async def test_values_come_back_as_copies_until_they_expire(new_store):
    store = new_store()
    assert await store.get("a", "none") == "none"
    for value in ([1, {"b": None}], "", 0, "\ud800"):
        assert await store.set("a", value)
        assert await store.get("a", "none") == value
    assert not await store.set("a", 1, if_absent=True)
    await store.delete("a")
    assert await store.set("a", 1, ttl=0.05, if_absent=True)
    await asyncio.sleep(0.06)
    assert await store.get("a") is None
    await store.set("x" * 5000, 1)
    assert [await store.get("x" * size) for size in (5000, 5001)] == [1, None]


async def test_counters_add_up_and_keep_their_first_expiry(new_store):
    store = new_store()
    totals = await asyncio.gather(*(store.incr("n") for _ in range(50)))
    assert sorted(totals) == list(range(1, 51))
    assert await store.incr("n", -0.5) == await store.get("n") == 49.5
    await store.set("seeded", 2**55)
    assert await store.incr("seeded") == 2**55 + 1
    await store.incr("short", ttl=0.05)
    await store.incr("short", ttl=60)
    await asyncio.sleep(0.06)
    assert await store.get("short") is None
    await store.set("word", "1")
    with pytest.raises(TypeError, match="not a number"):
        await store.incr("word")


async def test_a_full_store_drops_old_values_but_no_counter_and_nothing_of_another_plugin(
    new_store, monkeypatch
):
    monkeypatch.setattr(plugin_stores, "_BYTES_OF_VALUES", 4000)
    monkeypatch.setattr(plugin_stores, "_MOST_COUNTERS", 2)
    monkeypatch.setattr(plugin_stores, "_SWEEP_GAP", 0)
    store, other = new_store(), new_store("other")
    await other.set("0", "theirs")
    await store.incr("budget", 7)
    await store.set("used", 1)
    for n in range(20):
        await store.set(str(n), "x" * 500)
        assert await store.get("used") == 1
    assert [await store.get("0"), await other.get("0")] == [None, "theirs"]
    await store.incr("short", ttl=0.3)
    with pytest.raises(Reject, match="no room"):
        await store.incr("third")
    await asyncio.sleep(0.32)
    assert [await store.incr("third"), await store.incr("budget")] == [1, 8]
