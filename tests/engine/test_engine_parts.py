"""The parts of the engine that can be checked exactly, without a server."""

import ctypes
import itertools
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_cpp import llama_cpp

from chat_kit import vocabulary
from odd_models import write_odd_model
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.endpoints.choice import echo_scores
from tokenweir.engine.endpoints.detokenizer import TextStream
from tokenweir.engine.grammar import lark
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import Memory, measure_memory, plan
from tokenweir.engine.scheduling.job import Job
from tokenweir.engine.scheduling.sampling import Sampler, Sampling

GIB = 2**30
LLAMA_8B = Memory(bytes_a_token=131_072, bytes_a_sequence=0, can_cut=True)


def run_through(pieces, stops, judge=None):
    stream, sent = TextStream(stops, judge), []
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


@given(st.text("ab,", max_size=14), st.text("ab,", min_size=1, max_size=3), st.integers(1, 4))
def test_a_stop_string_counts_only_where_the_text_could_end(text, stop, size):
    shown = []

    def has_two_commas(more):
        shown.append(more)
        return "".join(shown).count(",") == 2

    pieces = [text[at : at + size].encode() for at in range(0, len(text), size)]
    starts = [found.start() for found in re.finditer(f"(?={stop})", text)]
    end = next((at for at in starts if text[:at].count(",") == 2), None)
    assert "".join(run_through(pieces, [stop], has_two_commas)) == text[:end]


@pytest.fixture(scope="module")
def grammars():
    return Grammars(vocabulary("llama-spm"))


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= word "a"\nword ::= [ab]+', "[ab]+a"),
        ('root ::= [ab]* "ab" # start: no', "[ab]*ab"),
        ('start ::= "a"\nroot ::= start .', r"a[\s\S]"),
        ('root ::= A a 1-a 1_a\nA ::= "a"\na ::= "b"\n1-a ::= "&"\n1_a ::= "-"?', "ab&-?"),
        (r"root ::= [a&&b] [\-\x61-\u0062] [^a-] [&-]?", "[ab&][ab-][^a-][&-]?"),
        ('root ::= "a\n"\n  | "b"{2}{ 1, } "a"{0} | ("-" | )"&"+?', "a\n|(bb)+|-?&*"),
        ('root ::= "a" root end | ""\nend ::= "b"', "|ab|aabb"),
        ('root ::= word "b" | "&" root\nword ::= [ab]+', "&*[ab]+b"),
        ('root ::= "a" "b&" | "ab" "-" | "&" root', "&*ab[&-]"),
        ('root ::= gap gap "\\n" | "&" root\ngap ::= [^&b]{0,1} "-"?', "&*([^&b]?-?){2}\n"),
    ],
)
def test_gbnf_allows_just_the_texts_that_it_describes(grammars, gbnf, pattern):
    assert lark.is_gbnf(gbnf)
    guide = grammars.compile(lark.from_gbnf(gbnf), "grammar")
    for size in range(5):
        for text in map("".join, itertools.product("ab&-\n", repeat=size)):
            assert guide.copy().could_end_after(text) == bool(re.fullmatch(pattern, text)), text


def test_recursion_changes_nothing_about_what_the_other_rules_allow(grammars):
    chance = random.Random(0)
    texts = ["".join(each) for size in range(6) for each in itertools.product("ab", repeat=size)]

    def expression(*names):
        atoms = ['"a"', '"b"', '"ab"', '"aba"', "[ab]", '("a" | "bb")', *names * 3]
        times = ["", "", "", "*", "+", "?", "{2}", "{0,2}"]
        sizes = chance.choices([1, 2, 3], k=chance.randint(1, 2))
        runs = [[chance.choice(atoms) + chance.choice(times) for _ in range(n)] for n in sizes]
        return " | ".join(map(" ".join, runs))

    for _ in range(150):
        root, others = f"root ::= {expression('x', 'y')}", f'x ::= {expression()}\ny ::= "ba" x?'
        plain, recursive = (
            grammars.compile(lark.from_gbnf(f"{root}{more}\n{others}"), "grammar")
            for more in ("", ' | "(" root ")"')
        )
        for text in texts:
            allowed = plain.copy().could_end_after(text)
            assert recursive.copy().could_end_after(text) == allowed, (root, others, text)


def test_rules_that_cannot_run_into_each_other_stay_whole_for_speed():
    gbnf = 'root ::= text | "[" ws root ("," ws root)* "]" ws\nws ::= " "*\n'
    written = lark.from_gbnf(gbnf + r'text ::= "\"" [^"]* "\"" ws')
    assert sorted(line[0] for line in written.splitlines()) == ["R", "R", "r", "s"]


def test_a_constraint_allows_no_token_that_adds_nothing_to_the_text(grammars):
    allowed = grammars.compile("start: /.+/", "grammar").allowed().nonzero()[0].tolist()
    assert len(allowed) > 30_000
    assert all(map(vocabulary("llama-spm").piece, allowed))


def test_echoed_offsets_leave_out_what_the_tokenizer_adds():
    words, text = vocabulary("llama-spm"), "Hello world</s>Hello again"
    tokens = words.tokenize(text)
    job = Job(tokens, Sampling(), 0, print, prompt_scores=[None] * (len(tokens) - 1))
    assert [each.offset for each in echo_scores(words, job, text)] == [0, 0, 5, 11, 15, 20]


@pytest.fixture(scope="module")
def context(small_gguf):
    model = Model(small_gguf, EngineOptions(""))
    context = Context(model, Layout(context=64, capacity=64, slots=1, step_tokens=64, ids=1))
    context.add(0, 0, model.vocabulary.tokenize("My favourite word is"), outputs=1)
    context.step()
    return context


@pytest.mark.model
@pytest.mark.parametrize("top_k", [1, 2, 40, 256])
def test_sampling_from_a_shortlist_equals_sampling_from_every_token(context, top_k):
    sampling = Sampling(temperature=2, top_k=top_k, top_p=1, min_p=0, seed=5)
    ours, theirs = Sampler(context, sampling, []), Sampler(context, sampling, [])
    drawn = [ours.sample(context.logits()[0], 0, True, None) for _ in range(200)]
    assert drawn == [
        llama_cpp.llama_sampler_sample(theirs._chain, context.handle, -1) for _ in drawn
    ]
    assert len(set(drawn)) >= min(top_k, 20)


@pytest.mark.model
def test_penalties_are_llama_cpps(context):
    logits, history = context.logits()[0].copy(), [5, 9, 5, 260, 476, 5, 476]
    sampling = Sampling(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=-0.7)
    tokens = (llama_cpp.llama_token_data * len(logits))(*((*each, 0) for each in enumerate(logits)))
    theirs = llama_cpp.llama_sampler_init_penalties(len(logits), 64, 1.3, 0.4, -0.7)
    for token in history:
        llama_cpp.llama_sampler_accept(theirs, token)
    candidates = llama_cpp.llama_token_data_array(tokens, len(tokens), -1, False)
    llama_cpp.llama_sampler_apply(theirs, ctypes.byref(candidates))
    ours = Sampler(context, sampling, []).penalties
    ours.count(history)
    ours.apply(logits)
    assert np.allclose(logits, [each.logit for each in tokens], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "kv_type", "a_token", "can_cut"),
    [
        ("attention", "f16", 512, True),
        ("attention", "q8_0", 272, True),
        ("hybrid", "f16", 512, False),
        ("recurrent", "f16", 0, False),
    ],
)
def test_a_models_memory_is_measured(tmp_path, kind, kv_type, a_token, can_cut):
    model = Model(
        write_odd_model(kind, tmp_path / "model.gguf"), EngineOptions("", kv_type=kv_type)
    )
    memory = measure_memory(model)
    assert (memory.bytes_a_token, memory.can_cut) == (pytest.approx(a_token, abs=20), can_cut)


@pytest.mark.parametrize(
    ("options", "memory", "free", "on_gpu", "expected"),
    [
        ({}, LLAMA_8B, 70 * GIB, True, (131_072, 131_072, 32)),
        ({}, LLAMA_8B, 6 * GIB, True, (23_808, 23_808, 32)),
        ({}, LLAMA_8B, 60 * GIB, False, (32_768, 32_768, 8)),
        ({}, LLAMA_8B, 0, False, (1024, 1024, 8)),
        ({"context": 4096}, LLAMA_8B, 60 * GIB, False, (4096, 16_384, 8)),
        ({"context": 50_000}, LLAMA_8B, GIB, False, (50_000, 50_000, 8)),
        ({"cache_tokens": 3000, "slots": 2}, LLAMA_8B, 60 * GIB, False, (3000, 3000, 2)),
        ({}, Memory(32_768, GIB // 8, False), 8 * GIB, True, (58_112, 58_112, 8)),
    ],
)
def test_sizes_follow_the_model_and_the_memory(options, memory, free, on_gpu, expected):
    layout = plan(EngineOptions("", **options), 131_072, memory, free, on_gpu)
    assert (layout.context, layout.capacity, layout.slots) == expected
