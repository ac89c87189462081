"""What ends the running command, and what must not."""

import asyncio
import json
import os
import resource
import signal
import socket
import subprocess
import sys

import pytest

from harness import CHAT, REQUEST, client_for, eventually, is_running
from running_command import (
    alone_and_with_workers,
    patched,
    says,
    source,
)
from servers import TOKENWEIR, free_port


@pytest.mark.parametrize(
    ("workers", "signals", "hang"),
    [
        (1, 1, "time.sleep(1000)"),
        (2, 1, "time.sleep(1000)"),
        (1, 1, "await asyncio.to_thread(time.sleep, 1000)"),
        (1, 2, "time.sleep(1000)"),
        (2, 2, "time.sleep(1000)"),
        (1, 2, "await asyncio.to_thread(time.sleep, 1000)"),
        (1, 2, "re.match('(a*)*b', 'a' * 100)"),
    ],
)
async def test_sigterm_ends_a_proxy_with_a_stuck_hook(serve, tmp_path, workers, signals, hang):
    hook = f"@hookimpl\nasync def on_request(): print('stuck', flush=True); {hang}"
    (tmp_path / "hook.py").write_text(source(hook))
    timeouts = {"shutdown": 0.1 if signals == 1 else 1000}
    command = patched("worker_pool.STOP_PATIENCE = 1.5")
    run = await serve(workers=workers, plugins=["./hook.py"], timeouts=timeouts, command=command)
    processes = [run.server.process.pid, *run.descendants()]
    call = asyncio.create_task(run.client.chat())
    await says(run, "stuck\n")
    for _ in range(signals):
        run.server.process.terminate()
        await asyncio.sleep(0.2)
    await eventually(lambda: not any(map(is_running, processes)))
    assert run.server.process.wait() == 0 or "re.match" in hang
    await asyncio.gather(call, return_exceptions=True)


async def test_any_number_of_sigterms_is_a_clean_exit(serve):
    run = await serve()
    while run.server.process.poll() is None:
        run.server.process.terminate()
        await asyncio.sleep(0.002)
    assert (run.server.process.returncode, "Traceback" in run.server.output) == (0, False)


@alone_and_with_workers
async def test_output_that_nobody_reads_holds_up_nothing(tmp_path, upstream, random_gguf, workers):
    noisy = """
        import logging
        print("x" * 100_000)

        @hookimpl
        def on_request():
            print("x" * 100_000, flush=True)
            logging.getLogger("noisy").warning("y" * 100_000)
    """
    (tmp_path / "noisy.py").write_text(source(noisy))
    local = {"model": str(random_gguf), "threads": 1, "preload": False}
    keys = {"backends": {"up": {"url": upstream.url}, "local": local}, "plugins": ["noisy.py"]}
    (config := tmp_path / "config.yaml").write_text(json.dumps(keys | {"workers": workers}))
    command = [*TOKENWEIR, "serve", config, "--port", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            await eventually(lambda: is_listening(port))
            await asyncio.sleep(0.5)
            async with client_for(f"http://127.0.0.1:{port}") as client, asyncio.timeout(30):
                assert {(await client.chat()).status for _ in range(100)} == {200}
                assert (await client.chat(model="local", max_tokens=1)).status == 200
            process.terminate()
            assert await asyncio.to_thread(process.wait, 20) == 0
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


@alone_and_with_workers
async def test_a_task_or_callback_cannot_end_the_proxy(serve, tmp_path, workers):
    exiting = """
        async def interrupt():
            raise KeyboardInterrupt

        @hookimpl
        def on_request():
            asyncio.get_running_loop().call_soon(sys.exit)
            asyncio.ensure_future(interrupt())
    """
    (tmp_path / "exiting.py").write_text(source(exiting))
    run = await serve(workers=workers, plugins=["./exiting.py"])
    assert {result.status for result in await run.fresh(3)} == {200}
    await says(run, "tried to end the proxy", 3)
    for code, said in (("sys.exit()", "SystemExit"), ("raise KeyboardInterrupt", "KeyboardInt")):
        run.write("exiting.py", source(code))
        await run.reload()
        assert f"did not load: {said}" in run.server.output
    run.write("exiting.py", source("os._exit(0)"))
    await run.reload()
    assert (await run.client.chat()).status == 200
    assert "replacing" not in run.server.output
    run.server.process.terminate()
    assert await asyncio.to_thread(run.server.process.wait, 20) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_running_out_of_descriptors_passes(serve):
    run = await serve()
    resource.prlimit(run.server.process.pid, resource.RLIMIT_NOFILE, (50, 50))
    address = ("127.0.0.1", int(run.server.url.rpartition(":")[2]))
    crowd = [socket.create_connection(address) for _ in range(100)]
    await asyncio.sleep(0.5)
    for each in crowd:
        each.close()
    await asyncio.sleep(0.5)
    assert (await run.client.post(CHAT, REQUEST)).status == 200


async def test_a_signal_to_a_process_that_a_plugin_forked_is_not_the_proxys(serve, tmp_path):
    forking = """
        import multiprocessing

        @hookimpl
        async def on_request():
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
            helper.start()
            await asyncio.sleep(0.3)
            helper.terminate()
            await asyncio.sleep(0.3)
            assert helper.exitcode == -signal.SIGTERM
    """
    (tmp_path / "forking.py").write_text(source(forking))
    run = await serve(plugins=["./forking.py"])
    assert {result.status for result in await run.fresh(2)} == {200}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a signal at the parent's death")
async def test_frozen_children_do_not_outlive_a_killed_proxy(serve, random_gguf):
    run = await serve(workers=2, backends={"local": {"model": str(random_gguf), "threads": 1}})
    for pid in (children := run.descendants()):
        os.kill(pid, signal.SIGSTOP)
    run.server.process.kill()
    await eventually(lambda: not any(map(is_running, children)))
