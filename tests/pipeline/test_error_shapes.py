"""The proxy's own errors take the shape of the client's API."""

import pytest

from harness import CUT, REQUEST, frame

ANTHROPIC = {"anthropic-version": "2023-06-01"}


async def test_anthropics_paths_get_anthropics_errors(proxy, upstream):
    keys = {"a": {"key": "k", "models": "m"}}
    client, key = await proxy(keys=keys, max_body_mib=0.01), {"x-api-key": "k"}
    await upstream.stop()
    results = {
        "authentication_error": await client.post("/v1/messages/count_tokens", REQUEST),
        "invalid_request_error": await client.post("/v1/messages", b"{", headers=key),
        "permission_error": await client.post("/v1/messages", {"model": "x"}, headers=key),
        "request_too_large": await client.post("/v1/messages", b" " * 20_000, headers=key),
        "not_found_error": await client.get("/v1/models/x", headers=key | ANTHROPIC),
        "api_error": await client.post("/v1/messages", REQUEST, headers=key),
    }
    for kind, result in results.items():
        assert (result.json["type"], result.error["type"]) == ("error", kind)
        assert result.error["message"]
    assert "type" not in (await client.chat()).json


@pytest.mark.parametrize(("sent", "number"), [(0, 0), (3, 3)])
async def test_an_error_event_of_responses_has_the_next_number(proxy, upstream, sent, number):
    delta = {"type": "response.output_text.delta", "delta": '"sequence_number":99'}
    events = [frame({"sequence_number": n, **delta}) for n in range(sent)]
    upstream.streams(*events, 0.05, b":\n\n", 0.05, CUT)
    result = await (await proxy()).post("/v1/responses", {"input": "hi", "stream": True})
    last = result.events[-1]
    assert (last["type"], last["sequence_number"]) == ("error", number)
    assert last["code"] == last["error"]["code"] == "backend_reply_cut"
