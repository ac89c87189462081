"""`validate` on Responses and Messages."""

import pytest

from tokenweir.testing import Rig, run
from tokenweir_plugins.validate.checker import SchemaCheck

SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
FUNCTION = {"type": "function", "name": "shell", "parameters": SCHEMA, "strict": False}
CODEX = {
    "model": "mock",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"role": "user", "content": "b"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
        {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": ""},
        {"type": "custom_tool_call", "name": "apply_patch", "input": "x", "call_id": "d"},
        {"type": "custom_tool_call_output", "call_id": "d", "output": [{"type": "input_image"}]},
        {"type": "compaction_trigger"},
    ],
    "tools": [
        FUNCTION,
        {"type": "namespace", "name": "agents", "tools": [FUNCTION]},
        {"type": "web_search"},
        {"type": "tool_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark"}},
    ],
    "tool_choice": "auto",
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "reasoning": None,
    "text": {"verbosity": "low"},
    "prompt_cache_key": "k",
    "client_metadata": {"a": "b"},
}
MARKED = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
CLAUDE_CODE = {
    "model": "mock",
    "max_tokens": 32000,
    "system": [MARKED, MARKED],
    "messages": [
        {"role": "user", "content": [MARKED, {"type": "image", "source": {}}]},
        {"role": "system", "content": "b"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": ""}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]},
    ],
    "tools": [
        {"name": "f", "input_schema": SCHEMA, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": []},
    "metadata": {"user_id": "u"},
}
USUAL = {"responses": CODEX, "messages": CLAUDE_CODE}


def without(body, name):
    return {key: value for key, value in body.items() if key != name}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        *USUAL.items(),
        ("responses", {"model": "mock", "prompt": {"id": "pmpt_1"}}),
        ("responses", {"model": "mock", "input": [{"id": "msg_1"}]}),
        ("responses/compact", without(CODEX, "stream")),
        ("responses/input_tokens", {"input": "a", "personality": "b"}),
        ("messages/count_tokens", without(CLAUDE_CODE, "max_tokens")),
    ],
)
def test_what_agents_and_sdks_send_passes_unchanged(path, body, strict):
    assert run([{"validate": {"strict": strict}}], body, path=f"/v1/{path}").sent == body


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        ("responses", {"max_output_tokens": 1}),
        ("responses", {"chat_template_kwargs": {}, "request_id": "r", "top_k": -1}),
        ("responses", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("responses", {"input": [{"role": "ipython", "content": ["a"]}]}),
        ("messages", {"max_tokens": None}),
        ("messages", {"temperature": 1.5}),
        ("messages", {"chat_template_kwargs": {}}),
    ],
)
def test_what_only_other_servers_take_passes_unless_strict(endpoint, fields):
    body = USUAL[endpoint] | fields
    assert run("validate", body, endpoint=endpoint).sent == body
    assert run([{"validate": {"strict": True}}], body, endpoint=endpoint).status == 400


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        *(
            (path, {"temperature": 99}, "temperature must be between 0 and 2, got 99")
            for path in (*USUAL, "responses/compact", "messages/count_tokens")
        ),
        ("responses", {"top_p": float("nan")}, "top_p must be a number, got NaN"),
        ("responses", {"input": 5}, "input must be a string or an array, got 5"),
        ("responses", {"input": [5]}, "input[0] must be an object, got 5"),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0].name is required"),
        ("responses", {"input": [{"role": "usr"}]}, "input[0].role must be one of"),
        ("responses", {"max_output_tokens": "9"}, 'max_output_tokens must be an integer, got "9"'),
        ("responses", {"tools": {}}, "tools must be an array, got an object"),
        ("messages", {"messages": []}, "messages must have at least 1 item, got 0"),
        ("messages", {"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ("messages", {"system": [{"type": "text"}]}, "system[0].text is required"),
        ("messages", {"stop_sequences": "a"}, 'stop_sequences must be an array, got "a"'),
        ("messages", {"max_tokens": -2}, "max_tokens must be at least -1, got -2"),
        ("messages/count_tokens", {"messages": None}, "messages must be an array, got null"),
    ],
)
def test_a_refusal_names_the_field(path, fields, message):
    result = run("validate", USUAL[path.split("/")[0]] | fields, path=f"/v1/{path}")
    assert (result.status, result.sent) == (400, None)
    assert result.error["message"].startswith(message)
    assert (result.json.get("type") == "error") == path.startswith("messages")


def test_limits_hold_on_both():
    limits = {"temperature": {"maximum": 5}, "max_output_tokens": {"maximum": 9}}
    with Rig([{"validate": {"limits": limits}}]) as rig:
        for endpoint in USUAL:
            assert rig.send(endpoint=endpoint, temperature=5).status == 200
            assert rig.send(endpoint=endpoint, temperature=6).status == 400
        assert rig.send(endpoint="responses", max_output_tokens=10).status == 400


@pytest.mark.parametrize("endpoint", USUAL)
def test_a_schema_holds_only_where_it_names_the_endpoint(endpoint):
    schema = {"required": ["user"]}
    assert run([{"validate": {"schema": schema}}], endpoint=endpoint).status == 200
    with Rig([{"validate": {"schema": {endpoint: schema}}}]) as rig:
        assert rig.send(endpoint=endpoint).error["message"] == "user is required"
        assert rig.send(CODEX, path="/v1/responses/compact").sent == CODEX
        assert rig.send(CLAUDE_CODE, path="/v1/messages/count_tokens").sent == CLAUDE_CODE


@pytest.mark.parametrize(("endpoint", "turns"), [("responses", "input"), ("messages", "messages")])
def test_a_long_valid_request_needs_only_the_compiled_check(endpoint, turns, monkeypatch):
    monkeypatch.delattr(SchemaCheck, "decide")
    body = USUAL[endpoint] | {turns: USUAL[endpoint][turns] * 300}
    assert run("validate", body, endpoint=endpoint).status == 200
