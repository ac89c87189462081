"""Usage in each server's spelling, and streams that are the same through the proxy as directly."""

import asyncio
import json
import tracemalloc

import pytest
from aiohttp import web

from harness import (
    CHAT,
    CUT,
    DONE,
    ENVELOPE,
    FINISH,
    REQUEST,
    USAGE,
    chunk,
    client_for,
    completion,
    eventually,
    frame,
    text,
)
from tokenweir.apis.endpoints import classify
from tokenweir.apis.optional_usage import ask_for_usage
from tokenweir.apis.usage import outline, read_counts

BASE = {"prompt_tokens": 900, "completion_tokens": 40, "total_tokens": 940}
NEWER = {"input_tokens": 900, "output_tokens": 40}
CACHED = {"cached_tokens": 800}
THINKING = {"completion_tokens_details": {"reasoning_tokens": 30}}
SPELLINGS = {
    "OpenAI": {"usage": BASE | THINKING | {"prompt_tokens_details": CACHED}},
    "Responses": {"usage": NEWER | {"input_tokens_details": CACHED}},
    "xAI": {"usage": BASE | THINKING | {"completion_tokens": 10, "prompt_tokens_details": CACHED}},
    "Gemini's chat": {"usage": BASE | {"completion_tokens": 1, "prompt_tokens_details": CACHED}},
    "no total": {"usage": {"prompt_tokens": 900, "completion_tokens": 10} | THINKING | CACHED},
    "no output": {"usage": {"prompt_tokens": 900, "total_tokens": 940} | CACHED},
    "Together": {"usage": BASE | CACHED},
    "DeepSeek": {"usage": BASE | {"prompt_cache_hit_tokens": 800}},
    "Mistral": {"usage": BASE | {"num_cached_tokens": 800, "prompt_tokens_details": None}},
    "Groq": {"x_groq": {"usage": BASE | {"prompt_tokens_details": CACHED}}},
    "Anthropic": {
        "usage": NEWER
        | {"input_tokens": 60, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 40}
    },
    "LiteLLM": {"usage": BASE | {"cache_read_input_tokens": 800}},
    "both spellings": {"usage": {"prompt_tokens": 0, "completion_tokens": 0} | NEWER | CACHED},
    "Bedrock": {
        "usage": {"inputTokens": 100, "cacheReadInputTokens": 800}
        | {"outputTokens": 40, "totalTokens": 940}
    },
    "Gemini": {
        "usageMetadata": {"promptTokenCount": 900, "cachedContentTokenCount": 800}
        | {"candidatesTokenCount": 10, "thoughtsTokenCount": 30, "totalTokenCount": 940}
    },
    "Cohere": {"usage": {"tokens": {"input_tokens": 900.0, "output_tokens": 40.0}} | CACHED},
    "llama.cpp": {"timings": {"prompt_n": 100, "cache_n": 800, "predicted_n": 40}},
}


@pytest.fixture
def metered(proxy, recorder):
    async def ask(path=CHAT, method="POST", **fields):
        client = await proxy([str(recorder)])
        await client.send(method, path, json=REQUEST | fields)
        await eventually(lambda: recorder.seen)
        stats = recorder.seen[-1].stats
        return stats.input_tokens, stats.cached_tokens, stats.output_tokens, stats.estimated

    return ask


def without_usage(**more):
    return {name: value for name, value in completion(**more).items() if name != "usage"}


@pytest.mark.parametrize("form", ["whole", "large", "stream"])
@pytest.mark.parametrize("reported", SPELLINGS.values(), ids=SPELLINGS)
async def test_each_spelling_gives_all_three_counts(metered, upstream, reported, form):
    if form == "stream":
        upstream.streams(text("a"), chunk({}, "stop", **reported), DONE)
    else:
        upstream.replies(without_usage(padding="x" * 2**20 * (form == "large")) | reported)
    assert await metered(stream=form == "stream") == (900, 800, 40, False)


@pytest.mark.parametrize("stream", [True, False])
async def test_usage_in_each_choice_is_added_up(metered, upstream, stream):
    said = {"delta" if stream else "message": {"content": "a"}, "finish_reason": "stop"}
    choices = [{"index": n, **said, "usage": BASE | CACHED} for n in (0, 1)]
    if stream:
        upstream.streams(*(frame({"choices": [choice]}) for choice in choices), DONE)
    else:
        upstream.replies({"choices": choices})
    assert await metered(stream=stream) == (900, 800, 80, False)


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        ("/v1/embeddings", {"data": [], "usage": {"total_tokens": 7}}, {}, (7, 0)),
        ("/v1/rerank", {"usage": {"prompt_tokens": 0, "total_tokens": 7}}, {}, (7, 0)),
        ("/v2/rerank", {"meta": {"tokens": {"input_tokens": 7}}}, {}, (7, 0)),
        ("/v2/embed", {"meta": {"billed_units": {"input_tokens": 7}}}, {}, (7, 0)),
        ("/rerank", [{"index": 0, "score": 1}], {"x-compute-tokens": "7"}, (7, 0)),
        ("/v1/audio/transcriptions", {"text": "a", "usage": NEWER}, {}, (900, 40)),
        ("/v1/audio/transcriptions", {"usage": {"type": "duration", "seconds": 9}}, {}, (None, 0)),
        ("/api/chat", {"prompt_eval_count": 7, "eval_count": 2}, {}, (7, 2)),
        ("/v1/messages/count_tokens", {"input_tokens": 7}, {}, (None, 0)),
        ("/v1/batches/b1/cancel", {"id": "b1", "usage": NEWER}, {}, (None, 0)),
    ],
)
async def test_other_endpoints(proxy, upstream, recorder, path, body, headers, expected):
    upstream.replies(body, headers=headers)
    await (await proxy([str(recorder)], passthrough=["*"])).post(path, REQUEST)
    await eventually(lambda: recorder.seen)
    (exchange,) = recorder.seen
    assert (exchange.status, exchange.stats.input_tokens, exchange.stats.output_tokens) == (
        200,
        *expected,
    )


async def test_a_messages_stream_keeps_the_cache_counts_of_its_start(metered, upstream):
    start = {"input_tokens": 100, "cache_read_input_tokens": 800, "output_tokens": 1}
    upstream.streams(
        frame({"type": "message_start", "message": {"usage": start}}),
        frame({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}}),
        frame({"type": "message_delta", "usage": {"input_tokens": 100, "output_tokens": 40}}),
        frame({"type": "message_stop"}),
    )
    assert await metered("/v1/messages", stream=True) == (900, 800, 40, False)


def test_a_stored_response_has_counts_once_it_is_done():
    assert read_counts({"status": "queued", "usage": None})[:3] == (None, None, None)
    assert read_counts({"status": "completed", **SPELLINGS["Responses"]})[:3] == (900, 800, 40)


@pytest.mark.parametrize(
    ("event", "tokens"),
    [
        (text(" ordinarily"), 1),
        (text("a" * 400), 100),
        (text("語" * 400), 300),
        (chunk({"reasoning": "a" * 400, "reasoning_content": "a" * 400}, "length"), 100),
        (chunk({"tool_calls": [{"id": "c" * 40, "function": {"arguments": "a" * 400}}]}), 100),
        (frame({"type": "response.output_text.delta", "delta": "a" * 400}), 100),
        (frame({"type": "response.audio.delta", "delta": "a" * 400}), 1),
    ],
    ids=range(7),
)
async def test_an_estimate_goes_by_a_chunks_size(metered, upstream, event, tokens):
    upstream.streams(text("a"), event, FINISH, DONE)
    assert await metered(stream=True) == (None, None, 1 + tokens, True)


@pytest.mark.parametrize("size", [4000, 2**21])
async def test_a_whole_reply_with_zeros_for_usage_is_estimated(metered, upstream, size):
    upstream.replies(completion("a" * size, usage=dict.fromkeys(BASE, 0)))
    assert await metered() == (None, None, pytest.approx(size / 4, rel=0.02), True)


@pytest.mark.parametrize("odd", [-0.5, float("-inf"), float("nan"), "\ud83d"], ids=ascii)
def test_logprobs_are_not_built_to_find_the_usage(odd):
    reply = completion()
    reply["choices"][0]["logprobs"] = {
        "content": [{"logprob": -0.5, "bytes": [1]}] * 50_000 + [odd]
    }
    data = json.dumps(reply).encode()
    tracemalloc.start()
    found, _ = outline(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert read_counts(found)[:3] == (3, None, 2)
    assert peak < (0.1 if odd == -0.5 else 2.1) * len(data)


def choice(is_chat, said, finish=None, **more):
    part = {"delta": {"content": said}} if is_chat else {"text": said}
    return {**ENVELOPE, "choices": [{"index": 0, **part, "finish_reason": finish}], **more}


def usage_alone(**more):
    return {**ENVELOPE, "choices": [], "usage": USAGE, **more}


def vllm(is_chat, final, running):
    counts = {"usage": USAGE} if final and running else {}
    stamp = {"system_fingerprint": "vllm-0.36.0-1a2b"}
    yield from (choice(is_chat, said, **counts) for said in "ab")
    yield choice(is_chat, "c", "stop", **counts, **({} if final else stamp))
    if final:
        yield usage_alone(**stamp, metrics={"queue_time_ms": 1})


def sglang(is_chat, final, running):
    null, counts = {"usage": None}, {"usage": USAGE} if running else {}
    yield from (choice(is_chat, said, **({} if is_chat else null) | counts) for said in "ab")
    if is_chat:
        call = {"index": 0, "delta": {"tool_calls": [{"index": 0}]}, "finish_reason": None}
        yield {**ENVELOPE, "choices": [call], **null, **counts}
    yield choice(is_chat, "", "stop", **({} if is_chat else null | counts))
    yield usage_alone(usage=None, sglext={"routed_experts": "AAAA"})
    yield usage_alone(usage=None, unknown={"a": 1})
    if final:
        yield usage_alone()


def dynamo(is_chat, final, running):
    rest = {"system_fingerprint": None, "usage": USAGE if final and running else None}
    yield from (choice(is_chat, said, **rest) for said in "ab")
    yield choice(is_chat, "", "stop", **rest, nvext={"timing": {"ttft_ms": 1}})
    if final:
        yield usage_alone(system_fingerprint=None)


def ollama(is_chat, final, running):
    rest = {"system_fingerprint": "fp_ollama"}
    zeros = {"usage": dict.fromkeys(USAGE, 0)} if final and not is_chat else {}
    yield from (choice(is_chat, said, **rest, **zeros) for said in "ab")
    yield choice(is_chat, "", "stop", **rest, **zeros)
    if final:
        yield usage_alone(**rest)


def openai(is_chat, final, running):
    null = {"usage": None} if final else {}
    rest = {"service_tier": "default", "system_fingerprint": "fp_1"}
    yield {**ENVELOPE, "choices": [], "prompt_filter_results": [{"prompt_index": 0}], **null}
    yield from (choice(is_chat, said, **rest, **null, obfuscation="x") for said in "ab")
    yield choice(is_chat, "", "stop", **rest, **null)
    if final:
        yield usage_alone(**rest, obfuscation="yy")


@pytest.fixture
def compare(proxy, upstream, plugin, recorder):
    """A server's events for one request: directly, and through the proxy."""

    async def run(server, dialect, path=CHAT, running=False, chain=(), **fields):
        async def handler(request):
            asked = upstream.last.json.get("stream_options", {})
            events = server(
                path == CHAT, asked.get("include_usage"), asked.get("continuous_usage_stats")
            )
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for event in events:
                await response.write(
                    f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
                )
            await response.write(DONE)
            return response

        upstream.handler = handler
        asker = plugin(f"""
            @hookimpl
            def on_request(exchange):
                exchange.running_usage = {running}
        """)
        client = await proxy([*chain, str(asker), str(recorder)], backend={"dialect": dialect})
        body = REQUEST | {"prompt": "hi", "stream": True} | fields
        async with client_for(upstream.url) as direct:
            expected = (await direct.post(path, body)).events
        events = (await client.post(path, body)).events
        await eventually(lambda: recorder.seen)
        stats = recorder.seen[0].stats
        assert (stats.input_tokens, stats.output_tokens, stats.estimated) == (3, 2, False)
        return events, expected

    return run


@pytest.mark.parametrize("asked", [{}, {"stream_options": {"include_usage": True}}], ids=len)
@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize("server", [vllm, sglang, dynamo, ollama, openai])
async def test_a_stream_is_what_a_direct_call_gives(compare, server, path, running, asked):
    chain = ["defaults"] if running else []
    events, expected = await compare(server, server.__name__, path, running, chain, **asked)
    assert events == expected


async def test_a_cut_just_after_the_finish_reason_loses_nothing(proxy, upstream, each_client):
    upstream.streams(text("a"), chunk({"content": "b"}, "stop"), 0.001, CUT)
    result = await (await proxy(backend={"dialect": "vllm"})).stream()
    assert (result.text, result.events[-1]["error"]["code"]) == ("ab", "backend_reply_cut")


async def test_usage_that_vllm_is_set_to_send_always_stays(compare):
    events, expected = await compare(lambda is_chat, *_: vllm(is_chat, True, True), "vllm")
    assert events == expected


@pytest.mark.parametrize("chain", [[], None])
@pytest.mark.parametrize("member", ["system_fingerprint", "unknown"])
async def test_what_comes_late_with_the_usage_is_kept_and_delays_no_token(
    proxy, upstream, chain, member
):
    go_on = asyncio.Event()
    last = chunk({"content": "a"}, "stop")
    upstream.streams(last, go_on, frame(usage_alone(**{member: "x"})), DONE)
    client = await proxy(chain, backend={"dialect": "vllm"})
    async with asyncio.timeout(20), client.open_stream() as response:
        assert await response.content.readuntil(b"\n\n") == last
        go_on.set()
        rest = json.loads((await response.content.readline())[5:])
    assert (rest[member], "usage" in rest) == ("x", False)
    assert [(each["delta"], each["finish_reason"]) for each in rest["choices"]] == [({}, None)]


@pytest.mark.parametrize("chain", [[], None])
@pytest.mark.parametrize("line", [b": cost 3\n", b"id: 7\n", b"retry: 5\n"])
async def test_the_other_lines_of_the_usages_event_are_kept(proxy, upstream, chain, line):
    upstream.streams(text("a"), FINISH, line + frame(usage_alone()), DONE)
    result = await (await proxy(chain, backend={"dialect": "vllm"})).stream()
    assert result.body == text("a") + FINISH + line + b"\n" + DONE


@pytest.mark.parametrize(
    ("url", "dialect", "body", "is_asked"),
    [
        ("https://api.x.ai/v1", "generic", {}, True),
        ("https://generativelanguage.googleapis.com/v1beta/openai", None, {}, True),
        ("https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "generic", {}, True),
        ("https://api.x.ai.evil.test/v1", "generic", {}, False),
        ("https://api.mistral.ai/v1", "generic", {}, False),
        ("https://a.openai.azure.com/openai/v1", "openai", {"model": "gpt-5"}, True),
        ("https://a.openai.azure.com/openai/v1", "openai", {"data_sources": []}, False),
        ("https://a.openai.azure.com/openai/v1", "openai", {"model": "Mistral-Large"}, False),
    ],
)
def test_which_hosted_apis_are_asked(url, dialect, body, is_asked):
    extra = ask_for_usage(classify("POST", CHAT).api, body, dialect, url, running=False)
    assert (extra is not None) == is_asked
