"""Budgets: at their edge, across workers and restarts, and by the calendar."""

import asyncio
import datetime
import time
import types
import zoneinfo

import pytest

from harness import CHAT, REQUEST, completion, eventually
from tokenweir_plugins import usage
from tokenweir_plugins.usage import books, budgets
from tokenweir_plugins.usage.options import period_at
from usage_kit import AS_A, AS_B, KEYS, database_at, row, rows_in, slow_hundreds


def tokens(limit, per="month"):
    return {"team-a": {"tokens": limit, "per": per}}


async def statuses(client, count):
    return [(await client.chat()).status for _ in range(count)]


async def test_a_spent_budget_says_when_it_renews_and_stops_nothing_else(metered):
    client = await metered(budgets=tokens(12, "day"))
    assert await statuses(client, 4) == [200, 200, 200, 429]
    refusal, renewal = await client.chat(), period_at(time.time(), "day", datetime.UTC)[1]
    when = datetime.datetime.fromtimestamp(renewal, datetime.UTC).isoformat()
    assert refusal.error["message"].endswith(f"12 tokens a day. It renews at {when}.")
    assert int(refusal.headers["Retry-After"]) == pytest.approx(renewal - time.time(), abs=5)
    assert (await client.post(CHAT, REQUEST, headers=AS_B)).status == 200
    assert (await client.get("/v1/models")).status == 200
    assert (await client.get("/usage")).json["budgets"] == [
        {"per": "day", "unit": "tokens", "limit": 12, "used": 15, "renews": when}
    ]


async def test_a_routes_budget_counts_the_keys_other_requests_too(metered):
    own = [{"usage": {"budgets": tokens(10, "day")}}]
    routes = [{"model": name, "backend": "up", "plugins": own} for name in "ab"]
    routes.append({"model": "m", "backend": "up"})
    client = await metered(budgets=tokens(100), config={"routes": routes})
    assert [(await client.chat(model=name)).status for name in "ambm"] == [200, 200, 429, 200]
    shown = (await client.get("/usage")).json["budgets"]
    assert [(each["limit"], each["used"]) for each in shown] == [(100, 15), (10, 15)]


async def test_a_path_that_is_passed_through_is_no_way_round(metered):
    client = await metered(budgets=tokens(0), config={"passthrough": ["/api/*"]})
    assert (await client.post("/api/generate", REQUEST)).error["code"] == "budget_exceeded"


async def test_a_budget_in_cost_refuses_a_model_without_a_price(metered):
    limits = {"team-*": [{"cost": 0.3, "per": "week"}, {"tokens": 10**9, "per": "month"}]}
    client = await metered(budgets=limits, prices={"m": {"input": 0, "output": 50_000}})
    assert (await client.chat(model="other")).error["code"] == "model_not_priced"
    assert await statuses(client, 4) == [200, 200, 200, 429]


async def test_small_requests_far_from_the_limit_add_up_exactly(metered, db):
    client = await metered(budgets=tokens(10**9))
    for _ in range(5):
        await asyncio.gather(*(client.chat() for _ in range(20)))
        await asyncio.sleep(0.02)
    await rows_in(db, 100)
    await asyncio.sleep(0.1)
    assert (await client.get("/usage")).json["budgets"][0]["used"] == 500


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_burst_cannot_pass_the_limit_nor_can_a_reload_or_restart(serve, upstream, workers):
    slow_hundreds(upstream)
    config = {"plugins": [{"usage": {"budgets": tokens(1000)}}], "keys": KEYS, "workers": workers}
    run = await serve(**config)
    burst = await asyncio.gather(*(run.fresh(1, headers=AS_A, max_tokens=99) for _ in range(40)))
    assert sorted(each.status for (each,) in burst) == [200] * 10 + [429] * 30
    await run.reload()
    assert {each.status for each in await run.fresh(4, headers=AS_A)} == {429}
    run.server.process.terminate()
    await asyncio.to_thread(run.server.process.wait)
    again = await serve(**config)
    assert {each.status for each in await again.fresh(4, headers=AS_A)} == {429}
    assert (await again.client.get("/usage", headers=AS_A)).json["budgets"][0]["used"] == 1000


async def test_requests_that_fit_wait_their_turn_at_the_edge(metered):
    client = await metered(budgets=tokens(100))
    assert {each.status for each in await asyncio.gather(*(client.chat() for _ in range(8)))} == {
        200
    }


async def test_the_wait_is_bounded_and_a_hang_up_frees_its_hold(metered, upstream, monkeypatch):
    monkeypatch.setattr(budgets, "EDGE_PATIENCE", 0.05)
    client = await metered(budgets=tokens(1000))
    upstream.handler = lambda _: asyncio.Event().wait()
    first = asyncio.create_task(client.chat())
    await eventually(lambda: upstream.requests)
    assert (await client.chat()).error["code"] == "budget_reserved"
    first.cancel()
    await upstream.hung_up.wait()
    upstream.replies(completion())
    assert await statuses(client, 1) == [200]


async def test_a_further_request_does_not_wait_for_its_parent(metered, plugin):
    asking = plugin("""
        @hookimpl
        async def on_response(exchange):
            return await exchange.ask(exchange.body)
    """)
    client = await metered(str(asking), budgets=tokens(15))
    assert await statuses(client, 3) == [200, 200, 429]


#: It asks three at once, and answers with their statuses.
SIBLINGS = """
    @hookimpl
    async def on_request(exchange):
        replies = await asyncio.gather(*(exchange.ask(exchange.body) for _ in range(3)))
        return Reply([each.status for each in replies])
"""


async def test_further_requests_do_not_wait_for_each_other_but_another_clients_do(
    metered, plugin, upstream, monkeypatch
):
    monkeypatch.setattr(budgets, "EDGE_PATIENCE", 0.05)
    slow_hundreds(upstream, 0.4)
    client = await metered(str(plugin(SIBLINGS)), budgets=tokens(250))
    first = asyncio.create_task(client.chat())
    await eventually(lambda: upstream.requests)
    assert [(await each).json for each in (client.chat(), first)] == [[429] * 3, [200] * 3]
    assert (await client.chat()).json == [429] * 3


async def test_a_request_does_not_wait_for_its_own_guard(metered, plugin, upstream, monkeypatch):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            exchange.state["asking"] = asyncio.create_task(exchange.ask(exchange.body))
            await asyncio.sleep(0.05)
    """)
    monkeypatch.setattr(budgets, "EDGE_PATIENCE", 0.05)
    slow_hundreds(upstream, 0.3)
    client = await metered(str(asking), budgets=tokens(250))
    assert await statuses(client, 1) == [200]


async def test_what_another_machine_spends_counts(metered, db):
    client = await metered(budgets=tokens(100))
    assert await statuses(client, 1) == [200]
    with database_at(db) as database:
        database.add([row(tokens=(95, 0, 0))])
    async with asyncio.timeout(10):
        while (await client.get("/usage")).json["budgets"][0]["used"] != 100:
            await asyncio.sleep(0.02)
    assert await statuses(client, 1) == [429]


async def test_a_budget_renews_at_local_midnight_and_follows_a_clock_set_back(metered, monkeypatch):
    midnight = datetime.datetime(2030, 5, 2, tzinfo=zoneinfo.ZoneInfo("Asia/Kolkata")).timestamp()
    clock = types.SimpleNamespace(monotonic=time.monotonic)
    for module in (usage, books, budgets):
        monkeypatch.setattr(module, "time", clock)
    clock.time = lambda: midnight - 5
    client = await metered(budgets=tokens(5, "day"), timezone="Asia/Kolkata")
    found = []
    for step in (-5, -4, 1, -3, 2):
        clock.time = lambda step=step: midnight + step
        found += await statuses(client, 1)
        await asyncio.sleep(0.02)
    assert found == [200, 429, 200, 429, 429]


@pytest.mark.parametrize(
    ("moment", "per", "start", "hours"),
    [
        ("2026-03-29T12:00+02:00", "day", "2026-03-29T00:00+01:00", 23),
        ("2026-10-25T23:59+01:00", "week", "2026-10-19T00:00+02:00", 169),
        ("2026-12-31T23:30+00:00", "month", "2027-01-01T00:00+01:00", 31 * 24),
        ("2028-02-29T12:00+01:00", "month", "2028-02-01T00:00+01:00", 29 * 24),
    ],
)
def test_periods(moment, per, start, hours):
    at, begins = (datetime.datetime.fromisoformat(each).timestamp() for each in (moment, start))
    assert period_at(at, per, zoneinfo.ZoneInfo("Europe/Paris")) == (begins, begins + hours * 3600)


async def test_a_misspelt_key_gets_a_warning(metered, caplog):
    await metered(budgets=dict.fromkeys(("taem-a", "group-*", "team-*"), tokens(1)["team-a"]))
    first, second = (each.message for each in caplog.records if "no such key" in each.message)
    assert "did you mean team-a" in first and "group-*" in second


async def test_deleting_a_key_revokes_it_though_its_budget_stays(serve):
    run = await serve(plugins=[{"usage": {"budgets": tokens(1000)}}], keys=KEYS)
    run.configure(keys={"team-b": KEYS["team-b"]})
    await run.reload()
    assert [(await run.fresh(1, headers=key))[0].status for key in (AS_A, AS_B)] == [401, 200]


async def test_a_further_request_stops_waiting_once_its_parent_is_let_in(
    metered, plugin, upstream, monkeypatch
):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            if exchange.body.get("user"):
                exchange.state["asking"] = asyncio.create_task(exchange.ask(exchange.body))
                await asyncio.sleep(0.15)

        @hookimpl
        async def on_response(exchange):
            return await exchange.state["asking"] if "asking" in exchange.state else None
    """)
    monkeypatch.setattr(budgets, "EDGE_PATIENCE", 1)
    # The further request looks again only after its parent has found room.
    monkeypatch.setattr(budgets.random, "uniform", lambda *_: 25)
    slow_hundreds(upstream, 0.1)
    client = await metered(str(asking), budgets=tokens(1000))
    first = asyncio.create_task(client.chat())
    await eventually(lambda: upstream.requests)
    assert [(await each).status for each in (client.chat(user="asks"), first)] == [200, 200]


async def test_a_worker_that_joins_before_the_database_catches_up_knows_all_spending(metered):
    await metered(budgets=tokens(30))
    (store,) = [each.store for each in books.Books._open.values()]
    period = period_at(time.time(), "month", datetime.UTC)
    first, second = (budgets.Meter("ledger", "team-a", "tokens", period) for _ in range(2))
    await first.learn(20, True, store)
    first.untold_use = 5
    await first.tell(store)
    await second.tell(store)
    await second.learn(20, True, store)
    assert (first.spent, second.spent) == (25, 25)
