"""Translated requests that a server refuses, cuts short or keeps waiting."""

import asyncio

import openai
import pytest
from aiohttp import web

from harness import CUT, DONE, FINISH, ROLE, chunk, completion, eventually, frame, text
from tokenweir.apis.responses import Responses
from tokenweir.apis.translate.repairs import repaired
from tokenweir.testing import reply
from translated_traffic import (
    ASKED,
    LAST_EVENTS,
    MESSAGES,
    RESPONSES,
    ask,
    each_api,
    first_and_fallback,
    said,
    says,
    whole_and_streamed,
)

EVENT_STREAM = {"Content-Type": "text/event-stream"}
FULL = {
    "type": "exceed_context_size_error",
    "message": "request (5000 tokens) exceeds the available context size (4096 tokens)",
    "n_prompt_tokens": 5000,
    "n_ctx": 4096,
}
NO_ROOM = (
    "This model's maximum context length is 4096 tokens. However, you requested 32900 tokens "
    "(900 in the messages, 32000 in the completion)."
)


def ends_in_an_error(result):
    kinds = [event["type"] for event in result.events]
    return kinds[-1] in ("error", "response.failed") and not {*LAST_EVENTS.values()} & {*kinds}


def refuses(upstream, complaint):
    """`complaint` gives the error for a request, or None to answer it."""

    async def handler(request):
        if message := complaint(upstream.last.json):
            return web.json_response({"error": {"message": message}}, status=400)
        return web.json_response(completion())

    upstream.handler = handler


@each_api
@first_and_fallback
@whole_and_streamed
async def test_a_full_context_makes_an_agent_compact(
    translating, chat_only, path, is_fallback, stream
):
    chat_only.replies({"error": FULL}, 400)
    result = await ask(await translating(None, is_fallback), path, stream=stream)
    if path == MESSAGES:
        message = "prompt is too long: 5000 tokens > 4096 maximum"
        assert (result.status, result.error["message"]) == (400, message)
    else:
        error = result.events[-1]["response"]["error"] if stream else result.error
        assert (result.status, error["code"]) == (200 if stream else 400, "context_length_exceeded")


@each_api
@first_and_fallback
@pytest.mark.parametrize("ending", [[CUT], [], [frame({"error": {"message": "Out of memory"}})]])
async def test_a_broken_stream_looks_broken(
    translating, chat_only, recorder, path, is_fallback, ending
):
    chat_only.streams(ROLE, text("Hel"), 0.02, *ending)
    result = await ask(await translating([str(recorder)], is_fallback), path, stream=True)
    assert said(result) == "Hel" and ends_in_an_error(result)
    assert recorder.seen[0].outcome == "failed"


@first_and_fallback
@whole_and_streamed
async def test_arguments_that_are_no_object_are_the_models_fault(
    translating, chat_only, is_fallback, stream
):
    call = {"index": 0, "id": "c", "function": {"name": "ls", "arguments": "[1]"}}
    if stream:
        chat_only.streams(
            chunk({"tool_calls": [call]}), chunk({"content": "x"}, "tool_calls"), DONE
        )
    else:
        chat_only.replies(
            {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
        )
    result = await ask(await translating(None, is_fallback), MESSAGES, stream=stream)
    if stream:
        assert ends_in_an_error(result) and "not a JSON object" in str(result.events[-1])
    else:
        assert result.status in (502, 529) and result.json.keys() >= {"error"}


@each_api
@pytest.mark.parametrize("start", [[ROLE, 0.02, CUT], [frame({"error": {"code": 503}})]])
async def test_a_stream_that_has_said_nothing_moves_on(proxy, chat_only, new_upstream, path, start):
    broken = await new_upstream()
    broken.speaks = set()
    broken.streams(*start)
    backends = {"a": {"url": broken.url}, "b": {"url": chat_only.url}}
    client = await proxy(
        backends=backends, routes=[{"model": "*", "backend": "a", "fallback": "b"}]
    )
    result = await ask(client, path, stream=True)
    assert said(result) == "Hello" and result.events[-1]["type"] == LAST_EVENTS[path]
    assert (
        sum(event["type"] in ("message_start", "response.created") for event in result.events) == 1
    )


@each_api
@pytest.mark.parametrize("body", [b"<html>Welcome</html>", b"{}", b"[1]"])
async def test_a_reply_that_is_not_chat_is_an_error(translating, chat_only, path, body):
    chat_only.replies(body)
    assert (await ask(await translating(), path)).status == 502


@each_api
@first_and_fallback
async def test_a_hang_up_stops_the_server(translating, chat_only, path, is_fallback):
    chat_only.streams(ROLE, text("Hel"), asyncio.Event())
    client = await translating(None, is_fallback)
    async with client.open("POST", path, json=ASKED[path] | {"stream": True}) as response:
        await response.content.readuntil(b"Hel")
        response.close()
    await eventually(chat_only.hung_up.is_set)


@each_api
@first_and_fallback
async def test_a_silent_server_is_covered_by_events(translating, chat_only, path, is_fallback):
    chat_only.streams(ROLE, text("Hel"), go_on := asyncio.Event(), text("lo"), FINISH, DONE)
    client = await translating(None, is_fallback, timeouts={"keepalive": 0.02})
    async with client.open("POST", path, json=ASKED[path] | {"stream": True}) as response:
        await response.content.readuntil(b"Hel")
        async with asyncio.timeout(5):
            await response.content.readuntil(b"event: ")
        go_on.set()
        assert LAST_EVENTS[path].encode() in await response.read()


@each_api
@first_and_fallback
async def test_a_limit_beyond_the_context_is_left_out(translating, chat_only, path, is_fallback):
    refuses(chat_only, lambda sent: "max_tokens" in sent and NO_ROOM)
    limit = {"max_tokens" if path == MESSAGES else "max_output_tokens": 32000}
    assert said(await ask(await translating(None, is_fallback), path, **limit)) == "Hello"
    assert len(chat_only.requests) == 2


async def test_a_server_that_cannot_see_gets_a_note_for_each_image(translating, chat_only):
    refuses(chat_only, lambda sent: "image_url" in str(sent) and "image input is not supported")
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    result = await ask(await translating(), RESPONSES, input=[{"role": "user", "content": [image]}])
    assert said(result) == "Hello" and b"cannot see images" in chat_only.last.body


@pytest.mark.parametrize(
    ("complaint", "attempts"),
    [
        ("Unknown: reasoning_effort", 2),
        ("Unsupported parameter: max_tokens. Use max_completion_tokens.", 2),
        ("image input is not supported", 1),
        (NO_ROOM, 2),
    ],
)
async def test_repairs_come_to_an_end(translating, chat_only, complaint, attempts):
    refuses(chat_only, lambda _: complaint)
    result = await ask(
        await translating(), RESPONSES, reasoning={"effort": "low"}, max_output_tokens=32000
    )
    assert (result.status, result.error["message"]) == (400, complaint)
    assert len(chat_only.requests) == attempts


async def test_what_a_fallback_cannot_carry_leaves_the_first_error(translating, chat_only):
    says(chat_only, "Made up")
    result = await ask(await translating(None, True), RESPONSES, prompt={"version": "1"})
    assert result.status == 529 and not chat_only.requests


async def test_a_relayed_responses_stream_is_kept_alive_by_events(proxy, upstream):
    events = Responses(RESPONSES).events({}, reply("Hello", endpoint="responses"))
    first, second, *rest = (event._encode() for event in events)
    pauses = asyncio.Event(), asyncio.Event()
    upstream.streams(0.1, first, pauses[0], second, pauses[1], *rest)
    client, kinds = await proxy(timeouts={"keepalive": 0.02}), []
    async with (
        openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk,
        sdk.responses.stream(**ASKED[RESPONSES]) as stream,
        asyncio.timeout(10),
    ):
        async for event in stream:
            kinds.append(event.type)
            for pause, kind in zip(pauses, ("response.in_progress", "keepalive"), strict=True):
                if kinds.count(kind) == 2:
                    pause.set()
        assert (await stream.get_final_response()).output_text == "Hello"
    assert (kinds[0], kinds[-1]) == ("response.created", "response.completed")


@each_api
@first_and_fallback
@whole_and_streamed
async def test_usage_that_a_server_omits_is_estimated(
    translating, chat_only, path, is_fallback, stream
):
    if stream:
        chat_only.streams(ROLE, text("word " * 40), FINISH, DONE)
    else:
        chat_only.replies(completion("word " * 40, usage=None))
    prompt = {"system" if path == MESSAGES else "instructions": "word " * 500}
    result = await ask(await translating(None, is_fallback), path, stream=stream, **prompt)
    if stream:
        last = result.events[-2] if path == MESSAGES else result.events[-1]["response"]
    usage = (last if stream else result.json)["usage"]
    assert 500 <= usage["input_tokens"] <= 1000 and 40 <= usage["output_tokens"] <= 80


async def test_the_engine_stands_in_for_a_chat_server_that_sees(proxy, chat_only, random_gguf):
    chat_only.replies({}, 503)
    backends = {
        "big": {"url": chat_only.url, "dialect": "openai", "apis": ["chat"]},
        "small": {"model": str(random_gguf)},
    }
    client = await proxy(
        backends=backends, routes=[{"model": "*", "backend": "big", "fallback": "small"}]
    )
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    fields = {"input": [{"role": "user", "content": [image]}], "text": {"verbosity": "low"}}
    result = await ask(client, RESPONSES, max_output_tokens=1, **fields)
    assert result.status == 200, result.body


@each_api
async def test_a_reroute_is_translated_like_a_fallback(proxy, chat_only, overloaded, plugin, path):
    rerouting = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.reroute("chat")
    """)
    backends = {"m": {"url": overloaded.url}, "chat": {"url": chat_only.url}}
    assert said(await ask(await proxy([str(rerouting)], backends=backends), path)) == "Hello"


@pytest.mark.parametrize(
    ("message", "is_dropped"),
    [
        ("image input is not supported - hint: you may need to provide the mmproj", True),
        ("This model does not support image inputs.", True),
        ("`image_url` is not supported by this model", True),
        ("Image format tiff is not supported", False),
        ("We do not support the image type image/bmp", False),
    ],
)
def test_images_are_dropped_only_for_a_model_that_sees_none(message, is_dropped):
    request = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    assert (repaired(request, 400, {"error": {"message": message}}) is not None) == is_dropped


async def test_a_stream_whose_first_chunk_fails_still_opens(translating, chat_only):
    chat_only.streams(chunk({}, "abort"), DONE)
    events = (await ask(await translating([]), RESPONSES, stream=True)).events
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")


@each_api
async def test_a_fallbacks_stream_ends_at_done_though_its_body_does_not(
    translating, chat_only, path
):
    chat_only.streams(ROLE, text("Hel"), 0.02, text("lo"), FINISH, 0.02, DONE, asyncio.Event())
    result = await asyncio.wait_for(ask(await translating(None, True), path, stream=True), 5)
    assert said(result) == "Hello" and result.events[-1]["type"] == LAST_EVENTS[path]


@each_api
async def test_a_fallbacks_stream_may_end_without_done(translating, chat_only, path):
    chat_only.streams(ROLE, text("Hello"), FINISH.rstrip())
    result = await ask(await translating(None, True), path, stream=True)
    assert said(result) == "Hello" and result.events[-1]["type"] == LAST_EVENTS[path]


@each_api
async def test_a_fallbacks_error_status_with_events_is_translated(
    translating, chat_only, overloaded, path
):
    chat_only.replies(frame({"error": {"message": "Busy"}}), 503, EVENT_STREAM)
    client = await translating(None, True)
    await ask(client, path, stream=True)
    await overloaded.stop()
    result = await ask(client, path, stream=True)
    assert result.status == 503 and ends_in_an_error(result) and b"Busy" in result.body
