"""The engine on a GPU, against itself on the CPU. The models are random: no downloads."""

import asyncio
import functools
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from harness import client_for
from near_ties import GREEDY, tokens_in_agreement
from odd_models import ARCHITECTURES, write_odd_model
from servers import TOKENWEIR, started
from tokenweir.util.errors import StartupError

PROMPTS = [
    [*range(300, 340), *random.Random(n).choices(range(259, 512), k=n + 1)] for n in range(40)
]


@functools.cache
def gpu_count():
    ask = "from tokenweir.engine.llama.hardware import gpus; print(len(gpus()))"
    return int(subprocess.check_output([sys.executable, "-c", ask]))


@pytest.fixture(autouse=True)
def needs_gpu(request):
    if request.node.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no GPU that this build of llama-cpp-python can use")


async def complete(client, model, **fields):
    body = {"model": model, "prompt": PROMPTS, "max_tokens": 8, "ignore_eos": True} | fields
    result = await client.post("/v1/completions", body)
    assert result.status == 200, result.body
    return result.json["choices"]


@pytest.mark.parametrize("asking", [{"gpu_layers": 5}, {"gpu_split": [1, 1]}])
async def test_asking_for_a_gpu_that_is_not_there_stops_start_up(engine, monkeypatch, asking):
    if sys.platform == "darwin":
        pytest.skip("Metal cannot be hidden")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match="no GPU that this build of llama-cpp-python can use"):
        await engine(**asking)


@pytest.mark.gpu
async def test_a_split_must_have_a_share_for_each_gpu(engine):
    with pytest.raises(StartupError, match="give one for each of: "):
        await engine(gpu_split=[1] * (gpu_count() + 1))


@pytest.mark.gpu
async def test_auto_offloads_and_serves_a_mixed_batch(random_gguf):
    kinds = [{}, {"top_k": -1}, {"logprobs": True}, {"presence_penalty": 1}, {"temperature": 0}]
    with started(*TOKENWEIR, "serve", "--model", random_gguf) as server:
        async with client_for(server.url) as client:
            *free, guided = await asyncio.gather(
                *(client.stream(max_tokens=200, ignore_eos=True, **each) for each in kinds * 8),
                client.stream(guided_regex="[a-f]{50}"),
            )
        assert "(on GPU " in server.output
    assert [len(result.text.split()) for result in free] == [200] * 40
    assert re.fullmatch("[a-f]{50}", guided.text)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options", "rounding"),
    [
        *((kind, {}, 0.2) for kind in ARCHITECTURES),
        ("attention", {"gpu_layers": 1}, 0.2),
        ("attention", {"flash_attention": False, "gpu_split": "even"}, 0.2),
    ],
)
async def test_a_batch_on_the_gpu_says_what_single_requests_say_on_the_cpu(
    proxy, tmp_path, kind, options, rounding
):
    model = str(write_odd_model(kind, tmp_path / "model.gguf"))
    if "gpu_split" in options:
        options = options | {"gpu_split": [1] * gpu_count()}
    on_cpu = {"model": model, "gpu_layers": 0, "slots": 1, "threads": 1}
    client = await proxy([], backends={"gpu": {"model": model, **options}, "cpu": on_cpu})
    expected = await complete(client, "cpu", **GREEDY, cache_prompt=False)
    scored = await complete(client, "gpu", **GREEDY)
    agreed = [tokens_in_agreement(*pair, rounding) for pair in zip(scored, expected, strict=True)]
    assert agreed.count(8) >= 30
    # Without logprobs, the GPU itself picks out the best tokens.
    plain = await complete(client, "gpu", temperature=0)
    for choice, reference in zip(plain, expected, strict=True):
        steps = zip(choice["text"].split(), reference["logprobs"]["top_logprobs"], strict=True)
        for word, top in steps:
            assert max(top.values()) - top[f" {word}"] <= rounding
            if top[f" {word}"] < max(top.values()):
                break


@pytest.mark.gpu
async def test_a_quantized_cache_and_embeddings_come_close_to_the_cpu(proxy, random_gguf):
    model = {"model": str(random_gguf), "context": 512, "threads": 1}
    client = await proxy(
        backends={
            "q8": model | {"kv_type": "q8_0", "flash_attention": True},
            "cpu": model | {"gpu_layers": 0},
            "embeds": model | {"pooling": "mean"},
            "embeds-cpu": model | {"pooling": "mean", "gpu_layers": 0},
        }
    )
    on_gpu, on_cpu = [
        await complete(client, name, temperature=0, max_tokens=1) for name in ("q8", "cpu")
    ]
    assert sum(a == b for a, b in zip(on_gpu, on_cpu, strict=True)) >= 30
    vectors = []
    for name in ("embeds", "embeds-cpu"):
        reply = await client.post("/v1/embeddings", {"model": name, "input": PROMPTS})
        vectors.append(np.array([row["embedding"] for row in reply.json["data"]]))
    assert (vectors[0] * vectors[1]).sum(axis=1).min() > 0.995
