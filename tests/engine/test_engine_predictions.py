"""Drafts as a user meets them: `prediction`, the `draft` setting, and the metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import CHAT, SMALL_MODEL
from head_model import CYCLE, write_head_model
from near_ties import GREEDY, Q8_ROUNDING, tokens_in_agreement
from tokenweir.engine.endpoints.prediction import count_accepted
from tokenweir.util.errors import StartupError

SERVED_MODEL = SMALL_MODEL
TEXT = "The ferry leaves at noon, unless the tide is low, and then it waits by the old mill."
STORY = {"messages": [{"role": "user", "content": "Describe a harbour."}], "max_tokens": 40}
STORY |= {"temperature": 0}


async def series(client, name):
    """Each sample's value, by its `source` label."""
    text = (await client.get("/metrics")).body.decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    name = f"tokenweir_engine_{name}"
    return {each.labels.get("source"): each.value for each in samples if each.name == name}


def predicted(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


async def test_a_prediction_is_drafted_from_and_counted(client):
    plain = (await client.post(CHAT, STORY)).json
    assert "completion_tokens_details" not in plain["usage"]
    parts = [{"type": "text", "text": plain["choices"][0]["message"]["content"]}]
    body = STORY | {"seed": 1, "prediction": {"type": "content", "content": parts}}
    streamed = await client.post(
        CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    accepted, rejected = predicted(streamed.events[-1]["usage"])
    assert accepted + rejected == pytest.approx(plain["usage"]["completion_tokens"], abs=2)
    assert accepted >= (await series(client, "accepted_draft_tokens_total"))["prediction"] > 0


async def test_a_wrong_prediction_is_rejected_and_a_malformed_one_refused(client):
    wrong = {"type": "content", "content": "zq xv 17 kj 99 wq"}
    usage = (await client.post(CHAT, STORY | {"prediction": wrong})).json["usage"]
    assert predicted(usage)[0] == 0 < predicted(usage)[1]
    refused = await client.post(CHAT, STORY | {"prediction": {"content": 5}})
    assert (refused.status, refused.error["param"]) == (400, "prediction.content")


async def test_a_real_models_copy_is_drafted_and_keeps_its_logprobs_and_stop(client, proxy):
    body = GREEDY | {"prompt": f"{TEXT}\n{TEXT}\n{TEXT}\nThe", "max_tokens": 60, "seed": 1}
    body |= {"logprobs": 5, "stop": " old mill"}
    before = (await series(client, "accepted_draft_tokens_total")).get("request", 0)
    first, again = [(await client.post("/v1/completions", body)).json for _ in range(2)]
    assert (await series(client, "accepted_draft_tokens_total"))["request"] >= before + 20
    assert first["choices"] == again["choices"]
    assert "The" + first["choices"][0]["text"] == TEXT.removesuffix(" old mill.")

    plain = await proxy([], backends={"local": {"model": SMALL_MODEL, "draft": False}})
    expected = (await plain.post("/v1/completions", body)).json
    assert await series(plain, "draft_tokens_total") == {}
    assert first["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
    assert tokens_in_agreement(first["choices"][0], expected["choices"][0], Q8_ROUNDING) > 15


async def test_the_metrics_show_the_cache_and_the_threads(client):
    await client.post(CHAT, STORY | {"max_tokens": 3})
    used, capacity = [await series(client, f"cache{n}_tokens") for n in ("", "_capacity")]
    assert 0 < used[None] < capacity[None]
    assert (await series(client, "threads"))[None] >= 1
    assert await series(client, "running_sequences") == {None: 0}


async def test_metrics_do_not_load_a_model(proxy, attention_gguf):
    client = await proxy([], backends={"local": {"model": str(attention_gguf), "preload": False}})
    assert await series(client, "threads") == {}


@pytest.mark.parametrize("names_a_model", [False, True])
async def test_a_head_or_a_named_model_is_loaded(proxy, tmp_path, attention_gguf, names_a_model):
    options = {"model": str(write_head_model(tmp_path / "a.gguf"))}
    options |= {"draft": str(attention_gguf)} if names_a_model else {}
    client = await proxy([], backends={"local": options})
    body = {"prompt": CYCLE[:1], "max_tokens": 100, "temperature": 0}
    one, other = [
        (await client.post("/v1/completions", body | more)).json["choices"][0]["text"]
        for more in ({}, {"seed": 1})
    ]
    assert one == other
    assert len(set(one.split())) == len(CYCLE)


async def test_a_draft_model_of_another_family_stops_start_up(proxy, attention_gguf):
    with pytest.raises(StartupError, match="has another vocabulary"):
        await proxy([], backends={"local": {"model": str(attention_gguf), "draft": SMALL_MODEL}})


@pytest.mark.parametrize(
    ("prediction", "reply", "accepted"),
    [
        ("abcdefgh", "abcdefgh", 8),
        ("abcdefgh", "abcXefgh", 7),
        ("abcdefgh", "hgfedcba", 0),
        ("abcabcabc", "abcxxxxxx", 3),
        ("ab", "abc", 2),
        ("", "abc", 0),
    ],
)
def test_predicted_tokens_count_once_and_only_in_runs(prediction, reply, accepted):
    assert count_accepted(prediction.encode(), reply.encode()) == accepted
