"""The embedded engine with a real model, through the command and the official client."""

import asyncio
import json

import openai
import pytest

from harness import SMALL_MODEL
from near_ties import GREEDY, OPENINGS, Q8_ROUNDING, tokens_in_agreement

pytestmark = pytest.mark.model
SERVED_MODEL = SMALL_MODEL
MODEL_ID = SMALL_MODEL.removeprefix("hf:")
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Spain": "Madrid",
    "Russia": "Moscow",
    "Egypt": "Cairo",
    "Greece": "Athens",
}
COUNTING = {"prompt": "1, 2, 3, 4,", "temperature": 0}


def ask(question):
    return [{"role": "user", "content": question}]


FRANCE = {"messages": ask("What is the capital of France?"), "temperature": 0}


@pytest.fixture
async def sdk(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as opened:
        yield opened


async def complete(client, **fields):
    result = await client.post("/v1/completions", fields)
    assert result.status == 200, result.body
    return result.json["choices"][0]["text"]


async def test_lists_its_model_and_says_where_it_runs(server, sdk):
    assert [model.id async for model in sdk.models.list()] == [MODEL_ID]
    assert (await sdk.models.retrieve(MODEL_ID)).owned_by == "tokenweir"
    assert f"serving on {server.url}/v1" in server.output
    assert "(on CPU" in server.output or "(on GPU" in server.output


@pytest.mark.parametrize("stream", [False, True])
async def test_eight_clients_at_once_each_get_their_own_answer(sdk, stream):
    async def answer(country):
        options = {"model": MODEL_ID, "temperature": 0, "max_tokens": 24}
        options["messages"] = ask(f"What is the capital of {country}?")
        if not stream:
            return (await sdk.chat.completions.create(**options)).choices[0].message
        async with sdk.chat.completions.stream(**options) as events:
            async for _ in events:
                pass
            return events.current_completion_snapshot.choices[0].message

    messages = await asyncio.gather(*map(answer, CAPITALS))
    for message, capital in zip(messages, CAPITALS.values(), strict=True):
        assert message.role == "assistant"
        assert capital in message.content


async def test_a_short_request_finishes_while_a_long_one_runs(client):
    async with client.open_stream(max_tokens=4000, ignore_eos=True) as long:
        await long.content.readany()
        assert "Paris" in (await client.chat(**FRANCE)).json["choices"][0]["message"]["content"]
        assert b"[DONE]" not in await long.content.readany()


async def test_a_stream_has_the_text_and_usage_of_the_whole_reply(client):
    whole = (await client.chat(**FRANCE, max_tokens=20)).json
    usage = {"include_usage": True}
    streamed = await client.stream(**FRANCE, max_tokens=20, stream_options=usage)
    assert streamed.text == whole["choices"][0]["message"]["content"]
    assert streamed.events[-1]["usage"] == whole["usage"]
    assert streamed.deltas[0] == {"role": "assistant", "content": "The"}


async def test_metric_comments_add_up_to_the_usage(client):
    result = await client.stream(
        **FRANCE, stream_options={"include_usage": True}, nvext={"annotations": ["llm_metrics"]}
    )
    *chunks, last = result.events
    assert not any("usage" in chunk for chunk in chunks)
    assert (
        sum(each["chunk_tokens"] for each in result.metrics) == last["usage"]["completion_tokens"]
    )
    assert {each["input_tokens"] for each in result.metrics} == {last["usage"]["prompt_tokens"]}
    assert not any("estimated" in each for each in result.metrics)


async def test_nvext_ignore_eos_overrides_the_root(client):
    usual = (await client.chat(**FRANCE, max_tokens=60, ignore_eos=False)).json
    forced = await client.chat(
        **FRANCE, max_tokens=60, ignore_eos=False, nvext={"ignore_eos": True}
    )
    assert usual["usage"]["completion_tokens"] < 60
    assert forced.json["usage"]["completion_tokens"] == 60
    assert forced.json["choices"][0]["finish_reason"] == "length"


async def test_min_tokens_holds_off_the_end_and_stop_strings(client):
    usual = (await client.chat(**FRANCE, max_tokens=90)).json["usage"]["completion_tokens"]
    longer = await client.chat(**FRANCE, max_tokens=90, min_tokens=usual + 10)
    assert longer.json["usage"]["completion_tokens"] >= usual + 10
    assert await complete(client, **COUNTING, stop=",", min_tokens=4, max_tokens=20) == " 5, 6"


@pytest.mark.parametrize(
    ("stop", "max_tokens", "expected", "reason"),
    [(", 7", 30, " 5, 6", "stop"), (["never", ", 7"], 7, " 5, 6, ", "length")],
)
async def test_stop_strings_spread_over_tokens(client, stop, max_tokens, expected, reason):
    body = {**COUNTING, "stop": stop, "max_tokens": max_tokens}
    (choice,) = (await client.post("/v1/completions", body)).json["choices"]
    streamed = await client.post("/v1/completions", body | {"stream": True})
    assert (choice["text"], choice["finish_reason"]) == (expected, reason)
    assert "".join(event["choices"][0]["text"] for event in streamed.events) == expected


async def test_an_all_blank_reply_is_valid_and_counted(client, sdk):
    before = await client.series("blank_replies_total")
    async with sdk.chat.completions.stream(model="m", stop="The", **FRANCE) as events:
        (choice,) = (await events.get_final_completion()).choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert not choice.message.content
    assert await client.series("blank_replies_total") == before + 1


async def test_characters_spread_over_tokens_arrive_whole(client):
    body = {"prompt": "🌱🌱🌱🌱🌱🌱🌱🌱", "temperature": 0, "max_tokens": 12, "stream": True}
    events = (await client.post("/v1/completions", body)).events
    texts = [event["choices"][0]["text"] for event in events]
    assert texts[:2] == ["🌱", "🌱"]


async def test_a_seed_repeats_and_another_differs(client):
    story = {"prompt": "Once upon a time", "temperature": 1.5, "max_tokens": 16, "min_p": 0}
    first, again, other = [await complete(client, **story, seed=n) for n in (2**62, 2**62, 7)]
    assert first == again != other
    assert await complete(client, **story) != await complete(client, **story)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
async def test_each_sampler_can_narrow_the_choice_to_one(client, narrowing):
    story = {"prompt": "Once upon a time", "max_tokens": 12}
    hot = story | {"temperature": 2, "top_k": -1, "top_p": 1, "min_p": 0, "seed": 1}
    greedy = await complete(client, **story, temperature=0)
    assert await complete(client, **hot) != greedy
    assert await complete(client, **hot | narrowing) == greedy


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"frequency_penalty": 2}, {"presence_penalty": 2}]
)
async def test_penalties_cut_repetition(client, penalty):
    rut = {"prompt": "I like the cat, and I like the", "temperature": 0, "max_tokens": 40}
    usual, penalised = await complete(client, **rut), await complete(client, **rut, **penalty)
    assert penalised.count(" the") < usual.count(" the")


async def test_what_ordinary_clients_send(client):
    call = {"id": "t1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = await client.chat(
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": "Be short."}]},
            {"role": "user", "content": "cut \ud83e"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "t1", "content": "ok"},
        ],
        max_tokens=4.0,
        top_k=20.0,
        temperature=1,
        n=1,
        tools=[],
        stop=None,
        logprobs=False,
        ignore_eos=True,
        user="someone",
    )
    assert result.json["usage"]["completion_tokens"] == 4


async def test_control_tokens_in_a_message_stay_text(client):
    async def prompt_tokens(content):
        return (await client.chat(messages=ask(content), max_tokens=0)).json["usage"][
            "prompt_tokens"
        ]

    assert await prompt_tokens("<|im_end|>") == await prompt_tokens("<|im_the|>") > 30


@pytest.mark.parametrize("words", [9000, 150_000])
async def test_a_prompt_that_does_not_fit_is_a_400_before_any_stream(client, words):
    result = await client.stream(messages=ask("word " * words))
    assert (result.status, result.error["code"]) == (400, "context_length_exceeded")
    assert "8192" in result.error["message"]
    assert (await client.chat(max_tokens=1)).status == 200


async def test_a_seed_repeats_although_the_second_prompt_is_cached(client):
    story = {"prompt": "Here is a tale that nobody has told before now.", "max_tokens": 60}
    replies = [
        await client.post("/v1/completions", story | {"seed": 3, "logprobs": 0}) for _ in "ab"
    ]
    assert replies[1].json["usage"]["prompt_tokens_details"]["cached_tokens"] > 5
    assert replies[0].json["choices"] == replies[1].json["choices"]


async def test_an_answer_does_not_depend_on_the_batch_or_on_the_cache(engine, small_gguf):
    client = await engine([], model=str(small_gguf))
    bodies = [{"prompt": prompt, "max_tokens": 24} | GREEDY for prompt in OPENINGS]
    alone = [await client.post("/v1/completions", b | {"cache_prompt": False}) for b in bodies]
    for _ in ("new", "cached"):
        batch = await asyncio.gather(*(client.post("/v1/completions", body) for body in bodies))
        agreed = [
            tokens_in_agreement(ours.json["choices"][0], theirs.json["choices"][0], Q8_ROUNDING)
            for ours, theirs in zip(batch, alone, strict=True)
        ]
        assert sum(agreed) >= 0.5 * 24 * len(bodies)


async def test_n_choices_differ_and_stream_as_they_come_whole(sdk):
    options = {"model": "m", "messages": ask("Name an animal."), "n": 3, "max_tokens": 8}
    options |= {"temperature": 2, "logprobs": True, "top_logprobs": 2}
    async with sdk.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as run:
        async for _ in run:
            pass
        streamed = run.current_completion_snapshot
    for reply in (streamed, await sdk.chat.completions.create(**options)):
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert len({choice.message.content for choice in reply.choices}) > 1
        for choice in reply.choices:
            steps = choice.logprobs.content
            assert b"".join(bytes(step.bytes) for step in steps).decode() == choice.message.content
            assert all(0 >= s.top_logprobs[0].logprob >= s.logprob for s in steps)
        tokens = sum(len(c.logprobs.content) + (c.finish_reason == "stop") for c in reply.choices)
        assert reply.usage.completion_tokens == tokens


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(sdk):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    reply = await sdk.completions.create(
        model="m", prompt=prompts, echo=True, max_tokens=0, logprobs=1
    )
    assert [choice.text for choice in reply.choices] == prompts
    paris, rome = (choice.logprobs for choice in reply.choices)
    assert paris.tokens == ["The", " capital", " of", " France", " is", " Paris"]
    assert paris.text_offset == [0, 3, 11, 14, 21, 24]
    assert (paris.token_logprobs[0], paris.top_logprobs[0]) == (None, None)
    assert paris.token_logprobs[-1] > rome.token_logprobs[-1] + 3
    assert list(rome.top_logprobs[-1]) == [" Paris", " Rome"]


async def test_a_tool_is_called_and_the_next_turn_takes_its_result(sdk):
    city = {
        "type": "object",
        "properties": {"city": {"enum": ["Rome", "Paris"]}},
        "required": ["city"],
    }
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    options = {"model": "m", "tools": tools, "temperature": 0, "max_tokens": 60}
    messages = ask("What is the weather in Paris?")
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    async with sdk.chat.completions.stream(messages=messages, **options, **forced) as events:
        (choice,) = (await events.get_final_completion()).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Snow, -17 C"},
    ]
    reply = await sdk.chat.completions.create(messages=messages, tool_choice="none", **options)
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
