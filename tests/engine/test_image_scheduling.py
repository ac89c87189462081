"""However images are batched, cached or evicted, the answer is what llama.cpp alone gives."""

import ctypes
import random
from array import array
from typing import NamedTuple

import numpy as np
import pytest
from llama_cpp import mtmd_cpp

from head_model import CYCLE, write_head_model
from odd_models import words
from random_model import write_random_adapter
from scheduler_bench import Bench
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.images.marks import Marks
from tokenweir.engine.images.vision import Vision
from tokenweir.engine.llama.adapters import Adapter, use_adapter
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.llama.model import Model
from tokenweir.engine.scheduling import adapter_turns, host_cache, image_encoder, watchdog
from tokenweir.engine.scheduling.sampling import Sampling
from vision_models import KINDS, noise, part_of, write_projector, write_vision_model

A, B, LENGTH = noise(1), noise(2), 8


class Seeing(NamedTuple):
    model: Model
    vision: Vision
    can_cut: bool

    def bench(self, **layout):
        return Bench(self.model, self.can_cut, projector=self.vision.projector, **layout)

    def submit(self, bench, parts, length=LENGTH, **more):
        marks = Marks()
        text = "".join(p if isinstance(p, str) else marks.add(part_of(p), "") for p in parts)
        tokens, spans = self.vision.tokenize(marks, text, None)
        return bench.submit(tokens, length, images=spans, **more)

    def ask(self, bench, parts, **more):
        """Checks the reply."""
        job = self.submit(bench, parts, **more)
        bench.finish()
        assert bench.replies[job] == self.expected(parts)
        return job

    def expected(self, parts, length=LENGTH, adapter=None):
        """By llama.cpp's own loop over a prompt's chunks, in a context of its own."""
        context = Context(self.model, Layout(2048, 2048, 1, 512, 1))
        use_adapter(context.handle, adapter)
        images = [each for each in parts if not isinstance(each, str)]
        text = "".join(p if isinstance(p, str) else "<__media__>" for p in parts).encode()
        pixels = [np.ctypeslib.as_ctypes(np.array(each).ravel()) for each in images]
        bitmaps = [
            mtmd_cpp.mtmd_bitmap_init(*i.size, p) for i, p in zip(images, pixels, strict=True)
        ]
        handle, chunks = self.vision.projector._handle, mtmd_cpp.mtmd_input_chunks_init()
        prompt = mtmd_cpp.mtmd_input_text(text, len(text), False, True)
        listed, end = (ctypes.c_void_p * len(images))(*bitmaps), ctypes.c_int32()
        assert not mtmd_cpp.mtmd_tokenize(handle, chunks, prompt, listed, len(images))
        place = (0, 0, 512, True, ctypes.byref(end))
        assert not mtmd_cpp.mtmd_helper_eval_chunks(handle, context.handle, chunks, *place)
        context.outputs, reply = [0], []
        for position in range(end.value, end.value + length):
            reply.append(int(context.logits()[0].argmax()))
            context.add(0, position, reply[-1:], outputs=1)
            context.step()
        context.close()
        return reply


@pytest.fixture(scope="module", params=KINDS)
def seeing(request, tmp_path_factory):
    path = write_vision_model(request.param, tmp_path_factory.mktemp("vision"))
    model = Model(path, EngineOptions(str(path), kv_type="f32", threads=1, draft="off"))
    return Seeing(model, Vision(model), request.param != "hybrid")


@pytest.fixture
def encoded(seeing, monkeypatch):
    """What each of the projector's calls gave."""
    results, encode = [], seeing.vision.projector.encode

    def recording(*arguments):
        results.append(encode(*arguments))
        return results[-1]

    monkeypatch.setattr(seeing.vision.projector, "encode", recording)
    return results


def test_the_answer_depends_on_the_image(seeing):
    assert seeing.expected(["see", A, "?"], 30) != seeing.expected(["see", B, "?"], 30)


@pytest.mark.parametrize("step_tokens", [20, 128])
def test_images_among_text_in_pieces_of_any_size(seeing, step_tokens):
    bench = seeing.bench(step_tokens=step_tokens, slots=2, ids=8)
    seeing.ask(bench, [A, B, "and", noise(3, (80, 90)), "which is it?"])
    assert max(bench.steps) <= step_tokens


def test_an_image_is_cached_by_its_content(seeing, encoded):
    bench = seeing.bench()
    first = seeing.ask(bench, ["look at this", A, "what is it?"])
    tiles = len(encoded)
    assert tiles == len(first.images)
    assert seeing.ask(bench, ["look at this", A, "why?"]).cached_tokens >= first.images[-1].end
    # After other text, its tokens are computed again, from the embeddings that were kept.
    assert seeing.ask(bench, ["now this", A, "why?"]).cached_tokens == 0
    assert len(encoded) == tiles
    other = seeing.ask(bench, ["look at this", B, "what is it?"])
    assert other.cached_tokens <= first.images[0].start
    assert len(encoded) == 2 * tiles


def test_another_salt_shares_neither_tokens_nor_embeddings(seeing, encoded):
    bench = seeing.bench()
    jobs = [seeing.ask(bench, ["see", A, "?"], salt=salt) for salt in "ab"]
    assert jobs[1].cached_tokens == 0
    assert len(encoded) == 2 * len(jobs[0].images)


def test_choices_share_one_encoding(seeing, encoded):
    bench, parts = seeing.bench(), ["see", A, "what is it?"]
    jobs = [seeing.submit(bench, parts) for _ in range(3)]
    assert bench.finish() == [seeing.expected(parts)] * 3
    assert len(encoded) == len(jobs[0].images)


def test_an_evicted_image_comes_back_from_host_memory(seeing, monkeypatch):
    monkeypatch.setattr(host_cache, "_BYTES_A_SECOND", 1e18)
    bench = seeing.bench(context=512, capacity=512, slots=2, ids=8, host_bytes=2**26)
    text = "a long enough introduction to be worth saving " * 2
    first = seeing.submit(bench, [text, A, "what?"], 1)
    bench.finish()
    for seed in range(3):
        bench.submit(words(300, seed), 2)
        bench.finish()
    assert seeing.ask(bench, [text, A, "what? why?"]).cached_tokens >= first.images[-1].end


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_in_a_small_cache_with_hang_ups(seeing, seed, monkeypatch):
    monkeypatch.setattr(image_encoder, "_SLICE_SECONDS", 0 if seed else 1)
    chance, expected = random.Random(seed), {}
    bench = seeing.bench(context=512, capacity=512, slots=3, ids=8, step_tokens=17)
    for _ in range(24):
        images = chance.choices([A, B, noise(3, (60, 70))], k=chance.randint(1, 2))
        parts = [chance.choice(["one", "two"]), *images, chance.choice(["what?", "why?"])]
        job = seeing.submit(bench, parts, client=chance.choice("abcd"))
        for _ in range(chance.randrange(12)):
            if bench.unfinished:
                bench.scheduler.turn()
        if chance.random() < 0.3:
            job.abandoned = True
            bench.unfinished.discard(job)
        else:
            expected[job] = parts
    bench.finish()
    for job, parts in expected.items():
        assert bench.replies[job] == seeing.expected(parts)


def test_a_stream_goes_on_while_a_tile_is_encoded_and_a_hang_up_ends_that(
    seeing, encoded, monkeypatch
):
    monkeypatch.setattr(image_encoder, "_SLICE_SECONDS", 0)
    bench, encode, gained = seeing.bench(), seeing.vision.projector.encode, []
    stream = bench.submit(words(5, 0), 4000, ignore_eos=True, client="a")
    job = seeing.submit(bench, ["see", A, "?"], client="b")

    def hanging_up(tile, pause):
        def pausing():
            before = len(bench.replies[stream])
            job.abandoned = len(gained) >= 2
            is_wanted = pause()
            gained.append(len(bench.replies[stream]) - before)
            return is_wanted

        return encode(tile, pausing)

    monkeypatch.setattr(seeing.vision.projector, "encode", hanging_up)
    while not encoded:
        bench.scheduler.turn()
    # The stream gets as long as the projector took, which on a busy machine is several steps.
    assert (encoded, [count > 0 for count in gained]) == ([None], [True] * 3)


def test_clients_take_turns_at_the_projector(seeing):
    bench = seeing.bench()
    many = seeing.submit(bench, [*map(noise, range(10, 20)), "?"], 1, client="a")
    one = seeing.submit(bench, [A, "?"], 1, client="b")
    while not bench.replies[one]:
        bench.scheduler.turn()
    assert not bench.replies[many]


@pytest.mark.parametrize("window", [-1, 64])
def test_penalties_count_only_the_text(seeing, window):
    bench = seeing.bench()
    sampling = Sampling(temperature=0, repetition_penalty=1000, penalty_window=window)
    job = seeing.submit(bench, [A, "?"], sampling=sampling)
    bench.finish()
    assert len(set(bench.replies[job])) == LENGTH


def test_drafts_after_an_image_change_nothing(seeing):
    parts = ["see", A, "?"]
    expected = seeing.expected(parts, 40)
    predicted = [*expected[:15], 300, *expected[16:]]
    bench = seeing.bench(drafts=True)
    job = seeing.submit(bench, parts, 40, prediction=array("i", predicted))
    bench.finish()
    assert bench.replies[job] == expected
    assert bench.scheduler.figures()["accepted_draft_tokens"]


def test_an_image_is_computed_with_its_own_requests_adapter(seeing, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_turns, "_TURN_SECONDS", 0)
    path = write_random_adapter(seeing.model.path, tmp_path / "adapter.gguf")
    adapters, parts = [Adapter("tuned", path, 1, seeing.model), None], ["see", A, "?"]
    bench = seeing.bench()
    for adapter in adapters:
        seeing.submit(bench, parts, 30, adapter=adapter, salt=adapter)
    tuned, plain = bench.finish()
    assert [tuned, plain] == [seeing.expected(parts, 30, each) for each in adapters]
    assert tuned != plain


def test_a_long_encoding_is_not_taken_for_a_hang(seeing, monkeypatch):
    monkeypatch.setattr(image_encoder, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_STEP_TICKS", 2)
    bench, encode, stuck = seeing.bench(), seeing.vision.projector.encode, []

    def ticking(tile, pause):
        def pausing():
            bench.scheduler.watchdog.tick()
            stuck.append(bench.scheduler.watchdog.is_stuck)
            return pause()

        return encode(tile, pausing)

    monkeypatch.setattr(seeing.vision.projector, "encode", ticking)
    seeing.submit(bench, [A, "?"])
    bench.finish()
    assert len(stuck) > 4
    assert not any(stuck)


def test_a_models_own_head_drafts_after_an_image(tmp_path):
    """As Qwen 3.5 is: hybrid, with M-RoPE and a head."""
    write_projector("qwen2vl_merger", tmp_path / "mmproj.gguf")
    path = write_head_model(tmp_path / "model.gguf")
    model = Model(path, EngineOptions(str(path), kv_type="f32", threads=1))
    vision, marks = Vision(model), Marks()
    tokens, spans = vision.tokenize(marks, f"see{marks.add(part_of(A), '')}", None)
    bench = Bench(model, False, drafts=True, draft_model=model, projector=vision.projector)
    bench.submit([*tokens, CYCLE[0]], 30, images=spans)
    assert bench.finish() == [CYCLE[1:31]]
    assert bench.speculation.accepted["head"] > 15
