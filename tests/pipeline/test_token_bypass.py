"""Plain tokens that go to the client without meeting the plugins."""

import asyncio
import itertools
import random

import pytest
from aiohttp import web

from harness import DONE, FINISH, REQUEST, ROLE, chunk, eventually, frame, text

pytestmark = pytest.mark.usefixtures("each_client")

NOTES_EVENTS = """
    from tokenweir import TokenBypass

    @hookimpl
    def on_stream(events):
        async def stage():
            async for event in events:
                seen.append(event.json["choices"][0]["delta"].get("content"))
                bypass.is_open = seen[-1] != "close"
                yield event

        bypass = TokenBypass(events)
        return bypass.around(stage())
"""
WANTS_ALL = """
    @hookimpl
    async def on_stream(events):
        async for event in events:
            yield event
"""
COMMENTS = {"metric_comments": {"when": "always"}}


def calling(arguments, content=None, **function):
    call = {"index": 0, "function": {**function, "arguments": arguments}}
    return chunk({"content": content, "tool_calls": [call]})


def apart(*frames):
    return [step for each in frames for step in (each, 0.001)]


async def test_an_open_bypass_spares_a_hook_the_tokens_and_a_closed_one_does_not(
    proxy, upstream, plugin
):
    notes, closing = plugin(NOTES_EVENTS), b": x\n" + text("close")
    frames = [text("a"), text("b"), closing, text("c"), text("d"), FINISH, DONE]
    upstream.streams(*apart(*frames))
    assert (await (await proxy(["defaults", str(notes)])).stream()).body == b"".join(frames)
    assert notes.seen == ["a", "close", "c", None]


async def test_only_further_arguments_of_a_tool_call_go_by(proxy, upstream, plugin):
    notes = plugin(NOTES_EVENTS.replace('.get("content")', '.get("tool_calls")'))
    frames = [calling("1", name="f"), calling("2"), calling("3", name=None), calling("4", "text")]
    frames += [calling("5", name="g"), calling("6"), FINISH, DONE]
    upstream.streams(*apart(*frames))
    assert (await (await proxy(["defaults", str(notes)])).stream()).body == b"".join(frames)
    assert [each and each[0]["function"]["arguments"] for each in notes.seen] == [*"145", None]


async def test_no_part_of_a_tool_call_is_said_to_continue_a_text(proxy, upstream, plugin):
    notes = plugin(WANTS_ALL.replace("yield event", "yield seen.append(event.continues) or event"))
    frames = [text("a"), text("b"), calling("1", "text", name="f"), calling("2"), FINISH, DONE]
    upstream.streams(*frames)
    await (await proxy([str(notes)])).stream()
    assert notes.seen == [None, 0, None, None, None]


async def test_one_hook_that_wants_tokens_keeps_them_in_the_chain(proxy, upstream, plugin):
    notes = plugin(NOTES_EVENTS)
    upstream.streams(text("a"), text("b"), text("c"), FINISH, DONE)
    await (await proxy([str(plugin(WANTS_ALL)), str(notes)])).stream()
    assert notes.seen == ["a", "b", "c", None]


@pytest.mark.parametrize("call", ["edit(trim(exchange, events))", "trim(exchange, edit(events))"])
async def test_a_hook_built_on_one_with_a_bypass_gets_every_token(proxy, upstream, plugin, call):
    shouts = plugin(f"""
        from tokenweir_plugins.trim_empty import TrimEmpty

        def trim(exchange, events):
            return TrimEmpty().on_stream(exchange, events)

        async def edit(events):
            async for event in events:
                event.data = event.data.replace("secret", "x")
                yield event

        @hookimpl
        def on_stream(exchange, events):
            return {call}
    """)
    upstream.streams(*[text("secret")] * 3, FINISH, DONE)
    assert (await (await proxy([str(shouts)])).stream()).text == "xxx"


async def test_the_client_gets_the_same_with_and_without_the_bypass(proxy, upstream, plugin):
    upstream.lists("m", owner="vllm")
    quick = await proxy(["trim_empty", COMMENTS])
    slow = await proxy(["trim_empty", COMMENTS, str(plugin(WANTS_ALL))])
    chance = random.Random(1)

    def some_frame(count):
        usage = {"usage": {"prompt_tokens": 3, "completion_tokens": count}}
        call = {"index": 0, "function": {"arguments": "x" * chance.choice([0, 1, 40])}}
        others = [{"content": ""}, {"reasoning": "r"}, {}, *[{"tool_calls": [call]}] * 3]
        delta = chance.choice([{"content": "a"}] * 4 + others)
        more = chance.choice([{}, usage, usage | {"last": 1}])
        event = chunk(delta, index=chance.randrange(2), **more)
        return chance.choice([event] * 8 + [b":\n\n", b"id: 1\n" + event])

    for _ in range(15):
        ending = FINISH + chunk({}, "stop", index=1) + DONE
        stream = ROLE + b"".join(map(some_frame, range(1, 30))) + ending
        cuts = [0, *sorted(chance.sample(range(len(stream)), 6)), len(stream)]
        upstream.streams(*apart(*(stream[a:b] for a, b in itertools.pairwise(cuts))))
        # The last comment has times in it.
        one, other = [(await each.stream()).body.split(b',"ttft_ms"')[0] for each in (quick, slow)]
        assert one == other


async def test_a_comment_that_fails_ends_the_stream_in_an_error(proxy, upstream, plugin):
    fails = plugin("""
        from tokenweir import TokenBypass

        @hookimpl
        def on_stream(events):
            bypass = TokenBypass(events, comment=lambda: 1 / 0)
            bypass.is_open = True
            return bypass.around(events)
    """)
    upstream.streams(*apart(text("a"), text("b"), text("c"), FINISH, DONE))
    result = await (await proxy([str(fails)])).stream()
    assert result.events[-1]["error"]["code"] == "plugin_error"


async def test_tokens_that_go_by_put_off_the_idle_timeout_and_silence_does_not(proxy, upstream):
    client = await proxy(timeouts={"idle": 0.4})
    upstream.streams(*[text("a"), 0.05] * 12, asyncio.Event())
    result = await client.stream()
    assert result.body.count(text("a")) == 12
    assert "timeouts.idle" in result.events[-1]["error"]["message"]


async def test_a_client_that_does_not_read_holds_the_backend_up(proxy, upstream):
    written, token = [], text("a" * 20_000)

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while len(written) < 5000:
            await response.write(token)
            written.append(1)
            await asyncio.sleep(0)
        await response.write(FINISH + DONE)
        return response

    upstream.handler = handler
    async with (await proxy()).open_stream() as response:
        counts = []
        await eventually(lambda: counts.append(len(written)) or counts[-5:] == [counts[-1]] * 5)
        assert len(written) < 2500
        assert (await response.read()).count(token) == 5000


async def test_the_deltas_of_messages_go_by_too_and_are_counted(proxy, upstream, plugin, recorder):
    notes = plugin(NOTES_EVENTS.replace('json["choices"][0]["delta"].get("content")', "event"))
    delta = {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": "a"},
    }
    events = [{"type": "message_start", "message": {}}, *[delta] * 5, {"type": "message_stop"}]
    frames = [f"event: {each['type']}\n".encode() + frame(each) for each in events]
    upstream.streams(*apart(*frames))
    client = await proxy([str(notes), str(recorder)])
    result = await client.post("/v1/messages", REQUEST | {"max_tokens": 9, "stream": True})
    assert result.body == b"".join(frames)
    assert notes.seen == ["message_start", "content_block_delta", "message_stop"]
    await eventually(lambda: recorder.seen)
    assert recorder.seen[0].stats.output_tokens == 5


async def test_a_delta_that_holds_more_than_text_meets_the_hooks(proxy, upstream, plugin):
    notes = plugin(NOTES_EVENTS.replace('json["choices"][0]["delta"].get("content")', 'json["n"]'))
    plain = {"type": "response.output_text.delta", "delta": "a"}
    more = [{}, {}, {"usage": {"output_tokens": 3}}, {"type": "response.audio.delta"}]
    more += [{"delta": {"type": "signature_delta", "signature": "s"}}, {"delta": ""}, {}]
    events = [plain | each for each in more] + [{"type": "response.completed"}]
    frames = [
        f"event: {each['type']}\n".encode() + frame(each | {"n": n})
        for n, each in enumerate(events)
    ]
    upstream.streams(*frames)
    request = {"model": "m", "input": "a", "stream": True}
    result = await (await proxy([str(notes)])).post("/v1/responses", request)
    assert (result.body, notes.seen) == (b"".join(frames), [0, 2, 3, 4, 5, 7])


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_tokens_are_translated_as_other_chunks_are(proxy, upstream, plugin, path):
    reads_json = plugin(WANTS_ALL.replace("yield event", "event.json\n            yield event"))
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
    deltas = [{"reasoning": "r"}] * 3 + [{"reasoning_content": "s", "content": "a"}]
    deltas += [{"content": '"\n'}] * 3 + [{"content": "b", "tool_calls": [call]}]
    deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": " "}}]}] * 2
    upstream.speaks = set()
    upstream.streams(*map(chunk, deltas), FINISH, DONE)
    asked = {"input": "a"} if path == "/v1/responses" else REQUEST | {"max_tokens": 9}
    said = []
    for plugins in ([], [str(reads_json)]):
        result = await (await proxy(plugins)).post(path, asked | {"model": "m", "stream": True})
        said.append([(each["type"], each.get("delta")) for each in result.events])
    # Signatures hold the reply's id.
    one, other = [[each for each in events if "signature" not in str(each)] for events in said]
    assert one == other
    assert str(one).count('"\\n') == 3


@pytest.mark.parametrize("others", [[], ["defaults"]])
async def test_a_hook_that_reads_before_it_returns_gets_every_token(
    proxy, upstream, plugin, others
):
    reads_first = plugin("""
        @hookimpl
        async def on_stream(events):
            seen.extend([event async for event in events])

            async def again():
                for event in seen:
                    yield event

            return again()
    """)
    upstream.streams(*apart(text("a"), text("b"), text("c"), FINISH, DONE))
    assert (await (await proxy([str(reads_first), *others])).stream()).text == "abc"
    assert len(reads_first.seen) == 4
