"""Responses and Messages, through the proxy, on a server that speaks only chat."""

import pytest

from harness import DONE, FINISH, ROLE, USAGE_CHUNK, completion, text

ASKED = {
    "/v1/messages": {
        "model": "m",
        "max_tokens": 9,
        "messages": [{"role": "user", "content": "hi"}],
    },
    "/v1/responses": {"model": "m", "input": "hi"},
}
each_api = pytest.mark.parametrize("path", ASKED)
LAST_EVENTS = {"/v1/messages": "message_stop", "/v1/responses": "response.completed"}


@pytest.fixture
def chat_only(upstream):
    upstream.speaks = set()
    return upstream


def said(result):
    if result.events:
        deltas = [event["delta"] for event in result.events if "delta" in event]
        return "".join(each if isinstance(each, str) else each.get("text", "") for each in deltas)
    return (result.json.get("content") or result.json["output"][0]["content"])[0]["text"]


@each_api
@pytest.mark.parametrize("is_fallback", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_chain_sees_chat_unless_only_a_fallback_needs_it(
    proxy, chat_only, new_upstream, recorder, path, is_fallback, stream
):
    (native := await new_upstream()).replies({}, 529)
    backends = {"native": {"url": native.url}, "chat": {"url": chat_only.url}}
    route = {"backend": "native", "fallback": "chat"} if is_fallback else {"backend": "chat"}
    client = await proxy(
        ["defaults", str(recorder)], backends=backends, routes=[{"model": "*", **route}]
    )
    if stream:
        chat_only.streams(ROLE, text("Hel"), text("lo"), FINISH, USAGE_CHUNK, DONE)
    else:
        chat_only.replies(completion("Hello"))
    result = await client.post(path, body := ASKED[path] | {"stream": stream})
    assert (result.status, said(result)) == (200, "Hello")
    assert not stream or result.events[-1]["type"] == LAST_EVENTS[path]
    assert chat_only.last.path == "/v1/chat/completions"
    assert chat_only.last.json["messages"] == [{"role": "user", "content": "hi"}]
    assert [seen.json for seen in native.requests] == [body] * is_fallback
    api = path.removeprefix("/v1/")
    assert await client.series("requests_total", endpoint=api, status=200) == 1
    (exchange,) = recorder.seen
    assert (exchange.endpoint, exchange.client_endpoint) == (api if is_fallback else "chat", api)
    assert (exchange.stats.input_tokens, exchange.stats.output_tokens) == (3, 2)
