"""Two real llama-servers that take turns on one port, under load."""

import asyncio
import signal

import psutil
import pytest

from harness import eventually, is_running
from servers import find_llama_server, free_port

TOKENS = {"max_tokens": 40, "ignore_eos": True}


@pytest.mark.parametrize("workers", [1, 2])
async def test_each_request_is_answered_whole_by_its_own_server(serve, random_gguf, workers):
    port = free_port()
    command = [find_llama_server(), "-m", str(random_gguf), "--port", port, "-t", 1, "-c", 2048]
    backends = {
        name: {"url": f"127.0.0.1:{port}", "command": [*command, "--alias", f"served-{name}"]}
        for name in "ab"
    }
    run = await serve(backends=backends, workers=workers, plugins=["defaults"])

    async def converse(number):
        for turn in range(4):
            name = "ab"[(number + turn // 2) % 2]
            if number % 3:
                result = await run.client.stream(model=name, **TOKENS)
                assert result.status == 200, result.body
                last = result.events[-1]
            else:
                last = (await run.client.chat(model=name, **TOKENS)).json
            assert (last["model"], last["timings"]["predicted_n"]) == (f"served-{name}", 40)
            assert (await run.client.get("/health")).status == 200

    await asyncio.gather(*map(converse, range(12)))
    assert run.server.output.count("is starting llama-server") >= 3
    assert "ERROR" not in run.server.output and "is failing" not in run.server.output

    below = psutil.Process(run.server.process.pid).children(recursive=True)
    assert [each.name() for each in below].count("llama-server") == 1
    run.server.process.send_signal(signal.SIGKILL)
    await eventually(lambda: not any(is_running(each.pid) for each in below))
