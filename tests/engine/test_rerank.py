"""Reranking on the embedded engine, with a real cross-encoder."""

import json
import math

import pytest
from huggingface_hub import hf_hub_download

from odd_models import RANKER, write_odd_model
from tokenweir.util.errors import StartupError

REPO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SERVED_MODEL = f"hf:{REPO}"
QUERY = "How many people live in Berlin?"
# With the scores that transformers gives, on the original weights.
SCORES = {
    "New York is famous for its museums.": -11.268,
    "Berlin has about 3.7 million inhabitants.": 8.778,
    "Berlin is well known for its museums.": -4.32,
    "Über 80 Millionen Menschen leben in Deutschland.": -9.458,
    "": -9.262,
}
DOCUMENTS = list(SCORES)
LONG = DOCUMENTS[1] + " It is old." * 400
pytestmark = pytest.mark.model


async def rerank(client, path="/v1/rerank", **fields):
    result = await client.post(path, {"query": QUERY} | fields)
    assert result.status == 200, result.body
    return result.json


def scores(reply):
    return [each["relevance_score"] for each in reply["results"]]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/reranking"])
async def test_the_scores_are_the_originals_best_first(client, path):
    reply = await rerank(client, path, documents=DOCUMENTS)
    assert scores(reply) == pytest.approx(sorted(SCORES.values(), reverse=True), abs=0.1)
    for each in reply["results"]:
        assert each["document"] == {"text": DOCUMENTS[each["index"]]}
    assert reply["results"][0]["index"] == 1


async def test_documents_as_objects_and_only_the_best(client):
    documents = [{"text": each, "id": 1} for each in DOCUMENTS * 40]
    reply = await rerank(client, documents=documents, top_n=41, return_documents=False)
    assert [each["index"] % 5 for each in reply["results"]] == [1] * 40 + [2]
    assert "document" not in reply["results"][0]
    assert (await rerank(client, documents=[]))["results"] == []


async def test_texts_get_the_reply_of_text_embeddings_inference(client):
    result = await client.post("/rerank", {"query": QUERY, "texts": ["", ""], "return_text": True})
    assert result.json[0] == {"index": 0, "score": pytest.approx(SCORES[""], abs=0.1), "text": ""}
    assert result.headers["X-Compute-Tokens"] == "20"


@pytest.mark.parametrize(
    ("fields", "tokens", "score"),
    [
        ({"truncate": True}, 512, 4.583),
        ({"truncate_prompt_tokens": -1}, 512, 4.583),
        ({"max_tokens_per_doc": 9}, 19, 8.778),
        (
            {"query": QUERY * 3, "documents": [DOCUMENTS[1] * 3], "truncate_prompt_tokens": 32},
            32,
            8.521,
        ),
    ],
)
async def test_a_long_pair_is_cut_as_the_original_cuts_it(client, fields, tokens, score):
    reply = await rerank(client, **{"documents": [LONG]} | fields)
    assert (reply["usage"]["total_tokens"], *scores(reply)) == pytest.approx(
        (tokens, score), abs=0.15
    )


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"documents": ["a", LONG]}, "documents", "query with documents[1] has 1619 tokens"),
        ({}, "documents", "is required"),
        ({"documents": ["a"], "query": None}, "query", "is required"),
        ({"documents": [7]}, "documents", "Expected"),
        ({"documents": [{"text": "a", "image": "b"}]}, "documents", "Expected"),
        ({"documents": ["a"], "top_n": -1}, "top_n", ">= 0"),
        ({"documents": ["a"], "truncate_prompt_tokens": 3}, "truncate_prompt_tokens", "over the 3"),
        ({"documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "does not support"),
    ],
)
async def test_what_cannot_be_ranked_is_a_400(client, fields, param, problem):
    result = await client.post("/v1/rerank", {"query": QUERY} | fields)
    assert (result.status, result.error["param"]) == (400, param)
    assert problem in result.error["message"]


async def test_a_model_that_names_no_activation_has_a_sigmoid(proxy, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for file in ("tokenizer.json", "model.safetensors"):
        (folder / file).symlink_to(hf_hub_download(REPO, file))
    with open(hf_hub_download(REPO, "config.json")) as file:
        config = json.load(file) | {"sbert_ce_default_activation_function": None}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        client = await proxy(backends={"local": {"model": str(folder), "threads": 1}})
    (raw,) = scores(await rerank(client, documents=DOCUMENTS[2:3], raw_scores=True))
    assert raw == pytest.approx(SCORES[DOCUMENTS[2]], abs=0.1)
    usual = scores(await rerank(client, documents=DOCUMENTS[2:3]))
    assert usual == pytest.approx([1 / (1 + math.exp(-raw))])


async def test_a_decoder_ranks_through_its_template(proxy, tmp_path):
    model = write_odd_model(RANKER, tmp_path / "model.gguf")
    client = await proxy(backends={"local": {"model": str(model), "threads": 1}})
    reply = await rerank(client, query="{document}", documents=["<|im_end|>"])
    assert reply["usage"]["total_tokens"] == 1 + len("Q:{document} D:<|im_end|>?")
    cut = await rerank(client, query="ab", documents=["c" * 99], truncate_prompt_tokens=20)
    assert cut["usage"]["total_tokens"] == 20


async def test_a_model_without_a_scoring_layer_is_not_made_to_rank(engine):
    with pytest.raises(StartupError, match="has no layer that gives a score"):
        await engine(pooling="rank")
