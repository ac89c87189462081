"""Routing by model, replicas and fallbacks, /v1/models and /health."""

import asyncio

import pytest

from harness import CHAT, DONE, FINISH, REQUEST, eventually, text
from tokenweir.backends import router


@pytest.fixture
async def other(new_upstream):
    upstream = await new_upstream()
    upstream.lists("llama-8b")
    return upstream


@pytest.fixture
def two(upstream, other):
    return {"a": {"url": upstream.url}, "b": {"url": other.url, "models": ["extra"]}}


async def listed(client):
    return [model["id"] for model in (await client.get("/v1/models")).json["data"]]


async def test_a_sole_backend_takes_everything(proxy, upstream):
    client = await proxy()
    assert [(await client.chat(model=name)).status for name in ("unlisted", None)] == [200, 200]


async def test_without_routes_a_request_goes_by_backend_name_or_listing(
    proxy, upstream, other, two
):
    client = await proxy(backends=two)
    for model in ("m", "llama-8b", "b", "extra"):
        await client.chat(model=model)
    assert [seen.json["model"] for seen in upstream.requests] == ["m"]
    assert [seen.json["model"] for seen in other.requests] == ["llama-8b", "b", "extra"]
    missing = await client.chat(model="gpt")
    assert (missing.status, missing.error["code"]) == (404, "model_not_found")
    assert "m, b, extra, llama-8b" in missing.error["message"]
    assert await listed(client) == ["m", "llama-8b", "extra", "a", "b"]
    upstream.lists("m", "n")  # Now its backend's name does not say which.
    assert await listed(client) == ["m", "n", "llama-8b", "extra", "b"]
    # vLLM would refuse "a".
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": "vllm"}]}
    assert await listed(client) == ["m", "llama-8b", "extra", "b"]


async def test_the_first_matching_route_wins_with_its_own_chain(proxy, upstream, other, two):
    routes = [
        {"model": "fast", "backend": "b", "upstream_model": "llama-8b", "without": ["validate"]},
        {"model": ["m", "f*"], "backend": "a", "plugins": [{"filter_fields": {"keep": ["id"]}}]},
    ]
    client = await proxy(backends=two, routes=routes)
    assert "choices" in (await client.chat(model="fast", temperature=9)).json
    assert other.last.json["model"] == "llama-8b"
    assert (await client.chat(model="fancy", temperature=9)).status == 400
    assert (await client.chat(model="fancy")).json == {"id": "c1"}
    assert (await client.chat(model="llama-8b")).status == 404
    assert await listed(client) == ["fast", "m"]
    assert (await client.get("/v1/models/fast")).json["owned_by"] == "someone"
    assert (await client.get("/v1/models/slow")).status == 404


async def test_a_sole_backends_listing_and_refusal_are_its_own(proxy, upstream):
    client = await proxy()
    upstream.pages["/v1/models"] |= {"models": ["more"]}
    result = await client.get("/v1/models", headers={"Authorization": "Bearer mine"})
    assert result.json == upstream.pages["/v1/models"]
    assert upstream.page_requests[-1].headers["Authorization"] == "Bearer mine"
    upstream.pages["/v1/models"] = 401
    assert (await client.get("/v1/models")).status == 401


async def test_replicas_share_the_load_and_cover_for_each_other(proxy, upstream, other):
    client, finish = await proxy(backend={"url": [upstream.url, other.url]}), asyncio.Event()
    for replica in (upstream, other):
        replica.streams(finish, text("a"), FINISH, DONE)
    calls = asyncio.gather(*(client.stream() for _ in range(10)))
    await eventually(lambda: len(upstream.requests) + len(other.requests) == 10)
    assert len(upstream.requests) == 5
    finish.set()
    await calls
    await other.stop()
    await asyncio.sleep(0.05)
    assert [(await client.stream()).text for _ in range(4)] == ["a"] * 4


async def test_a_fallback_gets_the_request_without_the_first_attempts_edits(
    proxy, upstream, other, two, plugin
):
    marker = plugin("""
        @hookimpl
        def on_forward(exchange):
            exchange.body["messages"][0]["content"] += f" for {exchange.backend.name}"
            exchange.headers.add("X-For", exchange.backend.name)
    """)
    fallback = [{"backend": "b", "upstream_model": "spare"}]
    route = {"model": "*", "backend": "a", "upstream_model": "main", "fallback": fallback}
    client = await proxy([str(marker)], backends=two, routes=[route])
    await upstream.stop()
    assert (await client.chat()).status == 200
    assert other.last.json == {
        "model": "spare",
        "messages": [{"role": "user", "content": "hi for b"}],
    }
    assert other.last.headers.getall("X-For") == ["b"]


async def test_a_fallback_that_cannot_honour_a_field_is_skipped(proxy, upstream, other, two):
    other.lists("m", owner="llamacpp")
    client = await proxy(backends=two, routes=[{"model": "*", "backend": "a", "fallback": ["b"]}])
    await upstream.stop()
    result = await client.chat(guided_regex="a+")
    assert (result.status, result.error["code"]) == (502, "backend_unreachable")
    assert "Backend a" in result.error["message"]
    assert not other.requests


async def test_a_plugin_can_reroute(proxy, other, two, plugin):
    mover = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.reroute("llama-8b")
    """)
    await (await proxy([str(mover)], backends=two)).chat()
    assert other.last.json["model"] == "llama-8b"


async def test_health_is_503_only_while_no_backend_is_ready(proxy, upstream, other, two):
    client = await proxy(backends=two)
    await other.stop()
    assert (await client.get("/health")).status == 200
    upstream.pages["/v1/models"] = 503
    assert (await client.get("/health")).status == 503
    await other.start()
    assert (await client.get("/health")).status == 200


async def test_a_clients_key_goes_only_to_the_backend_that_serves_it(proxy, upstream, other, two):
    client, key = await proxy(backends=two), {"Authorization": "Bearer for-a"}
    await client.post(CHAT, REQUEST, headers=key)
    await client.get("/v1/models", headers=key)
    assert upstream.last.headers["Authorization"] == "Bearer for-a"
    assert other.page_requests
    assert not any("Authorization" in seen.headers for seen in other.page_requests)


async def test_a_model_that_moves_is_followed(proxy, upstream, other, two, monkeypatch):
    monkeypatch.setattr(router, "_RELIST", 0)
    client = await proxy(backends=two)
    await client.chat()
    upstream.lists()
    other.lists("m")
    async with asyncio.timeout(20):
        while not other.requests:
            await client.chat()


@pytest.mark.parametrize("routes", [[], [{"model": "m", "backend": "a"}]])
async def test_an_unknown_path_is_a_404_about_the_path(proxy, two, routes):
    client = await proxy(backends=two, routes=routes)
    result = await client.get("/favicon.ico")
    assert (result.status, result.error["code"]) == (404, "unknown_url")
    assert "GET /favicon.ico" in result.error["message"]
    assert "No model was named" in (await client.chat(model=None)).error["message"]


async def test_a_key_is_shown_no_name_that_it_may_not_use(proxy, upstream, other):
    upstream.lists("mine", "secret", parent="secret", root="/secret", aliases=["secret"])
    other.pages["/v1/models"] = 500
    backends = {"a": {"url": upstream.url}, "secret-cloud": {"url": other.url}}
    client = await proxy(backends=backends, keys={"k": {"key": "k" * 20, "models": ["mi*"]}})
    key = {"Authorization": "Bearer " + "k" * 20}
    listing = await client.get("/v1/models", headers=key)
    missing = await client.post(CHAT, REQUEST | {"model": "mist"}, headers=key)
    for result in (listing, missing):
        assert b"mine" in result.body
        assert b"secret" not in result.body
