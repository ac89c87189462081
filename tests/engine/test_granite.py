"""Tool calls and fill-in on a real model that was trained for both."""

import json

import openai
import pytest

from harness import TOOL_MODEL

SERVED_MODEL = TOOL_MODEL
pytestmark = pytest.mark.model
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
PREFIX, SUFFIX = "def add(first, second):\n    total =", "\n    return total\n"
FILL = {"input_prefix": PREFIX, "input_suffix": SUFFIX, "temperature": 0, "n_predict": 12}


async def test_it_calls_a_tool_unforced_and_uses_the_result(server):
    usual = {"model": "m", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as sdk:
        async with sdk.chat.completions.stream(messages=[QUESTION], **usual) as stream:
            (choice,) = (await stream.get_final_completion()).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
        reply = await sdk.chat.completions.create(
            messages=[QUESTION, choice.message, result], **usual
        )
    assert "17" in reply.choices[0].message.content


async def test_it_calls_a_tool_through_messages(client):
    tools = [{"name": "get_weather", "description": WEATHER["description"], "input_schema": CITY}]
    body = {
        "model": "m",
        "messages": [QUESTION],
        "tools": tools,
        "temperature": 0,
        "max_tokens": 60,
    }
    reply = (await client.post("/v1/messages", body)).json
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("tool_use", {"city": "Oslo"})


async def test_a_suffix_and_infill_write_what_goes_between(client):
    body = {"prompt": PREFIX, "suffix": SUFFIX, "temperature": 0, "max_tokens": 12}
    reply = (await client.post("/v1/completions", body)).json
    text = reply["choices"][0]["text"]
    assert text.startswith(" first + second")
    native = (await client.post("/infill", FILL)).json
    assert (native["content"], native["stop"], native["truncated"]) == (text, True, False)
    assert native["tokens_evaluated"] == reply["usage"]["prompt_tokens"]
    *pieces, last = (await client.post("/v1/infill", FILL | {"stream": True})).events
    assert "".join(each["content"] for each in pieces) == text
    assert (last["stop"], last["tokens_predicted"]) == (True, native["tokens_predicted"])


async def test_the_requests_of_llama_vim(client):
    extra = [{"filename": "a.py", "text": "LIMIT = 3\n" * 8, "time": 1.5}]
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "input_extra": extra}
    warming = empty | {
        "n_predict": 0,
        "samplers": [],
        "t_max_predict_ms": 1,
        "response_fields": [""],
    }
    assert (await client.post("/infill", warming)).json == {}
    body = FILL | {
        "input_extra": extra,
        "samplers": ["top_k", "top_p", "infill"],
        "top_k": 1,
        "n_indent": 4,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 100_000,
        "n_probs": 2,
        "response_fields": ["content", "timings/cache_n", "completion_probabilities"],
    }
    reply = (await client.post("/infill", body)).json
    assert reply["content"] and reply["timings/cache_n"] > 40
    assert len(reply["completion_probabilities"][0]["top_logprobs"]) == 2


async def test_infill_keeps_what_is_nearest_and_a_suffix_is_never_cut(proxy):
    client = await proxy(backends={"local": {"model": TOOL_MODEL, "context": 64}})
    far = "x = 1\n" * 20_000
    long = {
        "input_prefix": far + PREFIX,
        "input_suffix": SUFFIX + far,
        "input_extra": [{"text": far}],
    }
    reply = (await client.post("/infill", FILL | long)).json
    assert (reply["truncated"], reply["tokens_evaluated"]) == (True, 64 - 12)
    assert "first" in reply["content"]
    result = await client.post("/v1/completions", {"prompt": "a", "suffix": far[:600]})
    assert result.error["code"] == "context_length_exceeded"
