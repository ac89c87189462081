"""llama.cpp's further samplers, and the ways in which a reply can be told to stop."""

import numpy as np
import pytest
from llama_cpp import llama_cpp as cpp

from odd_models import words
from tokenweir.engine.endpoints.line_limits import LineLimits
from tokenweir.engine.endpoints.sampler_order import sampler_order
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.scheduling.penalties import make_dry
from tokenweir.engine.scheduling.sampling import Sampler, Sampling
from tokenweir.engine.scheduling.sampling_settings import USUAL_ORDER

SEED, PROMPT = 5, words(4, 0) * 3
A_OR_B = {"logit_bias": {"66": 50, "67": 25}, "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def context(model):
    context = Context(model, Layout(context=256, capacity=256, slots=1, step_tokens=64, ids=1))
    context.add(0, 0, PROMPT, outputs=1)
    context.step()
    return context


def their_stage(name, vocabulary):
    kind, *arguments = {
        "top_k": ("top_k", 5),
        "typical_p": ("typical", 0.5, 1),
        "top_n_sigma": ("top_n_sigma", 0.7),
        "xtc": ("xtc", 0.5, 0.05, 1, SEED),
        "temperature": ("temp", 0.8),
        "dynatemp": ("temp_ext", 0.8, 0.6, 1),
        "penalties": ("penalties", vocabulary.size, 256, 1.5, 0, 0),
        "dry": ("dry", vocabulary.handle, 0.8, 1.75, 1, 64, None, 0),
        "mirostat_1": ("mirostat", vocabulary.size, SEED, 5, 0.1, 100),
        "mirostat_2": ("mirostat_v2", SEED, 5, 0.1),
        "adaptive_p": ("adaptive_p", 0.2, 0.9, SEED),
        "draw": ("dist", SEED),
    }[name]
    return getattr(cpp, f"llama_sampler_init_{kind}")(*arguments)


@pytest.mark.parametrize(
    ("settings", "chain"),
    [
        ({"typical_p": 0.5}, "top_k typical_p temperature draw"),
        ({"top_n_sigma": 0.7, "top_k": 0}, "top_n_sigma temperature draw"),
        ({"top_n_sigma": 0.7, "order": ("top_k", "top_n_sigma")}, "top_k top_n_sigma draw"),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.05}, "top_k xtc temperature draw"),
        ({"dynatemp_range": 0.6}, "top_k dynatemp draw"),
        ({"mirostat": 1}, "temperature mirostat_1"),
        ({"mirostat": 2}, "temperature mirostat_2"),
        ({"adaptive_target": 0.2}, "top_k temperature adaptive_p"),
        ({}, "dry top_k temperature draw"),
        ({"order": ("top_k", "dry")}, "top_k dry draw"),
        ({"order": ("top_k", "penalties"), "repetition_penalty": 1.5}, "top_k penalties draw"),
    ],
    ids=str,
)
def test_each_draws_what_llama_cpps_own_chain_does(context, settings, chain):
    vocabulary = context.model.vocabulary
    dry = make_dry(vocabulary, 0.8, 1.75, 1, 64, ()) if "dry" in chain else None
    usual = {"top_k": 5, "top_p": 1, "min_p": 0, "seed": SEED, "dry": dry}
    ours = Sampler(context, Sampling(**usual | settings), PROMPT)
    theirs = cpp.llama_sampler_chain_init(cpp.llama_sampler_chain_default_params())
    for name in chain.split():
        cpp.llama_sampler_chain_add(theirs, their_stage(name, vocabulary))
    for token in PROMPT:
        cpp.llama_sampler_accept(theirs, token)
    logits, drawn = context.logits()[0], set()
    original = logits.copy()
    for _ in range(100):
        expected = cpp.llama_sampler_sample(theirs, context.handle, -1)
        assert ours.sample(logits, 0, True, None) == expected
        if ours.penalties:
            ours.penalties.count([expected])
        logits[:] = original
        drawn.add(expected)
    assert len(drawn) > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"order": ("infill",)},
        {"adaptive_target": 0.01, "top_k": 0, "top_p": 1, "min_p": 0},
        {"typical_p": 0.2},
        {"mirostat": 1},
        {"top_n_sigma": 9, "temperature": 99},
        {"temperature": 0, "dynatemp_range": 5},
    ],
    ids=str,
)
def test_none_draws_what_is_banned_or_breaks_a_grammar(context, settings):
    allowed = np.isin(np.arange(512), [1, *range(300, 340)])
    sampler = Sampler(context, Sampling(seed=SEED, logit_bias={300: -1e30}, **settings), PROMPT)
    drawn = {sampler.sample(context.logits()[0].copy(), 0, False, allowed) for _ in range(50)}
    assert drawn <= set(range(301, 340))


@pytest.mark.parametrize(
    ("body", "order"),
    [
        ({"samplers": ["top_k", "top_p", "infill"]}, "penalties top_k top_p infill"),
        ({"samplers": "tmx"}, "penalties temperature min_p xtc"),
        ({"samplers": "min-p;tfs;penalties;temp"}, "min_p penalties temperature"),
        (
            {"sampler_order": [6, 5, 0, 1, 3, 4, 2]},
            "penalties dry top_n_sigma temperature adaptive_p top_k typical_p top_p min_p xtc",
        ),
        ({"samplers": []}, " ".join(USUAL_ORDER)),
    ],
)
def test_the_order_as_each_server_lists_it(body, order):
    assert sampler_order(body) == tuple(order.split())


async def complete(client, **fields):
    result = await client.post("/v1/completions", {"prompt": "c"} | A_OR_B | fields)
    assert result.status == 200, result.body
    return result.json["choices"][0]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"dry_multiplier": 100}, "aaabaa"),
        ({"dry_multiplier": 100, "dry_allowed_length": 3, "dry_penalty_last_n": -1}, "aaaaba"),
        ({"dry_multiplier": 100, "dry_sequence_breakers": '"a", "\\n"'}, "aaaaaa"),
        ({"dry_multiplier": 100, "samplers": ["temperature"]}, "aaaaaa"),
        ({"xtc_probability": 1, "xtc_threshold": 0, "top_k": 2, "top_p": 1, "min_p": 0}, "bbbbbb"),
        ({"repetition_penalty": 1000, "samplers": ["temperature"], "max_tokens": 2}, "ab"),
        ({"mirostat_mode": 2, "temperature": 1}, "aaaaaa"),
    ],
    ids=str,
)
async def test_a_request_reaches_them(client, fields, text):
    assert (await complete(client, **fields))["text"] == text


@pytest.mark.parametrize(
    ("fields", "text", "stop"),
    [
        ({"stop_token_ids": [66]}, "", 66),
        ({"stop_token_ids": [66], "min_tokens": 2, "stop": "aab"}, "aa", 66),
        ({"stop_token_ids": [66], "guided_regex": "ba{2,}"}, "baa", 66),
        ({"stop": "aaa", "include_stop_str_in_output": True}, "aaa", "aaa"),
    ],
    ids=str,
)
async def test_what_stopped_a_reply_is_named(client, fields, text, stop):
    choice = await complete(client, **fields)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", stop)


async def test_the_matched_stop_string_reaches_every_api(client):
    fields = {"guided_regex": "ab(cd)?", "min_tokens": 3, "stop": ["x", "cd"]}
    assert (await client.stream(**fields)).events[-1]["choices"][0]["stop_reason"] == "cd"
    message = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 9}
    reply = (await client.post("/v1/messages", message | {"stop_sequences": [" "]})).json
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " ")
    native = await client.post("/completion", {"prompt": "c", "stop": ["aa"]} | A_OR_B)
    assert (native.json["stop_type"], native.json["stopping_word"]) == ("word", "aa")


async def test_the_fingerprint_follows_the_settings_that_bear_on_an_answer(client, engine):
    usual = (await client.chat(max_tokens=1)).json["system_fingerprint"]
    assert {each["system_fingerprint"] for each in (await client.stream(max_tokens=2)).events} == {
        usual
    }
    other = await engine(kv_type="f32")
    assert (await other.chat(max_tokens=1)).json["system_fingerprint"] != usual


@pytest.mark.parametrize("size", [1, 2, 3, 99])
def test_a_reply_ends_at_the_first_line_that_is_indented_less(size):
    text, limits, sent = "a\n    b\n\t   c\n  d\n    e", LineLimits(4, 0), ""
    for at in range(0, len(text), size):
        sent += "" if limits.is_reached else limits.take(text[at : at + size])
    assert sent == "a\n    b\n\t   c\n  "


def test_time_runs_out_only_at_a_line_break():
    limits = LineLimits(0, 1e-9)
    assert (limits.take("a"), limits.take("b"), limits.is_reached) == ("a", "b", False)
    assert (limits.take("c\n"), limits.is_reached) == ("c\n", True)
