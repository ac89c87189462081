"""What one key can learn of another, through the prefix cache or /metrics."""

import pytest

from harness import CHAT, REQUEST

KEYS = {"a": "sk-a", "b": "sk-b"}
PATHS = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"]


def as_key(name):
    return {"headers": {"api-key": f"sk-{name}"}}


async def salt_of(client, upstream, name, path=CHAT, **fields):
    assert (await client.post(path, REQUEST | fields, **as_key(name))).status == 200
    return upstream.last.json.get("cache_salt") or upstream.last.json["nvext"]["cache_salt"]


@pytest.mark.parametrize("dialect", ["vllm", "vllm-legacy", "sglang", "dynamo"])
async def test_each_key_has_its_own_salt_whatever_it_sends(proxy, upstream, dialect):
    client, copy = [await proxy([], backend={"dialect": dialect}, keys=KEYS) for _ in range(2)]
    paths = PATHS[:-1] if dialect == "dynamo" else PATHS
    (own,) = {await salt_of(each, upstream, "a", path) for each in (client, copy) for path in paths}
    salts = [
        await salt_of(client, upstream, name, **fields)
        for name in "ab"
        for fields in ({}, {"cache_salt": own}, {"cache_salt": "x"}, {"nvext": {"cache_salt": own}})
    ]
    assert len(set(salts)) == len(salts)


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ({"dialect": "vllm"}, {}),
        ({"dialect": "vllm", "shared_cache": True}, {"keys": KEYS}),
        *(({"dialect": each}, {"keys": KEYS}) for each in ("openai", "generic", "llamacpp")),
    ],
)
async def test_no_salt_is_sent_where_none_is_wanted_or_taken(proxy, upstream, backend, keys):
    await (await proxy(backend=backend, **keys)).post(CHAT, REQUEST, **as_key("a"))
    assert upstream.last.json == REQUEST


async def test_a_server_that_does_not_say_what_it_is_gets_a_salt(proxy, upstream):
    upstream.pages["/v1/models"] = 503
    assert await salt_of(await proxy(keys=KEYS), upstream, "a")


async def test_a_fallback_gets_its_own_salt_or_none(proxy, upstream, new_upstream):
    upstream.replies({}, 503)
    hosted = await new_upstream()
    backends = {"x": {"url": upstream.url, "dialect": "vllm"}, "y": {"url": hosted.url}}
    routes = [{"model": "*", "backend": "x", "fallback": "y"}]
    assert await salt_of(await proxy(backends=backends, routes=routes, keys=KEYS), upstream, "a")
    assert hosted.last.json == REQUEST


@pytest.mark.parametrize("is_shared", [False, True])
async def test_the_engines_cache_shows_a_key_only_its_own_prompts(proxy, random_gguf, is_shared):
    backends = {"local": {"model": str(random_gguf), "threads": 1, "shared_cache": is_shared}}
    client = await proxy([], backends=backends, keys=KEYS)
    body, cached = {"prompt": "My PIN is 0546, and nobody else knows it.", "max_tokens": 1}, []
    for name in "aab":
        usage = (await client.post("/v1/completions", body, **as_key(name))).json["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
    assert cached[0] == 0 < cached[1]
    assert cached[2] == (cached[1] if is_shared else 0)


async def test_a_key_sees_only_its_own_series_unless_it_may_see_all(proxy, upstream):
    upstream.pages["/metrics"] = "vllm:prompt_tokens_total 9\n"
    client = await proxy(keys=KEYS | {"ops": {"key": "sk-ops", "all_metrics": True}})
    for name in "abb":
        await client.post(CHAT, REQUEST, **as_key(name))
    own = (await client.get("/metrics", **as_key("a"))).body.decode()
    samples = [line for line in own.splitlines() if not line.startswith("#")]
    assert len(samples) == 3 and all('{key="a",' in line for line in samples)
    assert 'tokenweir_key_input_tokens_total{key="a",model="m"} 3.0' in samples
    assert "all_metrics" in own
    everything = (await client.get("/metrics", **as_key("ops"))).body.decode()
    assert all(each in everything for each in ('key="b"', "requests_in_flight", "vllm:prompt"))
