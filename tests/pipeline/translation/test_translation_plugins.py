"""The plugins, on Responses and Messages that go to a server that speaks only chat."""

import re

import pytest

from harness import DONE, FINISH, ROLE, USAGE_CHUNK, chunk, completion, text
from tokenweir.apis.translate.chat_blocks import pack_state, unpack_state
from translated_traffic import (
    ASKED,
    COUNTING,
    KEYS,
    LAST_EVENTS,
    MESSAGES,
    RESPONSES,
    as_key,
    ask,
    each_api,
    first_and_fallback,
    said,
    says,
    whole_and_streamed,
)

BILLED = [
    {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=0a1b2;"},
    {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
]


@each_api
@first_and_fallback
@whole_and_streamed
async def test_the_chain_sees_chat_unless_only_a_fallback_needs_it(
    translating, chat_only, overloaded, recorder, path, is_fallback, stream
):
    client = await translating(["defaults", str(recorder)], is_fallback)
    result = await ask(client, path, stream=stream)
    assert said(result) == "Hello"
    assert not stream or result.events[-1]["type"] == LAST_EVENTS[path]
    assert chat_only.last.path == "/v1/chat/completions"
    assert chat_only.last.json["messages"] == [{"role": "user", "content": "hi"}]
    own = ASKED[path] | {"stream": stream}
    assert [seen.json for seen in overloaded.requests] == [own] * is_fallback
    api = path.removeprefix("/v1/")
    assert await client.series("requests_total", endpoint=api, status=200) == 1
    (exchange,) = recorder.seen
    assert (exchange.endpoint, exchange.client_endpoint) == (api if is_fallback else "chat", api)
    assert (exchange.stats.input_tokens, exchange.stats.output_tokens) == (3, 2)


@each_api
@first_and_fallback
async def test_validation_refuses_in_the_clients_form(translating, chat_only, path, is_fallback):
    result = await ask(await translating(None, is_fallback), path, temperature=9)
    assert result.status == 400 and "temperature" in result.error["message"]
    assert result.json.get("type") == ("error" if path == MESSAGES else None)
    assert not chat_only.requests


@each_api
@pytest.mark.parametrize("dialect", ["generic", "llamacpp", "vllm", "sglang", "ollama", "openai"])
async def test_strict_validation_takes_what_the_translator_writes(proxy, chat_only, path, dialect):
    client = await proxy([{"validate": {"strict": True}}], {"dialect": dialect, "apis": ["chat"]})
    schema = {"type": "object", "properties": {}}
    if path == MESSAGES:
        thought = {"type": "thinking", "thinking": "Hm", "signature": ""}
        call = {"type": "tool_use", "id": "t1", "name": "ls", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "t1", "content": "a"}
        turns = [
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": [result]},
        ]
        fields = {
            "messages": ASKED[path]["messages"] + turns,
            "tools": [{"name": "ls", "input_schema": schema}],
            "thinking": {"type": "enabled", "budget_tokens": 2000},
            "metadata": {"user_id": "u"},
        }
    else:
        fields = {
            "input": [
                {"role": "user", "content": "hi"},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "t1", "name": "ls", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "t1", "output": "a"},
            ],
            "tools": [{"type": "function", "name": "ls", "parameters": schema}],
            "reasoning": {"effort": "low"},
            "prompt_cache_key": "k",
        }
    assert said(await ask(client, path, stream=True, **fields)) == "Hello"
    mistyped = await ask(client, path, temprature=1)
    assert mistyped.status == 400 and "temprature" in mistyped.error["message"]


@first_and_fallback
async def test_an_operators_schema_for_the_clients_api_holds(translating, is_fallback):
    schema = {"messages": {"required": ["metadata"]}}
    client = await translating([{"validate": {"schema": schema}}], is_fallback)
    assert (await ask(client, MESSAGES)).status == 400
    assert said(await ask(client, MESSAGES, metadata={})) == "Hello"


@each_api
@first_and_fallback
async def test_nvext_reaches_the_server_in_its_spelling(translating, chat_only, path, is_fallback):
    chat_only.lists("m", owner="llamacpp")
    client = await translating(None, is_fallback)
    nvext = {"top_k": 4, "repetition_penalty": 1.1, "guided_choice": ["Hello", "Bye"]}
    assert said(await ask(client, path, nvext=nvext)) == "Hello"
    sent = chat_only.last.json
    assert (sent["top_k"], sent["repeat_penalty"]) == (4, 1.1) and "Bye" in sent["grammar"]
    assert sent.keys().isdisjoint({"nvext", "guided_choice"})


@each_api
@first_and_fallback
async def test_a_constraint_that_the_server_would_ignore_is_not_sent(
    translating, chat_only, path, is_fallback
):
    chat_only.lists("m", owner="library")
    result = await ask(await translating(None, is_fallback), path, guided_regex="a+")
    assert result.status == (529 if is_fallback else 400) and not chat_only.requests


@pytest.mark.parametrize("path", [MESSAGES, COUNTING[MESSAGES]])
@pytest.mark.parametrize(
    ("dialect", "kept"), [("llamacpp", 1), ("vllm", 1), ("ollama", 1), ("generic", 2)]
)
async def test_only_self_hosted_servers_lose_the_billing_line(proxy, upstream, path, dialect, kept):
    client = await proxy(None, {"dialect": dialect})
    await client.post(path, ASKED[MESSAGES] | {"system": BILLED})
    assert upstream.last.json["system"] == BILLED[-kept:]


async def test_each_backend_of_a_route_gets_its_own_system_prompt(
    translating, chat_only, overloaded
):
    await ask(await translating(None, True), MESSAGES, system=BILLED)
    assert overloaded.last.json["system"] == BILLED
    assert chat_only.last.json["messages"][0] == {"role": "system", "content": "Be brief."}


@each_api
@first_and_fallback
@whole_and_streamed
@pytest.mark.parametrize("by_operator", [False, True])
async def test_fields_are_those_of_the_clients_api(
    translating, chat_only, path, is_fallback, stream, by_operator
):
    field = "content" if path == MESSAGES else "output"
    keep = {path.removeprefix("/v1/"): [field]} if by_operator else []
    client = await translating([{"filter_fields": {"keep": keep}}], is_fallback)
    fields = {} if by_operator else {"response_fields": [field]}
    result = await ask(client, path, stream=stream, **fields)
    assert said(result) == "Hello" and "response_fields" not in chat_only.last.json
    if stream:
        assert result.events[-1]["type"] == LAST_EVENTS[path]
        assert b'"instructions"' not in result.body and b"cache_read" not in result.body
    else:
        assert list(result.json) == [field]


@each_api
@first_and_fallback
async def test_empty_chunks_go_and_metric_comments_stay(translating, chat_only, path, is_fallback):
    chat_only.streams(ROLE, text(""), text("Hel"), chunk({}), text("lo"), FINISH, USAGE_CHUNK, DONE)
    client = await translating(None, is_fallback)
    result = await ask(client, path, stream=True, nvext={"annotations": ["llm_metrics"]})
    assert said(result) == "Hello"
    assert sum(event["type"].endswith(("block_delta", ".delta")) for event in result.events) == 2
    assert result.metrics[-1]["output_tokens"] == 2
    last = result.events[-2] if path == MESSAGES else result.events[-1]["response"]
    assert (last["usage"]["input_tokens"], last["usage"]["output_tokens"]) == (3, 2)


@each_api
@first_and_fallback
@whole_and_streamed
async def test_text_is_rewritten_across_chunks(translating, chat_only, path, is_fallback, stream):
    says(chat_only, "a sec", "ret b")
    client = await translating(
        [{"redact": {"patterns": ["secret"], "replacement": "X"}}], is_fallback
    )
    result = await ask(client, path, stream=stream)
    assert said(result) == "a X b" and b"sec" not in result.body


@each_api
@whole_and_streamed
async def test_a_plugin_answers_in_chat(translating, chat_only, plugin, path, stream):
    guard = plugin("""
        @hookimpl
        def on_request(exchange):
            if exchange.endpoint == "chat" and exchange.body["messages"][-1]["content"] == "hi":
                return Reply.text(exchange, "No.")
    """)
    assert said(await ask(await translating([str(guard)]), path, stream=stream)) == "No."
    assert not chat_only.requests


@each_api
async def test_a_whole_reply_becomes_the_stream_that_was_asked_for(translating, chat_only, path):
    chat_only.replies(completion("Hello"))
    result = await ask(await translating(), path, stream=True)
    assert said(result) == "Hello" and result.events[-1]["type"] == LAST_EVENTS[path]


@first_and_fallback
@whole_and_streamed
async def test_the_cache_keeps_shapes_and_keys_apart(translating, chat_only, is_fallback, stream):
    client = await translating([{"cache": {"when": "always"}}], is_fallback, keys=KEYS)
    limits = {MESSAGES: {}, RESPONSES: {"max_output_tokens": 9}}
    for path in [MESSAGES, RESPONSES] * 2:
        result = await ask(client, path, as_key("a"), stream=stream, **limits[path])
        assert said(result) == "Hello"
        kind = result.events[-1]["type"] if stream else result.json.get("object", "message")
        assert kind.startswith("message" if path == MESSAGES else "response")
    # Where the chain sees chat, both are the same request to it.
    assert len(chat_only.requests) == (2 if is_fallback else 1)
    says(chat_only, "Other")
    assert said(await ask(client, MESSAGES, as_key("b"), stream=stream)) == "Other"


@each_api
@first_and_fallback
@whole_and_streamed
async def test_keys_are_charged_salted_and_limited(
    translating, chat_only, path, is_fallback, stream
):
    chat_only.lists("m", owner="sglang")
    keys = {
        name: key | {"requests_per_minute": 2, "tokens_per_minute": 1000}
        for name, key in KEYS.items()
    }
    client = await translating(None, is_fallback, keys=keys)
    for name in "aab":
        assert said(await ask(client, path, as_key(name), stream=stream)) == "Hello"
    first, second, other = (seen.json["cache_salt"] for seen in chat_only.requests)
    assert first == second != other
    assert "key-of" not in str([dict(seen.headers) for seen in chat_only.requests])
    metrics = (await client.get("/metrics", headers=as_key("a"))).body.decode()
    assert 'key_input_tokens_total{key="a",model="m"} 6' in metrics
    assert 'key_output_tokens_total{key="a",model="m"} 4' in metrics
    refused = await ask(client, path, as_key("a"), stream=stream)
    assert refused.status == 429 and "Retry-After" in refused.headers
    assert refused.json.get("type") == ("error" if path == MESSAGES else None)


@each_api
@first_and_fallback
async def test_a_cap_for_the_clients_api_holds(translating, chat_only, path, is_fallback):
    capping = {"caps": {"max_tokens": 5}, "endpoints": [path.removeprefix("/v1/")]}
    await ask(await translating([{"set_params": capping}], is_fallback), path)
    assert chat_only.last.json["max_tokens"] == 5


@pytest.mark.parametrize(("dialect", "status"), [("sglang", 200), ("generic", 529)])
async def test_a_prefill_goes_only_to_a_fallback_that_continues_it(
    proxy, chat_only, overloaded, dialect, status
):
    backends = {
        "a": {"url": overloaded.url, "dialect": "vllm", "apis": ["chat"]},
        "b": {"url": chat_only.url, "dialect": dialect},
    }
    client = await proxy(
        backends=backends, routes=[{"model": "*", "backend": "a", "fallback": "b"}]
    )
    messages = [*ASKED[MESSAGES]["messages"], {"role": "assistant", "content": "Well"}]
    assert (await ask(client, MESSAGES, messages=messages)).status == status


async def test_a_compaction_is_no_way_round_a_redactor(proxy, upstream):
    client = await proxy([{"redact": {"patterns": ["SECRET"]}}])
    item = {"type": "compaction", "encrypted_content": pack_state({"summary": "a SECRET"})}
    await ask(client, RESPONSES, input=[item])
    assert upstream.last.json["input"][0]["content"].endswith("a [REDACTED]")


def unpacked(result):
    """The reply, and all that a client could decode from it."""
    packed = re.findall(r"tokenweir\.[\w+/=]+", result.body.decode())
    return result.body.decode(), str([unpack_state(each) for each in packed])


@each_api
@whole_and_streamed
@first_and_fallback
async def test_packed_reasoning_is_redacted_too(translating, chat_only, path, stream, is_fallback):
    thought = {"reasoning_content": "the SECRET"}
    if stream:
        chat_only.streams(ROLE, chunk(thought), text("a"), FINISH, DONE)
    else:
        (reply := completion("a"))["choices"][0]["message"] |= thought
        chat_only.replies(reply)
    hidden = {"max_tokens": 2048, "thinking": {"type": "adaptive", "display": "omitted"}}
    fields = hidden if path == MESSAGES else {"include": ["reasoning.encrypted_content"]}
    client = await translating([{"redact": {"patterns": ["SECRET"]}}], is_fallback)
    plain, packed = unpacked(await ask(client, path, stream=stream, **fields))
    assert "the [REDACTED]" in packed
    assert "SECRET" not in plain + packed


@first_and_fallback
async def test_a_packed_summary_is_redacted_too(translating, chat_only, is_fallback):
    says(chat_only, "the SECRET")
    client = await translating([{"redact": {"patterns": ["SECRET"]}}], is_fallback)
    _, packed = unpacked(await client.post(f"{RESPONSES}/compact", ASKED[RESPONSES]))
    assert "the [REDACTED]" in packed


@each_api
@first_and_fallback
async def test_packed_state_is_no_way_round_a_redactor(translating, chat_only, path, is_fallback):
    client = await translating([{"redact": {"patterns": ["SECRET"]}}], is_fallback)
    hi = {"role": "user", "content": "hi"}
    if path == MESSAGES:
        state = pack_state({"reasoning": "a SECRET"})
        blocks = [{"type": "thinking", "thinking": "", "signature": state}]
        turn = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "b"}]}
        await ask(client, path, messages=[hi, turn, hi])
    else:
        item = {"type": "reasoning", "encrypted_content": pack_state({"text": "a SECRET"})}
        await ask(client, path, input=[hi, item, {"role": "assistant", "content": "b"}, hi])
    assert "a [REDACTED]" in str(chat_only.last.json)
    assert "SECRET" not in str(chat_only.last.json)
