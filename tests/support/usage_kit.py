"""For the tests of the usage plugin, on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import itertools
import time

import pytest
from aiohttp import web

from harness import completion
from tokenweir_plugins.usage import books
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import Database, Row

KEYS = {"team-a": "secret-a", "team-b": "secret-b"}
AS_A, AS_B = ({"api-key": secret} for secret in KEYS.values())


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(books, "FLUSH_EVERY", 0.01)
    monkeypatch.setattr(books, "SYNC_EVERY", 0.03)


@pytest.fixture
def metered(proxy, quick):
    """A client with team-a's key, of a proxy with these options for `usage`."""

    async def start(*others, config=None, **options):
        client = await proxy([*others, {"usage": options}], keys=KEYS, **config or {})
        client.session.headers.update(AS_A)
        return client

    return start


def slow_hundreds(upstream, pause=0.05):
    async def handler(_):
        await asyncio.sleep(pause)
        return web.json_response(completion(usage={"prompt_tokens": 1, "completion_tokens": 99}))

    upstream.handler = handler


def row(moment=None, key="team-a", model="m", tokens=(3, 1, 2), cost=None, outcome="ok", id=None):
    time_ms = int((time.time() if moment is None else moment) * 1000)
    about = (key, model, "up", "chat", None, outcome, 200, 5, 0)
    return Row(time_ms, id or f"{time.time_ns():x}", *about, *tokens, cost)


def database_at(where, folder=None):
    return contextlib.closing(Database(Address(str(where), folder or where), is_writing=True))


async def rows_in(where, count, folder=None):
    """Once there are at least so many."""
    address = Address(str(where), folder or where)
    async with asyncio.timeout(20):
        while True:
            with contextlib.closing(address.connect(is_writing=False)) as connection:
                is_made = connection.has_table("usage_requests")
                found = connection.run("SELECT * FROM usage_requests") if is_made else []
            if len(found) >= count:
                return sorted(map(Row._make, found))
            await asyncio.sleep(0.02)


async def check_unfinished_rows(where, folder=None):
    """A batch that waited in the spool may come late, or twice."""
    orders = list(itertools.product((0, 1), repeat=3))[1:]
    with database_at(where, folder) as database:
        for order in orders:
            whole = row(5000, tokens=(9, 4, 500), cost=2.0)
            begun = row(5000, tokens=(12, 0, 0), outcome="unfinished", id=whole.id)
            for is_whole in order:
                database.add([whole if is_whole else begun])
        count = len(orders)
        expected = tuple(count * each for each in (1, 0, 9, 4, 500, 2.0, 0))
        for start, end in ((0, 86400), (3600, 7200), (5000, 5001)):
            assert database.totals(start, end) == {(): expected}
    assert [each.outcome for each in await rows_in(where, count, folder)] == ["ok"] * count
