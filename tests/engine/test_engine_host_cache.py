"""Prefixes that were pushed out of the KV cache come back from host memory."""

import random

import pytest

from odd_models import write_odd_model
from scheduler_bench import Bench
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.model import Model
from tokenweir.engine.scheduling import host_cache

SMALL = {"context": 512, "capacity": 512, "slots": 2, "ids": 8, "host_bytes": 2**26}


@pytest.fixture(autouse=True)
def copies_are_free(monkeypatch):
    """These models are so small that computing is quicker than any copy."""
    monkeypatch.setattr(host_cache, "_BYTES_A_SECOND", 1e18)


def prompt(seed, length=200):
    return random.Random(seed).choices(range(5, 200), k=length)


def ask(bench, tokens, **more):
    job = bench.submit(tokens, 6, ignore_eos=True, **more)
    bench.finish()
    return bench.replies[job], job.cached_tokens


def push_out(bench):
    for seed in range(3):
        ask(bench, prompt(f"other {seed}", 300))


@pytest.mark.parametrize("kind", ["attention", "sliding", "recurrent", "hybrid"])
def test_the_next_turn_is_cached_and_answered_as_if_computed(tmp_path, kind):
    path = write_odd_model(kind, tmp_path / "model.gguf")
    model = Model(path, EngineOptions("", kv_type="f32", threads=1))
    can_cut = kind in ("attention", "sliding")
    bench, first = Bench(model, can_cut, **SMALL), prompt(1)
    second = first + ask(bench, first)[0] + prompt(2, 20)
    push_out(bench)
    reply, cached = ask(bench, second)
    assert cached >= len(first)
    assert (reply, 0) == ask(Bench(model, can_cut, **SMALL), second)


@pytest.mark.parametrize(
    ("host_bytes", "salt", "is_cached"), [(2**26, "a", True), (2**26, "b", False), (0, "a", False)]
)
def test_only_the_same_salt_gets_it_back(model, host_bytes, salt, is_cached):
    bench = Bench(model, **SMALL | {"host_bytes": host_bytes})
    ask(bench, prompt(1), salt="a")
    push_out(bench)
    assert ask(bench, prompt(1), salt=salt)[1] == (199 if is_cached else 0)


def test_nothing_is_saved_where_computing_is_as_quick(model, monkeypatch):
    monkeypatch.setattr(host_cache, "_BYTES_A_SECOND", 1)
    bench = Bench(model, **SMALL)
    push_out(bench)
    assert bench.scheduler._cache.host.size == 0


def test_a_crowd_of_conversations_stays_within_the_bound_and_gets_the_right_replies(model):
    roomy, chance = Bench(model), random.Random(1)
    ask(roomy, prompt(1))
    bound = 3 * roomy.context.bytes_of(0)
    bench = Bench(model, **SMALL | {"host_bytes": bound})
    system = prompt("system", 40)
    talks, sizes = [system + prompt(seed, 100) for seed in range(6)], set()
    for _ in range(15):
        chosen = chance.sample(talks, 2)
        jobs = [bench.submit(talk.copy(), 6, ignore_eos=True) for talk in chosen]
        bench.finish()
        for talk, job in zip(chosen, jobs, strict=True):
            assert bench.replies[job] == ask(roomy, talk.copy())[0]
            talk += bench.replies[job] + chance.choices(range(5, 200), k=4)
        sizes.add(bench.scheduler._cache.host.size)
    assert bound / 2 < max(sizes) <= bound
