"""Speculative decoding: replies stay as they were, and take fewer steps."""

import collections
import dataclasses
import random
from array import array

import numpy as np
import pytest

from head_model import CYCLE, write_head_model
from odd_models import words, write_odd_model
from scheduler_bench import Bench, FixedCosts
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.drafting.draft_model import CELLS_A_SLOT
from tokenweir.engine.drafting.lookup import Lookup
from tokenweir.engine.drafting.step_costs import StepCosts
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import Memory, measure_memory, plan
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.util.errors import StartupError

KINDS = {"attention": True, "sliding": True, "hybrid": False, "recurrent": False}
OPTIONS = EngineOptions("", kv_type="f32", threads=1)
WILD = Sampling(temperature=1.5, top_k=0, top_p=1, min_p=0, seed=3)
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "usual": Sampling(seed=1),
    "wild": WILD,
    "penalised": dataclasses.replace(WILD, repetition_penalty=1.5, frequency_penalty=1),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: Model(write_odd_model(kind, folder / kind), OPTIONS) for kind in KINDS}


def reply(bench, prompt, length=80, sampling=None, **more):
    job = bench.submit(prompt, length, sampling, **{"ignore_eos": True} | more)
    bench.finish()
    return bench.replies[job]


def edited(tokens, seed=0):
    """With a token changed, dropped or added every so often."""
    chance, result = random.Random(seed), list(tokens)
    for at in range(len(tokens) - 12, 5, -25):
        result[at : at + chance.randrange(3)] = words(chance.randrange(1, 3), at)
    return array("i", result)


def totals(bench):
    return bench.speculation.drafted.total(), bench.speculation.accepted.total()


# The sliding model's activation function rounds to 16 bits, which is enough to tip a draw.
@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, how) for kind in KINDS for how in SAMPLINGS if kind != "sliding" or how == "greedy"],
)
def test_the_same_random_numbers_give_the_same_reply(models, kind, how):
    sampling = SAMPLINGS[how]
    plain = reply(Bench(models[kind], KINDS[kind]), words(30, 0), 80, sampling)
    bench = Bench(models[kind], KINDS[kind], drafts=True)
    assert reply(bench, words(30, 0), 80, sampling, prediction=edited(plain)) == plain
    drafted, accepted = totals(bench)
    assert drafted > accepted > 20
    assert len(bench.steps) < 60


def test_a_drafted_token_is_no_likelier_than_without_the_draft(model):
    sampling = Sampling(temperature=1, top_k=3, top_p=1, min_p=0)
    likeliest = array("i", reply(Bench(model), words(5, 0), 3))
    counts = []
    for drafts in (False, True):
        bench = Bench(model, drafts=drafts, slots=1)
        for _ in range(3000):
            more = {"ignore_eos": True, "prediction": likeliest, "salt": object()}
            bench.submit(words(5, 0), 3, sampling, **more)
        counts.append(collections.Counter(tuple(each) for each in bench.finish()))
    assert totals(bench)[0] > 400
    plain, drafted = counts
    chi_squared = sum((plain[k] - drafted[k]) ** 2 / n for k, n in (plain + drafted).items())
    assert chi_squared < 80  # With 26 degrees of freedom, passed by chance once in five million.


@pytest.mark.parametrize("alternatives", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_and_logprobs_are_as_without_drafts(models, kind, alternatives):
    guide = Grammars(models[kind].vocabulary).compile('start: (/[a-f]{3}/ ", and ")~9', "grammar")
    fields = {"guide": guide, "alternatives": alternatives}
    plain, bench = Bench(models[kind], KINDS[kind]), Bench(models[kind], KINDS[kind], drafts=True)
    expected = reply(plain, words(9, 0), 200, WILD, **fields)
    assert reply(bench, words(9, 0), 200, WILD, prediction=edited(expected), **fields) == expected
    assert totals(bench)[0] > totals(bench)[1] > 10
    assert len(bench.scores) == (len(expected) if alternatives else 0)
    for ours, theirs in zip(bench.scores, plain.scores, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-3)
        assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]


@pytest.mark.parametrize("shortlisting", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_many_drafting_streams_in_a_tight_cache(models, kind, shortlisting):
    layout = {"capacity": 256, "context": 256, "slots": 3, "ids": 6}
    if shortlisting:
        layout |= {"shortlists": True, "ids": 12}
    prompts = [words(40, 0) + words(n * 5 + 1, n) for n in range(6)]
    plain = [reply(Bench(models[kind], KINDS[kind]), prompt, 70) for prompt in prompts]
    bench = Bench(models[kind], KINDS[kind], drafts=True, **layout)
    for n, (prompt, expected) in enumerate(zip(prompts, plain, strict=True)):
        # Half a prediction, so that each stream goes on without drafts.
        bench.submit(prompt, 70, ignore_eos=True, prediction=edited(expected[: 35 + n], n))
    assert bench.finish() == plain
    assert totals(bench)[1] > 50
    bench.scheduler._cache.forget_idle()
    assert bench.scheduler.figures()["cache_tokens"] == 0
    # What the drafts left in the cache must be right too.
    following = prompts[0] + plain[0] + words(3, 9)
    assert reply(bench, following, 9) == reply(Bench(models[kind], KINDS[kind]), following, 9)


def test_a_draft_stops_at_max_tokens(model):
    plain = reply(Bench(model), words(9, 0), 40)
    for length in (1, 2, 3, 17):
        bench = Bench(model, drafts=True)
        assert reply(bench, words(9, 0), length, prediction=array("i", plain)) == plain[:length]
        assert sum(bench.steps) == 9 + length - 1


@pytest.mark.parametrize(
    ("first", "second", "is_drafted"),
    [
        ({"client": "a"}, {"client": "a"}, True),
        ({"client": "a"}, {"client": "b"}, False),
        ({"salt": "a"}, {"salt": "b"}, False),
        ({"salt": (unshared := object())}, {"salt": unshared}, False),
        ({}, {"sampling": Sampling(temperature=0, seed=1)}, False),
    ],
)
def test_only_its_owner_drafts_from_an_earlier_reply(model, first, second, is_drafted):
    bench = Bench(model, drafts=True)
    assert reply(bench, words(9, 0), 40, **first) == reply(bench, words(9, 0), 40, **second)
    assert (bench.speculation.drafted["earlier_reply"] > 0) == is_drafted


def test_a_seeded_request_takes_the_same_steps_whatever_was_learnt(model):
    prediction, taken = edited(reply(Bench(model), words(9, 0), 80, WILD)), []
    for seconds in (lambda size: 1, lambda size: size**2):
        bench = Bench(model, drafts=True, costs=FixedCosts(seconds))
        reply(bench, words(9, 0), 80, WILD, prediction=prediction)
        taken.append(bench.steps)
    assert taken[0] == taken[1]
    assert len(taken[0]) < 60


def test_nothing_is_drafted_where_it_cannot_pay(model):
    prediction = array("i", reply(Bench(model), words(9, 0)))
    bench = Bench(model, drafts=True, costs=FixedCosts(lambda size: size))
    reply(bench, words(9, 0), prediction=prediction)
    assert totals(bench) == (0, 0)


def test_drafts_give_way_when_the_batch_is_full(model):
    drafted = []
    for streams in (1, 8):
        # Up to eight tokens are as cheap as one.
        bench = Bench(model, drafts=True, costs=FixedCosts(lambda size: max(size, 8)))
        for n in range(streams):
            prediction = array("i", reply(Bench(model), words(9, n), 30))
            bench.submit(words(9, n), 30, ignore_eos=True, prediction=prediction)
        bench.finish()
        drafted.append(totals(bench)[0])
    assert drafted[0] > 20
    assert drafted[1] == 0


def test_streams_take_turns_where_that_is_quicker(model):
    bench = Bench(model, costs=FixedCosts(lambda size: 1 if size == 1 else 2 * size))
    jobs = [bench.submit(words(9, n), 20, ignore_eos=True) for n in range(2)]
    for _ in range(21):
        bench.scheduler.turn()
    assert bench.steps[1:] == [1] * 20
    assert [len(bench.replies[job]) for job in jobs] == [11, 11]


def test_a_copy_resumes_after_an_edit_at_the_right_place():
    """The word after the edit occurs all over the text, so its length alone would not tell."""
    text = [token for n in range(40) for token in (1000 + n, 7)]
    tokens = array("i", text)
    lookup = Lookup(tokens, len(text), [], lambda _: b"word")
    for token in [*text[:20], 555, 7]:
        tokens.append(token)
        if lookup.follow():
            lookup.search()
    assert lookup.draft(4, 0.1, ends=()).tokens == text[22:26]
    assert lookup.draft(4, 0.1, ends=[text[24]]).tokens == text[22:24]


@pytest.mark.parametrize(("line_breaks", "drafted"), [({1050}, 10), ({1020, 1050}, 16)])
def test_a_copy_may_end_at_its_first_line_break_but_not_at_each(line_breaks, drafted):
    tokens = array("i", text := range(1000, 1080))
    lookup = Lookup(tokens, len(text), [], lambda token: b"\n" if token in line_breaks else b"a")
    for token in text[:40]:
        tokens.append(token)
        if lookup.follow():
            lookup.search()
    assert lookup.draft(16, 0.5, ends=()).tokens == list(text[40 : 40 + drafted])


def test_costs_are_learnt_in_spite_of_noise_and_follow_the_machine():
    def seconds(size, by_rows):
        return 1 if size == 1 else 0.6 + 0.4 * size if by_rows else 2 + 0.2 * size

    costs, chance = StepCosts(64, False, seconds_for_one=9), random.Random(0)
    for pace in (1, 3):
        for _ in range(2000):
            size = chance.choice([1, 1, 1, 2, 3, 12, 32])
            by_rows = bool(costs.estimate(2, 100).by_rows[size])
            hiccup = chance.choice([1] * 19 + [5])
            costs.note(2, 100, size, by_rows, seconds(size, by_rows) * pace * hiccup)
        learnt = costs.estimate(2, 100)
        assert learnt.by_rows[[2, 3, 12, 32]].tolist() == [True, True, False, False]
        assert learnt.seconds[[1, 2, 32]] == pytest.approx(np.array([1, 1.4, 8.4]) * pace, rel=0.25)


def test_both_kinds_of_kernel_give_the_same_logits(model):
    context, logits = Bench(model).context, []
    for by_rows in (False, True):
        context.add(0, 0, words(4, 0), outputs=4)
        context.start_step(False, by_rows)
        context.finish_step()
        logits.append(context.logits().copy())
        context.cut(0, 0)
    assert logits[0] == pytest.approx(logits[1], abs=1e-3)
    assert (logits[0] != logits[1]).any()  # They do sum in another order.


@pytest.fixture
def twin(attention_gguf):
    """A draft model that is always right."""
    return Model(attention_gguf, OPTIONS)


def test_a_draft_model_drafts_for_several_streams_and_past_its_window(model, twin, monkeypatch):
    prompts = [words(300, 0), words(5, 1)]
    plain = [reply(Bench(model), prompt, 60, Sampling(temperature=0)) for prompt in prompts]
    for window, least in ((1024, 80), (32, 1)):
        monkeypatch.setattr("tokenweir.engine.drafting.draft_model._WINDOW", window)
        bench = Bench(model, drafts=True, draft_model=twin)
        for prompt in prompts:
            bench.submit(prompt, 60, ignore_eos=True)
        assert bench.finish() == plain
        assert bench.speculation.accepted["model"] >= least


def test_a_draft_model_is_left_alone_when_it_is_slow_or_wrong(models, twin):
    slow = Bench(
        models["attention"], drafts=True, draft_model=twin, costs=FixedCosts(lambda n: 1e-9)
    )
    reply(slow, words(9, 0))
    assert slow.speculation.drafted["model"] == 0
    costs = FixedCosts(lambda size: 0.7 + 0.3 * size)
    wrong = Bench(models["attention"], drafts=True, draft_model=models["sliding"], costs=costs)
    reply(wrong, words(9, 0), 400, dataclasses.replace(WILD, seed=-1))
    assert 0 < wrong.speculation.drafted["model"] < 150


@pytest.mark.parametrize("has_head", [False, True])
def test_a_draft_that_was_never_checked_is_made_again(tmp_path, model, twin, has_head):
    """As when a full cache sends another sequence back, in place of the step."""
    if has_head:
        model = twin = Model(write_head_model(tmp_path / "a.gguf"), OPTIONS)
    plain = reply(Bench(model, not has_head), CYCLE[:3], 30)
    bench = Bench(model, not has_head, drafts=True, draft_model=twin)
    job = bench.submit(CYCLE[:3], 30, ignore_eos=True)
    bench.scheduler.turn()
    (sequence,) = bench.scheduler._running
    first, second = (bench.speculation.plan([(sequence, 1)]).drafts[sequence] for _ in "ab")
    assert first.tokens == second.tokens == plain[1 : 1 + len(first.tokens)]
    bench.finish()
    assert bench.replies[job] == plain


def test_a_drafters_memory_is_measured_and_left_free(tmp_path, model, twin):
    a_layer = 2 * 64 * 4  # A key and a value, of 64 floats each.
    head = Model(write_head_model(tmp_path / "a.gguf"), OPTIONS)
    for target, drafter, layers in ((model, twin, 2), (head, head, 1)):
        found = measure_memory(target, drafter, 10).drafting_bytes
        assert found == pytest.approx(10 * layers * a_layer, rel=0.1)
    # A 32B model that leaves 3 GiB of a GPU free, and a 0.6B one to draft for it.
    memory, free = Memory(262_144, 0, True, drafting_bytes=114_688 * CELLS_A_SLOT), 3 * 2**30
    layout = plan(OPTIONS, 32_768, memory, free, on_gpu=True)
    taken = layout.capacity * memory.bytes_a_token + layout.slots * memory.drafting_bytes
    assert free / 3 < taken <= free / 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_warm_up_for_a_gpu_leaves_the_cache_empty(models, kind, monkeypatch):
    bench = Bench(models[kind], KINDS[kind], shortlists=True)
    with monkeypatch.context() as patched:
        patched.setattr(models[kind], "gpus", ["pretended"])
        bench.context.warm_up()
    assert set(bench.steps) > {1, 2, 8, 64}
    assert {bench.context.bytes_of(each) for each in (0, 31)} == {bench.context.bytes_of(20)}


def test_a_recurrent_draft_model_is_refused(models):
    with pytest.raises(StartupError, match="recurrent or hybrid"):
        Bench(models["attention"], drafts=True, draft_model=models["hybrid"])


@pytest.mark.parametrize("is_head_right", [True, False])
def test_a_models_own_head_drafts(tmp_path, is_head_right):
    model = Model(write_head_model(tmp_path / "a.gguf", is_head_right=is_head_right), OPTIONS)
    assert model.has_head
    bench = Bench(model, False, drafts=True, draft_model=model)
    starts = (0, 7, 30)
    for n, start in enumerate(starts):
        prompt = [*random.Random(n).choices(range(400, 500), k=200 * n), CYCLE[start]]
        bench.submit(prompt, 30, ignore_eos=True, client=str(n))
    assert bench.finish() == [CYCLE[start + 1 : start + 31] for start in starts]
    drafted, accepted = bench.speculation.drafted["head"], bench.speculation.accepted["head"]
    assert drafted > 20
    assert accepted == (drafted if is_head_right else 0)


def test_a_head_that_was_left_out_or_turned_off_is_not_used(tmp_path):
    assert not Model(write_head_model(tmp_path / "a.gguf", with_head=False), OPTIONS).has_head
    off = dataclasses.replace(OPTIONS, draft="off")
    assert not Model(write_head_model(tmp_path / "b.gguf"), off).has_head
