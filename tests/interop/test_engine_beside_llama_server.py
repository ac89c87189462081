"""The embedded engine gives llama-server's answers, on the same GGUF."""

import asyncio

import numpy as np
import pytest

from harness import CHAT, EMBEDDING_MODEL, client_for
from near_ties import GREEDY, OPENINGS, Q8_ROUNDING, tokens_in_agreement
from servers import find_llama_server, started
from tokenweir.engine.weights.download import gguf_for

pytestmark = pytest.mark.model
CALLS = [("/v1/completions", {"prompt": each} | GREEDY) for each in OPENINGS] + [
    (CHAT, {"messages": [{"role": "user", "content": each}], "logprobs": True, "top_logprobs": 20})
    for each in OPENINGS
]


async def test_greedy_replies_part_only_at_near_ties(proxy, stack, small_gguf):
    server = stack.enter_context(started(find_llama_server(), "-m", small_gguf, "-np", 1))
    direct = await stack.enter_async_context(client_for(server.url))
    client = await proxy([], backends={"local": {"model": str(small_gguf)}})
    usual = {"temperature": 0, "max_tokens": 24}
    expected = [(await direct.post(path, body | usual)).json for path, body in CALLS]
    replies = await asyncio.gather(*(client.post(path, body | usual) for path, body in CALLS))
    agreed = 0
    for ours, theirs in zip(replies, expected, strict=True):
        assert ours.json["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
        agreed += tokens_in_agreement(ours.json["choices"][0], theirs["choices"][0], Q8_ROUNDING)
    assert agreed >= 0.5 * sum(each["usage"]["completion_tokens"] for each in expected)


async def test_embeddings_are_the_same(proxy, stack):
    model = gguf_for(EMBEDDING_MODEL)
    server = stack.enter_context(started(find_llama_server(), "-m", model, "--embeddings"))
    direct = await stack.enter_async_context(client_for(server.url))
    client = await proxy(backends={"local": {"model": str(model)}})
    replies = [
        (await each.post("/v1/embeddings", {"input": OPENINGS})).json for each in (client, direct)
    ]
    ours, theirs = (np.array([row["embedding"] for row in reply["data"]]) for reply in replies)
    assert (ours * theirs).sum(axis=1).min() > 0.999
    assert replies[0]["usage"] == replies[1]["usage"]
