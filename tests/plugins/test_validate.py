import pytest

from harness import REQUEST
from tokenweir.testing import Rig, run
from tokenweir.util.errors import StartupError

CALL = {"id": "t1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "now"}}
PARTS = [
    {"type": "text", "text": "a"},
    {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}},
    {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
    {"type": "file", "file": {"file_id": "f"}},
]
AS_OPENAI_DOCUMENTS = [
    {"messages": [{"role": "developer", "content": "a"}, {"role": "user", "content": PARTS}]},
    {
        "messages": [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
            {"role": "tool", "tool_call_id": "t1", "content": "ok"},
            {"role": "function", "name": "f", "content": None},
        ]
    },
    dict.fromkeys(["stream", "stream_options", "tools", "tool_choice", "stop", "n", "nvext"]),
    {"tools": [TOOL], "tool_choice": TOOL},
    {"tools": [{"type": "custom", "custom": {"name": "c"}}], "tool_choice": "required"},
    {"tools": [], "tool_choice": "none"},
    {"stop": "END", "max_tokens": 64.0, "top_k": 20.0, "temperature": 1, "logit_bias": {"7": -100}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
    {"logprobs": True, "top_logprobs": 20, "reasoning_effort": "low", "store": False},
]
AS_CLIENTS_ALSO_SEND = [
    {"model": None},
    {"stop": list("abcdef")},
    {"stop": []},
    {"max_tokens": -1},
    {"seed": 10**30},
    {"stream_options": {"include_usage": None}},
    {"chat_template_kwargs": {"x": False}},
    {"logit_bias": [[7, 1.5]]},
    {"response_format": {"type": "json_schema", "schema": {}}},
    {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {}}]}]},
    {"messages": [{"role": "assistant", "content": "", "reasoning_content": "hm"}]},
    *(
        {"messages": [{"role": "user", "content": [part]}]}
        for part in [
            {"type": "image_url", "image_url": None, "uuid": "x"},
            {"type": "input_audio", "uuid": "x"},
            {"image_url": "data:,"},
        ]
    ),
    {"messages": [{"role": "user", "content": None}]},
    {"messages": [{"role": "System", "content": "a"}, {"role": "ipython", "content": "a"}]},
    {"messages": [{"role": "system", "tools": [TOOL]}], "tool_choice": TOOL},
    {"messages": [{"role": "developer", "tools": [TOOL]}], "tool_choice": "required"},
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": {}}}]}]},
    {"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "f"}}},
    {"response_format": {}},
    {"logprobs": True, "top_logprobs": -1},
]


@pytest.mark.parametrize("fields", AS_OPENAI_DOCUMENTS + AS_CLIENTS_ALSO_SEND)
def test_what_ordinary_clients_send_passes_unchanged(fields):
    assert run("validate", REQUEST, **fields).sent == REQUEST | fields


def test_strict_takes_what_openai_documents_and_no_more():
    with Rig([{"validate": {"strict": True}}]) as rig:
        assert {rig.send(REQUEST, **fields).status for fields in AS_OPENAI_DOCUMENTS} == {200}
        assert {rig.send(REQUEST, **fields).status for fields in AS_CLIENTS_ALSO_SEND} == {400}
        misspelt = rig.send(REQUEST, temprature=1)
        assert (
            misspelt.error["message"]
            == "temprature is not a known field; did you mean temperature?"
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 3.5}, "temperature must be between 0 and 2, got 3.5"),
        ({"temperature": "1"}, 'temperature must be a number, got "1"'),
        ({"temperature": float("nan")}, "temperature must be a number, got NaN"),
        ({"top_p": float("inf")}, "top_p must be between 0 and 1, got Infinity"),
        ({"n": True}, "n must be an integer, got true"),
        ({"max_tokens": 1.5}, "max_tokens must be an integer, got 1.5"),
        ({"max_tokens": -2}, "max_tokens must be at least -1, got -2"),
        ({"stop": ["a", 5]}, "stop[1] must be a string, got 5"),
        ({"logit_bias": {"7": 101}}, "logit_bias.7 must be between -100 and 100, got 101"),
        ({"repetition_penalty": 0}, "repetition_penalty must be greater than 0, got 0"),
        ({"nvext": {"ignore_eos": "yes"}}, 'nvext.ignore_eos must be true or false, got "yes"'),
        ({"messages": []}, "messages must have at least 1 item, got 0"),
        ({"messages": None}, "messages must be an array, got null"),
        ({"messages": ["hi"]}, 'messages[0] must be an object, got "hi"'),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages[0].content[0].text is required",
        ),
        (
            {"messages": [{"role": "usr", "content": "cut \ud83e"}]},
            'messages[0].role must be one of "system", "developer", "user", "assistant", "tool", '
            '"function", got "usr"',
        ),
        ({"tools": [{"type": "function"}]}, "tools[0].function is required"),
        ({"tools": [{"name": "f"}]}, "tools[0].function is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].image_url is required",
        ),
        ({"tool_choice": "required"}, 'tool_choice is "required", but there are no tools'),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "then"}}},
            "tool_choice.function.name must name a tool (now), got 'then'",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema is required"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs to be true"),
    ],
)
def test_a_refusal_says_what_was_sent_and_what_is_allowed(fields, message):
    result = run("defaults", REQUEST | fields)
    assert (result.status, result.error["message"]) == (400, message)
    assert result.error["param"] == message.split()[0]
    assert result.sent is None


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("completions", {"prompt": ""}, None),
        ("completions", {"prompt": [[1, 200_000], [2]], "logprobs": 5, "echo": True}, None),
        ("completions", {"prompt": "a", "logprobs": 20, "n": 32, "best_of": 32}, None),
        ("completions", {"prompt_embeds": "AAAA"}, None),
        ("embeddings", {"content": "a"}, None),
        ("embeddings", {}, "input"),
        ("completions", {}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt[0]"),
        ("completions", {"prompt": "a", "n": 3, "best_of": 2}, "best_of"),
        ("embeddings", {"input": ["a", "b"], "encoding_format": "base64"}, None),
        ("embeddings", {"input": 5}, "input"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("responses", {"temperature": 9}, "temperature"),
    ],
)
def test_the_other_endpoints(path, body, param):
    result = run("defaults", body, path=f"/v1/{path}")
    assert result.json.get("error", {}).get("param") == param
    assert result.status == (400 if param else 200)


def test_limits_and_roles_change_single_rules_for_their_own_entry():
    limits = {"temperature": {"maximum": 5}, "top_k": {"maximum": 50}, "n": {"maximum": None}}
    with Rig([{"validate": {"limits": limits, "roles": ["judge"]}}]) as rig:
        messages = [{"role": "judge", "content": "a"}]
        assert rig.send(REQUEST, temperature=4, n=500, messages=messages).status == 200
        assert "between 0 and 5" in rig.send(REQUEST, temperature=6).error["message"]
        assert rig.send(REQUEST, nvext={"top_k": 51}).error["param"] == "nvext.top_k"
        assert run("defaults", REQUEST, temperature=4, top_k=51).error["param"] == "temperature"


@pytest.mark.parametrize("by_endpoint", [False, True])
def test_the_operators_own_schema(by_endpoint):
    schema = {"required": ["user"], "properties": {"user": {"pattern": "^team-"}}}
    with Rig([{"validate": {"schema": {"chat": schema} if by_endpoint else schema}}]) as rig:
        assert rig.send(REQUEST).error["message"] == "user is required"
        assert rig.send(REQUEST, user="x").error["message"] == 'user must match ^team-, got "x"'
        assert rig.send(REQUEST, user="team-a").status == 200
        embedded = rig.send({"input": "a"}, path="/v1/embeddings")
        assert embedded.status == (200 if by_endpoint else 400)


async def test_a_schemas_ref_is_never_fetched(proxy, upstream):
    with pytest.raises(StartupError, match="schema: not a usable JSON Schema"):
        await proxy([{"validate": {"schema": {"$ref": f"{upstream.url}/schema.json"}}}])
    assert not upstream.requests
