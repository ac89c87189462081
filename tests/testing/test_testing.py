"""The test kit itself, and the mock backend under it."""

import copy
import socket

import openai
import pytest

from tokenweir import Assembler, Event, Reply, choices_of, hookimpl
from tokenweir.testing import (
    CUT,
    HANG_UP,
    STALL,
    Pause,
    Rig,
    assert_same_at_every_split,
    chunk,
    events,
    reply,
    run,
)
from tokenweir.util.errors import StartupError

GENERATING = ["chat", "completions", "responses", "messages", "native"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endpoint", GENERATING)
def test_pieces_of_text_become_a_reply_in_the_endpoints_format(endpoint, stream):
    result = run("defaults", backend=["a", Pause(0.001), " b"], endpoint=endpoint, stream=stream)
    assert result.pieces == (["a", " b"] if stream else ["a b"])
    assert (result.error, result.exchange.outcome) == (None, "ok")
    assert (result.exchange.endpoint, result.exchange.stats.output_tokens) == (endpoint, 2)


@pytest.mark.parametrize(
    ("mishap", "outcome", "status"),
    [(CUT, "failed", 502), (STALL, "failed", 504), (HANG_UP, "cancelled", 499)],
)
@pytest.mark.parametrize("endpoint", GENERATING)
def test_mishaps(endpoint, mishap, outcome, status):
    with Rig(timeouts={"idle": 30 if mishap is HANG_UP else 0.01}) as rig:
        streamed = rig.send(backend=["a", mishap, "b"], endpoint=endpoint, stream=True)
        whole = rig.send(backend=["a", mishap, "b"], endpoint=endpoint)
    assert (streamed.text, whole.text) == ("a", "")
    assert whole.status == (None if mishap is HANG_UP else status)
    for result in (streamed, whole):
        assert (result.exchange.outcome, result.exchange.status) == (outcome, status)
        assert bool(result.error) == (mishap is not HANG_UP)


def test_events_bytes_and_replies_are_sent_as_given():
    script = [Event(comments=["hi"]), chunk("a", role="assistant"), chunk(finish_reason="stop")]
    with Rig() as rig:
        assert rig.send(backend=script, stream=True).events[0].comments == ["hi"]
        assert rig.send(backend=script).text == "a"
        assert rig.send(backend=[b"data: {"], stream=True).error["code"] == "backend_reply_cut"
        busy = rig.send(backend=Reply({"error": {"message": "busy"}}, 429, {"Retry-After": "3"}))
        assert (busy.status, busy.error, busy.headers["Retry-After"]) == (
            429,
            {"message": "busy"},
            "3",
        )
        with pytest.raises(TypeError, match="either pieces of text or events"):
            rig.send(backend=["a", chunk("b")])


class Notes:
    def __init__(self):
        self.seen = []

    @hookimpl
    def on_startup(self):
        self.seen.append("up")

    @hookimpl
    def on_request(self, exchange):
        self.seen.append(copy.deepcopy(exchange.body))
        exchange.headers["X-Added"] = "1"

    @hookimpl
    def on_shutdown(self):
        self.seen.append("down")


def test_instances_and_entries_keep_their_order_on_routes_too():
    before, after = Notes(), Notes()
    route = {"model": "*", "backend": "mock", "without": ["validate"], "upstream_model": "m"}
    with Rig([before, "defaults", after], routes=[route]) as rig:
        result = rig.send({"model": "a", "nvext": {"top_k": 1}})
    assert before.seen == ["up", {"model": "a", "nvext": {"top_k": 1}}, "down"]
    assert after.seen[1] == {"model": "a", "top_k": 1}
    assert (result.sent, result.sent_headers["X-Added"]) == ({"model": "m", "top_k": 1}, "1")


def test_no_socket_is_bound_or_connected(monkeypatch):
    for name in ("bind", "connect"):
        monkeypatch.setattr(socket.socket, name, None)
    assert run("defaults", "x" * 300_000, stream=True).text == "x" * 300_000


async def test_it_works_inside_an_async_test():
    assert run([], "Hi").text == "Hi"


def test_a_rig_must_be_entered():
    with pytest.raises(RuntimeError, match="with Rig"):
        Rig().send()


class ChunkByChunk:
    @hookimpl
    def on_response(self, reply):
        for choice in choices_of(reply.json):
            choice["message"]["content"] = choice["message"]["content"].replace("bc", "#")

    @hookimpl
    async def on_stream(self, events):
        async for event in events:
            for choice in choices_of(event.json):
                if text := choice["delta"].get("content"):
                    choice["delta"]["content"] = text.replace("bc", "#")
            yield event


class ForgetsClosingEvents:
    @hookimpl
    def on_response(self, reply):
        reply.json["output"][0]["content"][0]["text"] = "AB"

    @hookimpl
    async def on_stream(self, events):
        async for event in events:
            if "delta" in event.json:
                event.json["delta"] = event.json["delta"].upper()
            yield event


@pytest.mark.parametrize(
    ("plugin", "text", "endpoint", "said"),
    [
        (ChunkByChunk, "abcd", "chat", r"(?s)as \['ab', 'cd'\], text differs.*'a#d'.*'abcd'"),
        (ForgetsClosingEvents, "ab", "responses", "the final reply differs"),
        (ForgetsClosingEvents, "ab", "chat", "no reply to compare.*KeyError"),
    ],
)
def test_the_check_of_splits_finds_the_usual_faults(plugin, text, endpoint, said):
    with pytest.raises(AssertionError, match=said):
        assert_same_at_every_split(plugin, text, endpoints=endpoint)


def assembled(stream):
    assembler = Assembler()
    for event in stream:
        assembler.add(event if isinstance(event, Event) else Event(json=event))
    return assembler.json


@pytest.mark.parametrize("endpoint", ["chat", "responses", "messages"])
def test_a_stream_assembles_to_the_reply_it_was_made_from(endpoint):
    whole = reply("a b", endpoint=endpoint, reasoning="c d", tool_calls={"f": {"x": [1]}, "g": {}})
    again = assembled(events(whole, endpoint=endpoint, split=list))
    assert {"usage": whole["usage"], **again} == whole


def test_assembly_of_servers_that_repeat_names_or_reuse_an_index():
    def call(id, arguments):
        function = {"name": "f", "arguments": arguments}
        return chunk(role="assistant", tool_calls=[{"index": 0, "id": id, "function": function}])

    (choice,) = assembled([call("1", "{"), call("1", "}"), call("2", "[]")])["choices"]
    assert choice["message"] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "function": {"name": "f", "arguments": "{}"}},
            {"id": "2", "function": {"name": "f", "arguments": "[]"}},
        ],
    }


async def test_the_official_client_can_use_a_mock_backend(proxy):
    client = await proxy(backends={"demo": {"mock": True, "tokens_per_second": 5000}})
    asked = {"model": "demo", "messages": [{"role": "user", "content": "one two three"}]}
    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        assert [model.id async for model in sdk.models.list()] == ["demo"]
        short = await sdk.chat.completions.create(**asked, n=2, max_tokens=2)
        assert [(c.message.content, c.finish_reason) for c in short.choices] == [
            ("one two", "length")
        ] * 2
        assert (short.usage.prompt_tokens, short.usage.completion_tokens) == (3, 4)
        async with sdk.chat.completions.stream(**asked) as stream:
            assert (await stream.get_final_completion()).choices[
                0
            ].message.content == "one two three"
        async with sdk.responses.stream(model="demo", input="a b") as stream:
            assert (await stream.get_final_response()).output_text == "a b"
        a, b, again = (await sdk.embeddings.create(model="demo", input=["a", "b", "a"])).data
        assert a.embedding == again.embedding != b.embedding
    assert (await client.get("/health")).status == 200


def test_a_mock_backends_options():
    with Rig(backends={"demo": {"mock": True, "reply": "Always this."}}) as rig:
        assert rig.send().text == "Always this."
        assert rig.send(path="/v1/rerank").status == 404
    with pytest.raises(StartupError, match="more than 0"):
        Rig(backends={"demo": {"mock": True, "tokens_per_second": 0}})
