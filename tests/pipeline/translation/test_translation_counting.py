"""Counting tokens and listing models, on servers that lack the client's paths for them."""

import pytest
from aiohttp import web

from translated_traffic import (
    ASKED,
    COUNTING,
    MESSAGES,
    RESPONSES,
    ask,
    each_api,
    first_and_fallback,
    response_in,
    said,
    whole_and_streamed,
)

ANTHROPIC = {"anthropic-version": "2023-06-01"}


async def count(client, path, **fields):
    body = {name: value for name, value in ASKED[path].items() if name != "max_tokens"}
    return await client.post(f"{COUNTING[path]}?beta=true", body | fields)


@each_api
@first_and_fallback
@pytest.mark.parametrize(
    ("owner", "where", "answer"),
    [
        ("llamacpp", "/v1/chat/completions/input_tokens", {"input_tokens": 7}),
        ("vllm", "/tokenize", {"count": 7, "tokens": [1] * 7}),
    ],
)
async def test_the_server_counts(translating, chat_only, path, is_fallback, owner, where, answer):
    chat_only.lists("m", owner=owner)
    chat_only.replies(answer)
    result = await count(await translating(None, is_fallback), path)
    named = {"object": "response.input_tokens"} if path == RESPONSES else {}
    assert (result.status, result.json) == (200, named | {"input_tokens": 7})
    assert chat_only.last.path == where
    assert chat_only.last.json == {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


@each_api
@pytest.mark.parametrize(
    ("owner", "status"), [("someone", None), ("llamacpp", 404), ("vllm", 400), ("vllm", 200)]
)
async def test_otherwise_it_is_estimated(translating, chat_only, path, owner, status):
    chat_only.lists("m", owner=owner)
    chat_only.replies({"detail": "no"}, status or 500)
    client, field = await translating(), "system" if path == MESSAGES else "instructions"
    short, long = await count(client, path), await count(client, path, **{field: "word " * 500})
    assert 500 <= long.json["input_tokens"] - short.json["input_tokens"] <= 1000
    assert bool(chat_only.requests) == bool(status)


@each_api
@pytest.mark.parametrize("status", [401, 404, 503])
async def test_a_real_error_is_not_hidden_by_an_estimate(translating, chat_only, path, status):
    chat_only.lists("m", owner="vllm")
    chat_only.replies({"error": {"message": "Not this model."}}, status)
    result = await count(await translating(), path)
    assert (result.status, result.error["message"]) == (status, "Not this model.")


@each_api
async def test_a_server_may_have_an_api_but_not_count_in_it(proxy, upstream, path):
    async def handler(request):
        is_known = request.path == "/tokenize"
        return web.json_response({"count": 7}) if is_known else web.Response(status=404)

    upstream.lists("m", owner="vllm")
    upstream.handler = handler
    assert (await count(await proxy(), path)).json["input_tokens"] == 7
    upstream.replies(b'{ "input_tokens": 8 }')
    assert (await count(await proxy(), path)).body == b'{ "input_tokens": 8 }'


async def test_an_older_llama_server_counts_in_two_steps(translating, chat_only):
    async def handler(request):
        answers = {"/apply-template": {"prompt": "<user>hi"}, "/tokenize": {"tokens": [1, 2, 3]}}
        return web.json_response(
            answers.get(request.path), status=200 if request.path in answers else 404
        )

    chat_only.lists("m", owner="llamacpp")
    chat_only.handler = handler
    assert (await count(await translating(), MESSAGES)).json == {"input_tokens": 3}
    assert chat_only.last.json["content"] == "<user>hi"


async def test_a_count_takes_in_stored_turns(translating):
    client = await translating()
    earlier = response_in(await ask(client, RESPONSES, input="word " * 500))
    result = await count(client, RESPONSES, previous_response_id=earlier["id"])
    assert result.json["input_tokens"] > 500


@each_api
async def test_the_engine_counts_what_it_would_read(engine, path):
    client, field = await engine(), "system" if path == MESSAGES else "instructions"
    limit = {"max_tokens": 1} if path == MESSAGES else {"max_output_tokens": 1}
    answered = await ask(client, path, **{field: "Be brief."}, **limit)
    counted = await count(client, path, **{field: "Be brief."})
    assert counted.json["input_tokens"] == answered.json["usage"]["input_tokens"]
    too_long = await count(client, path, **{field: "word " * 200_000})
    assert too_long.json["input_tokens"] >= 200_000


@whole_and_streamed
async def test_the_engine_names_the_stop_sequence(engine, stream):
    client = await engine()
    free = said(await ask(client, MESSAGES, temperature=0, max_tokens=20))
    stop = free[len(free) // 2 :][:2]
    result = await ask(
        client,
        MESSAGES,
        temperature=0,
        max_tokens=20,
        stop_sequences=["never", stop],
        stream=stream,
    )
    ending = result.events[-2]["delta"] if stream else result.json
    assert (ending["stop_reason"], ending["stop_sequence"]) == ("stop_sequence", stop)


@pytest.mark.parametrize("is_merged", [False, True])
async def test_anthropics_clients_get_models_in_their_shape(
    proxy, upstream, translating, is_merged
):
    upstream.lists("m", "org/n", max_model_len=4096)
    upstream.pages |= {"/v1/models/org/n": None, "/v1/models/x": None}
    client = await (translating() if is_merged else proxy())
    listed = (await client.get("/v1/models?limit=1000", headers=ANTHROPIC)).json
    assert (listed["first_id"], listed["last_id"], listed["has_more"]) == ("m", "org/n", False)
    one = (await client.get("/v1/models/org/n", headers=ANTHROPIC)).json
    assert one == listed["data"][1] and (one["type"], one["max_input_tokens"]) == ("model", 4096)
    missing = await client.get("/v1/models/x", headers=ANTHROPIC)
    assert (missing.status, missing.error["type"]) == (404, "not_found_error")
    assert (await client.get("/v1/models")).json["object"] == "list"


async def test_anthropics_own_list_is_left_alone(proxy, upstream):
    upstream.pages["/v1/models"] = page = {"data": [], "has_more": True, "first_id": None, "x": 1}
    assert (await (await proxy()).get("/v1/models", headers=ANTHROPIC)).json == page
