import openai
import pytest

from harness import DONE, FINISH, REQUEST, ROLE, USAGE_CHUNK, chunk, completion, frame, text
from tokenweir import TokenMetrics
from tokenweir.testing import Rig

A = text("a")
ASKING = {"nvext": {"annotations": ["llm_metrics"]}}
ALWAYS = [{"metric_comments": {"when": "always"}}]


def running(content, tokens):
    return text(content, usage={"prompt_tokens": 24, "completion_tokens": tokens})


def test_comments_wait_to_be_asked_for_and_the_asking_is_not_sent_on():
    with Rig("defaults") as rig:
        assert b"llm_metrics" not in rig.send(stream=True).body
        asked = rig.send(stream=True, **ASKING)
        assert b": llm_metrics" in asked.body and "nvext" not in asked.sent
        both = rig.send(stream=True, nvext={"annotations": ["llm_metrics", "token_ids"]})
        assert both.sent["nvext"] == {"annotations": ["token_ids"]}


async def test_exact_counts_come_from_running_usage_which_the_client_never_sees(proxy, upstream):
    client = await proxy(backend={"dialect": "vllm"})
    total = frame({"choices": [], "usage": {"prompt_tokens": 24, "completion_tokens": 7}})
    upstream.streams(running("", 1), running("a", 2), running("bcd", 5), FINISH, total, DONE)
    result = await client.stream(**ASKING)
    assert upstream.last.json["stream_options"]["continuous_usage_stats"] is True
    assert b"usage" not in result.body
    assert (
        b'\n\n: llm_metrics {"input_tokens":24,"output_tokens":2,"chunk_tokens":2}\n\n'
        in result.body
    )
    assert [each["chunk_tokens"] for each in result.metrics] == [2, 3, 2]
    assert result.metrics[-1].keys() >= {"ttft_ms", "itl_ms", "duration_ms"}
    assert result.body.endswith(b"}\n\n" + DONE)


async def test_running_usage_that_the_client_asked_for_stays(proxy, upstream):
    client = await proxy(ALWAYS, backend={"dialect": "vllm"})
    upstream.streams(running("a", 1), FINISH, USAGE_CHUNK, DONE)
    both = {"include_usage": True, "continuous_usage_stats": True}
    assert (await client.stream(stream_options=both)).body.count(b'"usage"') == 2
    assert (await client.stream(stream_options={"include_usage": True})).body.count(b'"usage"') == 1


async def test_without_usage_the_counts_say_that_they_are_estimates(proxy, upstream):
    upstream.streams(ROLE, A, chunk({"reasoning": "b"}), FINISH, DONE)
    result = await (await proxy(ALWAYS)).stream()
    estimate = {"input_tokens": None, "output_tokens": 2, "chunk_tokens": 1, "estimated": True}
    assert result.metrics[1] == estimate
    assert result.body.startswith(ROLE + A + b": llm_metrics")


async def test_tokens_of_dropped_chunks_count_toward_the_next_comment(proxy, upstream):
    upstream.streams(chunk({"reasoning": "hm"}), chunk({"reasoning": "so"}), A, FINISH, DONE)
    result = await (await proxy()).stream(**ASKING, response_fields=["choices/message/content"])
    assert [each["chunk_tokens"] for each in result.metrics] == [3, 0]


@pytest.mark.parametrize("prefix", [b"", b"id: 7\n"])
async def test_the_official_client_is_not_disturbed(proxy, upstream, prefix):
    client = await proxy(ALWAYS)
    upstream.streams(prefix + A, A, FINISH, DONE)
    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        chunks = await sdk.chat.completions.create(**REQUEST, stream=True)
        assert [each.choices[0].delta.content async for each in chunks] == ["a", "a", None]
    assert len((await client.stream()).metrics) == 3


async def test_whole_replies_get_headers(proxy, upstream):
    client = await proxy()
    assert "X-LLM-Output-Tokens" not in (await client.chat()).headers
    headers = (await client.chat(**ASKING)).headers
    assert (headers["X-LLM-Input-Tokens"], headers["X-LLM-Output-Tokens"]) == ("3", "2")
    assert "X-LLM-Estimated" not in headers
    upstream.replies(completion(usage=None))
    assert (await client.chat(**ASKING)).headers["X-LLM-Estimated"] == "true"


def test_reading_a_comment():
    line = ': llm_metrics {"input_tokens":24,"output_tokens":3,"chunk_tokens":1,"new":1}'
    for form in (line, line[2:], line.encode() + b"\n"):
        assert TokenMetrics.from_comment(form) == TokenMetrics(24, 3, 1)
    for other in (":", ": llm_metrics {", "data: {}"):
        assert TokenMetrics.from_comment(other) is None


async def test_final_usage_on_an_empty_choice_reaches_the_client_that_asked(proxy, upstream):
    upstream.streams(running("a", 1), FINISH, chunk({}, usage={"completion_tokens": 2}), DONE)
    client = await proxy(ALWAYS, backend={"dialect": "vllm"})
    result = await client.stream(stream_options={"include_usage": True})
    assert [event.get("usage") for event in result.events] == [None, None, {"completion_tokens": 2}]


async def test_a_late_choices_opener_is_not_taken_for_the_usage_chunk(proxy, upstream):
    upstream.streams(FINISH, chunk({"role": "assistant"}, index=1, usage=None), DONE)
    result = await (await proxy([], backend={"dialect": "sglang"})).stream(n=2)
    assert result.deltas[1] == {"role": "assistant"}
