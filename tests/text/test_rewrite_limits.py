"""Large input: other requests go on while a built-in works on it, and what is held is bounded."""

import asyncio
import json
import threading

import pytest

from tokenweir import Event, Exchange, Reply, Rewrite
from tokenweir.apis.endpoints import classify
from tokenweir.testing import chunk, reply, run
from tokenweir.text import pacing, scanner, stream_rewriter
from tokenweir_plugins._off_loop import in_thread_if_large

CHAT, COMPLETIONS = classify("POST", "/v1/chat/completions"), classify("POST", "/v1/completions")
ARGUMENTS = json.dumps({"lines": ["a secret\n" * 9] * 300, "file": 'é "secret"\n' * 3000})
CALLS = [{"index": 0, "function": {"arguments": ARGUMENTS}}]


async def in_request(rewrite):
    messages = [{"tool_calls": json.loads(json.dumps(CALLS))}]
    await rewrite.request_async(Exchange("POST", CHAT, body={"messages": messages}))
    return messages[0]["tool_calls"][0]["function"]["arguments"]


async def in_reply(rewrite):
    whole = Reply(reply(tool_calls={"f": ARGUMENTS}))
    await rewrite.reply_async(Exchange("POST", CHAT), whole)
    return whole.json["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]


async def in_one_chunk(rewrite):
    async def events():
        yield Event(json.dumps(chunk(tool_calls=CALLS, finish_reason="stop")))

    (event,) = [each async for each in rewrite.stream(events())]
    return event.json["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize("way", [in_request, in_reply, in_one_chunk])
async def test_the_loop_runs_between_slices_of_large_arguments(way):
    matches_in_each_turn = [0]

    def replace(match):
        matches_in_each_turn[-1] += 1
        return "#"

    rewriting = asyncio.create_task(way(Rewrite("secret", replace, kinds="arguments")))
    while not rewriting.done():
        await asyncio.sleep(0)
        matches_in_each_turn.append(0)
    assert rewriting.result() == ARGUMENTS.replace("secret", "#")
    assert max(matches_in_each_turn) <= pacing.SLICE / len("a secret")


async def test_text_that_is_held_past_the_window_is_still_rewritten_whole(monkeypatch):
    monkeypatch.setattr(scanner, "_MAX_WINDOW", 10_000)
    request = Exchange("POST", COMPLETIONS, body={"prompt": f"<{'a' * 99_000}> <b> c"})
    await Rewrite("<.*?>", "#").request_async(request)
    assert request.body["prompt"] == "# # c"


def call(index, arguments):
    return chunk(tool_calls=[{"index": index, "function": {"arguments": arguments}}])


@pytest.mark.parametrize(
    ("script", "fails"),
    [
        ([chunk("sk-"), *[chunk("a" * 1000)] * 30], True),
        ([call(0, "[1"), *[call(0, "1" * 1000)] * 30], True),
        ([call(index, "[") for index in range(30)], True),
        ([chunk("a" * 1000)] * 30, False),
    ],
)
def test_a_stream_that_makes_it_hold_too_much_ends_in_an_error(monkeypatch, script, fails):
    monkeypatch.setattr(stream_rewriter, "MAX_KEPT", 20_000)
    result = run({"redact": {"patterns": [r"sk-\w+"]}}, backend=script, stream=True)
    assert (b"reply_too_large" in result.body) == fails
    assert b"sk-" not in result.body


@pytest.mark.parametrize(
    ("value", "is_large"),
    [({"a": [1, "b"]}, False), ([[0.5] * 99] * 99, True), (["a" * 99_000], True)],
)
async def test_only_work_on_a_large_value_leaves_the_loops_thread(value, is_large):
    thread = await in_thread_if_large(value, threading.current_thread)
    assert (thread is not threading.current_thread()) == is_large
