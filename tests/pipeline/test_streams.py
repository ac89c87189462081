"""Streams: framing, timing, endings and hang-ups."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import (
    CHAT,
    CUT,
    DONE,
    FINISH,
    REQUEST,
    ROLE,
    USAGE_CHUNK,
    eventually,
    frame,
    text,
)
from tokenweir.net.sse import Framer

pytestmark = pytest.mark.usefixtures("each_client")

A, B = text("a"), text("b")
ERRORS = [
    frame({"error": {"message": "too long"}}),
    frame({"object": "error", "message": "too long"}),
    b'error: {"code":400,"message":"too long"}\n\n',
]


@pytest.mark.parametrize(
    "stream",
    [
        A + B + FINISH + USAGE_CHUNK + DONE,
        (A + FINISH + DONE).replace(b"\n", b"\r\n"),
        (A + FINISH + DONE).replace(b"\n", b"\r"),
        (A + FINISH + DONE).replace(b"data: ", b"data:"),
        b": waiting\n\n:\n\n\n" + A + b"retry: 5\nid: 7\nevent: x\n" + B + FINISH + DONE,
        A + FINISH + USAGE_CHUNK,
        A + FINISH + b"data: [DONE]\n",
        A.replace(b'"a"', "'a\u2028b'".replace("'", '"').encode()) + text("\u2028") + FINISH + DONE,
        b'data: {"choices":\ndata: [{"delta":{"content":"a"}}]}\n\ndata: not json\n\n' + DONE,
        text("x" * 4 * 2**20) + FINISH + DONE,
    ],
    ids=[
        "usual",
        "crlf",
        "cr",
        "no-space",
        "fields",
        "no-done",
        "open-done",
        "u2028",
        "multi-line",
        "huge",
    ],
)
async def test_a_stream_arrives_byte_for_byte(proxy, upstream, recorder, stream):
    upstream.streams(stream)
    result = await (await proxy(["defaults", str(recorder)])).stream()
    assert result.body == stream
    assert result.headers["X-Accel-Buffering"] == "no"
    await eventually(lambda: recorder.seen)
    assert recorder.seen[0].outcome == "ok"


@given(
    st.lists(st.text("ab: \u2028\x85", max_size=4), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(1, 9), min_size=1),
)
def test_events_do_not_depend_on_where_reads_end(texts, line_end, sizes):
    data = "".join(f"data: {each}{line_end}{line_end}" for each in texts).encode()
    framer, events, at = Framer(1000), [], 0
    while at < len(data):
        size = sizes[at % len(sizes)]
        events += framer.feed(data[at : at + size])
        at += size
    assert [event.data for event in events] == texts
    assert b"".join(event._encode() for event in events + framer.finish()) == data


@pytest.mark.parametrize("reads", [[b"\r\n\r\n"], [b"\r\n\r", b"\n"]])
def test_a_byte_order_mark_does_not_hide_an_event(reads):
    framer = Framer(1000)
    events = [each for read in [*reads, b"\xef\xbb\xbfdata: a\n\n"] for each in framer.feed(read)]
    assert events[-1].data == "a"


async def test_events_that_arrive_together_leave_in_one_write_and_none_waits(proxy, upstream):
    client, more = await proxy([{"metric_comments": {"when": "always"}}]), asyncio.Event()
    upstream.streams(A * 50, more, FINISH, DONE)
    async with client.open_stream() as response:
        # Each write is one HTTP chunk.
        first, _ = await response.content.readchunk()
        assert first.count(A) == first.count(b": llm_metrics") == 50
        more.set()
        assert (await response.read()).endswith(DONE)


async def test_an_event_does_not_wait_for_a_plugin_that_waits(proxy, upstream, plugin):
    slow = plugin("""
        @hookimpl
        async def on_stream(events):
            async for event in events:
                yield event
                await asyncio.Event().wait()
    """)
    upstream.streams(A + B + FINISH + DONE)
    async with (await proxy([str(slow)])).open_stream() as response, asyncio.timeout(20):
        assert await response.content.readany() == A


@pytest.mark.parametrize("label", ["text/plain", "application/json"])
async def test_a_stream_with_the_wrong_content_type_still_runs_the_chain(proxy, upstream, label):
    upstream.streams(ROLE, A, FINISH, DONE, content_type=label)
    assert (await (await proxy()).stream()).deltas[0] == {"role": "assistant", "content": "a"}


@pytest.mark.parametrize("ending", [[CUT], [], [B[:30]], [0.05, CUT]], ids=str)
async def test_a_cut_stream_ends_in_an_error_and_loses_nothing(proxy, upstream, ending):
    client = await proxy()
    upstream.streams(A, *ending)
    result = await client.stream()
    assert result.text == "a"
    assert result.events[-1]["error"]["code"] == "backend_reply_cut"
    assert b"[DONE]" not in result.body
    assert await client.series("requests_total", status=502) == 1


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_a_cut_typed_stream_ends_in_its_own_kind_of_error(proxy, upstream, path):
    upstream.streams(frame({"type": "ping"}))
    result = await (await proxy()).post(path, REQUEST | {"stream": True})
    assert b"event: error\n" in result.body
    assert result.events[-1]["type"] == "error"


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("before", [b"", A])
async def test_an_error_in_a_stream_arrives_untouched(proxy, upstream, error, before):
    client = await proxy()
    upstream.streams(before + error)
    assert (await client.stream(response_fields=["choices"])).body.endswith(error)
    assert await client.series("requests_total", status=502) == 1
    assert await client.series("blank_replies_total") == 0


async def test_only_silence_times_out_and_keepalives_cover_it(proxy, upstream):
    client = await proxy(timeouts={"idle": 1, "keepalive": 0.4, "first_byte": 1})
    upstream.streams(*[A, 0.1] * 15, asyncio.Event())
    result = await client.stream()
    assert result.text == "a" * 15
    assert b"\n\n:\n\n" in result.body
    assert "timeouts.idle" in result.events[-1]["error"]["message"]


@pytest.mark.parametrize("heartbeat", [b":\n\n", text("")])
async def test_a_heartbeat_gets_through_while_the_opener_is_held(proxy, upstream, heartbeat):
    upstream.streams(ROLE, *[0.3, heartbeat] * 3, asyncio.Event())
    async with (await proxy(timeouts={"keepalive": 99})).open_stream() as response:
        assert await asyncio.wait_for(response.content.readexactly(3), 20) == b":\n\n"


@pytest.mark.parametrize("phase", ["no headers", "no tokens", "mid-stream", "mid-body"])
async def test_a_hang_up_reaches_the_backend(proxy, upstream, recorder, phase):
    client, never = await proxy(["defaults", str(recorder)]), asyncio.Event()
    match phase:
        case "no headers":
            upstream.handler = lambda request: never.wait()
        case "no tokens":
            upstream.streams(ROLE, never)
        case "mid-stream":
            upstream.streams(A, never)
        case "mid-body":
            upstream.streams(b"{", never, content_type="application/json")
    call = asyncio.create_task(client.post(CHAT, REQUEST | {"stream": phase != "mid-body"}))
    await eventually(lambda: upstream.requests)
    await asyncio.sleep(0.1)
    call.cancel()
    await eventually(lambda: upstream.hung_up.is_set() and recorder.seen)
    assert [exchange.outcome for exchange in recorder.seen] == ["cancelled"]
    assert await client.series("requests_in_flight") == 0


async def test_a_slow_reader_slows_the_backend(proxy, upstream):
    client, finished = await proxy(), asyncio.Event()
    upstream.streams(*[text("x" * 2**16)] * 1024, FINISH, DONE)
    script = upstream.handler

    async def handler(request):
        response = await script(request)
        finished.set()
        return response

    upstream.handler = handler
    async with client.open_stream() as response:
        await asyncio.sleep(1.5)
        assert not finished.is_set()
        assert (await response.read()).count(b"data: ") == 1026


async def test_the_connection_to_the_backend_outlasts_a_stream(proxy, upstream):
    client = await proxy()
    upstream.streams(A, FINISH, DONE, 0.02)
    await client.stream()
    await asyncio.sleep(0.3)
    await client.stream()
    assert upstream.requests[0].peer == upstream.requests[1].peer


async def test_an_edited_event_keeps_odd_values_and_escapes_unicode_line_ends(proxy, upstream):
    odd = b'data: {"choices":[{"delta":{"content":"a\\u2028"},"p":-Infinity,"n":%d}],"x":1}\n\n'
    upstream.streams(odd % 10**30, DONE)
    body = (await (await proxy()).stream(response_fields=["choices"])).body
    assert body == (odd % 10**30).replace(b',"x":1', b"") + DONE
    assert json.loads(body.decode().splitlines()[0][6:])


@pytest.mark.parametrize(
    ("path", "fields", "stream"),
    [
        (CHAT, {"n": 2}, A + FINISH),
        ("/v1/completions", {"prompt": ["a", "b"]}, A + FINISH),
        ("/completion", {}, frame({"index": 1, "stop": False}) + frame({"index": 0, "stop": True})),
    ],
)
async def test_a_connection_that_closes_with_a_choice_missing_is_a_cut(
    proxy, upstream, path, fields, stream
):
    async def close_delimited(request):
        request.transport.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + stream
        )
        request.transport.close()
        await asyncio.Event().wait()

    upstream.handler = close_delimited
    result = await (await proxy([])).post(path, {"stream": True, **fields})
    assert result.events[-1]["error"]["code"] == "backend_reply_cut"


async def test_a_server_that_ignores_n_and_ends_its_body_properly_is_not_cut(proxy, upstream):
    upstream.streams(A, FINISH)
    assert (await (await proxy()).stream(n=2)).body == A + FINISH


async def test_a_json_error_labelled_as_a_stream(proxy, upstream):
    client, label = await proxy(), {"Content-Type": "text/event-stream"}
    upstream.replies({"error": "quota"}, 429, label)
    assert (await client.stream()).json == {"error": "quota"}
    upstream.replies({"error": "quota"}, 200, label)
    assert "error" in (await client.stream()).events[-1]
