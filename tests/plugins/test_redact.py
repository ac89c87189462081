import json
from unicodedata import normalize

import pytest

from tokenweir import Reply
from tokenweir.testing import Rig, assert_same_at_every_split, chunk, events, reply, run
from tokenweir.util.errors import StartupError

KEY = "sk-Zq81xw"
REDACT = {"redact": {"patterns": [r"sk-\w{6}", r"\b\d{16}\b"]}}
ENDPOINTS = ["chat", "responses", "messages"]


def test_text_reasoning_and_arguments_are_redacted_at_every_split():
    result = assert_same_at_every_split(
        ["defaults", REDACT],
        f"Use {KEY}",
        reasoning=f"{KEY}?",
        tool_calls={"pay": {"card": 4111111111111111, "note": f"a\n{KEY}"}},
    )
    assert (result.text, result.reasoning) == ("Use [REDACTED]", "[REDACTED]?")
    assert result.tool_calls == [("pay", {"card": "[REDACTED]", "note": "a\n[REDACTED]"})]


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_no_event_gives_the_match_away(endpoint):
    whole = reply(KEY, endpoint=endpoint, reasoning=KEY, tool_calls={"f": {KEY: KEY}})
    script = events(whole, endpoint=endpoint, split=lambda text: [text[:4], text[4:]])
    result = run(REDACT, backend=script, endpoint=endpoint, stream=True)
    assert result.tool_calls == [("f", {"[REDACTED]": "[REDACTED]"})]
    assert b"sk-" not in result.body and b"81x" not in result.body


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endpoint", ["chat", "completions", "responses", "native"])
def test_nor_do_logprobs_token_ids_or_debugging_copies(endpoint, stream):
    whole, scores = reply(KEY, endpoint=endpoint), [{"token": KEY, "bytes": [777]}]
    if endpoint == "responses":
        whole["output"][0]["content"][0]["logprobs"] = scores
        whole["output_text"] = KEY
    elif endpoint == "native":
        whole |= {"tokens": [777], "completion_probabilities": scores}
    else:
        whole["choices"][0] |= {"logprobs": {"content": scores}, "token_ids": [777]}
        whole |= {"__verbose": {"content": KEY}, "nvext": {"completion_token_ids": [777]}}
    for part in whole, *whole.get("choices", ()):
        part.pop("created", part.pop("created_at", None))
    result = run(REDACT, backend=whole, endpoint=endpoint, stream=stream)
    assert result.text == "[REDACTED]"
    assert b"81x" not in result.body and b"777" not in result.body


def test_other_servers_spellings_of_reasoning():
    def said(text):
        details = [{"type": "reasoning.text", "index": 0, "text": text}]
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]
        return chunk(parts, reasoning=text, reasoning_details=details)

    script = [said("sk-Z"), said("q81xw s"), chunk(finish_reason="stop")]
    result = run(REDACT, backend=script, stream=True)
    assert result.body.count(b"[REDACTED] ") == 3 and b"81x" not in result.body
    assert result.json["choices"][0]["message"]["reasoning_details"][0]["text"] == "[REDACTED] s"


def test_a_stored_response_is_redacted_when_it_is_fetched():
    with Rig(REDACT) as rig:
        stored = rig.get("/v1/responses/resp_1", backend=reply(KEY, endpoint="responses"))
        assert stored.text == "[REDACTED]"
        assert rig.get("/props", backend={"content": KEY}).json == {"content": KEY}


@pytest.mark.parametrize("endpoint", [*ENDPOINTS, "completions", "embeddings", "native"])
def test_the_backend_does_not_get_the_match(endpoint):
    sent = json.dumps(run(REDACT, f"It is {KEY}.", endpoint=endpoint).sent)
    assert "It is [REDACTED]." in sent and KEY not in sent


def test_the_history_of_tool_calls_stays_json():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"key": KEY}}
    plugin = {"redact": REDACT["redact"] | {"replacement": '"\\1'}}
    sent = run(plugin, {"messages": [{"content": [call]}]}, endpoint="messages").sent
    assert sent["messages"][0]["content"][0]["input"] == {"key": '"\\1'}


@pytest.mark.parametrize(("off", "counted"), [("prompts", "reply"), ("replies", "prompt")])
def test_either_direction_can_be_left_alone(off, counted):
    def count():
        prefix = f'tokenweir_redactions_total{{where="{counted}"}} '
        lines = rig.get("/metrics").body.decode().splitlines()
        return sum(float(line[len(prefix) :]) for line in lines if line.startswith(prefix))

    with Rig({"redact": REDACT["redact"] | {off: False}}) as rig:
        before = count()
        result = rig.send(KEY, backend=KEY)
        assert count() == before + 1
    assert (KEY in str(result.sent), KEY in result.text) == (off == "prompts", off == "replies")


@pytest.mark.parametrize(
    ("patterns", "said"), [([], "at least one"), (["a*"], "matches everywhere"), (["("], "regular")]
)
def test_useless_patterns_stop_start_up(patterns, said):
    with pytest.raises(StartupError, match=said):
        Rig({"redact": {"patterns": patterns}})


def test_so_are_its_instructions_its_input_items_and_a_compaction():
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": KEY}]},
        {"type": "function_call", "name": "f", "arguments": json.dumps([KEY])},
        {"type": "function_call_output", "output": KEY},
    ]
    stored = {"object": "response", "instructions": KEY, "output": items[:2]}
    compacted = {"object": "response.compaction", "output": items}
    with Rig(REDACT, passthrough=["/v1/*"]) as rig:
        results = [
            rig.get("/v1/responses/r/input_items", backend={"object": "list", "data": items}),
            rig.get("/v1/conversations/c/items", backend={"object": "list", "data": items}),
            rig.send({}, path="/v1/responses/r/cancel", backend=Reply(stored)),
            rig.send({"input": KEY}, path="/v1/responses/compact", backend=Reply(compacted)),
        ]
    assert [result.body.count(b"[REDACTED]") for result in results] == [3] * 4
    assert results[-1].sent["input"] == "[REDACTED]"


@pytest.mark.parametrize(
    ("endpoint", "said"),
    [
        ("chat", Reply({"error": {"message": f"Cannot parse {KEY}", "code": 500}}, 500)),
        ("embeddings", Reply({"detail": [{"input": [KEY]}]}, 422)),
        ("chat", [chunk("a"), {"error": {"message": KEY}}]),
        ("responses", [{"type": "response.failed", "response": {"error": {"message": KEY}}}]),
    ],
)
def test_an_error_does_not_quote_the_match(endpoint, said):
    result = run(REDACT, backend=said, endpoint=endpoint, stream=isinstance(said, list))
    assert b"[REDACTED]" in result.body and b"81x" not in result.body


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        ("embeddings", {"input": [[1, 2]]}),
        ("native", {"prompt": ["a", 7]}),
        ("chat", {"nvext": {"token_data": [7]}}),
    ],
)
def test_a_prompt_of_token_ids_is_refused_unless_it_is_allowed(endpoint, fields):
    refused = run(REDACT, endpoint=endpoint, **fields)
    assert refused.sent is None and "allow_token_ids" in refused.error["message"]
    allowing = {"redact": REDACT["redact"] | {"allow_token_ids": True}}
    assert run(allowing, endpoint=endpoint, **fields).status == 200


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
@pytest.mark.parametrize("said", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "pattern",
    [r"\bJosé\b", "(?i)JOSÉ", "Jos[éè]", "J[a-zé]+", r"(?<=é )J\w+", r"(?P<né>J)[\w-]+(?#é)"],
)
def test_an_accent_matches_in_either_form_and_other_text_keeps_its_own(pattern, typed, said):
    plugin = {"redact": {"patterns": [normalize(typed, pattern)]}}
    text = f"é {normalize(said, 'José, café')}"
    result = assert_same_at_every_split(plugin, text, endpoints=["chat"])
    assert result.text == f"é [REDACTED], {normalize(said, 'café')}"
