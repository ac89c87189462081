"""Two copies of the proxy that share their limits through a real Redis."""

import asyncio
import contextlib
import random
import signal
import socket
import subprocess
import types

import pytest

from harness import CHAT, REQUEST, completion, eventually
from servers import free_port
from tokenweir.hub import quotas, rate_limits, redis_limits, redis_pool


class Redis:
    def __init__(self, program):
        self.program, self.port = program, free_port()
        self.url = f"redis://:hunter2@127.0.0.1:{self.port}"

    async def start(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass hunter2 --save".split()
        self.process = subprocess.Popen([self.program, *options, ""], stdout=subprocess.DEVNULL)
        await eventually(self._listens)

    def _listens(self):
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
async def redis(tool, stack):
    server = Redis(tool("redis/bin/redis-server"))
    await server.start()
    stack.callback(server.stop)
    return server


@pytest.fixture
def copies(proxy, redis):
    async def start(**quota):
        keys = {name: {"key": name, **quota} for name in "ab"}
        clients = [await proxy(keys=keys, redis=redis.url) for _ in range(2)]
        for client in clients:
            client.session.headers["api-key"] = "a"
        return clients

    return start


async def served(clients, count, key="a"):
    calls = (clients[n % 2].post(CHAT, REQUEST, headers={"api-key": key}) for n in range(count))
    statuses = [result.status for result in await asyncio.gather(*calls)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


async def test_requests_a_minute_add_up(copies):
    assert await served(await copies(requests_per_minute=25), 200) == 25


async def test_tokens_add_up(copies, upstream):
    one, other = await copies(tokens_per_minute=100)
    upstream.replies(completion(usage={"prompt_tokens": 150, "completion_tokens": 50}))
    assert (await one.chat()).status == 200
    await asyncio.sleep(0.1)
    refused = await other.chat()
    assert refused.status == 429
    assert 110 <= int(refused.headers["Retry-After"]) <= 120


async def test_a_running_request_counts_for_as_long_as_its_proxy_lives(
    copies, upstream, monkeypatch
):
    monkeypatch.setattr(redis_limits, "_HOLD_SECONDS", 0.6)
    one, other = await copies(max_concurrent=1)
    upstream.streams(asyncio.Event())
    async with one.open_stream():
        upstream.replies(completion())
        await asyncio.sleep(1.5)
        assert (await other.chat()).status == 429
    await asyncio.sleep(0.1)
    assert {(await other.chat()).status for _ in range(20)} == {200}


async def test_the_requests_of_a_proxy_that_died_stop_counting(copies, redis, monkeypatch):
    monkeypatch.setattr(redis_limits, "_HOLD_SECONDS", 0.6)
    client, _ = await copies(max_concurrent=1)
    dead = redis_limits.RedisRateLimiter(link := redis_pool.RedisPool(redis.url))
    await dead.open(rate_limits.Claim("1", "a", rate_limits.Quota(None, None, 1), 0))
    dead.disconnect()
    await link.close()
    assert (await client.chat()).status == 429
    await asyncio.sleep(0.7)
    assert (await client.chat()).status == 200


@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
async def test_without_redis_each_copy_limits_by_itself_until_it_is_back(
    copies, redis, outage, caplog, monkeypatch
):
    monkeypatch.setattr(redis_pool, "_RETRY_AFTER", 0.2)
    clients = await copies(requests_per_minute=10)
    assert await served(clients, 4) == 4
    redis.process.send_signal(outage)
    assert await served(clients, 40) == 16
    assert caplog.text.count("Redis is unusable") == 2 and "hunter2" not in caplog.text
    redis.stop()
    await redis.start()
    await asyncio.sleep(0.3)
    assert await served(clients, 2, key="b") == 2
    assert await served(clients, 40, key="b") == 8


async def test_a_request_that_ended_during_an_outage_does_not_count_after_it(
    copies, redis, upstream, caplog, monkeypatch
):
    monkeypatch.setattr(redis_pool, "_RETRY_AFTER", 0)
    client, _ = await copies(max_concurrent=1)
    upstream.streams(asyncio.Event())
    async with client.open_stream():
        upstream.replies(completion())
        redis.process.send_signal(signal.SIGSTOP)
        assert (await client.chat()).status == 429
    await eventually(upstream.hung_up.is_set)
    redis.process.send_signal(signal.SIGCONT)
    assert "Redis is unusable" in caplog.text
    assert (await client.chat()).status == 200


async def test_a_hang_up_at_any_step_of_admission_leaves_no_lease(redis, stack):
    shared, quota = quotas.Quotas(), rate_limits.Quota(1000, 1000, 1000)
    stack.push_async_callback((link := redis_pool.RedisPool(redis.url)).close)
    stack.push_async_callback(shared.close)
    for steps in range(100):
        admitting = asyncio.create_task(shared.admit(f"key-{steps}", quota, link))
        for _ in range(steps):
            await asyncio.sleep(0)
        if admitting.cancel():
            with pytest.raises(asyncio.CancelledError):
                await admitting


async def test_a_burst_does_not_make_a_healthy_redis_count_as_down(copies, caplog):
    clients = await copies(requests_per_minute=700, tokens_per_minute=10**9, max_concurrent=5000)
    assert await served(clients, 1500) == 700
    assert "Redis is unusable" not in caplog.text


async def test_a_debt_is_paid_off_in_redis_as_in_memory(redis, stack, monkeypatch):
    stack.push_async_callback((link := redis_pool.RedisPool(redis.url)).close)
    ledgers, quota = (
        [rate_limits.RateLimiter(), redis_limits.RedisRateLimiter(link)],
        rate_limits.Quota(0, 1000, 0),
    )
    stack.callback(ledgers[1].disconnect)
    chance, clock = random.Random(0), types.SimpleNamespace(time=lambda: now)
    for module in (rate_limits, redis_limits):
        monkeypatch.setattr(module, "time", clock)
    now, refused = 1.8e9, 0
    for number in range(300):
        now, tokens = now + chance.randrange(100), chance.randrange(3000)
        claim = rate_limits.Claim(str(number), "a", quota)
        here, there = [await each.open(claim) for each in ledgers]
        assert getattr(here, "message", None) == getattr(there, "message", None)
        refused += bool(here)
        for each in ledgers:
            each.close(claim, 0 if here else tokens)
        await ledgers[1].flush()
    assert 50 < refused < 250


@pytest.mark.parametrize(
    ("quota", "words"),
    [((3, 0, 0), "3 requests a minute; try again in 60 s"), ((0, 0, 3), "3 requests at once")],
)
async def test_requests_that_arrive_together_share_a_call_and_are_judged_in_turn(
    redis, stack, monkeypatch, quota, words
):
    stack.push_async_callback((link := redis_pool.RedisPool(redis.url)).close)
    stack.callback((limiter := redis_limits.RedisRateLimiter(link)).disconnect)
    monkeypatch.setattr(redis_limits, "time", types.SimpleNamespace(time=lambda: now))
    for now in (1.8e9, 1.8e9 + 61):
        claims = [rate_limits.Claim(f"{now} {n}", "a", rate_limits.Quota(*quota)) for n in range(9)]
        refusals = await asyncio.gather(*map(limiter.open, claims))
        assert refusals[:3] == [None] * 3 and all(words in each.message for each in refusals[3:])
        for claim in claims:
            limiter.close(claim, 0)
    await limiter.flush()
    assert (await link.client.info("commandstats"))["cmdstat_evalsha"]["calls"] <= 5


async def test_a_request_refused_for_another_limit_does_not_count_in_the_minute(copies, upstream):
    one, other = await copies(max_concurrent=1, requests_per_minute=2)
    upstream.streams(asyncio.Event())
    async with one.open_stream():
        upstream.replies(completion())
        assert await served([other, other], 5) == 0
    await asyncio.sleep(0.1)
    assert [(await other.chat()).status for _ in range(2)] == [200, 429]


async def test_copies_agree_on_whose_a_stored_response_is(copies, redis, upstream):
    one, other = await copies()
    upstream.replies({"id": "resp_1", "object": "response", "status": "completed", "output": []})
    await one.post("/v1/responses", {"input": "hi"})
    assert (await other.get("/v1/responses/resp_1")).status == 200
    assert (await other.get("/v1/responses/resp_1", headers={"api-key": "b"})).status == 404
    upstream.replies({"id": "resp_2"})
    await one.post("/v1/responses", {"input": "hi"})
    redis.stop()
    assert [(await each.get("/v1/responses/resp_2")).status for each in (one, other)] == [200, 503]


async def test_an_outage_refuses_no_whole_history_and_its_ids_are_shared_after_it(
    copies, redis, upstream, monkeypatch
):
    monkeypatch.setattr(redis_pool, "_RETRY_AFTER", 0)
    one, other = await copies()
    redis.stop()
    upstream.replies({"id": "resp_1"})
    history = {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}
    assert (await one.post("/v1/responses", history)).status == 200
    await redis.start()
    upstream.replies({"id": "resp_2"})
    await one.post("/v1/responses", history)
    assert (await other.get("/v1/responses/resp_1")).status == 200


async def test_one_keys_calls_leave_connections_for_another_and_none_waits_long(
    redis, stack, monkeypatch
):
    monkeypatch.setattr(redis_pool, "_WAIT_FOR_TURN", 0.05)
    stack.push_async_callback((pool := redis_pool.RedisPool(redis.url)).close)
    async with contextlib.AsyncExitStack() as held:
        with pytest.raises(redis_pool.Unusable):
            for _ in range(16):
                await held.enter_async_context(pool.use("a"))
        async with pool.use("b"):
            assert await pool.client.ping()
