"""Token stats, the usage that the core asks for, and the Prometheus series."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import (
    CHAT,
    DONE,
    ENVELOPE,
    FINISH,
    ROLE,
    USAGE,
    USAGE_CHUNK,
    chunk,
    completion,
    eventually,
    frame,
    text,
)

A = text("a")


def usage(tokens):
    return {"prompt_tokens": 3, "completion_tokens": tokens}


def timings(tokens):
    return {"prompt_n": 2, "cache_n": 1, "predicted_n": tokens}


FORMATS = {
    "usage beats chunks": (
        CHAT,
        [A, A, A, FINISH, frame({"choices": [], "usage": usage(12)})],
        (3, 12, None, False),
    ),
    "chunks are an estimate": (CHAT, [ROLE, A, A, FINISH], (None, 2, None, True)),
    "zeros are no count": (CHAT, [text("a", usage=usage(0)), FINISH], (3, 1, None, True)),
    "llama.cpp": (CHAT, [A, chunk({}, "stop", timings=timings(7))], (3, 7, 1, False)),
    "two choices": (
        CHAT,
        [chunk({"content": "a"}, "stop", n, timings=timings(4)) for n in (0, 1)],
        (3, 8, 1, False),
    ),
    "native": (
        "/completion",
        [
            frame({"content": "a"}),
            frame({"stop": True, "tokens_predicted": 5, "tokens_evaluated": 3}),
        ],
        (3, 5, None, False),
    ),
    "responses": (
        "/v1/responses",
        [
            frame({"type": "response.output_text.delta", "delta": "a"}),
            frame(
                {
                    "type": "response.completed",
                    "response": {"usage": {"input_tokens": 3, "output_tokens": 6}},
                }
            ),
        ],
        (3, 6, None, False),
    ),
    "messages": (
        "/v1/messages",
        [
            frame(
                {
                    "type": "message_start",
                    "message": {"usage": {"input_tokens": 1, "cache_read_input_tokens": 2}},
                }
            ),
            frame({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}}),
            frame({"type": "message_delta", "delta": {}, "usage": {"output_tokens": 9}}),
            frame({"type": "message_stop"}),
        ],
        (3, 9, 2, False),
    ),
}


@pytest.mark.parametrize(("path", "events", "expected"), FORMATS.values(), ids=FORMATS)
async def test_tokens_are_counted_in_every_format(
    proxy, upstream, recorder, path, events, expected
):
    upstream.streams(*events)
    await (await proxy([str(recorder)])).post(path, {"stream": True})
    await eventually(lambda: recorder.seen)
    (exchange,) = recorder.seen
    stats = exchange.stats
    assert (
        stats.input_tokens,
        stats.output_tokens,
        stats.cached_tokens,
        stats.estimated,
    ) == expected
    assert exchange.outcome == "ok"
    assert 0 < stats.ttft <= stats.duration


async def test_a_blank_chunk_is_not_the_first_token(proxy, upstream, recorder):
    upstream.streams(b": waiting\n\n", ROLE, FINISH, DONE)
    await (await proxy([str(recorder)])).stream()
    await eventually(lambda: recorder.seen)
    assert recorder.seen[0].stats.ttft is None


@pytest.mark.parametrize("options", [None, {"include_usage": False}])
async def test_usage_that_the_core_asked_for_is_counted_and_taken_out(proxy, upstream, options):
    client = await proxy(backend={"dialect": "openai"})
    upstream.streams(text("a", usage=None), FINISH, USAGE_CHUNK, DONE)
    result = await client.stream(stream_options=options)
    assert upstream.last.json["stream_options"] == {"include_usage": True}
    assert [event.keys() for event in result.events] == [{*ENVELOPE, "choices"}] * 2
    assert await client.series("output_tokens_total") == USAGE["completion_tokens"]


async def test_an_unknown_server_is_asked_for_nothing_more(proxy, upstream):
    upstream.streams(A, FINISH, DONE)
    await (await proxy()).stream(nvext={"annotations": ["llm_metrics"]})
    assert upstream.last.json.keys() == {"model", "messages", "stream"}


async def test_every_series_is_there(proxy, upstream):
    client = await proxy()
    await client.chat()
    await client.chat(temperature=9)
    upstream.replies(completion(""))
    await client.chat()
    upstream.replies({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 100}})
    await client.post("/v1/embeddings", {"model": "m", "input": "a"})
    upstream.streams(A, A, A, FINISH, DONE)
    await client.stream()
    served = {"model": "m", "backend": "up"}
    assert await client.series("requests_total", **served, endpoint="chat", status=200) == 3
    assert await client.series("requests_total", status=400) == 1
    assert await client.series("request_duration_seconds_count", **served) == 4
    assert await client.series("time_to_first_token_seconds_count", **served) == 1
    assert await client.series("inter_token_latency_seconds_count", **served) == 2
    assert await client.series("input_tokens_total", **served) == 106
    assert await client.series("output_tokens_total", **served) == 7
    assert await client.series("blank_replies_total", **served) == 1
    assert await client.series("rejections_total", plugin="validate") == 1


async def test_tokens_that_a_server_holds_back_are_timed_with_the_next_output(proxy, upstream):
    def counted(number):
        usage = {"prompt_tokens": 3, "completion_tokens": number}
        return text("a" if number % 10 == 1 else "", usage=usage)

    upstream.streams(*map(counted, range(1, 42)), FINISH, DONE)
    client = await proxy()
    await client.stream()
    assert await client.series("inter_token_latency_seconds_count") == 40


async def test_labels_stay_bounded_and_listed_models_keep_theirs(proxy):
    client = await proxy(backend={"models": ["real"]})
    for number in range(300):
        await client.chat(model=f'made "up" {number}')
        await client.get(f"/path/{number}")
    await client.chat(model="real")
    families = text_string_to_metric_families((await client.get("/metrics")).body.decode())
    (requests,) = [each for each in families if each.name == "tokenweir_requests"]
    models = {sample.labels["model"] for sample in requests.samples}
    assert len(models) < 70
    assert {"real", "other", 'made "up" 0'} <= models


async def test_a_sole_upstreams_series_come_along(proxy, upstream):
    upstream.pages["/metrics"] = "vllm:num_requests_running 3\ntokenweir_requests_in_flight 9"
    client = await proxy()
    assert (await client.get("/metrics")).body.endswith(b"\nvllm:num_requests_running 3\n")
    assert await client.series("requests_in_flight") == 0


@pytest.mark.parametrize(
    "ending",
    [
        ',"usage":{"completion_tokens":2}}',
        ', "usage": {"completion_tokens": 2}}',
        ',"usage":{"completion_tokens":2},"more":{"a":1,"usage":1}}',
        ',"more":{"a":1,"usage":1}}',
        ',"more":"\\",\\"usage\\":1"}',
    ],
)
async def test_running_usage_is_taken_out_of_a_token_and_nothing_else_is(proxy, upstream, ending):
    token = '{"choices":[{"index":0,"delta":{"content":"b"}}]' + ending
    upstream.streams(text("a"), f"data: {token}\n\n".encode(), FINISH, DONE)
    result = await (await proxy(backend={"dialect": "vllm"})).stream()
    assert result.events[1] == {k: v for k, v in json.loads(token).items() if k != "usage"}
