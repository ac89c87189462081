"""`tokenweir usage`, a key's own page, and the stored format."""

import collections
import csv
import datetime
import json
import random
import shutil
import sys
import zoneinfo
from pathlib import Path

import pytest

from tokenweir.cli import dispatch
from tokenweir_plugins.usage.report import report
from usage_kit import AS_B, database_at, row, rows_in

DAY, MARCH = 86400, 1772323200  # 2026-03-01, in UTC.
CONFIG = 'keys: {team-a: "${NOT_SET}"}\nroutes: [{model: m, backend: up, plugins: [usage]}]'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*flags, config=CONFIG):
        (tmp_path / "c.yaml").write_text(config)
        monkeypatch.setattr(sys, "argv", ["tokenweir", "usage", str(tmp_path / "c.yaml"), *flags])
        dispatch.run()
        return capsys.readouterr().out

    return run


@pytest.fixture
def stored(db):
    """Written by the release that began format 1. It must never be written anew."""
    shutil.copy(Path(__file__).with_name("format-1.sqlite"), db)


def test_a_file_of_format_1_is_read(stored, command):
    assert command().splitlines() == [
        "key     requests  errors  input  cached  output      cost",
        "team-a         3       1  3,000     400     300  0.750000",
        "team-b         1       0     50       0       5  0.000000",
        "total          4       1  3,050     400     305  0.750000",
        "Requests whose model had no price: 1",
    ]
    assert command("--csv", "--by", "day,model", "--key", "team-a").splitlines()[1:] == [
        "2026-03-01,qwen,2,1,1000,400,100,0.25,0",
        "2026-03-02,qwen,1,0,2000,0,200,0.5,0",
    ]
    part = command("--json", "--since", "2026-03-01T00:00:30", "--until", "2026-03-02")
    assert [line["requests"] for line in json.loads(part)["data"]] == [1, 1]


async def test_a_file_of_format_1_is_added_to(stored, metered, db):
    client = await metered()
    await client.chat()
    await rows_in(db, 5)
    assert (await client.get("/usage?since=2026-01-01")).json["total"]["requests"] == 4


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(command, db):
    names = [
        "=1+1",
        "+1",
        "-1",
        "@a",
        "\t=a",
        "007",
        "1-2",
        "mar-1",
        "TRUE",
        "a;=b",
        "a,\n=b",
        "\x1b[2J",
    ]
    with database_at(db) as database:
        database.add([row(model=name) for name in [*names, "qwen"]])
    lines = list(csv.DictReader(command("--csv", "--by", "model").splitlines()))
    unmarked = {line["model"] for line in lines if not line["model"].startswith("'")}
    assert len(lines) == 13 and unmarked == {"qwen", "a;'=b", "a,\\n=b"}
    assert "\x1b" not in command("--by", "model")
    assert {*names} < {
        line["model"] for line in json.loads(command("--json", "--by=model"))["data"]
    }


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        ([], CONFIG, "there is no .*usage.db yet"),
        (["--since", "lately"], CONFIG, "--since: must be a time such as"),
        (["--by", "team"], CONFIG, "--by: takes key, model or day"),
        ([], "plugins: [defaults]", "does not list usage"),
        ([], "plugins: [usage: {database: c.yaml}]", "not a database"),
    ],
)
def test_the_commands_errors(command, db, flags, config, words):
    with pytest.raises(SystemExit, match=words):
        command(*flags, config=config)
    assert not db.exists()


@pytest.mark.parametrize("name", ["UTC", "Asia/Kathmandu", "America/New_York"])
def test_any_range_adds_up_to_its_rows(db, name):
    chance, zone = random.Random(1), zoneinfo.ZoneInfo(name)
    rows = [row(MARCH + chance.randrange(12 * DAY), chance.choice("ab")) for _ in range(1500)]
    with database_at(db) as database:
        for batch in (rows[:700], rows[700:], rows[700:]):
            database.add(batch)
        for _ in range(15):
            since, until = sorted(MARCH + chance.randrange(-DAY, 13 * DAY) for _ in range(2))
            expected = collections.Counter(
                (each.key_name, f"{datetime.datetime.fromtimestamp(at, zone):%F}")
                for each in rows
                if since <= (at := each.time_ms / 1000) < until
            )
            found = report([database], zone, since, until, ["key", "day"])["data"]
            assert {(line["key"], line["day"]): line["requests"] for line in found} == expected


async def test_a_key_reads_only_its_own(metered, db):
    client = await metered()
    await client.chat()
    await rows_in(db, 1)
    (line,) = (await client.get("/v1/usage?by=key,model&since=1h")).json["data"]
    assert (line["key"], line["model"], line["output_tokens"]) == ("team-a", "m", 2)
    assert (await client.get("/usage?by=key", headers=AS_B)).json["data"] == []
    assert (await client.get("/usage", headers={"api-key": "none"})).status == 401
    for query in ("key=team-b", "by=1;DROP", "since=x"):
        assert (await client.get(f"/usage?{query}")).status == 400
    assert (await client.get("/usage?since=9999-12-31&until=0001-01-01")).json["data"] == []
