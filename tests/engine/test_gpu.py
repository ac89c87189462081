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
from head_model import CYCLE, write_head_model
from near_ties import GREEDY, steps_of, tokens_in_agreement
from odd_models import ARCHITECTURES, write_odd_model
from random_model import write_random_adapter
from servers import TOKENWEIR, started
from tokenweir.util.errors import StartupError
from vision_models import KINDS, asking, noise, write_vision_model

PROMPTS = [
    [*range(300, 340), *random.Random(n).choices(range(259, 512), k=n + 1)] for n in range(40)
]
ON_CPU = {"gpu_layers": 0, "slots": 1, "threads": 1, "draft": "off"}
CHAT_GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 20}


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


def beside_cpu(proxy, model, **options):
    backends = {"gpu": {"model": model, **options}, "cpu": {"model": model, **ON_CPU}}
    return proxy([], backends=backends)


def words_in_agreement(choice, reference, rounding):
    """As `tokens_in_agreement`, for a choice without logprobs."""
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    steps = steps_of(reference)
    for at, (token, top) in enumerate(steps):
        if not re.match(rf"\s*{re.escape(token.strip())}(?!\S)", text):
            assert top[token] - top[f" {text.split()[0]}"] <= rounding
            return at
        text = text.lstrip().removeprefix(token.strip())
    return len(steps)


async def draft_tokens(client, source, which):
    metrics = (await client.get("/metrics")).body.decode()
    line = rf'^tokenweir_engine_{which}draft_tokens_total{{.*source="{source}".*}} (\S+)'
    return sum(map(float, re.findall(line, metrics, re.MULTILINE)))


@pytest.mark.parametrize("wish", [{"gpu_layers": 5}, {"gpu_split": [1, 1]}])
async def test_asking_for_a_gpu_that_is_not_there_stops_start_up(engine, monkeypatch, wish):
    if sys.platform == "darwin":
        pytest.skip("Metal cannot be hidden")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match="no GPU that this build of llama-cpp-python can use"):
        await engine(**wish)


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
    client = await beside_cpu(proxy, model=model, **options)
    expected = await complete(client, "cpu", **GREEDY, cache_prompt=False)
    scored = await complete(client, "gpu", **GREEDY)
    agreed = [tokens_in_agreement(*pair, rounding) for pair in zip(scored, expected, strict=True)]
    assert agreed.count(8) >= 30
    # Without logprobs, the GPU itself picks out the best tokens.
    plain = await complete(client, "gpu", temperature=0)
    for choice, reference in zip(plain, expected, strict=True):
        words_in_agreement(choice, reference, rounding)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ARCHITECTURES)
async def test_drafts_on_the_gpu_change_no_reply(proxy, tmp_path, kind):
    model = str(write_odd_model(kind, tmp_path / "model.gguf"))
    small = str(write_odd_model("attention", tmp_path / "small.gguf"))
    client = await beside_cpu(proxy, model=model, draft=small)
    agreed = 0
    for prompt in PROMPTS[:4]:
        fields = {"prompt": prompt, "max_tokens": 80}
        (expected,) = await complete(client, "cpu", **fields, **GREEDY)
        # The next replies draft from the first.
        for n in (1, 1, 3):
            for choice in await complete(client, "gpu", **fields, n=n, temperature=0):
                agreed += words_in_agreement(choice, expected, 0.2)
    assert agreed > 200
    assert await draft_tokens(client, "earlier_reply", "accepted_") > 100


@pytest.mark.gpu
async def test_a_models_own_head_drafts_on_the_gpu(proxy, tmp_path):
    client = await beside_cpu(proxy, model=str(write_head_model(tmp_path / "model.gguf")))
    fields = {"prompt": [CYCLE[:1], CYCLE[5:9]], "max_tokens": 50, "temperature": 0}
    assert await complete(client, "gpu", **fields) == await complete(client, "cpu", **fields)
    # Whether so small a head saves time is chance, but it is always right.
    assert await draft_tokens(client, "head", "accepted_") == await draft_tokens(client, "head", "")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
async def test_images_on_the_gpu_say_what_they_say_on_the_cpu(proxy, tmp_path, kind):
    client = await beside_cpu(proxy, model=str(write_vision_model(kind, tmp_path)))

    async def answer(model, seed, **fields):
        messages = [asking("see", noise(seed % 3), f"what is {seed}?")]
        body = {"model": model, "messages": messages, "max_tokens": 8, "ignore_eos": True}
        result = await client.post("/v1/chat/completions", body | fields)
        assert result.status == 200, result.body
        return result.json["choices"][0]

    expected = [await answer("cpu", seed, **CHAT_GREEDY) for seed in range(6)]
    *scored, shortlisted = await asyncio.gather(
        *(answer("gpu", seed, **CHAT_GREEDY) for seed in range(6)), answer("gpu", 0, temperature=0)
    )
    assert sum(tokens_in_agreement(*pair, 0.2) for pair in zip(scored, expected, strict=True)) > 24
    words_in_agreement(shortlisted, expected[0], 0.2)


@pytest.mark.gpu
async def test_an_adapter_on_the_gpu_takes_turns_with_its_base(proxy, tmp_path):
    model = write_odd_model("attention", tmp_path / "model.gguf")
    adapter = str(write_random_adapter(model, tmp_path / "adapter.gguf"))
    on_gpu = {"model": str(model), "adapters": {"gpu-tuned": adapter}}
    on_cpu = on_gpu | ON_CPU | {"adapters": {"cpu-tuned": adapter}}
    client = await proxy([], backends={"gpu": on_gpu, "cpu": on_cpu})
    expected = [await complete(client, name, **GREEDY) for name in ("cpu", "cpu-tuned")]
    assert [each["text"] for each in expected[0]] != [each["text"] for each in expected[1]]
    together = await asyncio.gather(
        *(complete(client, name, temperature=0) for name in ("gpu", "gpu-tuned"))
    )
    for choices, references in zip(together, expected, strict=True):
        agreed = [words_in_agreement(*pair, 0.2) for pair in zip(choices, references, strict=True)]
        assert agreed.count(8) >= 30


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
