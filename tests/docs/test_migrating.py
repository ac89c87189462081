"""The configs in docs/migrating.md, served as they are written but for their addresses."""

import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from harness import CHAT, REQUEST, client_for, completion
from servers import free_port
from tokenweir.config.load import load_config
from tokenweir.server.server import running

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/migrating.md").read_text()
LITELLM, LLAMA_SWAP = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def served(stack, tmp_path):
    async def start(config, addresses):
        for written, real in addresses.items():
            assert written in config
            config = config.replace(written, real)
        keys = yaml.safe_load(config) | {"listen": {"port": 0}, "access_log": "off"}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
        server = await stack.enter_async_context(running(load_config(path)))
        return await stack.enter_async_context(client_for(server.url))

    return start


async def listed(client):
    return [each["id"] for each in (await client.get("/v1/models")).json["data"]]


async def test_litellms_clients_keep_their_names_keys_and_paths(served, new_upstream, monkeypatch):
    for name in ("OPENAI_API_KEY", "MASTER_KEY", "TEAM_A_KEY"):
        monkeypatch.setenv(name, f"sk-{name}")
    *gpus, hosted = servers = [await new_upstream() for _ in range(3)]
    for each in servers:
        each.lists("gpt-4.1-mini" if each is hosted else "Qwen/Qwen3-32B")
        each.replies(completion(usage={"prompt_tokens": 10**6, "completion_tokens": 10**6}))
    written = ("http://gpu-1:8000", "http://gpu-2:8000", "https://api.openai.com")
    client = await served(LITELLM, {a: b.url for a, b in zip(written, servers, strict=True)})
    assert (await client.chat(model="chat")).status == 401
    as_master = {"Authorization": "Bearer sk-MASTER_KEY"}
    assert (await client.get("/v1/models", headers=as_master)).status == 200

    client.session.headers["Authorization"] = "Bearer sk-TEAM_A_KEY"
    assert await listed(client) == ["chat", "hosted"]
    for path in (CHAT, "/chat/completions") * 2:
        assert (await client.post(path, REQUEST | {"model": "chat"})).status == 200
    for each in gpus:
        assert each.last.json["model"] == "Qwen/Qwen3-32B"
        assert "Authorization" not in each.last.headers
        await each.stop()
    assert [(await client.chat(model=name)).status for name in ("hosted", "chat")] == [200, 200]
    sent = [(e.path, e.json["model"], e.headers["Authorization"]) for e in hosted.requests]
    assert sent == [(CHAT, "gpt-4.1-mini", "Bearer sk-OPENAI_API_KEY")] * 2
    (budget,) = (await client.get("/usage")).json["budgets"]
    assert (budget["used"], budget["limit"]) == (pytest.approx(5 * 0.4 + 2), 200)


async def test_llama_swaps_models_take_turns(served, tmp_path, monkeypatch):
    # It is called as `llama-server -m FILE --port PORT`.
    toy = f'"{sys.executable}" -S "{TESTS}/support/toy_server.py" "$4" "$2"'
    program = tmp_path / "llama-server"
    program.write_text(f'#!/bin/sh\nSUFFIX=" $CUDA_VISIBLE_DEVICES" exec {toy}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    client = await served(LLAMA_SWAP, {"9001": str(free_port())})
    assert await listed(client) == ["coder", "writer"]
    for model, gpu in (("coder", 0), ("writer", 1), ("coder", 0)):
        reply = (await client.chat(model=model)).json
        assert reply["choices"][0]["message"]["content"] == f"/models/{model}.gguf {gpu}"
