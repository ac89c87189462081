import openai
import pytest

from harness import (
    DONE,
    ENVELOPE,
    FINISH,
    REQUEST,
    ROLE,
    USAGE,
    USAGE_CHUNK,
    chunk,
    frame,
    text,
)
from tokenweir import Reply
from tokenweir.testing import run

REPLY = {
    "id": "c1",
    "a.b": 1,
    "a": {"b": 2, "c": None},
    "choices": [{"index": n, "message": {"content": f"t{n}", "secret": "s"}} for n in range(2)],
    "usage": USAGE,
}
CONTENTS = {"choices": [{"message": {"content": "t0"}}, {"message": {"content": "t1"}}]}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["id", "usage/total_tokens"], {"id": "c1", "usage": {"total_tokens": 5}}),
        (["choices/message/content"], CONTENTS),
        (["choices/*/message/content"], CONTENTS),
        (["choices.message.content"], CONTENTS),
        (
            ["choices/1/message/content", "choices/index"],
            {"choices": [{"index": 0}, {"index": 1, "message": {"content": "t1"}}]},
        ),
        (["a.b", "a.c"], {"a.b": 1, "a": {"c": None}}),
        (["usage/total_tokens", "usage"], {"usage": USAGE}),
        (["nothing", "id/deeper", "choices/7", "usage/none", ""], {}),
        ([], REPLY),
        (None, REPLY),
    ],
)
@pytest.mark.parametrize("name", ["response_fields", "requested_fields"])
def test_a_request_names_what_to_keep(name, paths, expected):
    result = run("defaults", REQUEST | {name: paths}, backend=REPLY)
    assert (result.json, result.sent) == (expected, REQUEST)


async def test_a_request_cannot_win_back_what_the_operator_removes(proxy, upstream):
    upstream.replies(REPLY)
    options = {"keep": ["choices"], "drop": ["choices/message/secret", "choices/index"]}
    client = await proxy([{"filter_fields": options}])
    assert (await client.chat()).json == CONTENTS
    assert (await client.chat(response_fields=["usage", "choices/message"])).json == CONTENTS
    assert (await client.post("/v1/completions", {})).json == REPLY
    upstream.streams(chunk({"content": "a", "secret": "s"}), FINISH, USAGE_CHUNK, DONE)
    streamed = await client.stream(response_fields=["usage", "choices"])
    assert streamed.text == "a"
    assert b"secret" not in streamed.body
    assert b"usage" not in streamed.body


async def test_options_by_endpoint_and_two_entries(proxy, upstream):
    upstream.replies(REPLY)
    drops = [["id", "a.b", "a"], ["choices"]]
    client = await proxy([{"filter_fields": {"drop": {"embeddings": each}}} for each in drops])
    assert (await client.post("/v1/embeddings", {})).json == {"usage": USAGE}
    assert (await client.chat()).json == REPLY


async def test_chunks_keep_what_sdks_need(proxy, upstream):
    client = await proxy()
    call = {"index": 0, "id": "t", "function": {"name": "f", "arguments": "{}"}}
    upstream.streams(ROLE, text("a", extra=1), chunk({"tool_calls": [call]}), FINISH, DONE)
    first = (await client.stream(response_fields=["choices/message/content"])).events[0]
    delta = {"role": "assistant", "content": "a"}
    assert first == {**ENVELOPE, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    names = await client.stream(response_fields=["choices/message/tool_calls/function/name"])
    assert names.deltas[0]["tool_calls"] == [{"index": 0, "function": {"name": "f"}}]
    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        only_usage = {"response_fields": ["usage"]}
        async with sdk.chat.completions.stream(**REQUEST, extra_body=only_usage) as events:
            (choice,) = (await events.get_final_completion()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", None)


async def test_an_index_in_a_stream_is_the_choices_own(proxy, upstream):
    upstream.streams(text("a", index=0), text("b", index=1), DONE)
    assert (await (await proxy()).stream(response_fields=["choices/1/message"])).text == "b"


async def test_typed_events_keep_their_type_and_indices(proxy, upstream):
    delta = {"type": "response.output_text.delta", "output_index": 0, "delta": "a"}
    done = {"type": "response.completed", "response": {"id": "r"}}
    upstream.streams(frame(delta | {"x": 1}), frame(done | {"response": {"id": "r", "x": 1}}))
    body = {"stream": True, "response_fields": ["delta", "id"]}
    assert (await (await proxy()).post("/v1/responses", body)).events == [delta, done]


async def test_native_replies_are_flat_and_only_their_last_frame_is_cut(proxy, upstream):
    client = await proxy()
    reply = {"content": "a", "stop": True, "timings": {"prompt_n": 3}, "list": [{"n": 1}, {"n": 2}]}
    body = {"response_fields": ["content", "timings/prompt_n", "list/n", "list/1/n", "missing"]}
    flat = {"content": "a", "timings/prompt_n": 3, "list/n": [1, 2], "list/1/n": 2}
    upstream.replies(reply)
    assert (await client.post("/completion", body)).json == flat
    partial = {"content": "a", "stop": False}
    upstream.streams(frame(partial), frame(reply))
    assert (await client.post("/infill", body | {"stream": True})).events == [partial, flat]


@pytest.mark.parametrize("status", [200, 400])
def test_errors_are_never_filtered(status):
    failure = Reply({"error": {"message": "no"}}, status)
    assert run("defaults", backend=failure, response_fields=["id"]).error == {"message": "no"}


@pytest.mark.parametrize("paths", ["id", [1], ["a"] * 1000])
def test_bad_paths_are_a_400(paths):
    result = run("filter_fields", response_fields=paths)
    assert (result.status, result.error["param"]) == (400, "response_fields")


@pytest.mark.parametrize(
    ("endpoint", "path", "events"),
    [
        (
            "messages",
            "content/thinking",
            [
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "t", "thinking": "secret"},
                },
                {"type": "content_block_delta", "index": 1, "delta": {"type": "t", "text": "kept"}},
                {"type": "message_stop"},
            ],
        ),
        (
            "messages",
            "content/citations/cited_text",
            [
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"citation": {"cited_text": "secret", "title": "kept"}},
                },
                {"type": "message_stop"},
            ],
        ),
        (
            "responses",
            "output/summary",
            [
                {
                    "type": "response.reasoning_summary_text.delta",
                    "output_index": 0,
                    "summary_index": 0,
                    "delta": "secret",
                },
                {
                    "type": "response.output_item.done",
                    "output_index": 0,
                    "item": {"summary": [{"text": "secret"}]},
                },
                {
                    "type": "response.output_text.delta",
                    "output_index": 1,
                    "content_index": 0,
                    "delta": "kept",
                },
                {"type": "response.completed", "response": {"output": [{"summary": ["secret"]}]}},
            ],
        ),
    ],
)
def test_streaming_does_not_win_back_a_dropped_field(endpoint, path, events):
    plugin = {"filter_fields": {"drop": {endpoint: [path]}}}
    result = run(plugin, backend=events, endpoint=endpoint, stream=True)
    assert [event.json["type"] for event in result.events] == [event["type"] for event in events]
    assert (b"secret" in result.body, b"kept" in result.body) == (False, True)


async def test_leaving_out_v1_does_not_get_round_the_completions_rules(proxy, upstream):
    upstream.replies(REPLY)
    client = await proxy(["validate", {"filter_fields": {"keep": {"completions": ["id"]}}}])
    assert (await client.post("/completions", {"prompt": "a"})).json == {"id": "c1"}
    assert (await client.post("/completions", {"prompt": "a", "temperature": 9})).status == 400


async def test_a_rewritten_reply_loses_its_digest_and_only_the_named_field(proxy, upstream):
    call = {"id": "t", "extra_content": {"sig": "abc"}}
    message = {"content": None, "reasoning_details": [], "tool_calls": [call]}
    upstream.replies(
        {"choices": [{"message": message}], "timings": {}}, headers={"Content-Digest": "x"}
    )
    result = await (await proxy([{"filter_fields": {"drop": ["timings"]}}])).chat()
    assert result.json == {"choices": [{"message": message}]}
    assert "Content-Digest" not in result.headers


@pytest.mark.parametrize(("path", "said"), [("output/content/text", "canned"), ("usage", "")])
async def test_the_official_client_reads_a_filtered_responses_stream(proxy, plugin, path, said):
    canned = plugin("@hookimpl\ndef on_forward(exchange): return Reply.text(exchange, 'canned')")
    client = await proxy(["defaults", str(canned)])
    async with (
        openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk,
        sdk.responses.stream(
            model="m", input="a", extra_body={"response_fields": [path]}
        ) as events,
    ):
        deltas = [event.delta async for event in events if event.type.endswith("text.delta")]
        assert deltas == [said]
        assert ((await events.get_final_response()).output[0].content[0].text or "") == said
