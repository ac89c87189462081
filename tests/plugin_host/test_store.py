"""`exchange.store` and `register_routes`."""

import asyncio
import math

import pytest

from harness import CHAT, REQUEST
from store_cases import *  # noqa: F403
from tokenweir import Reject, Reply, Store, hookimpl
from tokenweir.hub.hub import Hub
from tokenweir.testing import Rig
from tokenweir.util.errors import StartupError

COUNTER = """
    from tokenweir import Reply, hookimpl

    @hookimpl
    async def on_request(exchange):
        if exchange.generates:
            await exchange.store.incr(str(exchange.key_name))

    async def count(exchange):
        return Reply({"count": await exchange.store.get(str(exchange.key_name), 0)})

    @hookimpl
    def register_routes():
        return {"GET /count": count}
"""


@pytest.fixture
def new_store():
    hub = Hub()

    def make(name="plugin"):
        store = Store(name)
        store._connect(hub, None)
        return store

    return make


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.get(1),
        lambda store: store.set("a", object()),
        lambda store: store.set("a", "x" * 2**20),
        lambda store: store.set("a", 1, ttl=0),
        lambda store: store.set("a", 1, ttl=math.nan),
        lambda store: store.incr("a", math.inf),
        lambda store: store.incr("a", "1"),
    ],
)
async def test_a_wrong_argument_is_refused(new_store, call):
    with pytest.raises((TypeError, ValueError)):
        await call(new_store())


def test_each_plugin_has_its_own_store_in_every_hook_and_task():
    wrong, checked = [], set()

    class Base:
        def check(self, exchange, where):
            checked.add(where)
            if exchange.store is not self.store:
                wrong.append(where)

        @hookimpl
        def on_startup(self, store):
            self.store = store

        @hookimpl
        async def on_request(self, exchange):
            async def later():
                await asyncio.sleep(0)
                self.check(exchange, "task")

            exchange.state[self] = asyncio.create_task(later())

        @hookimpl
        async def on_stream(self, exchange, events):
            self.check(exchange, "start")
            async for event in events:
                self.check(exchange, "event")
                yield event
                self.check(exchange, "resumed")
            self.check(exchange, "end")

        @hookimpl
        async def on_finish(self, exchange):
            await exchange.state[self]
            self.check(exchange, "finish")

    class Other(Base):
        pass

    for plugins in ([Base, Other, "defaults"], ["cache", Base]):
        with Rig(plugins) as rig:
            assert rig.send("a b", stream=True).text == "a b"
    assert not wrong and len(checked) == 6


async def test_a_count_holds_across_workers_and_a_reload(serve, plugin):
    run = await serve(workers=2, plugins=[str(plugin(COUNTER))])
    await run.fresh(10)
    await run.reload()
    await run.fresh(10)
    assert (await run.client.get("/count")).json == {"count": 20}


async def test_a_route_is_behind_the_keys_and_origins_but_open_to_a_key_out_of_tokens(
    proxy, plugin
):
    keys = {"a": {"key": "a", "tokens_per_minute": 1, "models": ["*m*"]}, "b": "b"}
    client = await proxy([str(plugin(COUNTER))], keys=keys)
    a = {"api-key": "a"}
    assert [(await client.post(CHAT, REQUEST, headers=a)).status for _ in "12"] == [200, 429]
    assert (await client.get("/count", headers=a)).json == {"count": 1}
    assert (await client.get("//count/", headers={"api-key": "b"})).json == {"count": 0}
    assert (await client.get("/count")).status == 401
    assert (await client.get("/count", headers=a | {"Origin": "https://a.example"})).status == 403
    refused = await client.post("/count", {}, headers=a)
    assert (refused.status, refused.headers["Allow"]) == (405, "GET")


async def test_a_route_takes_and_gives_any_content(proxy, plugin):
    echo = plugin("""
        def echo(exchange):
            return Reply.content(exchange.content, "image/png", 201, {"X-Body": str(exchange.body)})

        @hookimpl
        def register_routes():
            return {
                "PUT /files/*": echo,
                "GET /": lambda exchange: Reply.content("é", "text/html"),
                "GET /broken": lambda exchange: "text",
            }
    """)
    client = await proxy(["defaults", str(echo)])
    for sent, json in ((b"\x89\xff" * 300_000, "{}"), (b'{"a":  1}', "{'a': 1}"), (b"", "{}")):
        result = await client.send("PUT", "/files/a/b", data=sent)
        assert (result.status, result.body, result.headers["X-Body"]) == (201, sent, json)
    page = await client.get("/")
    assert (page.body, page.headers["Content-Type"]) == ("é".encode(), "text/html; charset=utf-8")
    assert (await client.get("/broken")).error["code"] == "plugin_error"


def routes(given):
    return type("Routes", (), {"register_routes": hookimpl(lambda self: given)})


def test_a_plugin_that_authenticates_guards_the_routes_of_others():
    class Guard:
        @hookimpl
        def on_request(self, exchange):
            raise Reject("No.", 401)

    with Rig([routes({"GET /page": lambda exchange: Reply({})}), Guard]) as rig:
        assert rig.get("/page").status == 401


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"/page": print}, "is not a route"),
        ({"GET /page": 1}, "not a function"),
        ([print], "must return a dict"),
        ({"GET /health": print}, "own paths"),
        ({"GET /v1/chat/completions": print}, "own paths"),
        ({"GET /taken": print}, "has GET /taken already"),
    ],
)
def test_a_wrong_route_stops_start_up(given, words):
    first = type("First", (routes({"GET /taken": print}),), {})
    with pytest.raises(StartupError, match=words), Rig([first, routes(given)]):
        pass
