"""`tokenweir probe`, before servers that honour everything, and that silently ignore things."""

import argparse
import asyncio
import json
import re
import sys

import pytest
import yaml
from aiohttp import web

from harness import DONE, FINISH, USAGE_CHUNK, completion, frame, text
from servers import free_port
from tokenweir.config.load import load_config
from tokenweir.debug.probe import hang_up
from tokenweir.debug.probe.command import probe
from tokenweir.util.errors import StartupError

CALL = {"type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
RESPONSE = {"object": "response", "status": "completed"}
RESPONSE["output"] = [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]
MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Hi"}]}


class Vllm:
    """It honours everything, but for its `faults`."""

    def __init__(self, upstream, *faults):
        self.upstream, self.faults = upstream, faults
        upstream.handler = self.handle
        upstream.lists("m", owner="vllm", max_model_len=4096)
        upstream.pages["/version"] = {"version": "0.14.0"}
        self.show_running(0)

    def show_running(self, count):
        page = f'vllm:num_requests_running{{model_name="m"}} {count}.0\n'
        self.upstream.pages["/metrics"] = None if "no metrics" in self.faults else page

    async def handle(self, request):
        body, api = self.upstream.last.json, request.path.removeprefix("/v1/")
        if body.get("stream"):
            return await self.stream(request, api, body)
        replies = {"responses": RESPONSE, "messages": MESSAGE}
        replies["completions"] = {"choices": [{"text": " 4"}]}
        replies["embeddings"] = {"data": [{"embedding": [0.5]}]}
        replies["rerank"] = {"results": [{"index": 0, "relevance_score": 0.5}]}
        if "only embeds" in self.faults and api != "embeddings":
            return web.json_response({"message": "The model does not support that"}, status=400)
        if "tools" in body and "refuses tools" in self.faults:
            return web.json_response({"message": "no \x1b[2Jparser for sk-secret"}, status=400)
        if "response_format" in body and "overloaded" in self.faults:
            return web.json_response({"message": "busy"}, status=503)
        return web.json_response(replies.get(api) or self.chat(body))

    def chat(self, body):
        faults, prompt = self.faults, body["messages"][0]["content"]
        reply = completion("Hello", usage={"prompt_tokens": len(prompt), "completion_tokens": 1})
        choice, usage = reply["choices"][0], reply["usage"]
        message = choice["message"]
        if "tools" in body and "drops tools" not in faults:
            usage["prompt_tokens"] += 50
            is_required = "tool_choice" in body and "drops required" not in faults
            wants_to = "weather" in prompt and "shy" not in faults
            if "calls as text" in faults:
                message["content"] = f"<tool_call>{json.dumps(CALL['function'])}"
            elif is_required and "rambles" in faults:
                choice["finish_reason"] = "length"
            elif is_required or wants_to or "eager" in faults:
                message["tool_calls"] = [CALL]
        if wanted := body.get("response_format"):
            (code,) = wanted["json_schema"]["schema"]["properties"]["code"]["enum"]
            message["content"] = json.dumps({"code": "hi" if "any JSON" in faults else code})
        if "thinks in text" in faults:
            message["content"] = "<think>Hm"
        else:
            message["reasoning"] = "Hm"
        if "hides cache" not in faults:
            is_hit = len(body["messages"]) > 1 and "no cache" not in faults
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) if is_hit else 16}
        if "endless" in faults:
            choice["finish_reason"], choice["message"] = "length", {"reasoning": "Hm"}
        if body.get("ignore_eos") and "drops ignore_eos" not in faults:
            choice["finish_reason"] = "length"
        return reply

    async def stream(self, request, api, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if api != "chat/completions":
            last = "message_stop" if api == "messages" else "response.completed"
            await response.write(frame({"type": "ping" if f"cuts {api}" in self.faults else last}))
            return response
        self.show_running(1)
        try:
            for _ in range(body["max_tokens"]):
                await response.write(text("a"))
                if "fast" not in self.faults:
                    await asyncio.sleep(0.005)
        finally:
            self.show_running(int("runs on" in self.faults and body["max_tokens"] > 100))
        await response.write(FINISH + (b"" if "no usage" in self.faults else USAGE_CHUNK) + DONE)
        return response


@pytest.fixture
def run(upstream, tmp_path, capsys, caplog, monkeypatch):
    """Gives each check's verdict, and leaves all that was printed in `run.output`."""
    monkeypatch.setattr(hang_up, "_TIME_TO_NOTICE", 0.5)
    monkeypatch.setattr(hang_up, "_LONGEST_WATCH", 0.5)
    caplog.set_level("INFO", "tokenweir")  # Which puts back the level that the command sets.

    async def start(backends=None, model=None, timeout=20, only=(), **backend):
        backends = backends or {"up": {"url": upstream.url, **backend}}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"backends": backends}))
        given = {"upstream": None, "backend": list(only), "model": model, "timeout": timeout}
        try:
            await probe(argparse.Namespace(config=path, **given))
        finally:
            start.output = capsys.readouterr().out
        rows = re.findall(r"^  (.{17})(yes|no|could not tell)\b", start.output, re.MULTILINE)
        return {name.strip(): verdict for name, verdict in rows}

    return start


async def test_a_server_that_honours_everything(run, upstream):
    Vllm(upstream)
    verdicts = await run()
    assert len(verdicts) == 13 and set(verdicts.values()) == {"yes"}
    assert run.output.startswith("This will generate a few tokens")
    assert run.output.endswith("No config lines would help.\n")
    assert len(upstream.requests) <= 22


NO, UNCLEAR = "no", "could not tell"


@pytest.mark.parametrize(
    ("faults", "differences"),
    [
        (["no usage"], {"streamed usage": NO}),
        (["drops tools"], {"tools": NO, "required call": NO}),
        (["refuses tools"], {"tools": NO, "required call": NO}),
        (["calls as text"], {"tools": NO, "required call": NO}),
        (["shy"], {"tools": UNCLEAR}),
        (["drops required"], {"required call": NO}),
        (["drops required", "eager"], {"required call": UNCLEAR}),
        (["rambles"], {"required call": NO}),
        (["any JSON"], {"JSON Schema": NO}),
        (["overloaded"], {"JSON Schema": UNCLEAR}),
        (["endless"], dict.fromkeys(["tools", "required call", "JSON Schema"], UNCLEAR)),
        (["thinks in text"], {"reasoning field": NO, "JSON Schema": NO}),
        (["no cache"], {"prefix cache": NO}),
        (["hides cache"], {"prefix cache": UNCLEAR}),
        (["runs on"], {"stop on hang-up": NO}),
        (["no metrics"], {"stop on hang-up": UNCLEAR}),
        (["fast"], {"stop on hang-up": UNCLEAR}),
        (["drops ignore_eos"], {"stop on hang-up": UNCLEAR}),
        (["cuts messages"], {"messages": NO}),
    ],
)
async def test_each_fault_shows_in_its_own_rows(run, upstream, faults, differences):
    Vllm(upstream, *faults)
    verdicts = await run(api_key="sk-secret")
    assert {name: verdict for name, verdict in verdicts.items() if verdict != "yes"} == differences
    assert "sk-secret" not in run.output and "\x1b" not in run.output


async def test_a_server_of_embeddings_lacks_the_rest_and_needs_no_flag_for_it(run, upstream):
    Vllm(upstream, "only embeds")
    verdicts = await run()
    assert [verdicts[name] for name in ("chat", "embeddings", "rerank")] == [NO, "yes", NO]
    assert "start the server with" not in run.output


async def test_the_same_chat_reply_to_everything_proves_only_chat(run):
    verdicts = await run()
    assert [name for name, verdict in verdicts.items() if verdict == "yes"] == ["chat"]
    assert 'apis: ["chat"]' in run.output


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"<html>", 200), ([], 200), ({"choices": [1]}, 200), ({"error": "no such model"}, 404)],
)
async def test_nothing_is_honoured_by_a_server_that_is_none(run, upstream, body, status):
    upstream.replies(body, status)
    with pytest.raises(StartupError, match="no request worked"):
        await run()
    assert " yes" not in run.output and len(upstream.requests) == 6


async def test_the_advice_is_a_config(run, upstream, new_upstream, tmp_path):
    for each in (replicas := [upstream, await new_upstream()]):
        Vllm(each, "cuts responses", "calls as text").upstream.speaks = {"responses"}
    await run(url=[each.url for each in replicas], dialect="sglang")
    assert "up, tools: start the server with --enable-auto-tool-choice" in run.output
    advice = yaml.safe_load(run.output.partition("would help:")[2])
    assert advice["backends"] == {"up": {"apis": ["chat"], "dialect": "auto", "balance": "prefix"}}
    advice["backends"]["up"]["url"] = upstream.url
    (tmp_path / "advised.yaml").write_text(yaml.safe_dump(advice))
    assert load_config(tmp_path / "advised.yaml").backends["up"].apis == ["chat"]


async def test_a_dead_or_silent_server_does_not_stop_the_others(run, upstream, new_upstream):
    (silent := await new_upstream()).streams(asyncio.Event())
    urls = {"a": f"127.0.0.1:{free_port()}", "b": silent.url, "c": upstream.url}
    with pytest.raises(StartupError, match=f"{urls['a']}, {silent.url}$"):
        await run({name: {"url": url} for name, url in urls.items()}, timeout=1)
    assert "connection refused" in run.output and "within 1 s (--timeout)" in run.output
    assert len(silent.requests) == 1 and upstream.requests


async def test_the_model_and_the_backend_can_be_chosen(run, upstream):
    upstream.lists("an-embedder", "first", "second")
    backends = {"up": {"url": upstream.url}, "other": {"url": f"127.0.0.1:{free_port()}"}}
    for model, expected in ((None, "first"), ("second", "second")):
        await run(backends, model, only=["up"])
        assert upstream.last.json["model"] == expected
    with pytest.raises(StartupError, match="did you mean other"):
        await run(backends, only=["othre"])


async def test_the_command_tries_an_embedded_model(tmp_path, random_gguf):
    local = {"model": str(random_gguf), "threads": 1, "context": 1024}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"backends": {"local": local}}))
    command = (sys.executable, "-m", "tokenweir", "probe", path)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0
    for name in ("chat", "completions", "streamed usage", "prefix cache"):
        assert re.search(rf"^  {name} +yes", output, re.MULTILINE), output
    assert re.search(r"^  messages +no +the proxy translates it to chat", output, re.MULTILINE)
