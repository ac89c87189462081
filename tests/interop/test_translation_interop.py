"""Translated requests with a real llama-server, and with copies that share a real Redis."""

from test_redis import redis  # noqa: F401 (a fixture)
from translated_traffic import (
    ASKED,
    COUNTING,
    KEYS,
    MESSAGES,
    RESPONSES,
    as_key,
    ask,
    each_api,
    response_in,
    says,
    whole_and_streamed,
)


@each_api
async def test_llama_server_counts_what_it_would_read(proxy, llama_server, path):
    client = await proxy(None, {"url": llama_server.url, "apis": ["chat"]})
    if path == MESSAGES:
        fields = {
            "system": "Be brief.",
            "tools": [{"name": "ls", "input_schema": {"type": "object"}}],
        }
    else:
        fields = {"max_output_tokens": 1, "tools": [{"type": "function", "name": "ls"}]}
    usage = (await ask(client, path, **fields)).json["usage"]
    counted = await client.post(COUNTING[path], ASKED[path] | fields)
    read = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    assert counted.json["input_tokens"] == read


@whole_and_streamed
async def test_copies_share_stored_responses(proxy, upstream, redis, stream):  # noqa: F811
    says(upstream, "Hello")
    here, there = [await proxy(None, {"apis": ["chat"]}, keys=KEYS, redis=redis.url) for _ in "12"]
    first = response_in(await ask(here, RESPONSES, as_key("a"), stream=stream))
    for name, status in (("b", 404), ("a", 200)):
        result = await ask(there, RESPONSES, as_key(name), previous_response_id=first["id"])
        assert result.status == status
    assert [each["content"] for each in upstream.last.json["messages"]] == ["hi", "Hello", "hi"]
    assert (await there.get(f"{RESPONSES}/{first['id']}", headers=as_key("a"))).json == first
