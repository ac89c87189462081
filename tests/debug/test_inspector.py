"""The inspector's server and what it records. tests/interop has the page in a browser."""

import asyncio
import gc
import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import ClientConnectorError
from hypothesis import given
from hypothesis import strategies as st

from harness import (
    CHAT,
    CUT,
    DONE,
    FINISH,
    REQUEST,
    ROLE,
    client_for,
    completion,
    eventually,
    frame,
    text,
)
from inspected import Page
from servers import TOKENWEIR, started
from tokenweir.debug.explain.saved_request import parse_request
from tokenweir.debug.inspector import recorder
from tokenweir.debug.tracing.diff import compare_values
from tokenweir.debug.tracing.display import UNLIMITED, Display, Limits
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.tracer import Tracer
from translated_traffic import ASKED, ask, said, says


async def test_it_answers_only_with_the_token_under_its_own_name(inspected):
    client, page = await inspected(listen={"port": 0, "host": "0.0.0.0"})
    await client.chat()
    assert (await page.overview())["url"].startswith("http://127.0.0.1:")

    async def status(path="/api/exchanges", method="GET", **headers):
        return (await page.client.send(method, path, headers=headers)).status

    token = page.headers["Authorization"].split()[1]
    assert await status(**page.headers, Host="localhost:9000") == 200
    assert await status() == await status(f"/api/exchanges?token={token}") == 401
    assert await status(Authorization=f"Bearer {token[:-1]}") == 401
    assert await status(method="DELETE") == await status("/api/send", "POST") == 401
    for header in (
        {"Host": "localhost.example.com"},
        {"Origin": "http://example.com"},
        {"Origin": client.url},
        {"X-Forwarded-For": "192.0.2.1"},
    ):
        assert await status(**page.headers, **header) == await status("/", **header) == 403
    assert await status("/../site.py", **page.headers) == 404
    # The proxy listens on every address of the machine, and the inspector on one.
    async with client_for(page.client.url.replace("127.0.0.1", "127.0.0.2")) as elsewhere:
        with pytest.raises(ClientConnectorError):
            await elsewhere.get("/")


SCRIPTS = {
    "whole": [ROLE, text("a b"), b": note\n\n", b"event: x\nid: 1\ndata: [\n\n", FINISH, DONE],
    "cut": [text("a"), 0.05, CUT],
    "error": [text("a"), frame({"error": {"message": "no"}})],
    "odd": [frame({"type": "message_delta", "delta": {}, "usage": 3}), frame({"choices": 1}), DONE],
}
STAGES = {
    "edits": "event.json.pop('id', None); yield event",
    "drops": "yield Event(comments='instead')",
    "refuses": "yield event; raise Reject('no more')",
    "fails": "yield event; 1 / 0",
    "returns": "yield event; return",
    "yields no event": "yield {}",
    "leaves no JSON": "event.json['a'] = {object()}; yield event",
}


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
async def test_tracing_changes_nothing(inspected, proxy, upstream, plugin, stage):
    tricky = plugin(f"""
        @hookimpl
        def on_request(exchange):
            exchange.body["for later"] = object()
        @hookimpl
        def on_forward(exchange):
            del exchange.body["for later"]
        @hookimpl
        async def on_stream(events):
            async for event in events:
                {stage}
    """)
    plugins = ["defaults", str(tricky)]
    (traced, page), plain = await inspected(plugins), await proxy(plugins)
    for script in SCRIPTS.values():
        upstream.streams(*script)
        assert (await traced.stream()).body == (await plain.stream()).body
        assert upstream.requests[-2].body == upstream.requests[-1].body
        assert (await page.trace())["summary"]["outcome"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_translated_exchange_is_traced(inspected, proxy, upstream, stream):
    says(upstream, "Hel", "lo")
    options = {"backend": {"apis": ["chat"]}}
    (traced, page), plain = await inspected(**options), await proxy(**options)
    for path in ASKED:
        assert said(await ask(traced, path, stream=stream)) == "Hello"
        await ask(plain, path, stream=stream)
        assert upstream.requests[-2].body == upstream.requests[-1].body
        trace, steps = await page.trace(), await page.steps()
        assert (trace["summary"]["path"], trace["summary"]["outcome"]) == (path, "ok")
        assert steps["(proxy)", "translates"]["note"].startswith(f"to {path[4:]}")
        assert "choices" not in steps["client", "gets"]["message"]["body"]


async def test_time_and_faults_go_to_the_plugin_that_caused_them(inspected, upstream, plugin):
    slow = plugin("""
        @hookimpl
        async def on_stream(events):
            async for event in events:
                await asyncio.sleep(0.05)
                yield event
            raise Reject("enough")
    """)
    client, page = await inspected(["trim_empty", str(slow)])
    upstream.streams(text("a"), text("b"), FINISH, DONE)
    await client.stream()
    steps = await page.steps()
    culprit, bystander = steps[Path(slow).name, "on_stream"], steps["trim_empty", "on_stream"]
    assert (culprit["verdict"], culprit["note"]) == ("refused", "400 enough")
    assert bystander["verdict"] is None
    assert culprit["seconds"] > bystander["seconds"]


async def test_a_running_stream_is_shown_and_the_send_box_can_hang_up(inspected, upstream):
    _, page = await inspected(keys={"red": "sk-red-12345"})
    upstream.streams(text("so far"), asyncio.Event())
    async with page.send(key="red", body=json.dumps(REQUEST | {"stream": True})) as response:
        id = response.headers["Exchange-Id"]
        while not (trace := await page.trace(id))["tokens_out"]:
            await asyncio.sleep(0.01)
        assert (trace["summary"]["outcome"], trace["summary"]["key"]) == (None, "red")
        assert trace["tokens_out"][0][1:] == ["text", "so far"]
    await eventually(upstream.hung_up.is_set)
    assert (await page.trace(id))["summary"]["outcome"] == "cancelled"
    async with page.send() as response:
        await response.read()
    assert (await page.trace())["summary"]["status"] == 401
    for wrong in ({"key": "blue"}, {"headers": "no colon"}, {"path": "/health", "body": ""}):
        async with page.send(**wrong) as response:
            assert response.status == 400


async def test_no_credential_is_shown_or_found(inspected, upstream):
    client, page = await inspected(
        backend={"api_key": "SECRET-held"},
        keys={"red": "SECRET-red", "blue": "SECRET-blue"},
        plugins=[{"redact": {"patterns": ["key"]}}],
    )
    prompt = "." * 195 + "SECRET-blue" + "." * 19_790 + "SECRET-blue, a key"
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": prompt}]}
    sent = {"x-api-key": "SECRET-red", "Cookie": "SECRET", "Referer": "http://h/?token=SECRET"}
    upstream.streams(text("the key is SECRE"), text("T-he"), text("ld"), FINISH, DONE)
    result = await client.post(f"{CHAT}?api_key=SECRET&a=1", body, headers=sent)
    assert result.text == "the [REDACTED] is SECRET-held"
    trace = await page.trace()
    assert "".join(token[2] for token in trace["tokens_out"]).startswith("the [REDACTED] is •")
    views = [await page.trace(view=view) for view in ("conversation", "curl", "draft")]
    assert "SECR" not in json.dumps([trace, views, await page.overview()])
    assert await page.matches("secr") == [] != await page.matches("REDACTED")


@pytest.mark.parametrize("repeats", [1, 10_000])
async def test_the_curl_command_makes_the_same_request(inspected, upstream, tmp_path, repeats):
    client, page = await inspected([])
    nasty = "'; touch pwned; $(touch pwned) `touch pwned` \"!\\ é"
    body = {"model": "m", "n": 10**30, "prompt": f"{nasty}\n\x1b\x7f\x9b" * repeats}
    sent = {"Authorization": "Bearer sk-mine-1234", "X-A'$B": nasty, "X-Empty": ""}
    await client.post("/v1/completions?a='$(b)[1]&key=sk-mine-1234", body, headers=sent)
    command = (await page.trace(view="curl"))["command"]
    assert "sk-mine" not in command and command.replace("\n", "").isprintable()
    (tmp_path / "replay.sh").write_text(command)
    environment = {"PATH": os.environ["PATH"], "API_KEY": "sk-mine-1234"}
    options = {"cwd": tmp_path, "env": environment, "check": True, "capture_output": True}
    await asyncio.to_thread(subprocess.run, ["sh", "replay.sh"], **options)
    first, second = upstream.requests
    assert (first.path, first.body, first.headers) == (second.path, second.body, second.headers)
    assert not (tmp_path / "pwned").exists()
    assert json.loads(parse_request(command.encode(), tmp_path).body) == body


async def test_what_is_kept_is_bounded(inspected, upstream, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_KEPT", 5)
    monkeypatch.setattr(recorder, "MOST_BYTES", 400_000)
    monkeypatch.setattr(recorder, "MOST_OF_ONE", 10**6)
    monkeypatch.setattr(recorder, "MOST_RUNNING", 2)
    client, page = await inspected()

    async def models():
        return [each["model"] for each in (await page.overview())["exchanges"]]

    for number in range(7):
        await client.chat(model=str(number))
    assert await models() == list("65432")
    upstream.replies(completion("word " * 10**6))
    for model in "abc":
        body = {"model": model, "messages": [{"role": "user", "content": "word " * 10**6}] * 2}
        await client.send("POST", CHAT, data=io.BytesIO(json.dumps(body).encode()))
    assert await models() == list("cb")
    assert "request-body" in (await page.trace(view="curl"))["caveats"][0]
    assert "Only part" in (await page.trace(view="draft"))["error"]
    assert (await page.trace())["is_shortened"]

    upstream.streams(text("a"), finish := asyncio.Event(), FINISH, DONE)
    streams = asyncio.gather(*(client.stream() for _ in range(3)))
    await eventually(lambda: len(upstream.requests) == 13)
    finish.set()
    assert [result.text for result in await streams] == ["a"] * 3
    assert (await page.overview())["skipped"] == 1


async def test_an_exchange_is_freed_without_the_collector(inspected, upstream, stack):
    client, _ = await inspected()
    gc.collect()
    gc.disable()
    stack.callback(gc.enable)
    await client.chat()
    await client.chat(temperature=9)
    upstream.streams(*SCRIPTS["whole"])
    await client.stream()
    upstream.replies({"error": "no"}, 500)
    await client.chat()
    await client.get("/health")
    assert sum(isinstance(each, Tracer) for each in gc.get_objects()) == 0


async def test_from_the_command_line_and_across_a_reload(tmp_path, stack):
    config = tmp_path / "c.yaml"
    config.write_text("backends: {m: {mock: true}}")
    server = stack.enter_context(started(*TOKENWEIR, "serve", "--inspect", config))
    await eventually(lambda: "inspector-link" in server.output)
    file = Path(re.search(r"\S+inspector-link", server.output)[0])
    assert file.parent.stat().st_mode & 0o077 == 0
    page = await Page.at(file.read_text(), stack)
    client = await stack.enter_async_context(client_for(server.url))
    await client.chat()
    config.write_text("{backends: {m: {mock: true}}, plugins: cache, keys: {new: sk-new-12345}}")
    server.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "Reloaded" in server.output)
    async with page.send(key="new") as response:
        await response.read()
    assert ("cache", "on_forward") in await page.steps()
    assert [each["status"] for each in (await page.overview())["exchanges"]] == [200, 200]
    server.process.terminate()
    assert await asyncio.to_thread(server.process.wait) == 0
    assert page.headers["Authorization"].split()[1] not in server.output
    assert not file.exists()


def test_serving_without_it_loads_no_tracing():
    script = "import sys, tokenweir.cli.dispatch; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "tokenweir.supervisor.main" in loaded
    assert not re.search(r"tokenweir\.(debug|config\.schema)", loaded)


def changes(before, after, limits=UNLIMITED):
    found = compare_values(before, after, Display(Masker(), limits))
    return [(change.path, change.before, change.after) for change in found]


def test_a_diff_shows_only_what_changed():
    messages = [{"n": n} for n in range(2000)]
    assert changes({"m": messages}, {"m": [{"new": 1}, *messages[:-1]]}) == [
        ("m[0]", None, '{"new": 1}'),
        ("m[1999]", '{"n": 1999}', None),
    ]
    assert changes({"a b": 1}, {"a b": True}) == [('["a b"]', "1", "true")]
    words = " ".join(f"w{n}" for n in range(1000))
    assert changes(words, words.replace(" w100 ", " X ").replace(" w900 ", " ")) == [
        ("body", '"… w95 w96 w97 w98 w99 w100 w101 w102 w103 w104 w105…"',
         '"… w95 w96 w97 w98 w99 X w101 w102 w103 w104 w105…"'),
        ("body", '"… w895 w896 w897 w898 w899 w900 w901 w902 w903 w904 w905…"',
         '"… w895 w896 w897 w898 w899 w901 w902 w903 w904 w905…"'),
    ]  # fmt: skip


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=200),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab", max_size=2), inner),
)


@given(JSON, JSON)
def test_values_differ_exactly_when_there_is_a_change(before, after):
    are_equal = json.dumps(before, sort_keys=True) == json.dumps(after, sort_keys=True)
    found = changes(before, after, Limits(string=20, items=4, body=300, changes=9, trace=10**6))
    assert are_equal == (not found)
    assert changes(before, before) == []
