"""The engine on a GPU, against itself on the CPU. The model is random, so nothing is downloaded."""

import asyncio
import subprocess
import sys

import pytest

from harness import client_for
from servers import TOKENWEIR, started

pytestmark = pytest.mark.gpu
PROMPTS = [f"{number} times {'very ' * number}good" for number in range(32)]


@pytest.fixture(scope="module", autouse=True)
def needs_gpu():
    ask = "from tokenweir.engine.hardware import gpus; print(len(gpus()))"
    if subprocess.check_output([sys.executable, "-c", ask]).strip() == b"0":
        pytest.skip("no GPU that this build of llama-cpp-python can use")


async def greedy(client, prompt, model):
    body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 3}
    return (await client.post("/v1/completions", body)).json["choices"][0]["text"]


async def test_auto_offloads_and_start_up_names_the_gpu(random_gguf):
    with started(*TOKENWEIR, "serve", "--model", random_gguf) as server:
        async with client_for(server.url) as client:
            results = await asyncio.gather(
                *(client.stream(max_tokens=200, ignore_eos=True) for _ in range(40))
            )
        assert "(on GPU " in server.output
    assert [len(result.text.split()) for result in results] == [200] * 40


@pytest.mark.parametrize("gpu_layers", ["auto", 1])
async def test_a_batch_on_the_gpu_says_what_single_requests_say_on_the_cpu(
    proxy, random_gguf, gpu_layers
):
    client = await proxy(
        backends={
            "gpu": {"model": str(random_gguf), "gpu_layers": gpu_layers},
            "cpu": {"model": str(random_gguf), "gpu_layers": 0},
        }
    )
    on_cpu = [await greedy(client, prompt, "cpu") for prompt in PROMPTS]
    on_gpu = await asyncio.gather(*(greedy(client, prompt, "gpu") for prompt in PROMPTS))
    assert len(set(on_cpu)) > len(PROMPTS) / 2
    # Rounding differs between the devices, which tips a near-tie now and then.
    assert sum(a == b for a, b in zip(on_cpu, on_gpu, strict=True)) >= 0.75 * len(PROMPTS)
