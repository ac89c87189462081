"""The parts of the engine that can be checked exactly, without a server."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_cpp import llama_cpp

from tokenweir.engine.model import Model
from tokenweir.engine.options import EngineOptions
from tokenweir.engine.sampling import Sampler, Sampling
from tokenweir.engine.scheduler import Job, Scheduler
from tokenweir.engine.text import TextStream


def run_through(pieces, stops):
    stream, sent = TextStream(stops), []
    for piece in pieces:
        sent.append(stream.push(piece))
        if stream.stopped:
            break
    return [*sent, stream.finish()]


def test_the_start_of_a_stop_string_is_held_until_it_is_settled():
    assert run_through([b"ok ", b"HA", b"LT"], ["HALT"]) == ["ok ", "", "", ""]
    assert run_through([b"ok ", b"HA"], ["HALT"]) == ["ok ", "", "HA"]
    assert run_through([b"ok H", b"AT"], ["HALT"]) == ["ok ", "HAT", ""]


@given(st.text("abé🌱", max_size=12), st.text("abé🌱", min_size=1, max_size=3), st.integers(1, 5))
def test_text_ends_before_the_first_stop_wherever_the_tokens_split(text, stop, size):
    data = text.encode()
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert "".join(run_through(pieces, [stop])) == text.partition(stop)[0]


@pytest.mark.model
@pytest.mark.parametrize("top_k", [1, 2, 40, 256])
def test_sampling_from_a_shortlist_equals_sampling_from_every_token(small_gguf, top_k):
    model = Model(small_gguf, EngineOptions("", context=256))
    row = model.add(0, 0, model.vocabulary.tokenize("My favourite word is"), wants_logits=True)
    model.decode()
    sampling = Sampling(temperature=2, top_k=top_k, top_p=1, min_p=0, seed=5)
    ours, theirs = Sampler(model, sampling, []), Sampler(model, sampling, [])
    drawn = [ours.sample(row, may_end=True) for _ in range(200)]
    assert drawn == [
        llama_cpp.llama_sampler_sample(theirs._chain, model.context, row) for _ in drawn
    ]
    assert len(set(drawn)) >= min(top_k, 20)


@pytest.mark.model
async def test_a_request_that_is_sent_back_for_room_carries_on_where_it_was(small_gguf):
    model = Model(small_gguf, EngineOptions("", context=128))
    scheduler = Scheduler(model)
    starts = random.Random(0).sample(range(100, 900), 4)
    jobs = [
        Job(model.vocabulary.tokenize(f"{n}, {n + 1}, {n + 2},"), Sampling(temperature=0), 100, 100)
        for n in starts
    ]
    assert sum(len(job.prompt) + job.max_tokens for job in jobs) > 1.5 * model.capacity
    for job in jobs:
        scheduler.submit(job)
    async with asyncio.timeout(200):
        for start, job in zip(starts, jobs, strict=True):
            pieces = [model.vocabulary.piece(await job.tokens.get()) for _ in range(100)]
            assert b"".join(pieces).decode() == "".join(f" {start + n}," for n in range(3, 23))
