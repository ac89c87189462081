"""The running command: workers, reloads, shutdown and the access log."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess

import aiohttp
import pytest

from harness import (
    CHAT,
    DONE,
    ENDLESS,
    FINISH,
    REQUEST,
    client_for,
    completion,
    eventually,
    is_running,
    text,
)
from running_command import alone_and_with_workers
from servers import TOKENWEIR


async def test_metrics_add_up_over_workers_and_never_fall(serve):
    run = await serve(workers=2)
    pids = {int(result.headers["X-Pid"]) for result in await run.fresh(30)}
    assert pids == set(run.descendants())
    run.client.session.headers["Connection"] = "close"
    for name in ("requests_total", "tagged_total", "request_duration_seconds_count") * 3:
        assert await run.client.series(name) == 30
    os.kill(pids.pop(), signal.SIGKILL)
    await eventually(lambda: "replacing it" in run.server.output)
    assert len({result.headers["X-Pid"] for result in await run.fresh(30)}) == 2
    assert await run.client.series("requests_total", status=200) == 60
    assert await run.client.series("replica_up") == 1


async def test_a_worker_that_cannot_be_replaced_is_dealt_no_connections(serve):
    run = await serve(workers=2)
    run.write("tags.py", "TAG = ")
    os.kill(run.descendants()[0], signal.SIGKILL)
    await eventually(lambda: run.server.output.count("replacing it") > 1)
    async with asyncio.timeout(20):
        assert len({result.headers["X-Pid"] for result in await run.fresh(30)}) == 1
        run.write("tags.py", 'TAG = "new"')
        while (await run.fresh(1))[0].headers["X-Tag"] != "new":
            await asyncio.sleep(0.02)


async def test_a_second_instance_cannot_join_the_workers_port(serve, tmp_path):
    run = await serve(workers=2)
    port = run.server.url.rpartition(":")[2]
    command = [*TOKENWEIR, "serve", tmp_path / "config.yaml", "--port", port]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (second.returncode, "port is in use" in second.stderr) == (1, True)


async def test_limits_hold_across_workers_and_a_dead_one_gives_its_share_back(serve, upstream):
    keys = {"a": {"key": "a", "requests_per_minute": 5}, "b": {"key": "b", "max_concurrent": 1}}
    keys["c"] = {"key": "c"}
    backends = {"up": {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}}
    run = await serve(workers=2, keys=keys, backends=backends)

    async def statuses(key, count):
        return [result.status for result in await run.fresh(count, headers={"api-key": key})]

    assert await statuses("a", 20) == [200] * 5 + [429] * 15
    upstream.streams(asyncio.Event())
    async with run.client.open("POST", CHAT, json=REQUEST, headers={"api-key": "b"}) as response:
        assert await statuses("b", 10) + await statuses("c", 10) == [429] * 20
        os.kill(int(response.headers["X-Pid"]), signal.SIGKILL)
        await eventually(lambda: "replacing it" in run.server.output)
    upstream.replies(completion())
    assert await statuses("b", 1) == [200]


@alone_and_with_workers
async def test_a_reload_changes_new_requests_and_lets_a_stream_finish(serve, upstream, workers):
    run = await serve(workers=workers, timeouts={"shutdown": 0.1})
    upstream.streams(text("a"), finish := asyncio.Event(), text("b"), FINISH, DONE)
    streaming = asyncio.create_task(run.client.stream())
    await eventually(lambda: upstream.requests)
    upstream.replies(completion())
    run.write("tags.py", 'TAG = "new"')
    run.configure(plugins=["./tagging.py"])
    await run.reload()
    results = await run.fresh(10, temperature=9)
    assert {(result.status, result.headers["X-Tag"]) for result in results} == {(200, "new")}
    await asyncio.sleep(0.4)
    assert run.server.output.count("closed old") == workers - 1
    finish.set()
    assert ((await streaming).text, (await streaming).body[-len(DONE) :]) == ("ab", DONE)
    await eventually(lambda: run.server.output.count("closed old") == workers)
    assert await run.client.series("tagged_total") == 11


@alone_and_with_workers
async def test_a_bad_change_leaves_the_old_config_serving(serve, workers, tmp_path):
    run = await serve(workers=workers)
    run.write("failing.py", "from tokenweir import *\n@hookimpl\ndef on_startup(): 1 / 0")
    run.write("damaged.gguf", "GGUF")
    for change, problem in (
        ({"plugns": []}, "did you mean plugins"),
        ({"plugins": ["./failing.py"]}, "ZeroDivisionError"),
        ({"workers": 3}, "workers needs a restart"),
        ({"backends": {"local": {"model": "damaged.gguf"}}}, "cannot load"),
    ):
        run.configure(**change)
        await run.reload()
        assert problem in run.server.output.rpartition("Not reloaded")[2]
        assert {result.headers["X-Tag"] for result in await run.fresh(4)} == {"old"}
    assert len(run.descendants()) == (workers if workers > 1 else 0)


async def test_watch_follows_the_config_and_plugin_files_through_a_mistake(serve):
    run = await serve("--watch")
    run.write("tags.py", "TAG = ")
    await eventually(lambda: "SyntaxError" in run.server.output)
    run.write("tags.py", 'TAG = "new"')
    await eventually(lambda: "closed old" in run.server.output)
    assert (await run.client.chat()).headers["X-Tag"] == "new"
    run.configure(keys={"a": "k"})
    await eventually(lambda: "closed new" in run.server.output)
    assert (await run.client.chat()).status == 401


@alone_and_with_workers
async def test_one_engine_serves_all_and_only_a_change_reloads_it(serve, random_gguf, workers):
    model = {"model": str(random_gguf), "context": 2**19, "slots": 2, "threads": 1}
    run = await serve(workers=workers, backends={"local": model})
    assert {result.status for result in await run.fresh(8, max_tokens=1)} == {200}
    before = set(run.descendants())
    assert len(before) == (3 if workers > 1 else 1)
    async with run.client.open_stream(**ENDLESS) as response:
        run.configure(backends={"local": model | {"idle_unload": 600}}, plugins=[])
        await run.reload()
        assert set(run.descendants()) == before
        run.configure(backends={"local": model | {"context": 512}})
        await run.reload()
        assert (await run.client.get("/v1/models")).json["data"][0]["max_model_len"] == 512
        assert b'"error"' not in await response.content.readany()
        assert before < set(run.descendants())
    await eventually(lambda: len(run.descendants()) == len(before))


async def test_a_refused_config_leaves_the_cap_on_models_as_it_was(serve, random_gguf):
    model = {"model": str(random_gguf), "threads": 1}
    run = await serve(backends={"a": model, "b": model}, max_loaded_models=1)
    run.write("damaged.gguf", "GGUF")
    run.configure(backends={"c": {"model": "damaged.gguf"}}, max_loaded_models=None)
    await run.reload()
    for name in "ab":
        assert (await run.client.chat(model=name, max_tokens=1)).status == 200
    assert len(run.descendants()) == 1


@alone_and_with_workers
async def test_sigterm_drains_and_what_outlasts_the_grace_ends_in_an_error(
    serve, upstream, workers
):
    run = await serve(workers=workers, timeouts={"shutdown": 2})
    calls, finish = [], asyncio.Event()
    for waits_for in (finish, asyncio.Event()):
        upstream.streams(text("a"), waits_for, FINISH, DONE)
        calls.append(asyncio.create_task(run.client.stream()))
        await eventually(lambda: len(upstream.requests) == len(calls))
    # As a service manager does it.
    for pid in run.descendants():
        os.kill(pid, signal.SIGINT)
    for pid in (*run.descendants(), run.server.process.pid):
        os.kill(pid, signal.SIGTERM)
    await asyncio.sleep(0.5)
    with pytest.raises(aiohttp.ClientConnectionError):
        await run.fresh(1)
    finish.set()
    drained, cut = await asyncio.gather(*calls)
    assert drained.body.endswith(DONE)
    assert "shutting down" in cut.events[-1]["error"]["message"]
    assert await asyncio.to_thread(run.server.process.wait, 20) == 0
    assert run.server.output.count("closed old") == workers
    assert run.server.output.count(f"POST {CHAT}") == 2
    assert "Traceback" not in run.server.output


async def test_no_worker_or_engine_outlives_a_killed_proxy(serve, random_gguf):
    run = await serve(workers=2, backends={"local": {"model": str(random_gguf)}})
    children = run.descendants()
    assert len(children) == 3
    run.server.process.kill()
    await eventually(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("form", ["text", "json"])
async def test_the_access_log_has_a_line_a_request_and_no_prompt(serve, upstream, form):
    run = await serve(access_log=form)
    forged = 'm" status=200\n\x1b[2J'
    result = await run.client.chat(model=forged, messages=[{"role": "user", "content": "Psst"}])
    upstream.replies({}, 500, {"X-Request-Id": "theirs"})
    assert (await run.client.chat()).headers["X-Request-Id"] == "theirs"
    mine = await run.client.post(CHAT, b"{", headers={"X-Request-Id": "mine"})
    assert mine.headers["X-Request-Id"] == "mine"
    await eventually(lambda: "mine" in run.server.output)
    first, second, _ = [line for line in run.server.output.splitlines() if CHAT in line]
    assert result.headers["X-Request-Id"] in first and json.dumps(forged) in first
    assert "theirs" in second and "Psst" not in run.server.output
    if form == "json":
        expected = {"status": 200, "backend": "up", "input_tokens": 3, "output_tokens": 2}
        assert json.loads(first).items() >= expected.items()


async def test_a_log_that_nobody_reads_holds_up_no_request(upstream):
    command = [*TOKENWEIR, "serve", "--upstream", upstream.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        with contextlib.ExitStack() as stack:
            stack.callback(process.terminate)
            url = (await asyncio.to_thread(process.stdout.readline)).split()[-1]
            async with client_for(url.removesuffix("/v1")) as client:
                assert {(await client.chat(model="m" * 200)).status for _ in range(600)} == {200}
        assert process.wait(20) == 0
