"""LoRA adapters, asked for as models."""

import asyncio
import json

import gguf
import pytest

from odd_models import words, write_odd_model
from random_model import write_changed, write_random_adapter, write_random_model
from scheduler_bench import Bench
from servers import TOKENWEIR, started
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.adapters import Adapter
from tokenweir.engine.llama.model import Model
from tokenweir.engine.scheduling import adapter_turns
from tokenweir.util.errors import StartupError


def merged(model, adapter, scale, path):
    """The model with the adapter's product added to its weights, which needs no LoRA code."""
    parts = {tensor.name: tensor.data for tensor in gguf.GGUFReader(adapter).tensors}
    changes = {
        name: (scale * parts[f"{name}.lora_b"] @ parts[f"{name}.lora_a"]).__add__
        for name in {part.rpartition(".")[0] for part in parts}
    }
    return write_changed(model, path, changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    base = write_odd_model("attention", folder / "base.gguf")
    for seed, name in enumerate(("one", "two")):
        write_random_adapter(base, folder / f"{name}.gguf", seed)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    adapters = {"one": "one.gguf", "two": "two.gguf", "half": {"model": "one.gguf", "scale": 0.5}}
    local = {"model": "base.gguf", "adapters": adapters, "threads": 1, "kv_type": "f32"}
    (folder / "config.yaml").write_text(json.dumps({"backends": {"local": local}}))
    with started(*TOKENWEIR, "serve", folder / "config.yaml") as running:
        yield running


async def complete(client, model, prompt, **more):
    body = {"model": model, "prompt": prompt, "max_tokens": 24, "temperature": 0}
    return (await client.post("/v1/completions", body | more)).json


async def test_adapters_are_listed_and_a_misspelt_one_is_not_found(client):
    listed = {
        each["id"]: each.get("parent") for each in (await client.get("/v1/models")).json["data"]
    }
    assert listed == {"base": None, "local": None, "one": "base", "two": "base", "half": "base"}
    missing = await client.chat(model="onee")
    assert missing.status == 404
    assert "one, two, half" in missing.error["message"]
    for asked, answering in (("local", "base"), (None, "base"), ("two", "two")):
        assert (await client.chat(model=asked, max_tokens=1)).json["model"] == answering


@pytest.mark.parametrize(("name", "scale"), [("one", 1), ("half", 0.5), ("base", 0)])
async def test_an_adapter_answers_as_its_merged_model_does(client, folder, tmp_path, name, scale):
    path = merged(folder / "base.gguf", folder / "one.gguf", scale, tmp_path / "merged.gguf")
    model = Model(path, EngineOptions("", kv_type="f32", threads=1))
    bench, prompt = Bench(model), words(30, 0)
    bench.submit(prompt, 24)
    expected = b"".join(map(model.vocabulary.piece, bench.finish()[0])).decode()
    assert (await complete(client, name, prompt))["choices"][0]["text"] == expected


async def test_adapters_run_together_and_share_no_cache(client):
    names, prompt = ["base", "one", "two", "half"], words(60, 1)
    alone = [await complete(client, name, prompt) for name in names]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in alone] == [0] * 4
    assert len({each["choices"][0]["text"] for each in alone}) == 4
    together = await asyncio.gather(*(complete(client, name, prompt) for name in names * 2))
    assert [each["choices"] for each in together] == [each["choices"] for each in alone] * 2
    assert {each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in together} == {59}


def test_clients_get_equal_turns_however_many_adapters_they_use(folder, monkeypatch):
    monkeypatch.setattr(adapter_turns, "_TURN_SECONDS", 0)
    model = Model(folder / "base.gguf", EngineOptions("", kv_type="f32", threads=1))
    adapters = [Adapter(name, folder / f"{name}.gguf", 1, model) for name in ("one", "two")]
    asked = list(zip("aab", [*adapters, None], strict=True))
    bench, expected = Bench(model), []
    for _, adapter in asked:
        bench.submit(words(5, 0), 40, adapter=adapter, salt=adapter)
        expected = bench.finish()
    bench = Bench(model)
    for client, adapter in asked:
        bench.submit(words(5, 0), 40, adapter=adapter, salt=adapter, client=client)
    for _ in range(40):
        bench.scheduler.turn()
    assert list(map(len, bench.replies.values())) == [10, 10, 20]
    assert bench.finish() == expected


def test_an_adapter_for_another_model_is_refused(folder, tmp_path):
    model = Model(write_random_model("tiny", tmp_path / "other.gguf"), EngineOptions(""))
    with pytest.raises(StartupError, match=r"cannot load the adapter one: .*wrong base model"):
        Adapter("one", folder / "one.gguf", 1, model)
    with pytest.raises(StartupError, match=r"cannot load the adapter base: .*general\.type"):
        Adapter("base", folder / "base.gguf", 1, model)
