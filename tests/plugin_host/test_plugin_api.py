"""The hooks, as a plugin's author meets them."""

import asyncio
import re
from pathlib import Path

import openai
import pytest

import tokenweir
from harness import CUT, DONE, FINISH, REQUEST, USAGE, completion, eventually, frame, text
from tokenweir import Exchange
from tokenweir.apis.endpoints import Target
from tokenweir.plugin_host import chain
from tokenweir.util.errors import StartupError

A, B = text("a"), text("b")
TRACER = """
    @dataclass
    class Tracer:
        name: str

        @hookimpl
        async def on_startup(self):
            seen.append(f"startup {self.name}")

        @hookimpl
        def on_request(self):
            seen.append(f"request {self.name}")

        @hookimpl
        async def on_forward(self, exchange):
            seen.append(f"forward {self.name} {exchange.backend.name}")

        @hookimpl
        def on_response(self, reply, exchange):
            seen.append(f"response {self.name} {reply.status}")

        @hookimpl
        async def on_stream(self, events):
            async for event in events:
                seen.append(f"event {self.name}")
                yield event

        @hookimpl
        def on_finish(self, exchange):
            seen.append(f"finish {self.name} {exchange.outcome}")

        @hookimpl
        def on_shutdown(self):
            seen.append(f"shutdown {self.name}")
"""
ANSWER = """
    @hookimpl
    def on_request(exchange):
        return Reply.text(exchange, "canned")
"""


async def test_hooks_run_in_yaml_order_going_in_and_in_reverse_coming_out(
    proxy, upstream, plugin, stack
):
    tracer = plugin(TRACER)
    entries = [{f"{tracer}:Tracer": {"name": name}} for name in "12"]
    client = await proxy(entries, routes=[{"model": "*", "backend": "up"}])
    await client.chat()
    upstream.streams(FINISH, DONE)
    await client.stream()
    await stack.aclose()
    going_in = ["request 1", "request 2", "forward 1 up", "forward 2 up"]
    finishing = ["finish 1 ok", "finish 2 ok"]
    assert tracer.seen == [
        *["startup 1", "startup 2"],
        *[*going_in, "response 2 200", "response 1 200", *finishing],
        *[*going_in, "event 2", "event 1", *finishing],
        *["shutdown 2", "shutdown 1"],
    ]


async def test_tryfirst_and_trylast_hold_for_their_hook(proxy, plugin):
    file = plugin("""
        class Late:
            @hookimpl(trylast=True)
            def on_request(self): seen.append("late")
            @hookimpl(tryfirst=True)
            def on_response(self): seen.append("late is first out")
        class Plain:
            @hookimpl
            def on_request(self): seen.append("plain")
            @hookimpl(specname="on_response")
            def look(self): seen.append("plain out")
        class Early:
            @hookimpl(tryfirst=True)
            def on_request(self): seen.append("early")
    """)
    await (await proxy([f"{file}:{name}" for name in ("Late", "Plain", "Early")])).chat()
    assert file.seen == ["early", "plain", "late", "late is first out", "plain out"]


async def test_in_place_edits_are_never_lost(proxy, upstream, plugin):
    editor = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.body["messages"][0]["content"] = "edited"
            exchange.headers["X-In"] = "1"
            exchange.response_headers["X-Out"] = exchange.id

        @hookimpl
        def on_response(reply):
            reply.json["created"] = True  # Equal to 1, to Python.
            reply.status = 201

        @hookimpl
        async def on_stream(events):
            held = [event async for event in events]
            held[0].json["choices"][0]["delta"]["content"] = "late edit"
            held[1].comments.append("two\\nlines")
            held[2].data = held[2].data.replace("stop", "length")
            for event in held:
                yield event
            yield Event(json={"added": 1}, event="extra")
    """)
    client = await proxy([str(editor)])
    whole = await client.chat()
    assert (whole.status, whole.json["created"] is True) == (201, True)
    assert upstream.last.json["messages"][0]["content"] == "edited"
    assert upstream.last.headers["X-In"] == "1"
    upstream.streams(A, B, FINISH, DONE)
    streamed = await client.stream()
    assert streamed.text == "late editb"
    assert b": two\n: lines\n" + B in streamed.body
    assert streamed.events[2]["choices"][0]["finish_reason"] == "length"
    assert streamed.body.endswith(b'event: extra\ndata: {"added":1}\n\n' + DONE)
    assert whole.headers["X-Out"] != streamed.headers["X-Out"]


async def test_a_reject_is_openais_error_object(proxy, upstream, plugin):
    refuser = plugin("""
        @hookimpl
        async def on_request():
            raise Reject("slow down", 429, "model", "too_fast", {"Retry-After": "3"})
    """)
    result = await (await proxy([str(refuser)])).stream()
    assert (result.status, result.headers["Retry-After"]) == (429, "3")
    assert result.error == {
        "message": "slow down",
        "type": "rate_limit_error",
        "param": "model",
        "code": "too_fast",
    }
    assert not upstream.requests


async def test_a_plugins_answer_travels_back_through_the_whole_chain(proxy, plugin, recorder):
    client = await proxy([str(plugin(ANSWER)), "defaults", str(recorder)])
    result = await client.chat(response_fields=["choices/message/content"])
    assert result.json == {"choices": [{"message": {"content": "canned"}}]}
    streamed = await client.stream(nvext={"annotations": ["llm_metrics"]})
    assert (streamed.text, len(streamed.metrics)) == ("canned", 2)
    await eventually(lambda: len(recorder.seen) == 2)
    assert {exchange.outcome for exchange in recorder.seen} == {"answered"}


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's word on its completions call.
async def test_the_official_client_reads_a_plugins_answer_in_each_format(proxy, plugin):
    client = await proxy([str(plugin(ANSWER))])
    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        async with sdk.chat.completions.stream(**REQUEST) as events:
            assert (await events.get_final_completion()).choices[0].message.content == "canned"
        chunks = await sdk.completions.create(model="m", prompt="hi", stream=True)
        assert [chunk.choices[0].text async for chunk in chunks] == ["canned", ""]
        assert (await sdk.responses.create(model="m", input="hi")).output_text == "canned"
        async with sdk.responses.stream(model="m", input="hi") as events:
            assert (await events.get_final_response()).output_text == "canned"
    messages = (await client.post("/v1/messages", {"stream": True})).events
    assert (messages[2]["delta"]["text"], messages[-1]["type"]) == ("canned", "message_stop")


async def test_a_reply_that_a_plugin_keeps_is_not_spoilt_by_later_ones(proxy, plugin):
    keeper = plugin(f"""
        KEPT = Reply({completion()})
        @hookimpl
        def on_forward():
            return KEPT
    """)
    client = await proxy(["defaults", str(keeper)])
    assert (await client.chat(response_fields=["id"])).json == {"id": "c1"}
    assert (await client.stream(stream_options={"include_usage": True})).events[-1][
        "usage"
    ] == USAGE
    assert (await client.chat()).json == completion()


@pytest.mark.parametrize(
    "hook",
    [
        "def on_request(): raise KeyError('private')",
        "def on_request(): return 'private'",
        "def on_request(): raise asyncio.CancelledError('private')",
        "def on_request(exchange): exchange.body['x'] = object()",
        "async def on_forward(): raise KeyError('private')",
        "def on_response(): raise KeyError('private')",
        "def on_response(reply): reply.json['x'] = object()",
    ],
)
async def test_a_failing_hook_is_a_500_that_names_the_plugin(proxy, plugin, hook):
    broken = plugin(f"@hookimpl\n{hook}")
    result = await (await proxy(["defaults", str(broken)])).chat()
    assert (result.status, result.error["code"]) == (500, "plugin_error")
    assert f"Plugin {broken} failed" in result.error["message"]
    assert "private" not in result.error["message"]


@pytest.mark.parametrize(
    ("trouble", "said", "outcome"),
    [("1 / 0", "plugin2.py failed", "failed"), ("raise Reject('enough')", "enough", "rejected")],
)
async def test_trouble_in_a_stream_is_an_error_event_and_stops_the_backend(
    proxy, upstream, plugin, recorder, trouble, said, outcome
):
    tracer = {str(plugin(TRACER)): {"name": "bystander"}}
    broken = plugin(f"""
        @hookimpl
        async def on_stream(events):
            yield await anext(events)
            {trouble}
    """)
    upstream.streams(A, asyncio.Event())
    result = await (await proxy([tracer, str(broken), tracer.copy(), str(recorder)])).stream()
    assert result.text == "a"
    assert said in result.events[-1]["error"]["message"]
    assert DONE not in result.body
    await eventually(lambda: upstream.hung_up.is_set() and recorder.seen)
    assert recorder.seen[0].outcome == outcome


async def test_a_plugin_may_end_a_stream_early(proxy, upstream, plugin):
    ender = plugin("""
        @hookimpl
        async def on_stream(events):
            yield await anext(events)
    """)
    upstream.streams(A, asyncio.Event())
    assert (await (await proxy([str(ender)])).stream()).body == A + DONE
    await eventually(upstream.hung_up.is_set)


async def test_a_plugin_that_catches_a_cut_cannot_hide_it(proxy, upstream, plugin):
    catcher = plugin("""
        @hookimpl
        async def on_stream(events):
            try:
                async for event in events:
                    yield event
            except StreamCut:
                yield Event(json={"noticed": True})
    """)
    upstream.streams(A, CUT)
    *_, noticed, last = (await (await proxy([str(catcher)])).stream()).events
    assert (noticed, last["error"]["code"]) == ({"noticed": True}, "backend_reply_cut")


async def test_on_finish_runs_once_for_every_plugin_whatever_happened(
    proxy, upstream, plugin, recorder, monkeypatch
):
    monkeypatch.setattr(chain, "FINISH_TIMEOUT", 0.01)
    stuck = plugin("@hookimpl\nasync def on_finish(): await asyncio.Event().wait()")
    broken = plugin("@hookimpl\ndef on_finish(): 1 / 0")
    client = await proxy(["defaults", str(stuck), str(broken), str(recorder)])
    await client.chat()
    await client.chat(temperature=9)
    await client.post("/v1/chat/completions", b"{")
    upstream.streams(A, frame({"error": {"message": "no"}}), DONE)
    await client.stream()
    await upstream.stop()
    await client.chat()
    await eventually(lambda: len(recorder.seen) == 5)
    outcomes = [exchange.outcome for exchange in sorted(recorder.seen, key=lambda each: each.id)]
    assert outcomes == ["ok", "rejected", "rejected", "failed", "failed"]


async def test_a_failing_on_startup_stops_start_up(proxy, plugin):
    broken = plugin("@hookimpl\ndef on_startup(): open('/no/such/file')")
    with pytest.raises(StartupError, match=r"plugin0\.py failed in on_startup: FileNotFoundError"):
        await proxy([str(broken)])


async def test_two_entries_share_a_series_of_their_own(proxy, plugin):
    counting = plugin("""
        @dataclass
        class Counting:
            team: str
            @hookimpl
            def on_request(self):
                counter("greetings_total", "Greetings.", ["team"]).labels(self.team).inc()
    """)
    client = await proxy([{str(counting): {"team": team}} for team in "aba"])
    await client.chat()
    assert await client.series("greetings_total", team="a") == 2
    with pytest.raises(ValueError, match="proxy's own"):
        tokenweir.counter("requests_total", "Taken.")


@pytest.mark.parametrize(
    ("endpoint", "body", "before", "after"),
    [
        ("chat", {}, None, {"max_tokens": 5}),
        ("chat", {"max_tokens": -1}, None, {"max_tokens": 5}),
        ("chat", {"max_completion_tokens": 9.0}, 9, {"max_completion_tokens": 5}),
        ("chat", {"n_predict": 900}, None, {"n_predict": 5, "max_tokens": 5}),
        ("responses", {}, None, {"max_output_tokens": 5}),
        ("native", {"max_tokens": 7}, 7, {"max_tokens": 5}),
        ("native", {}, None, {"n_predict": 5}),
        ("chat", {"max_tokens": 2, "n_predict": 20}, 20, {"max_tokens": 2, "n_predict": 5}),
        ("chat", {"max_tokens": 2}, 2, {"max_tokens": 5}),
        ("embeddings", {}, None, {}),
    ],
)
def test_max_output_tokens_follows_the_endpoint(endpoint, body, before, after):
    exchange = Exchange("POST", Target(endpoint, "/", "/"), body=body)
    assert exchange.max_output_tokens == before
    exchange.max_output_tokens = 5
    assert exchange.body == after


def test_the_built_ins_use_the_public_api_alone_and_the_core_never_imports_them():
    root = Path(__file__).parents[2]
    built_ins = "".join(path.read_text() for path in (root / "plugins").rglob("*.py"))
    core = "".join(path.read_text() for path in (root / "proxy").rglob("*.py"))
    assert not re.search(r"(from|import) tokenweir\.|\b(exchange|event|reply|stats)\._", built_ins)
    assert "tokenweir_plugins" not in core


async def test_a_plugin_that_times_out_a_read_cannot_make_the_stream_look_complete(
    proxy, upstream, plugin
):
    impatient = plugin("""
        @hookimpl
        async def on_stream(events):
            try:
                while True:
                    yield await asyncio.wait_for(anext(events), 0.2)
            except TimeoutError:
                async for event in events:
                    yield event
    """)
    upstream.streams(A, asyncio.Event())
    result = await (await proxy([str(impatient)])).stream()
    assert "cancelled a read" in result.events[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("hook", "status", "said"),
    [
        ("def on_response(exchange): return Reply.text(exchange, 'sorry')", 503, "sorry"),
        ("def on_request(exchange): exchange.body['stream'] = False", 200, "Hello"),
    ],
)
async def test_a_client_that_asked_for_a_stream_gets_one_whatever_a_plugin_did(
    proxy, upstream, plugin, hook, status, said
):
    upstream.replies(completion(), status)
    result = await (await proxy([str(plugin(f"@hookimpl\n{hook}"))])).stream()
    assert (result.headers["Content-Type"], result.text) == ("text/event-stream", said)


async def test_header_values_need_not_be_tidy_text(proxy, upstream, plugin):
    sloppy = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.headers["X-Key"] = exchange.key_name
            exchange.headers["X-Model"] = exchange.body["model"]
            exchange.response_headers["X-Model"] = exchange.body["model"]
            exchange.response_headers["X-Left"] = 5
            if exchange.body.get("n"):
                raise Reject("no")
    """)
    client = await proxy([str(sloppy)])
    model = "a\r\nX-Forged: 1"
    results = [await client.chat(model=model), await client.chat(model=model, n=1)]
    upstream.streams(A, FINISH, DONE)
    for result in [*results, await client.stream(model=model)]:
        assert (result.headers["X-Left"], result.headers["X-Model"]) == ("5", "a  X-Forged: 1")
    assert not {"X-Key", "X-Forged"} & set(upstream.last.headers)


async def test_plugins_that_had_started_are_shut_down_when_a_later_one_fails(proxy, plugin):
    tracer, broken = plugin(TRACER), plugin("@hookimpl\ndef on_startup(): 1 / 0")
    with pytest.raises(StartupError):
        await proxy([{str(tracer): {"name": "1"}}, str(broken)])
    assert tracer.seen == ["startup 1", "shutdown 1"]


@pytest.mark.parametrize(
    ("dialect", "sent", "field"),
    [
        ("openai", {}, "max_completion_tokens"),
        ("openai", {"max_tokens": 99}, "max_tokens"),
        ("ollama", {}, "max_tokens"),
    ],
)
async def test_a_cap_is_spelt_as_the_server_takes_it(proxy, upstream, plugin, dialect, sent, field):
    cap = plugin("@hookimpl\ndef on_request(exchange): exchange.max_output_tokens = 50")
    await (await proxy([str(cap)], backend={"dialect": dialect})).chat(**sent)
    assert upstream.last.json == REQUEST | {field: 50}
