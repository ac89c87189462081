"""The running command, when a reload, a plugin or a child process hangs."""

import asyncio
import os
import signal

import pytest

from harness import ENDLESS, eventually, is_running
from running_command import (
    QUICK,
    alone_and_with_workers,
    engine_of,
    patched,
    says,
    source,
    statuses,
)

OLD, NEW = {"old": "old", "kept": "kept"}, {"new": "new", "kept": "kept"}


# Each line is one write, or those of two workers could mix.
STUCK = {
    "ignores cancellation": """
        @hookimpl
        async def on_startup():
            print("stuck\\n", end="", flush=True)
            while True:
                try:
                    await asyncio.sleep(1000)
                except BaseException:
                    pass
    """,
    "blocks": """
        @hookimpl
        def on_startup():
            print("stuck\\n", end="", flush=True)
            time.sleep(1000)
    """,
    "import": """
        print("stuck\\n", end="", flush=True)
        time.sleep(1000)
    """,
}


@alone_and_with_workers
@pytest.mark.parametrize("how", STUCK)
async def test_a_newer_reload_supersedes_a_stuck_one(serve, workers, how):
    run = await serve(workers=workers, keys=OLD, timeouts={"shutdown": 0.1})
    run.write("stuck.py", source(STUCK[how]))
    run.configure(plugins=["./stuck.py"])
    run.server.process.send_signal(signal.SIGHUP)
    await says(run, "stuck\n")
    if how != "blocks":
        assert await statuses(run, "old") == {200}
    run.configure(keys=NEW)
    run.server.process.send_signal(signal.SIGHUP)
    await says(run, "Reloaded")
    assert [await statuses(run, key) for key in ("old", "new")] == [{401}, {200}]
    assert "supersedes" in run.server.output and "replacing" not in run.server.output
    run.server.process.kill()


@pytest.mark.parametrize("how", STUCK)
async def test_a_reload_gives_up_by_itself(serve, how):
    run = await serve(command=patched("watchdog._MOST_PATIENCE = 3"))
    run.write("stuck.py", source(STUCK[how]))
    run.configure(plugins=["./stuck.py"])
    await run.reload()
    assert "Not reloaded" in run.server.output and "stuck\n" in run.server.output
    assert (await run.client.chat()).headers["X-Tag"] == "old"
    run.server.process.kill()


async def test_a_dead_worker_is_replaced_during_a_stuck_reload(serve):
    run = await serve(workers=2)
    run.write("stuck.py", source(STUCK["ignores cancellation"]))
    run.configure(plugins=["./stuck.py"])
    run.server.process.send_signal(signal.SIGHUP)
    await says(run, "stuck\n", 2)
    os.kill(run.descendants()[0], signal.SIGKILL)
    await says(run, "stuck\n", 3)
    assert len({result.headers["X-Pid"] for result in await run.fresh(30)}) == 2


async def test_a_replacement_whose_start_hangs_gives_way_to_the_next_reload(serve):
    run = await serve(workers=2, command=patched("worker_pool._HOLD_CONNECTIONS = 1"))
    run.write("tags.py", source(STUCK["import"]))
    os.kill(run.descendants()[0], signal.SIGKILL)
    await says(run, "did not start within 1 s")
    assert len({result.headers["X-Pid"] for result in await run.fresh(20)}) == 1
    run.write("tags.py", 'TAG = "new"')
    await run.reload()
    async with asyncio.timeout(20):
        while len({each.headers["X-Pid"] for each in await run.fresh(20)}) < 2:
            await asyncio.sleep(0.1)
    assert {result.headers["X-Tag"] for result in await run.fresh(20)} == {"new"}


@pytest.mark.parametrize("when", ["before", "once prepared"])
async def test_a_frozen_worker_is_replaced_and_holds_up_no_reload(serve, when):
    run = await serve(workers=2, keys=OLD, command=QUICK)
    frozen = run.descendants()[0]
    freezing = f"""
        @hookimpl
        async def on_startup():
            if os.getpid() != {frozen}:
                return await asyncio.sleep(1)
            asyncio.get_running_loop().call_later(0.2, os.kill, {frozen}, signal.SIGSTOP)
    """
    run.write("freezing.py", source(freezing))
    run.configure(keys=NEW, plugins=["./freezing.py"])
    if when == "before":
        os.kill(frozen, signal.SIGSTOP)
    await run.reload()
    await says(run, f"Worker {frozen} stopped answering")
    assert [await statuses(run, key) for key in ("old", "new")] == [{401}, {200}]


async def test_a_config_that_kills_every_worker_is_refused(serve):
    run = await serve(workers=2)
    run.write("fatal.py", source("@hookimpl\ndef on_startup(): os._exit(3)"))
    run.configure(plugins=["./fatal.py"])
    await run.reload()
    assert "Not reloaded" in run.server.output
    assert {result.headers["X-Tag"] for result in await run.fresh(4)} == {"old"}


@alone_and_with_workers
async def test_a_hook_that_blocks_is_logged_and_its_worker_replaced(serve, tmp_path, workers):
    (tmp_path / "hook.py").write_text(source("@hookimpl\ndef on_request(): time.sleep(1000)"))
    command = patched("child._LOOK_EVERY = 0.5")
    run = await serve(workers=workers, plugins=["./hook.py"], command=command)
    call = asyncio.create_task(run.client.chat())
    await says(run, 'hook.py", line 4, in on_request')
    if workers > 1:
        await says(run, "stopped answering")
    run.server.process.kill()
    await asyncio.gather(call, return_exceptions=True)


async def test_a_pause_of_the_whole_machine_is_no_hang(serve, random_gguf):
    backends = {"local": {"model": str(random_gguf), "threads": 1}}
    run = await serve(workers=2, backends=backends, command=QUICK)
    children = run.descendants()
    for number, pause in ((signal.SIGSTOP, 4), (signal.SIGCONT, 1)):
        for pid in (run.server.process.pid, *children):
            os.kill(pid, number)
        await asyncio.sleep(pause)
    assert run.descendants() == children


async def test_workers_do_not_wait_for_ever_on_a_frozen_main_process(serve):
    run = await serve(workers=2, keys={"a": {"key": "a", "max_concurrent": 1}, "free": "free"})
    run.server.process.send_signal(signal.SIGSTOP)
    try:
        async with asyncio.timeout(30):
            assert await statuses(run, "free") == {200}
            assert await statuses(run, "a") == {503}
    finally:
        run.server.process.send_signal(signal.SIGCONT)
    async with asyncio.timeout(20):
        while await statuses(run, "a") != {200}:
            await asyncio.sleep(0.2)


@alone_and_with_workers
async def test_keys_change_while_a_reload_waits_for_a_model(serve, upstream, random_gguf, workers):
    routes = [{"model": "*", "backend": "up"}]
    run = await serve(workers=workers, keys=OLD, routes=routes)
    backends = {"up": {"url": upstream.url}, "local": {"model": str(random_gguf), "threads": 1}}
    run.configure(keys=NEW, backends=backends)
    run.server.process.send_signal(signal.SIGHUP)
    await eventually(lambda: engine_of(run))
    os.kill(engine := engine_of(run), signal.SIGSTOP)
    await asyncio.sleep(0.5)
    assert [await statuses(run, key) for key in ("old", "new", "kept")] == [{401}, {200}, {200}]
    run.server.process.send_signal(signal.SIGHUP)
    await says(run, "supersedes")
    assert await statuses(run, "old") == {401}
    os.kill(engine, signal.SIGCONT)
    await says(run, "Reloaded")
    assert engine_of(run) == engine


async def test_a_frozen_engine_is_restarted_and_its_requests_move_on(serve, upstream, random_gguf):
    local = {"model": str(random_gguf), "threads": 1, "context": 2**19, "slots": 2}
    routes = [{"model": "*", "backend": "local", "fallback": ["up"]}]
    backends = {"local": local, "up": {"url": upstream.url}}
    run = await serve(backends=backends, routes=routes, command=QUICK)
    async with run.client.open_stream(**ENDLESS) as response:
        await response.content.readany()
        os.kill(frozen := engine_of(run), signal.SIGSTOP)
        assert (await run.client.chat(max_tokens=2)).status == 200
        assert b'"error"' in (await response.read()).splitlines()[-2]
    assert len(upstream.requests) == 1 and not is_running(frozen)
    await says(run, "stopped answering, and was killed; restarting")


async def test_a_frozen_engine_is_unhealthy_and_waited_for_without_a_fallback(serve, random_gguf):
    run = await serve(backends={"local": {"model": str(random_gguf), "threads": 1}}, command=QUICK)
    os.kill(frozen := engine_of(run), signal.SIGSTOP)
    async with asyncio.timeout(20):
        while (await run.client.get("/health")).status == 200:
            await asyncio.sleep(0.05)
    assert is_running(frozen)
    await says(run, "restarting")
    assert (await run.client.chat(max_tokens=2)).status == 200


async def test_a_restarting_engine_leaves_its_requests_to_the_fallback(
    serve, upstream, random_gguf
):
    backends = {"local": {"model": str(random_gguf), "threads": 1}, "up": {"url": upstream.url}}
    routes = [{"model": "*", "backend": "local", "fallback": ["up"]}]
    run = await serve(backends=backends, routes=routes)
    os.kill(engine_of(run), signal.SIGKILL)
    await says(run, "restarting")
    assert (await run.client.chat(max_tokens=2)).status == 200
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("model", ["covered", "alone"])
async def test_a_restarting_engine_is_waited_for_if_no_fallback_answers(
    serve, upstream, random_gguf, model
):
    backends = {"local": {"model": str(random_gguf), "threads": 1}, "up": {"url": upstream.url}}
    routes = [{"model": "covered", "backend": "local", "fallback": "up"}]
    run = await serve(backends=backends, routes=[*routes, {"model": "*", "backend": "local"}])
    upstream.replies({}, 500)
    os.kill(engine_of(run), signal.SIGKILL)
    await says(run, "restarting")
    assert (await run.client.chat(model=model, max_tokens=2)).status == 200
    assert len(upstream.requests) == (model == "covered")


async def test_an_engine_that_freezes_while_loading_lets_the_next_one_load(serve, random_gguf):
    model = {"model": str(random_gguf), "threads": 1}
    run = await serve(backends={"a": model, "b": model}, command=QUICK)
    first = asyncio.create_task(run.client.chat(model="a", max_tokens=1))
    await eventually(lambda: engine_of(run))
    os.kill(engine_of(run), signal.SIGSTOP)
    assert (await run.client.chat(model="b", max_tokens=1)).status == 200
    assert "stopped answering" in (await first).error["message"]


@alone_and_with_workers
async def test_a_reload_frees_the_old_plugins(serve, tmp_path, workers):
    holding = """
        import typing, weakref

        class Holder:
            @hookimpl
            def on_request(self, exchange):
                HELD

        HELD = Holder()
        typing.Optional[Holder]
        weakref.finalize(HELD, os.write, 1, f"freed by {os.getpid()}\\n".encode())
    """
    (tmp_path / "holding.py").write_text(source(holding))
    run = await serve(workers=workers, plugins=["defaults", "./holding.py"])
    children = run.descendants()
    for reloads in (1, 2):
        # These connections stay open.
        await asyncio.gather(*(run.client.chat() for _ in range(8)))
        await run.reload()
        for pid in (run.server.process.pid, *children):
            await says(run, f"freed by {pid}\n", reloads)


async def test_a_shutdown_hook_that_blocks_is_interrupted(serve, tmp_path):
    (tmp_path / "hook.py").write_text(source(STUCK["blocks"].replace("startup", "shutdown")))
    run = await serve(
        plugins=["./hook.py"], keys=OLD, command=patched("server._CLOSE_PATIENCE = 1")
    )
    run.configure(plugins=[])
    await run.reload()
    await says(run, "stuck\n")
    run.configure(plugins=[], keys=NEW)
    await run.reload()
    assert await statuses(run, "old") == {401}
