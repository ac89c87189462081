"""Embeddings from the embedded engine."""

import asyncio

import numpy as np
import openai
import pytest

from harness import EMBEDDING_MODEL

SERVED_MODEL = EMBEDDING_MODEL
SENTENCES = ["A cat sat on the mat.", "The kitten is lying on a rug.", "Interest rates rose again."]


async def embed(client, inputs, **fields):
    result = await client.post("/v1/embeddings", {"input": inputs, **fields})
    assert result.status == 200, result.body
    return np.array([row["embedding"] for row in result.json["data"]])


@pytest.mark.model
async def test_the_official_client_gets_unit_vectors_that_follow_meaning(server, client):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        reply = await sdk.embeddings.create(model="m", input=SENTENCES)  # As base64.
    cat, kitten, rates = vectors = np.array([row.embedding for row in reply.data])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1] * 3)
    assert cat @ kitten > 0.4 > 0.15 > cat @ rates
    assert np.allclose(await embed(client, SENTENCES), vectors, atol=1e-7)
    assert reply.usage.prompt_tokens == 9 + 10 + 7


@pytest.mark.model
async def test_an_embedding_does_not_depend_on_what_shares_its_step(client):
    inputs = [f"{SENTENCES[n % 3]} Number {n}. " * (1 + n % 7 * (n % 5)) for n in range(90)]
    together = await asyncio.gather(*(embed(client, inputs[n : n + 30]) for n in (0, 30, 60)))
    alone = np.concatenate([await embed(client, each) for each in inputs])
    similarities = np.concatenate(together) @ alone.T
    assert similarities.diagonal().min() > 0.999
    assert list(similarities.argmax(axis=1)) == list(range(90))


@pytest.mark.model
async def test_token_arrays_and_fewer_dimensions(client):
    (whole,) = await embed(client, "Héllo")
    assert np.allclose(await embed(client, [[101, 7592, 102]]), whole)
    (cut,) = await embed(client, "hello", dimensions=64)
    assert np.allclose(cut, whole[:64] / np.linalg.norm(whole[:64]), atol=1e-6)


@pytest.mark.model
@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": ["a", "word " * 600]}, "input", "is 512 tokens, but input[1] has 602"),
        ({"input": [10**6]}, "input", "no token id"),
        ({"input": "a", "dimensions": 385}, "dimensions", "at most 384"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "int8"),
        ({"messages": []}, "messages", "on embeddings"),
    ],
)
async def test_what_cannot_be_embedded_is_a_400(client, fields, param, problem):
    result = await client.post("/v1/embeddings", fields)
    assert (result.status, result.error["param"]) == (400, param)
    assert problem in result.error["message"]
    assert "makes embeddings" in (await client.chat()).error["message"]


async def test_a_decoder_embeds_with_pooling_and_keeps_nothing_between_inputs(engine):
    client = await engine(pooling="last", context=512)
    inputs = ["one text", "another text", "a" * 512]
    first, again = [await embed(client, inputs) for _ in "ab"]
    assert (first @ again.T).diagonal().min() > 0.999
    assert first[0] @ (await embed(client, inputs[0]))[0] > 0.99 > first[0] @ first[1]


@pytest.mark.model
@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": True}, "cat " * 510),
        ({"truncate": "END"}, "cat " * 510),
        ({"truncate": "START"}, "dog " * 510),
        ({"truncate_prompt_tokens": -1}, "cat " * 510),
        ({"truncate_prompt_tokens": 5}, "cat " * 3),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, "dog " * 3),
    ],
    ids=lambda each: str(each)[:60],
)
async def test_a_long_input_is_cut_when_the_request_asks(client, fields, kept):
    text = "cat " * 50_000 + "dog " * 600
    tokens = (await client.post("/tokenize", {"prompt": "cat " * 600 + "dog " * 600})).json[
        "tokens"
    ]
    expected = await embed(client, kept)
    assert np.allclose(await embed(client, text, **fields), expected)
    assert np.allclose(await embed(client, tokens, **fields), expected)


@pytest.mark.model
async def test_embeddings_need_no_v1_and_llama_cpps_clients_get_their_shape(client):
    (vector,) = await embed(client, "a", truncate=False)
    bare = await client.post("/embeddings", {"input": "a"})
    assert np.allclose(bare.json["data"][0]["embedding"], vector)
    (native,) = (await client.post("/embedding", {"content": "a"})).json
    assert np.allclose(native["embedding"], [vector])
