"""`tokenweir serve --upstream` in front of a real llama-server."""

import asyncio
import json

import openai
import pytest

from comparing import ASKING, frames, timeless, trimmed
from harness import CHAT

pytestmark = pytest.mark.model
FRANCE = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 24,
}
UNCACHED = {"temperature": 0, "max_tokens": 6, "cache_prompt": False}
CALLS = [
    (CHAT, FRANCE | UNCACHED),
    (CHAT, FRANCE | UNCACHED | {"logprobs": True, "stream_options": {"include_usage": True}}),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 3000}]}),
    ("/v1/completions", {"prompt": "1, 2, 3,"} | UNCACHED),
    ("/completion", {"prompt": "1, 2, 3,", "id_slot": 0} | UNCACHED),
    ("/v1/responses", {"input": "Count to ten.", "max_output_tokens": 6} | UNCACHED),
    ("/v1/embeddings", {"input": "a"}),
    ("/absent", {}),
]


@pytest.fixture(scope="module")
def server(llama_server):
    return llama_server


async def answer(client, **fields):
    return (await client.chat(**FRANCE | fields)).json["choices"][0]["message"]["content"]


async def test_the_official_client_works_eight_at_a_time(in_front):
    async with openai.AsyncOpenAI(base_url=f"{in_front.url}/v1", api_key="none") as sdk:
        (model,) = [each.id async for each in sdk.models.list()]

        async def ask(stream):
            reply = await sdk.chat.completions.create(model=model, stream=stream, **FRANCE)
            if stream:
                return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
            return reply.choices[0].message.content

        answers = await asyncio.gather(*map(ask, [False, True] * 4))
    assert all("Paris" in each for each in answers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), CALLS)
async def test_replies_are_those_of_a_direct_call(direct, plain, client, path, body, stream):
    body = body | {"stream": stream}
    expected = await direct.post(path, body)
    assert timeless(await plain.post(path, body)) == timeless(expected)
    chained = await client.post(path, body)
    if path == CHAT and expected.events:
        assert frames(chained) == trimmed(frames(expected))
    else:
        assert timeless(chained) == timeless(expected)


@pytest.mark.parametrize("choices", [1, 2])
async def test_comments_add_up_to_the_tokens_and_leave_no_trace(client, choices):
    result = await client.stream(**FRANCE, **ASKING, ignore_eos=True, n=choices)
    assert sum(each["chunk_tokens"] for each in result.metrics) == 24 * choices
    assert not any("estimated" in each for each in result.metrics)
    assert sum("timings" in event for event in result.events) == choices
    usage = (await client.chat(**FRANCE)).json["usage"]
    assert result.metrics[0]["input_tokens"] == usage["prompt_tokens"]


async def test_translated_fields_take_effect(client):
    assert await answer(client, nvext={"guided_choice": ['a "fish"', "né\\e"]}) in (
        'a "fish"',
        "né\\e",
    )
    assert await answer(client, guided_grammar='root ::= "x" [0-9]') in [f"x{n}" for n in range(10)]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    assert json.loads(await answer(client, guided_json=schema)).keys() == {"ok"}
    assert await answer(client, repetition_penalty=5) != await answer(client)
    forced = await client.chat(**FRANCE, nvext={"ignore_eos": True, "min_tokens": 24})
    assert forced.json["usage"]["completion_tokens"] == 24
    assert (await client.chat(**FRANCE, guided_regex="a+")).status == 400


async def test_what_it_would_ignore_takes_effect_or_is_refused(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    named = {"name": "a", "schema": schema}
    counting = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 12}

    async def completed(**fields):
        return (await client.post("/v1/completions", counting | fields)).json["choices"][0]["text"]

    async def responded(**fields):
        body = {"input": "Hello", "temperature": 0, "max_output_tokens": 24} | fields
        return (await client.post("/v1/responses", body)).json["output"][0]["content"][0]["text"]

    texts = [
        await answer(client, response_format={"type": "json_schema", "schema": schema}),
        await completed(response_format={"type": "json_schema", "json_schema": named}),
        await completed(json_schema=schema, grammar=""),
        await responded(text={"format": {"type": "json_schema", **named}}),
        await responded(guided_json=schema),
    ]
    assert [json.loads(text).keys() for text in texts] == [{"ok"}] * 5
    assert (await answer(client, response_format={"type": "json_object"})).startswith("{")
    assert await responded(structured_outputs={"choice": ["zz"]}) == "zz"
    assert await completed(stop=" 5", json_schema=None) == " 4,"
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name in ("answer", "other")
    ]
    called = await client.chat(**FRANCE | {"max_tokens": 60}, tools=tools, tool_choice=tools[1])
    assert called.json["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "other"
    assert (await client.post("/completion", counting | {"grammar": "root ::= (a"})).status == 400


async def test_native_response_fields_match_the_servers_own(client, direct):
    fields = ["content", "generation_settings/n_predict", "missing"]
    body = {"prompt": "1, 2, 3,", "n_predict": 3, "temperature": 0, "response_fields": fields}
    assert (await client.post("/completion", body)).json == (
        await direct.post("/completion", body)
    ).json


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "1, 2, 3,", "max_tokens": 5}),
        ("/completion", {"prompt": "1, 2, 3,", "n_predict": 5}),
        ("/v1/messages", FRANCE | {"max_tokens": 5}),
        ("/v1/responses", {"input": "Count to ten.", "max_output_tokens": 5}),
    ],
)
async def test_its_other_streams_complete_with_exact_counts(client, path, body):
    result = await client.post(path, body | ASKING | {"stream": True, "temperature": 0})
    assert b'"error"' not in result.body
    assert (result.metrics[-1]["output_tokens"], "estimated" in result.metrics[-1]) == (5, False)


async def test_its_other_paths_and_series_come_through(client, direct):
    body = {"content": "Hello"}
    assert (await client.post("/tokenize", body)).body == (
        await direct.post("/tokenize", body)
    ).body
    assert (await client.get("/props")).json["total_slots"] == 4
    assert b"\nllamacpp:prompt_tokens_total" in (await client.get("/metrics")).body


async def test_a_hang_up_frees_its_slot(client, direct):
    async with client.open_stream(max_tokens=2000, ignore_eos=True) as response:
        await response.content.readany()
    async with asyncio.timeout(20):
        while any(slot["is_processing"] for slot in (await direct.get("/slots")).json):
            await asyncio.sleep(0.05)
    assert await client.series("requests_total", status=499) == 1
