"""Whatever base URL works for chat works for the other endpoints."""

import pytest

from harness import REQUEST


@pytest.mark.parametrize(
    ("dialect", "path", "sent"),
    [
        ("vllm", "/completions", "/v1/completions"),
        ("vllm", "/embeddings", "/v1/embeddings"),
        ("vllm", "/responses", "/v1/responses"),
        ("vllm", "/v1/v1/messages", "/v1/messages"),
        ("vllm", "/tokenize", "/tokenize"),
        ("llamacpp", "/completions", "/completions"),
    ],
)
async def test_a_clients_path_reaches_the_servers(proxy, upstream, dialect, path, sent):
    backend = {"url": f"{upstream.url}/v1", "dialect": dialect, "apis": ["responses", "messages"]}
    client = await proxy(backend=backend, plugins=[])
    await client.post(path, REQUEST)
    assert upstream.last.path == sent


@pytest.mark.parametrize("base", ["", "/v1", "/v1/v1"])
async def test_a_model_is_found_under_any_base(proxy, upstream, base):
    client = await proxy(backend={"url": upstream.url, "models": ["org/other"]})
    assert (await client.get(f"{base}/models/org/other")).json["id"] == "org/other"
