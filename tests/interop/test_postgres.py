"""The usage plugin on a real PostgreSQL."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess

import psycopg
import pytest

from harness import children_of, eventually
from running_command import says
from servers import TOKENWEIR, free_port
from test_redis import redis  # noqa: F401 (a fixture)
from tokenweir.util.errors import StartupError
from usage_kit import (  # noqa: F401 (fixtures)
    AS_A,
    KEYS,
    check_unfinished_rows,
    metered,
    quick,
    rows_in,
    slow_hundreds,
)

# PostgreSQL refuses to run as root.
AS_USER = ["unshare", "--map-user=1000"] if os.geteuid() == 0 else []


class Postgres:
    def __init__(self, programs, folder):
        self.programs, self.data, self.port = programs, folder / "data", free_port()
        self.url = f"postgresql://me:hunter2@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text("hunter2")
        options = [
            "-U",
            "me",
            "-A",
            "password",
            "--pwfile",
            folder / "password",
            "-E",
            "UTF8",
            "-N",
        ]
        self._run("initdb", *options)

    def _run(self, program, *arguments):
        command = [*AS_USER, self.programs / program, "-D", self.data, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -F"
        self._run("pg_ctl", "-o", options, "-l", self.data / "log", "start")

    def stop(self):
        self._run("pg_ctl", "-m", "immediate", "stop")

    @contextlib.contextmanager
    def frozen(self):
        main = int((self.data / "postmaster.pid").read_text().split()[0])
        processes = [main, *children_of(main)]
        try:
            for pid in processes:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in processes:
                os.kill(pid, signal.SIGCONT)

    def run(self, sql):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql)

    async def rows(self, count):
        return await rows_in(self.url, count, self.data)


@pytest.fixture(scope="module")
def cluster(tool, tmp_path_factory):
    return Postgres(tool("postgres/bin"), tmp_path_factory.mktemp("postgres"))


@pytest.fixture(autouse=True)
def postgres(cluster):
    cluster.start()
    cluster.run("DROP TABLE IF EXISTS usage_requests, usage_totals, usage_format")
    yield cluster
    if (cluster.data / "postmaster.pid").exists():
        cluster.stop()


def config(postgres, limit, **more):
    budgets = {"team-a": {"tokens": limit, "per": "month"}}
    options = {"database": postgres.url, "budgets": budgets, "prices": {"m": {"input": 1e6}}}
    return {"plugins": [{"usage": options}], "keys": KEYS, **more}


async def statuses(run, count, **fields):
    return [each.status for each in await run.fresh(count, headers=AS_A, **fields)]


async def test_an_unfinished_row_is_replaced_once_in_any_order(postgres):
    await check_unfinished_rows(postgres.url, postgres.data)


async def test_two_machines_share_rows_and_a_budget(serve, postgres, tmp_path):
    one, other = [await serve(**config(postgres, 30, workers=n)) for n in (2, 1)]
    assert await statuses(one, 3) + await statuses(other, 3, model="a\0'%s?") == [200] * 6
    await postgres.rows(6)
    async with asyncio.timeout(10):
        while (await other.client.get("/usage", headers=AS_A)).json["budgets"][0]["used"] != 30:
            await asyncio.sleep(0.1)
    assert await statuses(other, 1) == [429]
    command = [
        *TOKENWEIR,
        "usage",
        tmp_path / "config.yaml",
        "--json",
        "--by=day,key",
        "--since=9m",
    ]
    total = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["total"]
    assert (total["input_tokens"], total["cost"], total["unpriced"]) == (18, 9, 3)
    assert "ERROR" not in one.server.output + other.server.output


async def test_with_redis_a_burst_on_two_machines_stops_at_the_limit(
    serve,
    postgres,
    redis,  # noqa: F811
    upstream,
):
    slow_hundreds(upstream)
    runs = [await serve(**config(postgres, 1000, redis=redis.url)) for _ in range(2)]
    burst = await asyncio.gather(*(statuses(runs[n % 2], 1, max_tokens=99) for n in range(30)))
    assert sorted(burst) == [[200]] * 10 + [[429]] * 20
    await postgres.rows(30)
    await asyncio.sleep(1.2)
    for run in runs:
        assert (await run.client.get("/usage", headers=AS_A)).json["budgets"][0]["used"] == 1000


async def test_an_outage_and_a_restart_during_it_lose_no_row_and_no_budget(serve, postgres):
    first = await serve(**config(postgres, 30))
    assert await statuses(first, 2) == [200] * 2
    await postgres.rows(2)
    postgres.stop()
    assert await statuses(first, 2) == [200] * 2
    await says(first, "Traffic goes on")
    assert (await first.client.get("/usage", headers=AS_A)).status == 503
    first.server.process.terminate()
    await asyncio.to_thread(first.server.process.wait)
    second = await serve(**config(postgres, 30, workers=2))
    assert await statuses(second, 3) == [200, 200, 429]
    postgres.start()
    await says(second, "is back", 2)
    assert [row.status for row in await postgres.rows(7)] == [200] * 6 + [429]
    page = (await second.client.get("/usage", headers=AS_A)).json
    assert (page["total"]["requests"], page["budgets"][0]["used"]) == (7, 30)
    assert "hunter2" not in first.server.output + second.server.output


async def test_a_frozen_server_gets_each_row_once(metered, postgres, tmp_path):  # noqa: F811
    client = await metered(database=postgres.url)
    with postgres.frozen():
        assert [(await client.chat()).status for _ in range(5)] == [200] * 5
        await eventually(lambda: list(tmp_path.glob("usage-unsent-*.db")))
    await postgres.rows(5)
    await asyncio.sleep(0.3)
    assert (await client.get("/usage")).json["total"]["requests"] == 5


async def test_a_wrong_password_is_logged_without_it(metered, postgres, caplog):  # noqa: F811
    client = await metered(database=postgres.url.replace("hunter2", "hunter3"))
    assert (await client.chat()).status == 200
    assert "authentication failed" in caplog.text and "hunter3" not in caplog.text


async def test_a_newer_format_is_refused(metered, postgres):  # noqa: F811
    postgres.run("CREATE TABLE usage_format AS SELECT 2 AS version")
    with pytest.raises(StartupError, match="format 2, from a newer tokenweir"):
        await metered(database=postgres.url)
