"""What the scheduler does for a GPU's sake, tried on the CPU."""

import dataclasses
import random
from array import array

import numpy as np
import pytest

from odd_models import ARCHITECTURES, words, write_odd_model
from scheduler_bench import Bench, FixedCosts
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.drafting.step_costs import StepCosts
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.shortlist import SHORTLIST
from tokenweir.engine.scheduling.sampling import Sampling

HOT = Sampling(temperature=3, top_k=100, top_p=1, min_p=0, seed=1)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_shortlist_has_its_own_rows_best_tokens_or_is_not_given(tmp_path, kind):
    model = Model(write_odd_model(kind, tmp_path / "a.gguf"), EngineOptions("", threads=1))
    context, chance = Bench(model, shortlists=True).context, random.Random(0)
    held, given = [0] * 6, 0
    for _ in range(100):
        for sequence in chance.sample(range(6), chance.randint(1, 4)):
            count = chance.choice([1, 1, 1, 3])
            tokens = words(count, chance.random())
            context.add(sequence, held[sequence], tokens, chance.choice([0, 1, count]))
            held[sequence] += count
        context.step()
        if context.shortlists is not None:
            given += 1
            listed = np.take_along_axis(context.logits(), context.shortlists, axis=1)
            assert (np.sort(listed) == np.sort(context.logits())[:, -SHORTLIST:]).all()
    # llama.cpp computes a recurrent model's step in parts, unless its sequences line up.
    assert given > (80 if kind in ("attention", "sliding") else 20)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0, "presence_penalty": 2},
        {"frequency_penalty": 50},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.1},
        {"logit_bias": dict.fromkeys(range(259, 512, 2), -100)},
        {"logit_bias": dict.fromkeys(range(259, 512, 2), 100)},
    ],
)
@pytest.mark.parametrize("grammar", [None, "start: /[ a-z]*/", "start: /( aa[a-c][a-z])*/"])
def test_a_shortlist_changes_no_reply_whatever_moves_the_logits(model, changes, grammar):
    guide = grammar and Grammars(model.vocabulary).compile(grammar, "grammar")
    sampling = dataclasses.replace(HOT, **changes)

    def reply(prediction=None, **layout):
        bench = Bench(model, drafts=True, **layout)
        bench.submit(words(200, 0), 60, sampling, guide=guide, min_tokens=60, prediction=prediction)
        return bench.finish()[0]

    whole = reply()
    assert reply(shortlists=True) == whole
    assert reply(array("i", whole), shortlists=True) == whole


def test_tokens_are_sent_by_the_time_that_the_next_step_starts(model, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(model, "gpus", ["pretended"])
        bench = Bench(model, slots=2)
    start_step, heard = bench.context.start_step, []

    def listening(*arguments):
        heard.append([len(reply) for reply in bench.replies.values()])
        return start_step(*arguments)

    bench.context.start_step = listening
    for n, length in enumerate([2, 4, 1]):
        bench.submit(words(9, n), length, ignore_eos=True)
    for _ in range(4):
        bench.scheduler.turn()
    assert heard == [[0, 0, 0], [1, 1, 0], [2, 2, 0], [2, 3, 1]]
    assert not bench.unfinished


def test_a_doubtful_draft_is_not_worth_a_change_of_size(model):
    bench = Bench(model)
    bench.submit(words(9, 0), 80, ignore_eos=True)
    (plain,) = bench.finish()
    doubtful = [token if at % 3 else 300 for at, token in enumerate(plain)]

    def steps(prediction, change):
        bench = Bench(model, drafts=True, costs=FixedCosts(lambda size: 1, change))
        bench.submit(words(9, 0), 80, ignore_eos=True, prediction=array("i", prediction))
        assert bench.finish() == [plain]
        return bench.steps[1:]

    assert steps(doubtful, change=0).count(1) < 40 < 70 < steps(doubtful, change=0.6).count(1)
    assert len(steps(plain, change=0.6)) < 10


@pytest.mark.parametrize(("change", "size"), [(0, 6), (0.2, 8)])
def test_streams_take_turns_only_if_that_pays_for_the_changes(model, change, size):
    bench = Bench(model, costs=FixedCosts(lambda size: 1 if size <= 6 else 1.5, change))
    for n in range(8):
        bench.submit(words(9, n), 20, ignore_eos=True)
    bench.finish()
    assert set(bench.steps[1:10]) == {size}


def test_the_slow_steps_after_a_change_do_not_count_against_their_size():
    costs = StepCosts(64, True, seconds_for_one=4, change=1.5)
    for _ in range(5):
        for size, seconds in ((1, 4), (8, 5)):
            for repeats, extra in enumerate([1.5, 3, 0]):
                costs.note(1, 100, size, False, seconds + extra, repeats)
    assert costs.estimate(1, 100).seconds[[1, 8]] == pytest.approx([4, 5])
