"""The proxy in front of Dynamo's real frontend, with a worker that has no model."""

import asyncio
import os
import re
import subprocess
from pathlib import Path

import pytest

from comparing import ASKING, frames, timeless
from harness import CHAT, REQUEST, client_for
from servers import started

LOOPBACK = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
STREAM = {"stream": True}
CALLS = [
    (CHAT, REQUEST),
    (CHAT, REQUEST | STREAM),
    (CHAT, REQUEST | STREAM | {"stream_options": {"include_usage": True}}),
    (CHAT, REQUEST | {"unknown_field": 1}),
    (CHAT, REQUEST | {"model": "absent"}),
    ("/v1/completions", {"model": "m", "prompt": "a"} | STREAM),
    ("/v1/responses", {"model": "m", "input": "a"}),
    ("/v1/responses", {"model": "m", "input": "a"} | STREAM),
]


@pytest.fixture(scope="module")
def last_request(tmp_path_factory):
    """The file in which the worker leaves what it was last sent."""
    return tmp_path_factory.mktemp("worker") / "request.json"


@pytest.fixture(scope="module")
def server(tool, request, tmp_path_factory, last_request):
    python = tool("dynamo/bin/python")
    environment = os.environ | {f"DYN_{name}_HOST": "127.0.0.1" for name in LOOPBACK}
    environment |= {"DYN_FILE_KV": str(tmp_path_factory.mktemp("dynamo")), "HF_HUB_OFFLINE": "1"}
    frontend = "-m dynamo.frontend --http-host 127.0.0.1 --discovery-backend file"
    frontend += " --request-plane tcp --event-plane zmq"
    script = Path(__file__).with_name("dynamo_worker.py")
    folder = request.getfixturevalue("model_folder")
    with subprocess.Popen([python, script, folder, last_request], env=environment) as worker:
        try:
            options = {"ready_path": "/v1/models/m", "port_flag": "--http-port", "env": environment}
            with started(python, *frontend.split(), patience=60, **options) as running:
                asyncio.run(until_chat_is_served(running.url))
                yield running
        finally:
            worker.kill()


async def until_chat_is_served(url):
    async with client_for(url) as client, asyncio.timeout(30):
        while (await client.chat()).status != 200:
            await asyncio.sleep(0.1)


@pytest.mark.parametrize(("path", "body"), CALLS)
async def test_replies_are_those_of_a_direct_call(direct, plain, client, path, body):
    expected = await direct.post(path, body)
    assert timeless(await plain.post(path, body)) == timeless(expected)
    chained = await client.post(path, body)
    if body.get("stream"):
        assert frames(chained) == frames(expected) != []
    else:
        assert timeless(chained) == timeless(expected)


async def test_what_dynamo_refuses_works_through_the_proxy(direct, client):
    fields = {"max_tokens": 20, "nvext": {"ignore_eos": True}, "response_fields": ["usage"]}
    for name in ("nvext", "response_fields"):
        assert (await direct.chat(**{name: fields[name]})).status == 400
    (usage,) = (await client.chat(**fields)).json.values()
    assert usage["completion_tokens"] == 20
    assert (await client.chat(max_tokens=20)).json["usage"]["completion_tokens"] < 20
    assert (await client.chat(max_tokens=-1)).status == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_comments_are_exact_and_leave_no_trace(client, direct, path):
    body = (REQUEST if path == CHAT else {"model": "m", "prompt": "a"}) | STREAM
    result = await client.post(path, body | ASKING)
    assert frames(result) == frames(await direct.post(path, body))
    assert not any("estimated" in each for each in result.metrics)
    usage = (await direct.post(path, body | {"stream": False})).json["usage"]
    assert sum(each["chunk_tokens"] for each in result.metrics) == usage["completion_tokens"]


async def test_a_constraint_that_dynamo_ignores_on_responses_is_refused(direct, client):
    body = {"model": "m", "input": "a", "max_output_tokens": 20, "ignore_eos": True}
    assert (await direct.post("/v1/responses", body)).json["usage"]["output_tokens"] < 20
    assert (await client.post("/v1/responses", body)).error["param"] == "ignore_eos"


@pytest.mark.parametrize(("path", "body"), [CALLS[0], CALLS[5], CALLS[6]])
@pytest.mark.parametrize("sent", [{}, {"x-tenant-id": "shared"}])
async def test_each_keys_salt_reaches_the_worker(proxy, server, last_request, path, body, sent):
    client, salts = await proxy(backend={"url": server.url}, keys={"a": "a", "b": "b"}), []
    for key in "aab":
        assert (await client.post(path, body, headers=sent | {"api-key": key})).status == 200
        salts.append(set(re.findall(r'"cache_\w+": "(\w+)"', last_request.read_text())))
    assert salts[0] == salts[1] and salts[0] and salts[0].isdisjoint(salts[2])
