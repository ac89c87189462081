"""What differs from server to server: its URL, its key, its listing and how it is recognised."""

import asyncio
import errno
import os
import resource

import aiohappyeyeballs
import pytest
from aiohttp import web

from harness import CHAT, REQUEST, completion, eventually
from tokenweir.backends import replica
from tokenweir.backends.dialects import by_address
from tokenweir.net.url import Address

AZURE = "https://a.openai.azure.com"
DATED = "?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("url", "base"),
    [
        *(
            (f"http://h/v1/{ending}", "http://h/v1")
            for ending in ("messages", "responses", "models/", "completions", "chat/completions")
        ),
        ("http://h/v1beta/openai/embeddings", "http://h/v1beta/openai"),
        ("http://h/embeddings", "http://h/embeddings/v1"),
        (AZURE, f"{AZURE}/openai/v1"),
        (f"{AZURE}/openai/v1/responses", f"{AZURE}/openai/v1"),
        (f"{AZURE}/openai/responses{DATED}", f"{AZURE}/openai"),
        (
            f"{AZURE}/openai/deployments/v4/chat/completions{DATED}",
            f"{AZURE}/openai/deployments/v4",
        ),
        (f"{AZURE}/openai/deployments/models{DATED}", f"{AZURE}/openai/deployments/models"),
        (f"http://h/models/chat/completions{DATED}", "http://h/models"),
    ],
)
def test_what_stands_for_v1(url, base):
    assert str(Address.parse(url).join(CHAT).with_query(None)) == f"{base}/chat/completions"


@pytest.mark.parametrize(
    ("url", "dialect"),
    [
        ("https://api.openai.com/v1", "openai"),
        ("https://EU.api.openai.com", "openai"),
        (f"{AZURE}/openai/deployments/gpt{DATED}", "openai"),
        ("https://a.cognitiveservices.azure.com/openai/v1", "openai"),
        (f"{AZURE}/openai/deployments/gpt?api-version=2023-05-15", "generic"),
        ("https://a.services.ai.azure.com/anthropic", None),
        ("https://api.openai.com.evil.test/v1", None),
        ("https://api.openai.com@evil.test/v1", None),
        ("https://notapi.openai.com/v1", None),
        ("https://api.groq.com/openai/v1", None),
    ],
)
def test_openai_is_known_by_its_host(url, dialect):
    assert by_address(Address.parse(url)) == dialect


@pytest.fixture
def asking(proxy, plugin):
    """Start a proxy, and return a function that gives the dialect that a request finds."""

    async def start():
        asker = plugin("""
            @hookimpl
            async def on_forward(exchange):
                seen.append(await exchange.backend.identify())
        """)
        client = await proxy([str(asker)])

        async def dialect():
            assert (await client.chat()).status == 200
            return asker.seen[-1]

        return dialect

    return start


@pytest.mark.parametrize(
    ("models", "version", "dialect"),
    [
        ([("vllm", None)], "0.1.7", "vllm-any"),
        ([("vllm", None)], "0.2.0", "vllm-any"),
        ([("vllm", None)], "1.4.0", "vllm-any"),
        ([("vllm", None)], "0.11.2.dev9+g1", "vllm-any"),
        ([("vllm", None)], "0.10.1.post1", "vllm-legacy"),
        ([("vllm", None), ("openai", None)], "0.10.1", "vllm-any"),
        ([("me", "base"), ("vllm", None)], "0.36.0", "vllm"),
        ([("sglang", None), ("me", "base")], None, "sglang"),
        ([("sglang", None), ("vllm", None)], None, None),
        ([("library", None)], None, "ollama"),
        ([], None, None),
    ],
)
async def test_recognition(asking, upstream, models, version, dialect):
    data = [{"id": owner, "owned_by": owner, "parent": parent} for owner, parent in models]
    upstream.pages |= {"/v1/models": {"data": data}, "/version": version and {"version": version}}
    assert await (await asking())() == dialect


async def test_a_server_is_asked_again_once_it_may_be_another(asking, upstream):
    upstream.lists("m", owner="sglang")
    dialect = await asking()
    assert [await dialect() for _ in range(3)] == ["sglang"] * 3
    assert len(upstream.page_requests) == 1
    await upstream.stop()
    upstream.lists("m", owner="llamacpp")
    await upstream.start()
    await asyncio.sleep(0.05)
    assert await dialect() == "llamacpp"


@pytest.fixture
async def anthropic(new_upstream):
    async def handler(request):
        if request.headers.get("x-api-key") != "held":
            return web.Response(status=401)
        if "anthropic-version" not in request.headers:
            return web.Response(status=400)
        if request.method == "POST":
            return web.json_response(completion())
        at = int(request.query.get("after_id", "claude-0")[-1]) + 1
        page = {"data": [{"id": f"claude-{at}"}], "has_more": at < 3, "last_id": f"claude-{at}"}
        return web.json_response(page)

    server = await new_upstream()
    server.handler = handler
    del server.pages["/v1/models"]
    return server


@pytest.mark.parametrize("key", [{"api_key": "held"}, {"headers": {"x-api-key": "held"}}], ids=str)
async def test_anthropic_is_listed_and_routed_to(proxy, upstream, anthropic, key):
    claude = {"url": f"{anthropic.url}/v1/messages", **key}
    client = await proxy(backends={"a": {"url": upstream.url, "api_key": "k"}, "b": claude})
    body = REQUEST | {"model": "claude-3", "max_tokens": 1}
    assert (await client.post("/v1/messages", body, headers={"x-api-key": "mine"})).status == 200
    assert anthropic.last.path == "/v1/messages"
    models = (await client.get("/v1/models")).json["data"]
    assert [model["id"] for model in models] == ["m", "claude-1", "claude-2", "claude-3", "a"]
    assert {model["object"] for model in models} == {"model"}
    assert not any("anthropic-version" in seen.headers for seen in upstream.page_requests)


async def test_a_sole_anthropic_backend_is_listed(proxy, anthropic):
    client = await proxy(backend={"url": anthropic.url, "api_key": "held"})
    assert (await client.get("/v1/models")).json["data"] == [{"id": "claude-1"}]


async def test_an_azure_deployment(proxy, upstream, new_upstream):
    azure = await new_upstream()
    backend = {"url": f"{azure.url}/openai/deployments/gpt{DATED}", "api_key": "held"}
    client = await proxy(backends={"a": {"url": upstream.url}, "b": backend})
    await client.chat()  # It waits for the listings, which would otherwise race the next request.
    body = REQUEST | {"model": "gpt"}
    await client.post(f"{CHAT}?api-version=1&a=b", body, headers={"api-key": "mine"})
    assert azure.last.path == f"/openai/deployments/gpt/chat/completions{DATED}&a=b"
    assert azure.last.headers.getall("api-key") == ["held"]
    await client.post("/v1/responses", {"model": "gpt", "input": "hi"})
    assert azure.last.path == f"/openai/responses{DATED}"


@pytest.mark.parametrize(("key", "api_key"), [("held", "held"), ("eyJhb.c.d", None)])
async def test_azures_v1(proxy, upstream, key, api_key):
    await (await proxy(backend={"url": f"{upstream.url}/openai/v1/", "api_key": key})).chat()
    assert upstream.last.path == f"/openai{CHAT}"
    assert upstream.last.headers["Authorization"] == f"Bearer {key}"
    assert upstream.last.headers.get("api-key") == api_key


@pytest.mark.usefixtures("each_client")
async def test_a_backends_headers_go_with_every_request_and_probe(proxy, upstream):
    client = await proxy(backend={"headers": {"X-Team": "ours"}})
    mine = [("x-team", "a"), ("x-team", "b"), ("Authorization", "Bearer mine")]
    await client.post(CHAT, REQUEST | {"stream": True}, headers=mine)
    for path in ("/health", "/v1/models", "/metrics"):
        await client.get(path, headers=mine)
    assert (len(upstream.requests), len(upstream.page_requests)) == (1, 5)
    for seen in upstream.requests + upstream.page_requests:
        assert (seen.headers.getall("X-Team"), seen.headers.get("Authorization")) == (
            ["ours"],
            None,
        )


async def test_a_model_is_found_without_ollamas_tag(proxy, upstream, new_upstream):
    ollama = await new_upstream()
    ollama.lists("llama3.2:latest", "m:latest", "qwen3:8b")
    client = await proxy(backends={"a": {"url": ollama.url}, "b": {"url": upstream.url}})
    statuses = [(await client.chat(model=name)).status for name in ("llama3.2", "m", "qwen3")]
    assert statuses == [200, 200, 404]
    assert [seen.json["model"] for seen in ollama.requests] == ["llama3.2"]
    assert (await client.get("/v1/models/llama3.2")).json["id"] == "llama3.2:latest"


async def test_a_draining_sglang_is_noticed_and_a_busy_one_is_not(proxy, upstream, monkeypatch):
    monkeypatch.setattr(replica, "_WAIT_FOR_DRAINING", 0.2)
    upstream.lists("m", owner="sglang")
    upstream.handler = lambda _: asyncio.Event().wait()
    client = await proxy()
    assert (await client.get("/health")).status == 200
    upstream.pages["/health"] = 503
    assert (await client.get("/health")).status == 503
    upstream.pages["/health"] = 200
    assert (await client.get("/health")).status == 200


async def test_concurrent_health_calls_share_one_probe(proxy, upstream):
    go_on = asyncio.Event()
    del upstream.pages["/v1/models"]
    upstream.streams(go_on, b"{}")
    client = await proxy()
    calls = asyncio.gather(*(client.get("/health") for _ in range(10)))
    await eventually(lambda: upstream.requests)
    await asyncio.sleep(0.3)
    go_on.set()
    assert {result.status for result in await calls} == {200}
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("kind", ["trickle", "flood", "pages"])
async def test_a_listing_without_end_is_given_up(proxy, upstream, new_upstream, monkeypatch, kind):
    async def next_page(request):
        after = request.query.get("after_id", "") + "a"
        return web.json_response({"data": [{"id": after}], "has_more": True, "last_id": after})

    endless = await new_upstream()
    del endless.pages["/v1/models"]
    if kind == "trickle":
        monkeypatch.setattr(replica, "_PROBE_TIMEOUT", 0.5)
        endless.streams(*[b" ", 0.05] * 1000)
    elif kind == "flood":
        endless.streams(*[b" " * 2**20] * 64, b'{"data": [{"id": "late"}]}')
    else:
        endless.handler = next_page
    client = await proxy(backends={"a": {"url": upstream.url}, "b": {"url": endless.url}})
    async with asyncio.timeout(20):
        assert [model["id"] for model in (await client.get("/v1/models")).json["data"]] == [
            "m",
            "a",
            "b",
        ]


@pytest.mark.usefixtures("each_client")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_running_out_of_descriptors_is_not_the_backends_fault(proxy, upstream, caplog, host):
    client = await proxy(backend={"url": f"{host}:{upstream.port}"})
    await client.chat(temperature=9)  # Connects to the proxy, and is refused there.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        results = [await client.chat(), await client.stream(), await client.get("/health")]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [result.status for result in results] == [503, 503, 200]
    assert "the proxy has run out of file descriptors" in results[0].error["message"]
    assert "is failing" not in caplog.text
    assert (await client.chat()).status == 200


@pytest.mark.usefixtures("each_client")
@pytest.mark.parametrize(
    ("number", "lack"), [(errno.EADDRNOTAVAIL, "ports"), (errno.ENOBUFS, "memory")]
)
async def test_nor_is_running_out_of_ports_or_memory(proxy, monkeypatch, caplog, number, lack):
    async def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    client = await proxy()
    await client.chat(temperature=9)
    monkeypatch.setattr(aiohappyeyeballs, "start_connection", fail)
    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", fail)
    result = await client.chat()
    assert (result.status, result.error["code"]) == (503, "proxy_overloaded")
    assert lack in result.error["message"]
    assert "is failing" not in caplog.text
