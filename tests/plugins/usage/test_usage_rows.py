"""What is recorded of each kind of request, and what happens when it cannot be."""

import asyncio
import contextlib
import json
import signal
import sqlite3
import stat
import subprocess

import pytest
from aiohttp import FormData, web

from harness import CHAT, CUT, REQUEST, ROLE, completion, eventually, text
from servers import TOKENWEIR
from tokenweir.pipeline import unseen_output
from tokenweir.util.errors import StartupError
from tokenweir_plugins.usage import books, ledger
from tokenweir_plugins.usage.connections import Sqlite
from usage_kit import AS_B, KEYS, check_unfinished_rows, database_at, rows_in

PRICES = {"m*": {"input": 2, "cached": 1, "output": 10}}


async def test_a_row_has_counts_and_cost_and_no_text(metered, upstream, db):
    details = {"prompt_tokens_details": {"cached_tokens": 40}}
    upstream.replies(completion(usage={"prompt_tokens": 100, "completion_tokens": 7, **details}))
    routes = [{"model": "m", "backend": "up", "upstream_model": "theirs"}]
    client = await metered(prices=PRICES, config={"routes": routes})
    reply = await client.chat(messages=[{"role": "user", "content": "a private matter"}])
    (row,) = await rows_in(db, 1)
    assert row[1:9] == (reply.headers["X-Request-Id"], "team-a", "m", "up", "chat", None, "ok", 200)
    assert row[-5:] == (0, 100, 40, 7, (60 * 2 + 40 + 70) / 1e6)
    for file in db.parent.glob("usage.db*"):
        assert b"private" not in file.read_bytes()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_a_cut_stream_and_a_hang_up_are_charged(metered, upstream, db):
    client = await metered()
    upstream.streams(ROLE, text("a"), text("b"), 0.05, CUT)
    await client.stream()
    upstream.streams(ROLE, text("a"), asyncio.Event())
    async with client.open_stream() as response:
        await response.content.readuntil(b'"a"')
    rows = await rows_in(db, 2)
    assert [(r.outcome, r.output_tokens, r.estimated) for r in rows] == [
        ("failed", 2, 1),
        ("cancelled", 1, 1),
    ]
    assert all(row.input_tokens > 0 for row in rows)


async def test_a_hang_up_before_a_whole_reply_is_charged(metered, upstream, db):
    upstream.handler = lambda _: asyncio.Event().wait()
    asking = asyncio.create_task((await metered()).chat())
    await eventually(lambda: upstream.requests)
    await asyncio.sleep(0.1)
    asking.cancel()
    (row,) = await rows_in(db, 1)
    assert row.status == 499 and row.input_tokens > 0 and row.output_tokens > 0


async def test_a_background_response_is_charged_once_it_ends(metered, upstream, db, monkeypatch):
    monkeypatch.setattr(unseen_output, "_FIRST_POLL", 0.05)
    response = {"id": "resp_1", "object": "response", "output": []}
    done = {"status": "completed", "usage": {"input_tokens": 9, "output_tokens": 500}}

    async def handler(request):
        more = {"status": "queued"} if request.method == "POST" else done
        return web.json_response(response | more)

    upstream.handler = handler
    client = await metered(prices=PRICES, budgets={"team-a": {"tokens": 10**4, "per": "day"}})
    await client.post("/v1/responses", {"model": "m", "input": "hi", "background": True})
    async with asyncio.timeout(10):
        while (await rows_in(db, 1))[0].outcome != "ok":
            await asyncio.sleep(0.02)
    assert (await client.get("/v1/responses/resp_1")).status == 200
    await asyncio.sleep(0.1)
    assert [row[-5:-1] for row in await rows_in(db, 1)] == [(0, 9, 0, 500)]
    page = (await client.get("/usage")).json
    assert (page["total"]["requests"], page["budgets"][0]["used"]) == (1, 509)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_a_background_response_that_outlasts_the_proxy_has_a_row(serve, upstream, db, how):
    upstream.replies({"id": "resp_1", "object": "response", "output": [], "status": "queued"})
    run = await serve(plugins=["usage"], keys=KEYS)
    body = {"model": "m", "input": "hi", "background": True}
    await run.client.post("/v1/responses", body, headers=AS_B)
    await asyncio.sleep(1)  # The most that a kill may lose.
    run.server.process.send_signal(how)
    await asyncio.to_thread(run.server.process.wait)
    (row,) = await rows_in(db, 0)
    assert row.estimated and row.input_tokens > 0
    is_clean = how == signal.SIGTERM
    assert (row.outcome, row.output_tokens > 0) == ("ok" if is_clean else "unfinished", is_clean)


async def test_an_unfinished_row_is_replaced_once_in_any_order(db):
    await check_unfinished_rows(db)


async def test_cache_hits_and_refusals_are_free_and_strangers_leave_no_row(metered, db):
    client = await metered("validate", {"cache": {"when": "always"}}, prices=PRICES)
    assert (await client.post(CHAT, REQUEST, headers={"api-key": "wrong"})).status == 401
    assert (
        await client.post(CHAT, REQUEST, headers={"api-key": "", "Origin": "null"})
    ).status > 400
    await client.get("/v1/models")
    await client.get("/usage")
    for fields in ({}, {}, {"temperature": 9}):
        await client.chat(**fields)
        await asyncio.sleep(0.01)
    found = [(row.outcome, row.output_tokens, row.cost > 0) for row in await rows_in(db, 3)]
    assert found == [("ok", 2, True), ("answered", 0, False), ("rejected", 0, False)]


async def test_further_requests_are_charged_once(metered, plugin, db):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            await exchange.ask({**exchange.body, "model": "guard"})
            return await exchange.ask(exchange.body)
    """)
    reply = await (await metered(str(asking))).chat()
    found = {(r.key_name, r.model, r.parent_id, r.output_tokens) for r in await rows_in(db, 3)}
    parent = reply.headers["X-Request-Id"]
    expected = {("guard", parent, 2), ("m", parent, 2), ("m", None, 0)}
    assert found == {("team-a", *each) for each in expected}


async def test_routes_share_a_database_and_a_request_has_one_row(metered, db):
    own = [{"usage": {"database": "./usage.db", "prices": {"*": {"input": 1e6}}}}]
    routes = [{"model": "dear", "backend": "up", "plugins": own}, {"model": "m", "backend": "up"}]
    client = await metered(config={"routes": routes})
    for model in ("dear", "m"):
        await client.chat(model=model)
    await asyncio.sleep(0.1)
    assert {(row.model, row.cost) for row in await rows_in(db, 2)} == {("dear", 3), ("m", None)}
    assert (await client.get("/usage")).json["total"]["requests"] == 2


@pytest.mark.parametrize("order", [("model", "file"), ("file", "model")])
async def test_an_upload_has_its_model_and_price(metered, upstream, db, order):
    upstream.replies({"text": "Hi", "usage": {"input_tokens": 5, "output_tokens": 1}})
    client = await metered(prices=PRICES, budgets={"team-a": {"cost": 1, "per": "day"}})
    parts, form = {"model": "m-speech", "file": bytes(900_000)}, FormData()
    for name in order:
        form.add_field(name, parts[name], filename="a.wav" if name == "file" else None)
    async with client.session.post(f"{client.url}/v1/audio/transcriptions", data=form) as response:
        assert response.status == 200
    assert [(row.model, row.cost) for row in await rows_in(db, 1)] == [("m-speech", 20 / 1e6)]


async def test_an_odd_name_spoils_no_batch(metered, db):
    client = await metered()
    for model in ("a\0b", "\ud800", "x" * 5000, 7):
        await client.post(CHAT, json.dumps(REQUEST | {"model": model}).encode())
    assert {row.model for row in await rows_in(db, 4)} == {"a?b", "?", "x" * 200, ""}


async def test_a_key_cannot_invent_names_without_end(metered, db, monkeypatch):
    monkeypatch.setattr(books, "MOST_MODELS_A_DAY", 2)
    client = await metered()
    for model in "abcda":
        await client.chat(model=model)
    await client.post(CHAT, REQUEST, headers=AS_B)
    models = sorted(row.model for row in await rows_in(db, 6))
    assert models == ["(other)", "(other)", "a", "a", "b", "m"]


async def test_a_locked_database_delays_no_request_and_gets_each_row_once(metered, db):
    client = await metered()
    with contextlib.closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert [(await client.chat()).status for _ in range(5)] == [200] * 5
        await eventually(lambda: list(db.parent.glob("usage-unsent-*.db")))
    await rows_in(db, 5)
    await asyncio.sleep(0.2)
    assert (await client.get("/usage")).json["total"]["requests"] == 5


async def test_a_full_disk_is_logged_once_and_memory_is_bounded(metered, db, monkeypatch, caplog):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    caplog.set_level("INFO")
    monkeypatch.setattr(ledger, "MOST_IN_MEMORY", 3)
    client = await metered()
    with monkeypatch.context() as patch:
        patch.setattr(Sqlite, "insert", full)
        assert [(await client.chat()).status for _ in range(5)] == [200] * 5
        await asyncio.sleep(0.3)
    await eventually(lambda: "is back" in caplog.text)
    assert len(await rows_in(db, 3)) == 3
    assert caplog.text.count(f"cannot use {db}: database or disk is full") == 1
    assert caplog.text.count("rows are being lost") == 1


async def test_a_deleted_file_is_made_anew(metered, db):
    client = await metered()
    for file in db.parent.glob("usage.db*"):
        file.unlink()
    await client.chat()
    await eventually(db.exists)
    assert len(await rows_in(db, 1)) == 1


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("ending", "pause"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
async def test_a_stop_loses_nothing_and_a_kill_at_most_a_second(serve, db, workers, ending, pause):
    run = await serve(plugins=["usage"], workers=workers)
    await run.fresh(4)
    await run.reload()
    await run.fresh(4)
    await asyncio.sleep(pause)
    run.server.process.send_signal(ending)
    await asyncio.to_thread(run.server.process.wait)
    assert len(await rows_in(db, 0)) == 8
    assert "ERROR" not in run.server.output


async def test_explain_records_nothing(tmp_path, db, upstream):
    config = {"backends": {"up": {"url": upstream.url}}, "plugins": ["usage"]}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    (tmp_path / "r.json").write_text(json.dumps(REQUEST))
    command = [*TOKENWEIR, "explain", tmp_path / "c.yaml", tmp_path / "r.json"]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    assert await rows_in(db, 0) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budgets": {"team-a": {"per": "day"}}}, "give `tokens`, `cost` or both"),
        ({"budgets": {"team-a": {"cost": 1, "per": "day"}}}, "needs `prices`"),
        ({"prices": {"m": {"input": -1}}}, "at least 0"),
        ({"timezone": "Mars/Olympus"}, "not a zone"),
        ({"database": "missing/usage.db"}, "a folder that exists"),
        ({"database": "config.yaml"}, "not a database"),
        ({"database": "mysql://u:hunter2@127.0.0.1/d"}, "start with postgresql://"),
        ({"database": "postgresql://u:a@hunter2@127.0.0.1/d"}, "percent-encoded"),
        ({"database": "postgresql://u:hunter2/a@127.0.0.1/d"}, "percent-encoded"),
        ({"database": "postgresql://u:hunter2%zz@127.0.0.1/d"}, "percent-encoded"),
    ],
)
async def test_mistakes_stop_the_start(proxy, options, words):
    with pytest.raises(StartupError, match=words) as refusal:
        await proxy([{"usage": options}], keys=KEYS)
    assert "hunter2" not in str(refusal.value)


async def test_a_newer_format_is_refused(metered, db):
    with database_at(db) as database:
        database.connect()
    with contextlib.closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("UPDATE usage_format SET version = 2")
    with pytest.raises(StartupError, match="format 2, from a newer tokenweir"):
        await metered()
