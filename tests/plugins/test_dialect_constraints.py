"""`translate_dialect`: whatever constrains an answer is honoured, or refused by name."""

import json

import jsonschema
import pytest

from harness import CHAT, REQUEST

TEXT, NATIVE = "/v1/completions", "/completion"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BASE = {CHAT: REQUEST, MESSAGES: REQUEST, RESPONSES: {"input": "a"}}
BASE |= {path: {"prompt": "a"} for path in (TEXT, NATIVE)}
DIALECTS = ["vllm", "vllm-legacy", "vllm-any", "dynamo", "sglang", "llamacpp", "ollama", "openai"]
ANY, GBNF = {"type": "object"}, 'root ::= "a"'
SCHEMA = ANY | {"properties": {"a": {"type": "string"}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
JSON_MODE = {"type": "json_object"}
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
FLAT_F, FLAT_G = ({"type": "function", "name": name} for name in "fg")


def named(schema):
    return {"name": "response", "schema": schema, "strict": True}


def chat_format(schema=SCHEMA):
    return {"response_format": {"type": "json_schema", "json_schema": named(schema)}}


def text_format(schema=SCHEMA):
    return {"text": {"format": {"type": "json_schema", **named(schema)}}}


def outputs(**members):
    return {"structured_outputs": members}


OUTPUT_CONFIG = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}


@pytest.fixture
def send(proxy, upstream):
    async def post(dialect, path, fields):
        if dialect == "vllm-any":  # No config names it: it is a vLLM that tells no version.
            upstream.lists("m", owner="vllm")
            dialect = "auto"
        return await (await proxy(backend={"dialect": dialect})).post(path, BASE[path] | fields)

    return post


@pytest.mark.parametrize(
    ("dialect", "path", "sent", "expected"),
    [
        ("vllm", CHAT, {"grammar": GBNF}, outputs(grammar=GBNF)),
        ("vllm", TEXT, {"json_schema": json.dumps(SCHEMA)}, outputs(json=SCHEMA)),
        ("vllm", CHAT, {"regex": "a", "guided_regex": "a"}, outputs(regex="a")),
        ("vllm", CHAT, {"response_format": JSON_MODE | {"schema": SCHEMA}}, outputs(json=SCHEMA)),
        ("vllm", CHAT, outputs(regex="a", grammar=""), outputs(regex="a")),
        ("vllm", RESPONSES, {"guided_choice": ["a"]}, outputs(choice=["a"])),
        (
            "vllm",
            RESPONSES,
            {"guided_regex": "a", "text": {"format": {"type": "text"}}},
            outputs(regex="a") | {"text": {}},
        ),
        ("vllm", MESSAGES, {"guided_json": SCHEMA}, OUTPUT_CONFIG),
        ("vllm", TEXT, {"max_completion_tokens": 99}, {"max_tokens": 99}),
        ("vllm", CHAT, {"n_predict": 9}, {"max_tokens": 9}),
        ("vllm-any", CHAT, outputs(regex="a"), outputs(regex="a") | {"guided_regex": "a"}),
        ("vllm-legacy", CHAT, outputs(choice=["a"]), {"guided_choice": ["a"]}),
        ("vllm-any", RESPONSES, {"guided_json": SCHEMA}, text_format()),
        ("dynamo", CHAT, {"ebnf": GBNF}, {"guided_grammar": GBNF}),
        ("sglang", CHAT, {"json_schema": SCHEMA}, chat_format()),
        ("sglang", CHAT, {"grammar": GBNF}, {"ebnf": GBNF}),
        ("sglang", RESPONSES, {"guided_json": SCHEMA}, text_format()),
        ("sglang", MESSAGES, outputs(json=SCHEMA), OUTPUT_CONFIG),
        ("llamacpp", CHAT, {"ebnf": GBNF}, {"grammar": GBNF}),
        ("llamacpp", CHAT, {"response_format": JSON_MODE}, chat_format(ANY)),
        ("llamacpp", TEXT, chat_format(), {"json_schema": SCHEMA}),
        ("llamacpp", TEXT, {"stop": "x"}, {"stop": ["x"]}),
        ("llamacpp", NATIVE, {"json_schema": SCHEMA, "grammar": ""}, {"json_schema": SCHEMA}),
        ("llamacpp", NATIVE, {"json_schema": {}, "grammar": GBNF}, {"grammar": GBNF}),
        ("llamacpp", NATIVE, {"json_schema": None}, {}),
        ("llamacpp", RESPONSES, text_format(), chat_format() | {"text": {}}),
        ("llamacpp", RESPONSES, {"guided_choice": ["a"]}, {"grammar": GBNF}),
        (
            "llamacpp",
            CHAT,
            {"tools": [F, G], "tool_choice": G},
            {"tools": [G], "tool_choice": "required"},
        ),
        (
            "llamacpp",
            RESPONSES,
            {"tools": [FLAT_F, FLAT_G], "tool_choice": FLAT_G},
            {"tools": [FLAT_G], "tool_choice": "required"},
        ),
        (
            "llamacpp",
            MESSAGES,
            {"tools": [{"name": "f"}, {"name": "g"}], "tool_choice": {"type": "tool", "name": "g"}},
            {"tools": [{"name": "g"}], "tool_choice": {"type": "any"}},
        ),
        ("llamacpp", MESSAGES, {"tools": [{"name": "f"}], "tool_choice": {"type": "none"}}, {}),
        ("ollama", CHAT, {"tools": [F], "tool_choice": "none"}, {}),
        (
            "ollama",
            CHAT,
            {
                "tools": [F, G],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [F]},
                },
            },
            {"tools": [F], "tool_choice": "auto"},
        ),
        ("ollama", CHAT, outputs(json=SCHEMA), chat_format()),
        ("ollama", RESPONSES, {"text": {"format": JSON_MODE}}, text_format(ANY)),
        ("openai", RESPONSES, {"guided_json": SCHEMA}, text_format()),
    ],
)
async def test_what_can_be_translated_is(send, upstream, dialect, path, sent, expected):
    assert (await send(dialect, path, sent)).status == 200
    assert upstream.last.json == BASE[path] | expected


@pytest.mark.parametrize(
    ("dialect", "path", "sent"),
    [
        ("vllm", CHAT, outputs(json=SCHEMA, disable_any_whitespace=True)),
        ("vllm", CHAT, {"response_format": {"type": "structural_tag"}, "n": 2}),
        ("vllm", TEXT, {"n": 2, "best_of": 2, "echo": True}),
        ("vllm", RESPONSES, text_format() | {"previous_response_id": "r"}),
        ("sglang", TEXT, {"regex": "a"}),
        ("sglang", MESSAGES, OUTPUT_CONFIG),
        ("llamacpp", CHAT, {"tools": [F], "tool_choice": "required", "n": 2}),
        ("llamacpp", CHAT, {"json_schema": SCHEMA}),
        ("llamacpp", NATIVE, {"grammar": GBNF}),
        ("llamacpp", NATIVE, {"json_schema": {}}),
        ("ollama", CHAT, {"response_format": JSON_MODE, "logprobs": True}),
        ("ollama", TEXT, {"suffix": "b"}),
        ("openai", CHAT, chat_format(ANY) | {"n": 2, "tools": [F], "tool_choice": F}),
        ("generic", CHAT, {"grammar": "(", "n": 2, "regex": ""}),
    ],
)
async def test_what_a_server_reads_arrives_as_it_was_sent(send, upstream, dialect, path, sent):
    assert (await send(dialect, path, sent)).status == 200
    assert upstream.last.json == BASE[path] | sent


@pytest.mark.parametrize(
    ("dialect", "path", "sent"),
    [
        ("ollama", CHAT, {"n": 2}),
        ("ollama", CHAT, {"tool_choice": "required", "tools": [F]}),
        ("ollama", CHAT, {"tool_choice": F, "tools": [F]}),
        ("ollama", MESSAGES, {"tool_choice": {"type": "any"}}),
        ("ollama", CHAT, {"logit_bias": {"7": -100}}),
        ("ollama", CHAT, {"grammar": GBNF}),
        ("ollama", CHAT, {"functions": [{"name": "f"}]}),
        ("ollama", TEXT, chat_format()),
        ("ollama", TEXT, {"echo": True}),
        ("ollama", RESPONSES, {"previous_response_id": "r"}),
        ("ollama", RESPONSES, {"background": True}),
        ("ollama", MESSAGES, OUTPUT_CONFIG),
        ("llamacpp", CHAT, {"regex": "a"}),
        ("llamacpp", CHAT, outputs(structural_tag="{}")),
        ("llamacpp", CHAT, {"bad_words": ["a"]}),
        ("llamacpp", TEXT, {"suffix": "b"}),
        ("llamacpp", TEXT, {"best_of": 2}),
        ("llamacpp", RESPONSES, {"include": ["message.output_text.logprobs"]}),
        ("llamacpp", RESPONSES, {"tool_choice": {"type": "web_search"}}),
        ("llamacpp", MESSAGES, {"grammar": GBNF}),
        ("sglang", CHAT, outputs(json=SCHEMA, disable_any_whitespace=True)),
        ("sglang", CHAT, {"web_search_options": {}}),
        ("sglang", TEXT, {"suffix": "b"}),
        ("sglang", RESPONSES, {"regex": "a"}),
        ("sglang", RESPONSES, {"prompt": {"id": "p"}}),
        ("vllm", TEXT, {"best_of": 2}),
        ("vllm", RESPONSES, {"conversation": "c"}),
        ("vllm", MESSAGES, {"guided_regex": "a"}),
        ("openai", CHAT, {"grammar": GBNF}),
    ],
)
async def test_the_rest_is_refused_by_name(send, upstream, dialect, path, sent):
    error, field = (await send(dialect, path, sent)).error, next(iter(sent))
    assert (error["code"], error["param"].partition(".")[0]) == ("unsupported_parameter", field)
    assert f"({dialect}) cannot honour {field}" in error["message"]
    assert not upstream.requests


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp", "ollama", "dynamo"])
async def test_a_thread_that_the_server_never_stored_is_asked_for_whole(send, dialect):
    assert (await send(dialect, MESSAGES, {"thread": {"type": "create"}})).status == 200
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    result = await send(dialect, MESSAGES, {"thread": thread})
    assert (result.status, result.error["details"]) == (400, {"error_code": "thread_not_found"})


async def test_of_two_constraints_neither_is_dropped(send):
    result = await send("llamacpp", CHAT, {"grammar": GBNF} | chat_format())
    assert result.error["message"].startswith("grammar and response_format both")


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_defaults_and_what_agents_always_send_pass(send, upstream, dialect):
    usual = {"n": 1, "logit_bias": {}, "tools": [F], "tool_choice": "auto", "stop": [], "top_p": 1}
    usual |= {"parallel_tool_calls": False, "response_format": {"type": "text"}, "functions": None}
    codex = {"store": False, "background": False, "previous_response_id": None}
    codex |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    plain = {"best_of": 1, "echo": False, "suffix": "", "logit_bias": None}
    for path, fields in [(CHAT, usual), (RESPONSES, usual | codex), (TEXT, plain)]:
        assert (await send(dialect, path, fields)).status == 200
        assert upstream.last.json == BASE[path] | fields


OFF = {"guided_json": {}, "guided_grammar": "", "guided_regex": "", "guided_choice": []}


@pytest.mark.parametrize("dialect", [*DIALECTS, "generic"])
async def test_empty_constraints_are_none_and_conflict_with_nothing(send, upstream, dialect):
    blanks = {} if dialect == "generic" else {"guided_whitespace_pattern": ""}
    for off in (OFF | blanks, {"nvext": OFF | blanks}, {"guided_grammar": "\n"}):
        assert (await send(dialect, CHAT, off | chat_format())).status == 200
        assert upstream.last.json == REQUEST | chat_format()


async def test_the_embedded_engine_takes_them_for_none_too(engine):
    result = await (await engine()).chat(**OFF | {"guided_choice": ["yes"]}, max_tokens=9)
    assert result.json["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize(
    ("dialect", "path", "own"),
    [
        ("vllm", TEXT, {"n": 1, "best_of": 1, "guided_json": {}, "guided_grammar": ""}),
        ("llamacpp", NATIVE, {"grammar": "", "logit_bias": [], "n_predict": 9, "mirostat": 0}),
    ],
)
async def test_sillytaverns_request_passes(send, upstream, dialect, path, own):
    shared = {"max_tokens": 9, "temperature": 0.7, "top_p": 0.5, "top_k": 0, "min_p": 0}
    shared |= {"frequency_penalty": 0, "presence_penalty": 0, "stop": ["\nUser:"], "logprobs": 10}
    shared |= {"repetition_penalty": 1.2, "min_tokens": 0, "ignore_eos": False, "seed": -1}
    shared |= {"skip_special_tokens": True, "spaces_between_special_tokens": True}
    assert (await send(dialect, path, shared | own)).status == 200
    assert upstream.last.json.keys().isdisjoint({"grammar", "structured_outputs", *OFF})


PET = ANY | {"properties": {"kind": {"const": "cat"}, "age": {"type": "integer", "default": 1}}}
PERSON = {
    "$defs": {"Pet": PET},
    "properties": {
        "name": {"type": "string"},
        "pet": {"allOf": [{"$ref": "#/$defs/Pet"}], "description": "Hers"},
        "others": {"type": "array", "items": {"oneOf": [PET], "discriminator": {}}},
        "friend": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": None},
    },
    "required": ["name"],
}


async def test_openai_gets_an_ordinary_schema_in_a_form_that_it_enforces(send, upstream):
    await send("openai", CHAT, {"guided_json": PERSON})
    closed = {"additionalProperties": False}
    pet = ANY | closed | {"required": ["kind", "age"]}
    pet["properties"] = {"kind": {"const": "cat"}, "age": {"type": "integer"}}
    strict = ANY | closed | {"$defs": {"Pet": pet}, "required": list(PERSON["properties"])}
    strict["properties"] = {
        "name": {"type": "string"},
        "pet": {"$ref": "#/$defs/Pet"},
        "others": {"type": "array", "items": {"anyOf": [pet]}},
        "friend": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    }
    assert upstream.last.json == REQUEST | chat_format(strict)
    answer = {"name": "a", "pet": {"kind": "cat", "age": 1}, "others": [], "friend": None}
    jsonschema.validate(answer, strict)
    jsonschema.validate(answer, PERSON)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array"}, "root is an object"),
        ({"properties": {"a": ANY | {"additionalProperties": {}}}}, "#/properties/a"),
        ({"properties": {"a": {}}, "required": ["b"]}, "list their properties"),
        ({"properties": {"next": {"$ref": "#"}}}, "would hold itself"),
    ],
)
async def test_a_schema_that_openai_cannot_enforce_is_refused(send, upstream, schema, cause):
    error = (await send("openai", CHAT, {"guided_json": schema})).error
    assert error["param"] == "guided_json" and cause in error["message"]
    assert not upstream.requests
