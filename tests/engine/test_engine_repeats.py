"""A seeded request on an idle engine repeats to the last bit, whatever else is in the cache."""

import random

import pytest

from odd_models import words, write_odd_model
from scheduler_bench import Bench
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.model import Model
from tokenweir.engine.scheduling import host_cache, prefix_cache
from tokenweir.engine.scheduling.sampling import Sampling


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_a_long_seeded_request_repeats_between_others(tmp_path, monkeypatch, kind, is_cached):
    monkeypatch.setattr(host_cache, "_BYTES_A_SECOND", 1e18)
    # With two threads, llama.cpp splits a long sum over the cache in two.
    model = Model(write_odd_model(kind, tmp_path / "model.gguf"), EngineOptions("", threads=2))
    layout = {"context": 1024, "capacity": 2048, "slots": 2, "ids": 8, "host_bytes": 2**26}
    bench, chance = Bench(model, kind == "attention", drafts=True, **layout), random.Random(0)
    prompt, sampling, logprobs = words(650, 0), Sampling(seed=1), []
    for _ in range(5):
        for _ in range(3):
            start = prompt[: chance.choice([0, 0, 200])]
            bench.submit(start + words(chance.randrange(1, 400), chance.random()), 5)
        bench.finish()
        bench.scores.clear()
        salt = None if is_cached else object()
        bench.submit(prompt, 80, sampling, alternatives=0, ignore_eos=True, salt=salt)
        bench.finish()
        logprobs.append([score.logprob for score in bench.scores])
    assert [each == logprobs[0] for each in logprobs] == [True] * 5


def test_no_copy_is_made_where_memory_is_short(model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "free_memory", lambda: 1000)
    bench = Bench(model)
    monkeypatch.setattr(bench.context, "save", lambda *_: pytest.fail("it was copied"))
    jobs = []
    for _ in range(2):
        jobs.append(bench.submit(words(50, 0), 5, Sampling(seed=1), ignore_eos=True))
        bench.finish()
    assert (jobs[1].cached_tokens, len(bench.replies[jobs[1]])) == (49, 5)
