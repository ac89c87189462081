"""The responses that the proxy stores for a server that speaks only chat."""

import asyncio

import pytest

from harness import DONE, FINISH, ROLE
from tokenweir.pipeline import own_responses
from translated_traffic import (
    KEYS,
    RESPONSES,
    as_key,
    ask,
    first_and_fallback,
    response_in,
    said,
    says,
    whole_and_streamed,
)


def texts(seen):
    return [message["content"] for message in seen.json["messages"]]


@first_and_fallback
@whole_and_streamed
async def test_continue_refer_retrieve_and_delete(translating, chat_only, is_fallback, stream):
    client = await translating([{"validate": {"strict": True}}], is_fallback)
    first = response_in(await ask(client, RESPONSES, stream=stream))
    second = response_in(
        await ask(client, RESPONSES, input="two", previous_response_id=first["id"], stream=stream)
    )
    assert texts(chat_only.last) == ["hi", "Hello", "two"]
    assert "tokenweir_history" not in chat_only.last.json
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    turn = {"role": "user", "content": "x"}
    await ask(client, RESPONSES, input=[turn, reference, turn])
    assert texts(chat_only.last) == ["x", "Hello", "x"]
    path = f"{RESPONSES}/{second['id']}"
    assert (await client.get(path)).json == second
    items = (await client.get(f"{path}/input_items?order=asc")).json["data"]
    assert [item["content"][0]["text"] for item in items] == ["hi", "Hello", "two"]
    assert (await client.send("DELETE", path)).json["deleted"] is True
    assert (await client.get(path)).status == 404


async def test_a_hosted_model_takes_over_a_conversation_from_its_fallback(translating, overloaded):
    client = await translating(None, True)
    first = response_in(await ask(client, RESPONSES))
    overloaded.replies({"id": "resp_1", "object": "response", "status": "completed", "output": []})
    assert (
        await ask(client, RESPONSES, input="two", previous_response_id=first["id"])
    ).status == 200
    assert overloaded.last.json.keys() == {"model", "input"}
    assert len(overloaded.last.json["input"]) == 3 and b"_tw" not in overloaded.last.body


@first_and_fallback
@whole_and_streamed
async def test_store_false_keeps_nothing(translating, is_fallback, stream):
    client = await translating(None, is_fallback)
    id = response_in(await ask(client, RESPONSES, store=False, stream=stream))["id"]
    assert (await client.get(f"{RESPONSES}/{id}")).status == 404
    refused = await ask(client, RESPONSES, previous_response_id=id)
    assert (refused.status, refused.error["code"]) == (404, "previous_response_not_found")


@first_and_fallback
@pytest.mark.parametrize("named_by", ["config", "plugin"])
async def test_they_belong_to_their_key(translating, chat_only, plugin, is_fallback, named_by):
    naming = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.key_name = exchange.headers["x-api-key"]
    """)
    options = {"keys": KEYS} if named_by == "config" else {"plugins": [str(naming)]}
    client = await translating(is_fallback=is_fallback, **options)
    mine = response_in(await ask(client, RESPONSES, as_key("a")))
    path, reference = f"{RESPONSES}/{mine['id']}", {"id": mine["output"][0]["id"]}
    for name, status in (("b", 404), ("a", 200)):
        key = as_key(name)
        results = [
            await ask(client, RESPONSES, key, previous_response_id=mine["id"]),
            await ask(client, RESPONSES, key, input=[reference, {"role": "user", "content": "x"}]),
            await client.get(path, headers=key),
            await client.get(f"{path}/input_items", headers=key),
            await client.send("DELETE", path, headers=key),
        ]
        assert [result.status for result in results] == [status] * 5
    assert len(chat_only.requests) == 3


@first_and_fallback
@whole_and_streamed
async def test_a_routes_rewrite_shows_once_in_what_is_retrieved(
    translating, chat_only, is_fallback, stream
):
    says(chat_only, "a secret")
    redact = {"redact": {"patterns": ["secret"], "replacement": "no secret"}}
    client = await translating(None, is_fallback, {"plugins": [redact]})
    made = response_in(await ask(client, RESPONSES, stream=stream))
    assert said(await client.get(f"{RESPONSES}/{made['id']}")) == "a no secret"


async def test_workers_share_them_and_a_reload_keeps_them(serve, chat_only):
    run, workers, previous = await serve(workers=2), set(), None
    for turn in range(60):
        if turn == 2:
            await run.reload()
            workers.clear()
        result = await ask(
            run.client, RESPONSES, {"Connection": "close"}, previous_response_id=previous
        )
        previous = response_in(result)["id"]
        assert len(texts(chat_only.last)) == 2 * turn + 1
        workers.add(result.headers["X-Pid"])
        if turn > 2 and len(workers) > 1:
            break
    assert len(workers) > 1


async def test_a_conversation_is_not_parsed_until_there_is_room(proxy, chat_only, monkeypatch):
    client = await proxy([], body_memory_mib=8, timeouts={"queue": 0.05})
    id = response_in(await ask(client, RESPONSES, input="x" * 900_000))["id"]
    parsed, digest = [], own_responses._digest
    monkeypatch.setattr(own_responses, "_digest", lambda items: parsed.append(1) or digest(items))
    chat_only.streams(ROLE, 0.5, FINISH, DONE)
    fields = {"previous_response_id": id, "store": False, "stream": True}
    results = await asyncio.gather(*(ask(client, RESPONSES, **fields) for _ in range(20)))
    assert len(parsed) == [result.status for result in results].count(200) < 20
