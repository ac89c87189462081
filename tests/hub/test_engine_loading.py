"""Several embedded models: which are loaded, and when."""

import asyncio
import os
import shutil
import signal

import pytest

from harness import ENDLESS, children_of, eventually
from tokenweir.util.errors import StartupError


def engines():
    return children_of(os.getpid())


@pytest.fixture
def models(proxy, random_gguf):
    async def start(most=None, **backends):
        usual = {"model": str(random_gguf), "context": 2**19, "slots": 2, "threads": 1}
        backends = {name: usual | options for name, options in backends.items()}
        return await proxy(backends=backends, max_loaded_models=most)

    return start


async def ask(client, model):
    return (await client.chat(model=model, max_tokens=2)).status


async def test_models_load_on_first_use_and_not_for_a_listing(models):
    client = await models(a={}, b={}, c={"preload": True})
    for path in ("/v1/models", "/health", "/metrics"):
        assert (await client.get(path)).status == 200
    assert len(engines()) == 1
    assert await asyncio.gather(*(ask(client, "a") for _ in range(5))) == [200] * 5
    assert len(engines()) == 2


async def test_an_idle_model_is_unloaded_and_a_busy_one_is_not(models):
    client = await models(a={"idle_unload": 0.2})
    await eventually(lambda: not engines())
    assert (await client.get("/favicon.ico")).status == 404
    assert (await client.get("/health")).status == 200
    assert not engines()
    async with client.open_stream(**ENDLESS) as response:
        assert await ask(client, "a") == 200
        await asyncio.sleep(0.6)
        assert b'"error"' not in await response.content.readany()
        assert engines()
    await eventually(lambda: not engines())


async def test_under_a_cap_requests_are_served_in_turn_and_no_stream_is_cut(models):
    client = await models(most=1, a={}, b={})
    served, most_loaded = [], 0

    async def queue_for(model):
        assert await ask(client, model) == 200
        served.append(model)

    async with client.open_stream(model="a", **ENDLESS) as response:
        calls = []
        for model in "bab":
            calls.append(asyncio.create_task(queue_for(model)))
            await asyncio.sleep(0.2)
        assert not served
        assert b'"error"' not in await response.content.readany()
    while len(served) < 3:
        most_loaded = max(most_loaded, len(engines()))
        await asyncio.sleep(0.01)
    assert (served, most_loaded) == (["b", "b", "a"], 1)


async def test_a_client_that_gives_up_waiting_holds_nobody_up(models):
    client = await models(most=1, a={}, b={})
    async with client.open_stream(model="a", **ENDLESS):
        waiting = asyncio.create_task(ask(client, "b"))
        await asyncio.sleep(0.2)
        behind = asyncio.create_task(ask(client, "a"))
        await asyncio.sleep(0.2)
        waiting.cancel()
        assert await behind == 200


async def test_the_least_recently_used_model_makes_way(models):
    client = await models(most=2, a={}, b={}, c={})
    await ask(client, "a")
    (first,) = engines()
    assert [await ask(client, model) for model in "bac"] == [200] * 3
    assert first in engines() and len(engines()) == 2


async def test_a_model_that_does_not_load_is_a_503_until_it_is_mended(
    models, random_gguf, tmp_path
):
    (tmp_path / "b.gguf").write_bytes(random_gguf.read_bytes()[:100_000])
    client = await models(a={}, b={"model": "b.gguf"})
    failed = await client.chat(model="b")
    assert (failed.status, failed.headers["Retry-After"]) == (503, "1")
    assert "corrupted or incomplete" in failed.error["message"]
    assert await ask(client, "a") == 200
    shutil.copy(random_gguf, tmp_path / "b.gguf")
    await asyncio.sleep(1)
    assert await ask(client, "b") == 200


async def test_an_engine_that_keeps_dying_is_restarted_ever_more_slowly(models, caplog):
    client = await models(a={})
    for _ in range(3):
        os.kill(*engines(), signal.SIGKILL)
        await asyncio.sleep(0.1)
        assert await ask(client, "a") == 200
    pauses = [
        each.message.split("restarting it in ")[1]
        for each in caplog.records
        if each.levelname == "ERROR"
    ]
    assert pauses == ["0 s", "0.5 s", "1 s"]


async def test_more_preloaded_models_than_the_cap_is_a_mistake(models):
    with pytest.raises(StartupError, match="max_loaded_models: is 1, but 2 models have preload"):
        await models(most=1, a={"preload": True}, b={"preload": True})
