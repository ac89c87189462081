"""The inspector says what is true: of replays, of faults, and with several workers."""

import asyncio
import io
import json
import os
import re
import signal
import threading
from urllib.parse import quote

import pytest

from agent_traffic import agent_request, chat_stream
from harness import (
    CHAT,
    CUT,
    DONE,
    FINISH,
    REQUEST,
    ROLE,
    chunk,
    completion,
    eventually,
    frame,
    text,
)
from inspected import Page
from servers import free_port
from tokenweir.debug.inspector import entry, search
from tokenweir.debug.tracing.masking import Masker

KEYS = {"team-a": "SECRET-of-a", "team-b": {"key": "SECRET-of-b", "models": ["small"]}}
AS_B = {"x-api-key": "SECRET-of-b"}


async def until(ask, holds):
    async with asyncio.timeout(30):
        while not holds(answer := await ask()):
            await asyncio.sleep(0.05)
    return answer


async def test_a_replay_is_the_same_client_s(inspected):
    client, page = await inspected(keys=KEYS)
    for headers, status in (
        (AS_B, 403),
        ({"Authorization": "Bearer SECRET-wrong"}, 401),
        ({}, 401),
        ({"x-api-key": "SECRET-of-a", "Origin": "http://example.com"}, 403),
        ({"x-api-key": "SECRET-of-a"}, 200),
    ):
        await client.post(CHAT, REQUEST, headers=headers)
        first, again = (await page.rows())[0], await page.replay()
        assert (again["status"], again["key"]) == (status, first["key"])


async def test_a_replay_names_the_same_host(inspected):
    client, page = await inspected()
    await client.post(CHAT, REQUEST, headers={"Host": "elsewhere.example"})
    assert "host name" in (await page.replay())["error"]


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("DELETE", "/v1/files/f?key=SECRET-query&a=1", None),
        ("PUT", "/v1/other", b"not\r\njson \xff"),
        ("POST", CHAT, json.dumps(REQUEST | {"api_key": "SECRET-field"}).encode()),
    ],
)
async def test_a_replay_is_the_same_request(inspected, upstream, method, path, body):
    client, page = await inspected([])
    sent = [
        ("Authorization", "Bearer SECRET-own"),
        ("Cookie", "SECRET"),
        ("X-A", "1"),
        ("X-A", "2"),
    ]
    await client.send(method, path, data=body, headers=sent)
    draft = await page.trace(view="draft")
    assert "SECRET" not in json.dumps(draft)
    await page.replay(body=draft["body"].replace("\r\n", "\n"))
    first, again = (
        (r.method, r.path, r.body, sorted(r.headers.items())) for r in upstream.requests
    )
    assert first == again


async def test_no_credential_goes_to_another_key_or_another_place(inspected, upstream):
    client, page = await inspected([], keys=KEYS)
    body = REQUEST | {"model": "small", "api_key": "SECRET-field"}
    sent = AS_B | {"X-Team-Token": "SECRET-token", "X-Plain": "kept"}
    await client.post(f"{CHAT}?token=SECRET-query&a=1", body, headers=sent)
    id = (await page.rows())[0]["id"]
    draft = await page.trace(id, "draft")
    assert "••••" in draft["caveats"][0]

    assert (await page.replay(id, key="team-a"))["key"] == "team-a"
    assert "SECRET" not in repr(upstream.last) and upstream.last.path == f"{CHAT}?a=1"
    assert upstream.last.headers["X-Plain"] == "kept"
    assert (await page.replay(id, key=None))["status"] == 401
    await page.replay(id, body=draft["body"].replace('"hi"', '"ho"'))
    assert upstream.last.json["api_key"] == "••••"
    moved = draft["headers"].replace("X-Team-Token", "X-Echo")
    assert "X-Echo has ••••" in await page.replay(id, headers=moved)
    assert "the path has ••••" in await page.replay(id, path="/v1/echo?token=••••")
    assert "not known" in await page.replay(id, replays="gone", path=CHAT)


async def test_a_draft_outlasts_its_request_unless_it_needs_that_one_s_secrets(inspected, upstream):
    client, page = await inspected([], keys=KEYS)
    await client.post(CHAT, REQUEST, headers=AS_B)
    again = await page.replay(replays="of an earlier run")
    assert (again["status"], again["key"]) == (403, "team-b")
    await client.post(CHAT, REQUEST | {"model": "small", "api_key": "SECRET-field"}, headers=AS_B)
    assert "the body has ••••" in await page.replay(replays="of an earlier run")
    assert len(upstream.requests) == 1


async def test_a_plugin_s_credentials_are_not_sent_again(inspected, upstream, plugin):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            await exchange.ask(exchange.body, headers={"X-Token": "SECRET-plugin"})
    """)
    client, page = await inspected([str(asking)])
    await client.chat()
    (further,) = (row["id"] for row in await page.rows() if row["parent"])
    async with page.send(replays=further, headers="X-Token: ••••") as response:
        assert "A plugin made this request" in await response.text()
    assert len(upstream.requests) == 2


async def test_a_key_is_masked_in_json_within_json_and_in_a_url(inspected):
    key = 'SECRET/a+b="c"'
    client, page = await inspected([], backend={"api_key": key})
    arguments = [json.dumps({"run": key}), json.dumps({"run": [key]}).replace("/", "\\/")]
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    said = {"role": "assistant", "content": f"/?q={quote(key, safe='')}", "tool_calls": calls}
    await client.chat(messages=[said])
    views = [await page.trace(view=view) for view in ("", "conversation", "curl", "draft")]
    assert "SECRET" not in json.dumps([views, await page.rows()])
    assert await page.matches("secret") == []


@pytest.mark.parametrize("rest", ["RET-of-the-back", "RET-", "R"])
async def test_a_key_is_masked_where_a_stream_has_not_reached_its_end(inspected, upstream, rest):
    client, page = await inspected(backend={"api_key": "SECRET-of-the-backend"})
    upstream.streams(text("It is SEC"), text(rest), cut := asyncio.Event(), CUT)
    streaming = asyncio.create_task(client.stream())
    await eventually(lambda: upstream.requests)
    shown = [await until(page.trace, lambda found: len(found["tokens_out"]) == 2)]
    shown += [await page.trace(view="conversation"), await page.rows()]
    cut.set()
    await streaming
    shown += [await page.trace(), await page.trace(view="conversation"), await page.rows()]
    assert "It is •" in str(shown) and "SEC" not in str(shown)
    assert await page.matches('"is sec"') == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
async def test_the_start_of_a_key_is_masked_at_a_token_limit_but_not_at_a_proper_end(
    inspected, upstream, path, stream
):
    client, page = await inspected(backend={"api_key": "SECRET-of-the-backend", "apis": ["chat"]})
    for reason, expected in (("length", {"•••"}), ("stop", {"SEC"})):
        if stream:
            upstream.streams(ROLE, text("Ask the S"), text("EC"), chunk({}, reason), DONE)
        else:
            reply = completion("Ask the SEC")
            reply["choices"][0]["finish_reason"] = reason
            upstream.replies(reply)
        body = {"model": "m", "input": "hi"} if "responses" in path else REQUEST | {"max_tokens": 4}
        assert (await client.post(path, body | {"stream": stream})).status == 200
        shown = [await page.trace(), await page.trace(view="conversation"), await page.rows()]
        assert set(re.findall("Ask the (SEC|•••)", str(shown[:2] + shown[2][:1]))) == expected


async def test_a_draft_says_that_an_edit_would_spoil_a_binary_body(inspected):
    client, page = await inspected([])
    for body, count in ((b"RIFF\xff", 1), (b"a\r\nb", 1), (b"plain\n", 0)):
        await client.send("PUT", "/v1/other", data=body)
        assert len((await page.trace(view="draft"))["caveats"]) == count


async def test_a_match_is_shown_in_its_place_in_turkish(inspected):
    client, page = await inspected()
    await client.chat(messages=[{"role": "user", "content": "İki " * 30 + "\nİzmir\nson " * 9}])
    assert await page.matches("izmir") == await page.matches("İZMİR") == ["İzmir"]


async def test_a_row_says_why_a_stream_failed(inspected, upstream):
    for end, words in ((CUT, "broke off"), (frame({"error": {"message": "dying"}}), "dying")):
        client, page = await inspected()
        upstream.streams(text("So far"), 0.02, end)
        await client.stream()
        assert words in (await page.rows())[0]["error"]


async def test_a_row_shows_a_call_as_people_would_read_it(inspected):
    client, page = await inspected([])
    given = {"all": False, "line": 3, "path": "a.txt", "edits": [{"new": "café\nau lait"}]}
    call = {"function": {"name": "Edit", "arguments": json.dumps(given)}}
    await client.chat(messages=[{"role": "assistant", "tool_calls": [call]}])
    assert (await page.rows())[0]["preview"] == "↳ Edit a.txt"
    assert (await page.matches("café"), await page.matches("lait")) == (["café"], ["au lait"])


@pytest.mark.parametrize(
    ("module", "slow"), [(search, "all_text"), (search, "find"), (entry, "render")]
)
async def test_clients_are_served_while_the_page_s_work_is_done(
    inspected, monkeypatch, module, slow
):
    client, page = await inspected()
    await client.chat()
    began, served, real, waits = threading.Event(), threading.Event(), getattr(module, slow), []

    def held_up(*arguments):
        began.set()
        waits.append(served.wait(5))
        return real(*arguments)

    monkeypatch.setattr(module, slow, held_up)
    looking = asyncio.gather(page.matches("hi"), page.trace())
    await eventually(began.is_set)
    await client.chat()
    served.set()
    await looking
    assert all(waits)


async def test_curl_says_how_it_differs(inspected):
    client, page = await inspected(keys=KEYS)
    await client.post(CHAT, REQUEST, headers=AS_B)
    assert (await page.trace(view="curl"))["caveats"] == [
        "Set API_KEY to the client's key before you run it."
    ]
    await client.post(CHAT, REQUEST | {"user": "SECRET-of-a"}, headers=AS_B | {"X-Token": "t"})
    _, header, body = (await page.trace(view="curl"))["caveats"]
    assert "A header has ••••" in header and "The body is not the same" in body


@pytest.mark.usefixtures("each_client")
async def test_a_failed_attempt_has_its_own_message(inspected, upstream, new_upstream):
    first = await new_upstream()
    backends = {"first": {"url": first.url}, "up": {"url": upstream.url}}
    routes = [{"model": "*", "backend": "first", "fallback": "up"}]
    for fail, words in (
        (lambda: first.replies({"error": {"message": "out of memory"}}, 503), "503: out of memory"),
        (lambda: first.replies(b"<h1>Bad gateway</h1>", 502), "502: <h1>Bad gateway</h1>"),
        (lambda: first.streams(frame({"error": {"message": "dying", "code": 500}})), ": dying"),
        (lambda: first.streams(b": wait\n\n", 0.02, CUT), "broke off"),
    ):
        client, page = await inspected(backends=backends, routes=routes)
        fail()
        upstream.streams(text("fine"), FINISH, DONE)
        assert (await client.stream()).text == "fine"
        trace = await page.trace()
        assert words in trace["sections"][1]["steps"][-1]["note"]
        assert (trace["summary"]["attempts"], trace["summary"]["backends"]) == (2, ["first", "up"])


async def test_a_dead_replica_is_shown(inspected, upstream):
    dead = f"http://127.0.0.1:{free_port()}"
    client, page = await inspected(backend={"url": [dead, upstream.url]})
    for _ in range(2):
        await client.chat()
    overview = await until(page.overview, lambda found: found["down"])
    assert [(name, url.removesuffix("/v1")) for name, url in overview["down"]] == [("up", dead)]
    assert any("is failing" in notice["text"] for notice in overview["notices"])


async def test_a_fault_in_on_finish_is_shown(inspected, plugin):
    late = plugin("""
        import logging
        @hookimpl
        async def on_finish(exchange):
            await asyncio.sleep(0.05)
            logging.getLogger("tokenweir").warning("with %s", exchange.headers["api-key"])
            raise KeyError("ledger")
    """)
    client, page = await inspected([str(late)])
    await client.post(CHAT, REQUEST, headers={"api-key": "SECRET-own"})
    trace = await until(page.trace, lambda found: found["is_final"])
    (step,) = trace["sections"][-1]["steps"]
    assert step["verdict"] == "failed" and step["note"].startswith("KeyError: 'ledger'")
    assert (trace["summary"]["status"], trace["summary"]["is_failure"]) == (200, True)
    assert "with ••••" in [notice["text"] for notice in (await page.overview())["notices"]]


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (b'{"model": "m", "api_key": "SECRET-field", oops}', '"••••", oops}'),
        (b"[1, 2]", "1"),
        (b"model=m&password=SECRET-form&x=1", "password=••••&x=1"),
        (b"x" * 4090 + b"SECRET-held" + b"x" * 2**20, "xxx"),
    ],
    ids=["broken", "array", "form", "large"],
)
async def test_a_body_that_is_not_json_is_shown(inspected, body, shown):
    client, page = await inspected(backend={"api_key": "SECRET-held"})
    sent = {"Content-Type": "application/json"}
    assert (await client.send("POST", CHAT, data=io.BytesIO(body), headers=sent)).status == 400
    views = [await page.trace(view=view) for view in ("conversation", "", "curl", "draft")]
    assert shown in views[0]["client"]["raw"]
    assert "SECR" not in json.dumps(views) and await page.matches("secr") == []


async def test_text_that_only_moves_between_chunks_is_no_edit(inspected, upstream):
    client, page = await inspected([{"redact": {"patterns": [r"\w+@example\.com"]}}])
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": ""}}
    calls = [call, *({"index": 0, "function": {"arguments": a}} for a in ('{"a": "b', 'c"}'))]
    script = [
        ROLE,
        *map(text, ("Wr", "ite to", " ann", "a")),
        *(chunk({"tool_calls": [c]}) for c in calls),
    ]
    upstream.streams(*script, FINISH, DONE)
    await client.stream()
    step = (await page.steps())["redact", "on_stream"]
    assert (step["changes"], step["has_more_changes"]) == ([], False)
    assert step["note"].endswith("the same text in other chunks")
    upstream.streams(*script[:5], text("@example.com"), FINISH, DONE)
    await client.stream()
    (change,) = (await page.steps())["redact", "on_stream"]["changes"]
    assert change["after"] == '"Write to [REDACTED]"'


async def test_a_change_that_python_calls_equal_goes_to_its_plugin(inspected, plugin):
    edits = ['exchange.body["n"] = True', 'exchange.body["k"] = exchange.body.pop("n")', "pass"]
    chain = [plugin(f"@hookimpl\ndef on_request(exchange): {edit}") for edit in edits]
    client, page = await inspected(list(map(str, chain)))
    await client.chat(n=1)
    steps = [step for (_, hook), step in (await page.steps()).items() if hook == "on_request"]
    assert [len(step["changes"]) for step in steps] == [1, 2, 0]


async def test_nothing_is_masked_or_compared_until_someone_looks(inspected, upstream, monkeypatch):
    client, page = await inspected(["defaults", {"set_params": {"defaults": {"top_p": 0.5}}}])
    masked, real = [], Masker.text
    monkeypatch.setattr(Masker, "text", lambda self, text: masked.append(text) or real(self, text))
    upstream.streams(*chat_stream("a", "b"))
    await client.post(CHAT, agent_request(CHAT, 3))
    assert masked == []
    assert (await page.steps())["set_params", "on_request"]["changes"] and masked


ODD_HEADER = """
import enum, os
from tokenweir import hookimpl
class Tier(enum.StrEnum):
    GOLD = "gold"
@hookimpl
def on_request(exchange):
    exchange.headers["X-Tier"] = Tier.GOLD
    exchange.response_headers["X-Pid"] = str(os.getpid())
"""


async def test_with_workers(serve, stack, upstream, tmp_path):
    (tmp_path / "odd.py").write_text(ODD_HEADER)
    run = await serve("--inspect", workers=2, keys=KEYS, plugins=["./odd.py"])
    page, sent = await Page.of(run, stack), {"x-api-key": "SECRET-of-a", "Connection": "close"}
    assert (await page.client.get("/api/exchanges")).status == 401

    upstream.streams(*chat_stream("ok", cached=1000))
    pids = []
    while len(set(pids)) < 2:
        assert len(pids) < 50
        result = await run.client.post(CHAT, agent_request(CHAT, len(pids)), headers=sent)
        pids.append(result.headers["X-Pid"])
    rows = await until(page.rows, lambda found: len(found) == len(pids))
    assert rows[0]["previous"] == rows[1]["id"]
    assert "SECRET" not in json.dumps([await page.trace(), await page.overview()])
    upstream.replies(completion())
    await run.client.post(CHAT, REQUEST, headers=AS_B)
    await until(page.rows, lambda found: found[0]["key"] == "team-b")
    assert (await page.replay())["status"] == 403
    assert (await page.replay(key="team-a"))["status"] == 200
    assert "there is no key nobody" in await page.replay(key="nobody")

    for changes, outcome in (({"workers": 3}, "refused"), ({"keys": {"new": "key-1"}}, "accepted")):
        run.configure(**changes)
        await run.reload()
        assert (await page.overview())["reload"]["reload"] == outcome
    await until(page.overview, lambda found: found["keys"] == ["new"])

    upstream.streams(text("so far"), asyncio.Event())
    draft = {"key": "new", "body": json.dumps(REQUEST | {"stream": True})}
    async with page.send(**draft):
        await until(page.trace, lambda found: found["tokens_out"])
    await until(page.rows, lambda found: found[0]["outcome"] == "cancelled")
    async with page.send(**draft):
        await until(page.trace, lambda found: found["tokens_out"])
        change = (await page.steps())["odd.py", "on_request"]["changes"][-1]
        os.kill(worker := int(json.loads(change["after"])), signal.SIGSTOP)
        try:
            overview = await until(page.overview, lambda found: found["silent_workers"] == 1)
            assert overview["exchanges"][0]["is_silent"]
        finally:
            os.kill(worker, signal.SIGKILL)
        await until(page.rows, lambda found: found[0]["outcome"] == "lost")
