"""Requests in Messages and Responses, and ways to read their answers, whole or streamed."""

import pytest
from aiohttp import web

from harness import DONE, FINISH, ROLE, USAGE_CHUNK, completion, text

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ASKED = {
    MESSAGES: {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]},
    RESPONSES: {"model": "m", "input": "hi"},
}
COUNTING = {MESSAGES: f"{MESSAGES}/count_tokens", RESPONSES: f"{RESPONSES}/input_tokens"}
LAST_EVENTS = {MESSAGES: "message_stop", RESPONSES: "response.completed"}
KEYS = {"a": {"key": "key-of-a-0123456789"}, "b": {"key": "key-of-b-0123456789"}}

each_api = pytest.mark.parametrize("path", ASKED)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
first_and_fallback = pytest.mark.parametrize(
    "is_fallback", [False, True], ids=["first", "fallback"]
)


def as_key(name):
    return {"x-api-key": KEYS[name]["key"]}


def says(upstream, *pieces):
    """Answer with this text, as a stream if the request asks for one."""
    upstream.streams(ROLE, *map(text, pieces), FINISH, USAGE_CHUNK, DONE)
    streamed = upstream.handler

    async def handler(request):
        if upstream.last.json.get("stream"):
            return await streamed(request)
        return web.json_response(completion("".join(pieces)))

    upstream.handler = handler


async def ask(client, path, headers=None, **fields):
    return await client.post(path, ASKED[path] | fields, headers=headers)


def said(result):
    assert result.status == 200, result.body
    if result.events:
        deltas = [event["delta"] for event in result.events if "delta" in event]
        return "".join(each if isinstance(each, str) else each.get("text", "") for each in deltas)
    return (result.json.get("content") or result.json["output"][0]["content"])[0]["text"]


def response_in(result):
    assert result.status == 200, result.body
    return result.events[-1]["response"] if result.events else result.json
