"""The engine's scheduling and supervision, on a tiny random model that generates quickly."""

import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import CHAT, ENDLESS, REQUEST, children_of, client_for, eventually, is_running
from random_model import write_random_model
from servers import TOKENWEIR, started
from tokenweir.util.errors import StartupError


@pytest.mark.parametrize("phase", ["streaming", "whole", "prompt", "queued"])
async def test_a_hang_up_frees_the_only_slot(engine, phase):
    client = await engine(slots=1, context=2**19)
    body = REQUEST | ENDLESS | {"stream": phase == "streaming"}
    if phase == "prompt":
        body |= {"messages": [{"role": "user", "content": "a " * 200_000}], "max_tokens": 1}
    calls = [asyncio.create_task(client.post(CHAT, body)) for _ in range(1 + (phase == "queued"))]
    await asyncio.sleep(1)
    assert not any(call.done() for call in calls)
    for call in reversed(calls):
        call.cancel()
    async with asyncio.timeout(20):
        assert (await client.chat(max_tokens=2)).status == 200
    assert await client.series("requests_total", status=499) == len(calls)


async def test_a_queue_is_served_and_does_not_block_the_listing(engine):
    client = await engine(slots=2, context=2**19)
    async with client.open_stream(**ENDLESS), client.open_stream(**ENDLESS):
        queued = [asyncio.create_task(client.chat(max_tokens=3)) for _ in range(100)]
        assert (await client.get("/v1/models")).json["data"][0]["id"] == "tiny"
        assert not any(call.done() for call in queued)
    assert {result.status for result in await asyncio.gather(*queued)} == {200}


async def test_requests_that_outgrow_the_cache_together_all_finish(engine):
    # The cache holds 512 tokens, and these need 1,800.
    client = await engine(context=256, cache_tokens=512)

    async def run(number):
        body = {"prompt": f"number {number}", "temperature": 0, "max_tokens": 220}
        return (await client.post("/v1/completions", body | {"ignore_eos": True})).json

    replies = await asyncio.gather(*map(run, range(8)))
    assert [len(reply["choices"][0]["text"].split()) for reply in replies] == [220] * 8


async def test_a_reply_ends_at_the_context_unless_more_was_demanded(engine):
    client = await engine(context=128)
    reply = (await client.chat(max_tokens=1000)).json
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (128, "length")
    demanded = await client.chat(max_tokens=1000, ignore_eos=True)
    assert demanded.error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": None}, "messages"),
        ({"nvext": {"guided_json": {"type": "object"}}}, "nvext.guided_json"),
        ({"n": 0}, "n"),
        ({"guided_choice": "a"}, "guided_choice"),
        ({"response_format": "json"}, "response_format"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
    ],
)
async def test_without_the_chain_bad_input_is_still_a_400(engine, fields, param):
    result = await (await engine([])).chat(**fields)
    assert (result.status, result.error["param"]) == (400, param)


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "does not parse"),
    ],
)
async def test_a_template_that_fails_costs_only_chat(proxy, tmp_path, template, problem):
    model = write_random_model("tiny", tmp_path / "model.gguf", template)
    client = await proxy(backends={"local": {"model": str(model)}})
    assert problem in (await client.chat()).error["message"]
    assert (await client.post("/v1/completions", {"prompt": "a", "max_tokens": 1})).status == 200


async def test_a_damaged_model_stops_start_up_with_the_reason(proxy, random_gguf, tmp_path):
    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(random_gguf.read_bytes()[:100_000])
    with pytest.raises(
        StartupError, match=r"cannot load .*damaged\.gguf: .*corrupted or incomplete"
    ):
        await proxy(backends={"local": {"model": "damaged.gguf"}})


async def test_a_killed_engine_fails_its_stream_and_comes_back(random_gguf, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"backends: {{local: {{model: {random_gguf}, context: 500000, slots: 1}}}}")
    with started(*TOKENWEIR, "serve", config) as server:
        async with client_for(server.url) as client:
            async with client.open_stream(**ENDLESS) as response:
                await response.content.readany()
                os.kill(*children_of(server.process.pid), signal.SIGKILL)
                rest = await response.read()
            assert b'"error"' in rest.splitlines()[-2]
            await eventually(lambda: "killed by signal 9; restarting" in server.output)
            assert (await client.chat(max_tokens=2)).status == 200


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_engine_does_not_outlive_the_proxy(random_gguf, ending):
    with started(*TOKENWEIR, "serve", "--model", random_gguf) as server:
        (child,) = children_of(server.process.pid)
        command = subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", str(child)], text=True)
        folder = Path(command.split("tokenweir.engine ")[1].split()[0]).parent
        assert folder.stat().st_mode & 0o077 == 0
        server.process.send_signal(ending)
        assert server.process.wait(20) == (-9 if ending == signal.SIGKILL else 0)
        assert "Traceback" not in server.output
    deadline = time.monotonic() + 20
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(child)
    assert not folder.exists()
