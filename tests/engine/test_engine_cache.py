"""The prefix cache: what it saves, and that no answer depends on it or on the batch."""

import asyncio
import random

import pytest

from near_ties import GREEDY, tokens_in_agreement
from odd_models import ARCHITECTURES, words, write_odd_model

each_memory = pytest.mark.parametrize("kind", ARCHITECTURES)


@pytest.fixture
def odd_engine(proxy, tmp_path):
    async def start(kind="attention", **options):
        model = write_odd_model(kind, tmp_path / "model.gguf")
        return await proxy(
            [], backends={"local": {"model": str(model), "kv_type": "f32", **options}}
        )

    return start


async def complete(client, prompt, **fields):
    body = GREEDY | {"prompt": prompt, "max_tokens": 12, "ignore_eos": True} | fields
    result = await client.post("/v1/completions", body)
    assert result.status == 200, result.body
    return result.json


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def check_against_fresh(client, prompts, replies):
    agreed = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        length = len(reply["choices"][0]["logprobs"]["tokens"])
        fresh = await complete(client, prompt, cache_prompt=False, max_tokens=length)
        assert cached(fresh) == 0
        for choice in reply["choices"]:
            agreed += tokens_in_agreement(choice, fresh["choices"][0], rounding=0.02) == length
    assert agreed >= 0.8 * len(replies)


@each_memory
async def test_these_models_would_show_one_wrong_token_in_the_cache(odd_engine, kind):
    client = await odd_engine(kind)
    one, other = [(await complete(client, [n, *words(60, 0)]))["choices"][0] for n in (300, 301)]
    with pytest.raises((AssertionError, KeyError)):
        tokens_in_agreement(one, other, rounding=0.02)


@each_memory
async def test_requests_that_arrive_together_compute_their_prefix_once(odd_engine, kind):
    client = await odd_engine(kind)
    prompts = [[*words(2000, 0), 259 + n, *words(20, n)] for n in range(8)]
    # As one request, so that they are sure to arrive before the first is computed.
    together = await complete(client, prompts)
    assert cached(together) == 7 * 2000
    replies = [{"choices": [choice]} for choice in together["choices"]]
    await check_against_fresh(client, prompts, replies)


@each_memory
async def test_a_conversation_reuses_its_earlier_turns(odd_engine, kind):
    client = await odd_engine(kind)
    prompts = [words(100 * turn, 0) for turn in (1, 2, 3)]
    # Each turn's last tokens differ from how the next goes on, as with most templates.
    prompts = [[*prompt, 258, 257] for prompt in prompts]
    replies = [await complete(client, prompt) for prompt in prompts]
    assert [cached(reply) for reply in replies] == pytest.approx([0, 100, 200], abs=8)
    await check_against_fresh(client, prompts, replies)


@each_memory
async def test_no_answer_depends_on_the_batch_or_on_what_a_crowded_cache_kept(odd_engine, kind):
    client = await odd_engine(kind, context=400, cache_tokens=512, slots=6)
    chance = random.Random(1)
    prompts = [
        words(chance.randrange(150), chance.randrange(3)) + words(chance.randrange(1, 90), n % 9)
        for n in range(60)
    ]
    settings = [
        {"max_tokens": chance.randrange(1, 150), "n": chance.choice([1, 3])} for _ in prompts
    ]
    replies = await asyncio.gather(
        *(complete(client, prompt, **each) for prompt, each in zip(prompts, settings, strict=True))
    )
    assert sum(map(cached, replies)) > 0
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [
        each["max_tokens"] * each["n"] for each in settings
    ]
    await check_against_fresh(client, prompts, replies)


async def test_a_repeat_needs_only_its_last_token_and_is_counted(odd_engine):
    client = await odd_engine()
    assert [cached(await complete(client, words(50, 0))) for _ in range(2)] == [0, 49]
    assert await client.series("cached_tokens_total") == 49


@pytest.mark.parametrize("salted", [{"cache_salt": "a"}, {"nvext": {"cache_salt": "a"}}])
async def test_a_salt_keeps_prefixes_apart(odd_engine, salted):
    client = await odd_engine()
    counts = [cached(await complete(client, words(50, 0), **each)) for each in (salted, {}, salted)]
    assert counts == [0, 0, 49]


async def test_a_salt_in_nvext_cannot_replace_the_one_at_the_root(odd_engine):
    client = await odd_engine()
    await complete(client, words(50, 0), cache_salt="a")
    fields = {"cache_salt": "b", "nvext": {"cache_salt": "a"}}
    assert [cached(await complete(client, words(50, 0), **fields)) for _ in "ab"] == [0, 49]


async def test_the_stalest_tokens_go_first(odd_engine):
    # On a slow machine, host memory would bring them back.
    client = await odd_engine(context=512, cache_tokens=512, host_cache_mib=0)
    for seed in (1, 2, 1, 3):
        await complete(client, words(200, seed), max_tokens=1)
    assert cached(await complete(client, words(200, 1), max_tokens=1)) == 199
    assert cached(await complete(client, words(200, 2), max_tokens=1)) < 120
