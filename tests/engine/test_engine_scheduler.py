"""The scheduler step by step, with no server around it."""

import random

import pytest
from llama_cpp import llama_cpp

from odd_models import words
from scheduler_bench import Bench
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.engine.scheduling.sampling import Sampling


def test_the_choices_of_a_request_compute_its_prompt_once(model):
    bench = Bench(model)
    for seed in range(20):
        bench.submit(words(300, 0), 5, Sampling(seed=seed))
    assert len({tuple(reply) for reply in bench.finish()}) > 10
    assert sum(bench.steps) == 299 + 20 * 5


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt(model):
    bench = Bench(model)
    stream = bench.submit(words(5, 0), 500)
    bench.scheduler.turn()
    long = bench.submit(words(2000, 1), 1)
    while long in bench.unfinished:
        bench.scheduler.turn()
    assert len(bench.replies[stream]) == len(bench.steps) > 2000 / 128


def test_a_short_prompt_does_not_wait_for_a_long_one(model):
    bench = Bench(model)
    long, short = bench.submit(words(3000, 0), 1), bench.submit(words(100, 1), 3)
    while short in bench.unfinished:
        bench.scheduler.turn()
    assert long in bench.unfinished


def test_forced_tokens_take_no_steps_of_their_own(model):
    bench = Bench(model)
    grammar = 'start: "a long way in " /[ab]/ " and a long way on " /[ab]/ " to the end"'
    bench.submit(words(5, 0), 100, guide=Grammars(model.vocabulary).compile(grammar, "grammar"))
    (reply,) = bench.finish()
    assert b"".join(map(model.vocabulary.piece, reply)).endswith(b" to the end")
    assert len(bench.steps) == 2


def test_a_seeded_repeat_ends_its_prompt_with_the_same_step_as_the_first(model):
    bench = Bench(model)
    guide = Grammars(model.vocabulary).compile('start: "a long way in " /[ab]/', "grammar")
    last_steps = []
    for _ in "ab":
        bench.submit(words(20, 0), 100, Sampling(seed=1), guide=guide.copy())
        bench.finish()
        last_steps.append(bench.steps[-1])
    assert last_steps == [1, 1]


def test_the_count_of_cells_in_use_is_llama_cpps_own(model):
    bench, chance = Bench(model, context=300, capacity=512, shortlists=True), random.Random(0)
    for number in range(80):
        prompt = words(chance.randrange(120), chance.randrange(3)) + words(number % 50 + 1, number)
        bench.submit(prompt, chance.randrange(1, 120), alternatives=chance.choice([None, 0]))
    # The saved state is nearly all keys and values: two layers of 64 floats each.
    a_cell, fullest = 2 * 2 * 64 * 4, 0
    while bench.unfinished:
        bench.scheduler.turn()
        used = bench.scheduler._cache.used
        size = llama_cpp.llama_state_get_size(bench.context.handle)
        assert used * a_cell <= size <= used * a_cell * 1.1 + 300
        fullest = max(fullest, used)
        if bench.unfinished and chance.random() < 0.01:
            job = min(bench.unfinished, key=list(bench.replies).index)
            job.abandoned = True
            bench.unfinished.remove(job)
    assert fullest == 512


def test_the_devices_shortlist_gives_the_tokens_that_the_whole_vocabulary_does(model):
    def replies(**layout):
        bench = Bench(model, **layout)
        for number, top_k in enumerate([1, 2, 40, 100, 0, 300] * 3):
            sampling = Sampling(temperature=1.5, top_k=top_k, top_p=1, min_p=0, seed=number)
            bench.submit(words(20, number), 12, sampling, ignore_eos=number % 2)
        return bench.finish()

    pairs = list(zip(replies(shortlists=True), replies(), strict=True))
    assert all(shortlisted == whole for shortlisted, whole in pairs)
    assert len({tuple(whole) for _, whole in pairs}) == len(pairs)


def test_a_request_for_no_tokens_gets_none_from_the_devices_shortlist(model):
    bench = Bench(model, shortlists=True)
    bench.submit(words(5, 0), 0)
    assert bench.finish() == [[]]


def test_a_prompt_that_is_sent_back_while_being_scored_gets_each_score_once(model):
    def scores(crowded):
        bench = Bench(model, context=256, capacity=256, step_tokens=16, slots=2, ids=4)
        if crowded:
            bench.submit(words(2, 0), 250)
        job = bench.submit(words(220, 1), 0, alternatives=0, scores_prompt=True)
        if crowded:
            bench.scheduler.turn()
            bench.scheduler._send_back_newest()
        bench.finish()
        return [score.logprob for score in job.prompt_scores]

    assert scores(crowded=True) == pytest.approx(scores(crowded=False), abs=0.02)
