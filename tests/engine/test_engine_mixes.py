"""Random mixes of every feature in a tight engine. Each reply must be what it is alone."""

import random
from array import array

import numpy as np
import pytest

from head_model import write_head_model
from odd_models import words, write_odd_model
from random_model import write_random_adapter
from scheduler_bench import Bench, FixedCosts
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.drafting.step_costs import StepCosts
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.engine.images.marks import Marks
from tokenweir.engine.images.vision import Vision
from tokenweir.engine.llama.adapters import Adapter
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import measure_memory
from tokenweir.engine.scheduling import adapter_turns, host_cache, image_encoder
from tokenweir.engine.scheduling.penalties import make_dry
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.engine.scheduling.sequence import Sequence
from vision_models import KINDS, noise, part_of, write_projector, write_vision_model

CONTEXT = 384
# Some activation functions round to 16 bits, which can tip a choice that is as close as this.
NEAR_TIE = 0.01


class Kit:
    """A model, and all that a request to it can have."""

    def __init__(self, kind, folder):
        if kind == "head":
            write_projector("qwen2vl_merger", folder / "mmproj.gguf")
            path = write_head_model(folder / "model.gguf")
        elif kind == "recurrent":
            path = write_odd_model(kind, folder / "model.gguf")
        else:
            path = write_vision_model(kind, folder)
        options = EngineOptions(str(path), kv_type="f32", threads=1)
        self.model = model = Model(path, options)
        self.vision, self.can_cut = Vision(model), measure_memory(model).can_cut
        self.adapters = [None, None]
        if kind not in ("head", "recurrent"):
            self.adapters.append(Adapter("a", write_random_adapter(path, folder / "a"), 1, model))
        small = write_odd_model("attention", folder / "small")
        self.drafter = model if kind == "head" else Model(small, options)
        self.guide = Grammars(model.vocabulary).compile('start: (/[a-f]{3}/ ", and ")~6', "grammar")

    def bench(self, **more):
        return Bench(self.model, self.can_cut, projector=self.vision.projector, **more)

    def request(self, chance):
        """The arguments of `Bench.submit`."""
        prompt, images = words(chance.choice([0, 20, 70]), chance.randrange(2)), ()
        if self.vision.projector and chance.random() < 0.3:
            marks = Marks()
            mark = marks.add(part_of(noise(chance.randrange(2), (24, 16))), "")
            prompt, images = self.vision.tokenize(marks, f"see{mark}?", None)
        prompt = prompt + words(chance.choice([1, 2, 30]), chance.randrange(4))
        adapter, scores = chance.choice(self.adapters), chance.random() < 0.2
        dry = make_dry(self.model.vocabulary, 2.0, 1.75, 1, 64, ())
        extras = [{}, {}, {"repetition_penalty": 1.3}, {"dry": dry}, {"seed": 1}]
        samplings = [Sampling(temperature=0, **each) for each in extras]
        return {
            "prompt": prompt,
            "max_tokens": min(chance.choice([0, 1, 9, 40, 90, 90]), CONTEXT - len(prompt)),
            "sampling": chance.choice(samplings),
            "ignore_eos": True,
            "images": images,
            "guide": self.guide if chance.random() < 0.2 else None,
            "alternatives": 2 if scores else None,
            "scores_prompt": scores and not images and chance.random() < 0.5,
            "adapter": adapter,
            "salt": chance.choice([adapter, adapter, object()]),
            "client": chance.choice("abc"),
        }


@pytest.fixture(scope="module", params=[*KINDS, "recurrent", "head"])
def kit(request, tmp_path_factory):
    return Kit(request.param, tmp_path_factory.mktemp("mix"))


@pytest.fixture
def first_ties(monkeypatch):
    """For each job that met a near-tie, how long its reply was at the first."""
    places, sample = {}, Sequence.sample

    def watching(sequence, logits, row):
        place = len(sequence.tokens) - len(sequence.job.prompt)
        progress = sample(sequence, logits, row)
        second, best = np.sort(logits)[-2:]  # With the penalties and the grammar applied.
        if 0 < best - second < NEAR_TIE:
            places.setdefault(sequence.job, place)
        return progress

    monkeypatch.setattr(Sequence, "sample", watching)
    return places


@pytest.mark.parametrize("seed", range(5))
def test_a_reply_in_a_crowd_is_what_it_is_alone(kit, seed, first_ties, monkeypatch):
    monkeypatch.setattr(adapter_turns, "_TURN_SECONDS", 0.002)
    monkeypatch.setattr(image_encoder, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(host_cache, "_BYTES_A_SECOND", 1e18)
    chance = random.Random(seed)
    slots = chance.choice([1, 2, 3, 5])
    alone, expected = kit.bench(), {}
    crowd = kit.bench(
        drafts=True,
        draft_model=kit.drafter if seed % 4 else None,
        # By its real costs, so tiny a model would never ask a draft model.
        costs=FixedCosts(lambda size: 1 + size / 32) if seed % 2 else StepCosts(64, False, 1e-4),
        context=CONTEXT,
        capacity=CONTEXT,
        slots=slots,
        ids=4 * slots if kit.can_cut else max(4, 2 * slots),
        shortlists=chance.choice([False, True]),
        step_tokens=chance.choice([64, 128]),
        host_bytes=2**22,
    )
    for _ in range(14):
        request = kit.request(chance)
        job = alone.submit(**request | {"salt": object()})
        alone.finish()
        reply, tie = alone.replies[job], first_ties.get(job)
        hint = array("i", [each if chance.random() < 0.9 else 300 for each in reply])
        for _ in range(chance.choice([1, 1, 2])):
            job = crowd.submit(**request, prediction=chance.choice([None, hint]))
            expected[job] = reply, tie
        for _ in range(chance.randrange(8)):
            if crowd.unfinished:
                crowd.scheduler.turn()
        if chance.random() < 0.15 and job in crowd.unfinished:
            job.abandoned = True
            crowd.unfinished.remove(job)
            del expected[job]
    crowd.finish()
    for job, (reply, tie) in expected.items():
        assert crowd.replies[job][:tie] == reply[:tie]
        assert len(crowd.replies[job]) <= job.max_tokens
        assert len(job.prompt_scores) == (len(job.prompt) - 1) * job.scores_prompt
    alone.context.close()
    crowd.context.close()
