import random

import openai
import pytest

from harness import DONE, ENVELOPE, FINISH, REQUEST, ROLE, USAGE, chunk, completion, frame, text
from tokenweir.testing import run

A, B, BLANK = text("a"), text("b"), text("")
OPENED = {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("interior", "between"), [(False, [{"content": ""}, {"content": None}]), (True, [])]
)
def test_blank_chunks_go_from_the_ends(interior, between):
    script = [ROLE, BLANK, A, BLANK, text(None), B, chunk({}), BLANK, FINISH, BLANK, DONE]
    result = run({"trim_empty": {"interior": interior}}, backend=script, stream=True)
    deltas = [event.json["choices"][0]["delta"] for event in result.events]
    assert deltas == [OPENED, *between, {"content": "b"}, {}]


@pytest.mark.parametrize(
    "blank",
    [
        chunk({"content": None, "tool_calls": [], "refusal": None, "reasoning_content": ""}),
        frame({"choices": [{"delta": None, "logprobs": {"content": []}, "stop_reason": None}]}),
        frame({**ENVELOPE, "choices": [], "usage": None}),
    ],
)
def test_known_blank_shapes_go(blank):
    result = run("defaults", backend=[blank, A, blank, FINISH, DONE], stream=True)
    assert result.body == A + FINISH + DONE


@pytest.mark.parametrize(
    "informative",
    [
        text(" "),
        text("\n"),
        chunk({"content": None, "tool_calls": [{"index": 0, "function": {"arguments": ""}}]}),
        chunk({"reasoning": "hm"}),
        chunk({"brand_new_field": ""}),
        text("", timings={"prompt_n": 1}),
        text("", usage=USAGE),
        frame({"usage": USAGE}),
        frame({"id": "", "choices": [], "prompt_filter_results": [{"prompt_index": 0}]}),
        frame({"choices": [{"index": 0, "content_filter_results": {"hate": {}}}]}),
        frame({"choices": [{"delta": {}, "logprobs": {"content": [{"token": "x"}]}}]}),
        frame({"choices": [{"delta": None, "finish_reason": "stop"}]}),
        frame({"choices": ["odd"]}),
        frame({"choices": [{"index": {}, "text": "odd"}]}),
    ],
)
def test_whatever_says_something_stays(informative):
    stream = informative + A + FINISH + informative + DONE
    assert run("defaults", backend=[stream], stream=True).body == stream


async def test_interleaved_choices_each_keep_their_text_one_role_and_their_end(proxy, upstream):
    client, chance = await proxy(), random.Random(0)
    for _ in range(60):
        texts = [chance.choices(["", "", "a", " "], k=chance.randrange(5)) for _ in range(3)]
        queues = [
            [
                chunk({"role": "assistant"}, index=n),
                *(text(t, index=n) for t in each),
                chunk({}, "stop", n),
            ]
            for n, each in enumerate(texts)
        ]
        openers = [queue.pop(0) for queue in queues]
        order = [n for n, queue in enumerate(queues) for _ in queue]
        chance.shuffle(order)
        upstream.streams(*openers, *(queues[n].pop(0) for n in order), DONE)
        choices = [event["choices"][0] for event in (await client.stream(n=3)).events]
        assert list(dict.fromkeys(choice["index"] for choice in choices)) == [0, 1, 2]
        for n, expected in enumerate(texts):
            *said, last = own = [choice for choice in choices if choice["index"] == n]
            assert [c["delta"].get("role") for c in own] == ["assistant"] + [None] * len(said)
            assert last["finish_reason"] == "stop"
            assert "|".join(
                c["delta"]["content"] for c in said if "content" in c["delta"]
            ) == "|".join(expected).strip("|")


async def test_a_blank_reply_stays_valid_and_is_counted_and_logged(proxy, upstream, caplog):
    client = await proxy()
    upstream.streams(ROLE, BLANK, FINISH, DONE)
    (only,) = (await client.stream()).events
    assert only["choices"] == [
        {"index": 0, "delta": {"role": "assistant"}, "finish_reason": "stop"}
    ]
    upstream.streams(ROLE, BLANK, DONE)
    assert (await client.stream()).body == ROLE + DONE
    assert await client.series("blank_replies_total") == caplog.text.count("blank reply") == 2


async def test_on_empty_error(proxy, upstream):
    client = await proxy([{"trim_empty": {"on_empty": "error"}}, "filter_fields"])
    assert (
        await client.chat(response_fields=["choices/finish_reason", "choices/message/role"])
    ).status == 200
    upstream.replies(completion(""))
    assert (await client.chat()).status == 502
    upstream.streams(ROLE, FINISH, DONE)
    (only,) = (await client.stream()).events
    assert only["error"]["code"] == "blank_reply"
    upstream.streams(FINISH, text("b", index=1), chunk({}, "stop", 1), DONE)
    assert len((await client.stream(response_fields=["choices/message"])).events) == 3
    assert await client.series("blank_replies_total") == 2


def test_completions_are_trimmed_too():
    chunks = [frame({"choices": [{"index": 0, "text": each}]}) for each in ("", "a", "")]
    result = run("defaults", backend=[*chunks, DONE], endpoint="completions", stream=True)
    assert result.body == chunks[1] + DONE


async def test_the_official_stream_helper_gets_its_choices_in_order(proxy, upstream):
    client = await proxy()
    openers = [chunk({"role": "assistant", "content": ""}, index=n) for n in (0, 1)]
    upstream.streams(*openers, text("b", index=1), A, FINISH, chunk({}, "stop", 1), DONE)
    async with (
        openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk,
        sdk.chat.completions.stream(**REQUEST, n=2) as events,
    ):
        choices = (await events.get_final_completion()).choices
    assert [(c.message.role, c.message.content) for c in choices] == [
        ("assistant", "a"),
        ("assistant", "b"),
    ]


async def test_the_opener_stays_before_a_first_chunk_with_logprobs(proxy, upstream):
    scored = {"index": 0, "delta": {"content": "a"}, "logprobs": {"content": [{"token": "a"}]}}
    upstream.streams(ROLE, frame({"choices": [scored]}), FINISH, DONE)
    result = await (await proxy()).stream()
    assert result.deltas == [{"role": "assistant", "content": ""}, {"content": "a"}, {}]
