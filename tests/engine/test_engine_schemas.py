"""The final check of a schema, as a client of each API meets it."""

import asyncio
import json

import pytest

from schema_kit import holding

# The grammar leaves a random model one answer, which breaks what no grammar can enforce.
TWICE = holding({"const": [7, 7], "uniqueItems": True})
ONCE = holding({"const": [7, 8], "uniqueItems": True})
PLACE = "breaks its schema at $.a: it has non-unique elements"
ASKING = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200}
INPUT = {"model": "m", "input": "Hi", "max_output_tokens": 200}


def requests(schema):
    function = {"name": "f", "parameters": schema}
    choice = {"type": "function", "function": function}
    as_format = {"type": "json_schema", "name": "x", "schema": schema}
    chat, responses, messages = "/v1/chat/completions", "/v1/responses", "/v1/messages"
    return [
        (chat, ASKING | {"response_format": {"type": "json_schema", "json_schema": as_format}}),
        (chat, ASKING | {"tools": [choice], "tool_choice": choice}),
        ("/v1/completions", {"prompt": "Hi", "echo": True, "json_schema": schema}),
        (responses, INPUT | {"text": {"format": as_format}}),
        (responses, INPUT | {"tools": [function | {"type": "function"}]}
         | {"tool_choice": "required", "parallel_tool_calls": False}),
        (messages, ASKING | {"output_config": {"format": as_format}}),
        (messages, ASKING | {"tools": [{"name": "f", "input_schema": schema}]}
         | {"tool_choice": {"type": "tool", "name": "f"}}),
    ]  # fmt: skip


@pytest.mark.parametrize("stream", [False, True])
async def test_a_miss_is_an_error_that_names_the_place(client, stream):
    for path, body in requests(ONCE):
        result = await client.post(path, body | {"stream": stream})
        assert result.status == 200 and b'"message":"The' not in result.body, result.body
    for path, body in requests(TWICE):
        result = await client.post(path, body | {"stream": stream})
        assert stream or result.status == (400 if "messages" in path else 422), result.body
        assert PLACE in result.body.decode(), (path, result.body)
        for ending in (b'n":"stop"', b'n":"tool_calls"', b"response.completed", b"message_stop"):
            assert ending not in result.body


async def test_an_answer_that_the_limit_cuts_is_not_checked(client):
    result = await client.chat(guided_json=TWICE, max_tokens=2)
    assert result.json["choices"][0]["finish_reason"] == "length"


async def test_a_check_that_would_never_end_holds_up_no_other_request(client):
    schema = {"const": "a" * 90, "not": {"pattern": r"^(?=a)(a|aa)+\1b$"}}
    stuck = asyncio.create_task(client.chat(guided_json=schema, max_tokens=2000))
    while not stuck.done():
        result = await client.chat(guided_json=ONCE, max_tokens=50)
        assert json.loads(result.json["choices"][0]["message"]["content"]) == {"a": [7, 8]}
        await asyncio.wait([stuck], timeout=0.5)
    assert stuck.result().status == 422
    assert "cannot be checked" in stuck.result().error["message"]


@pytest.mark.parametrize(
    "grammar", ['start: %json {"oneOf": [{}, {"type": "null"}]}', 'root ::= "a" root']
)
async def test_an_error_gives_no_advice_on_options_that_a_client_cannot_set(client, grammar):
    message = (await client.chat(guided_grammar=grammar)).error["message"]
    assert "cannot be enforced" in message
    assert "coerce_one_of" not in message and "try " not in message
