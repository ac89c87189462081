"""The Messages translator between a real llama-server and the real anthropic SDK."""

import base64
import json
import random
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.chat_request import estimate_tokens
from tokenweir.apis.translate.messages import MessagesTranslator

pytestmark = pytest.mark.model
QUESTION = {"role": "user", "content": "What is the capital of France?"}
ASKING = {"model": "m", "max_tokens": 200, "temperature": 0, "messages": [QUESTION]}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def sdk_reads(tool):
    def read(**streams):
        command = [tool("clients/bin/python"), Path(__file__).with_name("messages_reader.py")]
        given = json.dumps({name: frames.decode() for name, frames in streams.items()})
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    return read


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return value


def ask(server, **fields):
    """The translated reply: a message, an error, or the frames of a stream."""
    translator = MessagesTranslator(ASKING | fields, "1")
    data = json.dumps(translator.request(ChatServer("llamacpp"))).encode()
    try:
        with urllib.request.urlopen(f"{server.url}/v1/chat/completions", data, 60) as response:
            reply = response.read()
    except urllib.error.HTTPError as error:
        with error:
            return json.loads(translator.error(error.code, error.read())[1])
    if not fields.get("stream"):
        return translator.reply(json.loads(reply))
    chunks = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
    return b"".join(map(translator.feed, chunks)) + translator.end()


def test_the_sdk_adds_a_stream_up_to_the_whole_reply(sdk_reads):
    calls = [
        {"index": n, "function": {"name": "ls", "arguments": a}}
        for n, a in enumerate(['{"p":"é"}', ""])
    ]
    calls[0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    messages = {
        "all": {"reasoning_content": "Hm", "content": "Ok\u2028", "tool_calls": calls},
        "refusal": {"refusal": "No."},
        "empty": {},
    }
    streams, expected = {}, {}
    for name, message in messages.items():
        whole = {"choices": [{"message": message}], "usage": usage}
        expected[name] = without_nulls(MessagesTranslator(ASKING, "1").reply(whole))
        translator = MessagesTranslator(ASKING, "1")
        frames = [translator.keepalive(), translator.feed({"choices": [{"delta": message}]})]
        frames += [translator.keepalive(), translator.feed({"usage": usage}), translator.end()]
        streams[name] = b"".join(frames)
    translator = MessagesTranslator(ASKING, "1")
    streams["cut"] = translator.text("Par") + translator.fail(502, "Cut.")
    expected["cut"] = {"type": "error", "error": {"type": "api_error", "message": "Cut."}}
    assert sdk_reads(**streams) == expected


def test_a_real_server(llama_server, sdk_reads):
    name = "mcp__atlas__" + "a" * 60
    requests = {
        "call": {"tools": [{"name": name, "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
        "json": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        "prefill": {"messages": [QUESTION, {"role": "assistant", "content": "The capital is"}]},
    }
    read = sdk_reads(**{key: ask(llama_server, stream=True, **r) for key, r in requests.items()})
    whole = {key: ask(llama_server, **fields) for key, fields in requests.items()}
    for replies in (read, whole):
        call = replies["call"]["content"][-1]
        assert (call["name"], call["input"]) == (name, {"city": "Paris"})
        assert json.loads(replies["json"]["content"][0]["text"]) == {"city": "Paris"}
        assert replies["prefill"]["content"][0]["text"].startswith(" Paris")
    for key, fields in requests.items():
        usage = read[key]["usage"]
        request = MessagesTranslator(ASKING | fields, "1").request(ChatServer("llamacpp"))
        assert (
            0 < usage["input_tokens"] + usage["cache_read_input_tokens"] < estimate_tokens(request)
        )


def test_a_real_overflow(llama_server):
    error = ask(llama_server, system="word " * 9000)["error"]
    assert error["message"].startswith("prompt is too long: 90")
    assert error["message"].endswith(" maximum")


def test_the_estimate_is_never_below_a_real_count(llama_server):
    noise = random.Random(0).randbytes(900)
    texts = [Path(__file__).read_text(), noise.hex(), base64.b64encode(noise).decode()]
    for text in (*texts, "今天天气很好" * 99, "Хорошая погода. " * 99, "😀🚀" * 99):
        data = json.dumps({"content": text}).encode()
        with urllib.request.urlopen(f"{llama_server.url}/tokenize", data, 60) as response:
            count = len(json.load(response)["tokens"])
        assert count <= estimate_tokens({"messages": [{"content": text}]}) < 2.5 * count
