"""The grammar and the reader together, on replies that no template would write."""

import json
import random
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_kit import Exchange, parsed, tool
from tokenweir.util.errors import Reject

QWEN, CODER, THINKER = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"
LLAMA, OSS = "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"
NEMO, GEMMA = "mistralai-Mistral-Nemo-Instruct-2407", "google-gemma-2-2b-it"
ONE_OF_EACH = [
    *(QWEN, THINKER, LLAMA, OSS, NEMO, GEMMA, "mistralai-Ministral-3-14B-Reasoning-2512"),
    *("GLM-4.6", "ByteDance-Seed-OSS", "MiniMax-M2", "NVIDIA-Nemotron-Nano-v2", "Cohere2MoE"),
    "meetkai-functionary-medium-v3.1",
]
TOOLS = [tool("f", a={"type": "string"}, b={"type": "integer"}), tool("g")]
F = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
G = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
NEXT = "<|end|><|start|>assistant"


def with_schema(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def xml(**values):
    arguments = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items()
    )
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "reply", "message"),
    [
        (QWEN, "  a < b \n", {"content": "  a < b \n"}),
        (QWEN, "", {}),
        (QWEN, "<think>\n\n</think>\n\nHi", {"content": "Hi"}),
        (QWEN, f"Sure.\n\n{F}\n", {"content": "Sure.", "calls": [["f", '{"a": "x"}']]}),
        (THINKER, "Hm </thin</think>Hi", {"reasoning_content": "Hm </thin", "content": "Hi"}),
        (CODER, "<function=g>\n</function>\n</tool_call>", {"calls": [["g", "{}"]]}),
        (GEMMA, f"{G}\n{G}", {"calls": [["g", "{}"]] * 2}),
        (LLAMA, '<|python_tag|>{"name": "g", "parameters": {}}', {"calls": [["g", "{}"]]}),
        (LLAMA, '{"type":"function","name":"g","parameters":{}}', {"calls": [["g", "{}"]]}),
        (LLAMA, '{"age": 3}', {"content": '{"age": 3}'}),
        (LLAMA, 'Say {"name": "g"}', {"content": 'Say {"name": "g"}'}),
        (NEMO, '[TOOL_CALLS] [{"name": "g", "arguments": {}}]', {"calls": [["g", "{}"]]}),
        (
            OSS,
            f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>Wait{NEXT}"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
            {"reasoning_content": "Hm", "content": "Wait", "calls": [["g", "{}"]]},
        ),
        ("google-gemma-4-31B-it", "Hi", {"content": "Hi"}),
    ],
)
@pytest.mark.parametrize("markers", ["tokens", "text"])
def test_what_models_write(template, markers, reply, message):
    exchange = Exchange(template, markers, tools=TOOLS)
    assert exchange.allows(reply)
    assert exchange.read(reply) == message


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (QWEN, 'So \n<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        (QWEN, '<tool_call>\n{"name": "f", "arguments": 3}\n</tool_call> '),
        (QWEN, '<tool_call>\n{"name": "f'),
        (CODER, "<tool_call><function=other></function></tool_call>"),
        (LLAMA, ' {"name": "Ada", "parameters": {}}'),
        (NEMO, "[TOOL_CALLS] none"),
    ],
)
@pytest.mark.parametrize("markers", ["tokens", "text"])
def test_what_is_not_a_call_is_ruled_out_and_would_be_content(template, markers, reply):
    exchange = Exchange(template, markers, tools=TOOLS)
    assert not exchange.allows(reply)
    assert exchange.read(reply) == {"content": reply}


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("google-gemma-4-31B-it", "<|channel>thought\nHm\n<channel|>Hi"),
        ("tencent-Hy3", "Hm</think:opensource>Hi"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Hm\n</think>\n\nHi"),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            "<|START_THINKING|>Hm<|END_THINKING|><|START_RESPONSE|>Hi<|END_RESPONSE|>",
        ),
    ],
)
def test_reasoning_of_models_whose_templates_leave_it_out_of_the_history(template, reply):
    exchange = Exchange(template, tools=TOOLS, reasoning_effort="high")
    assert exchange.allows(reply)
    assert exchange.read(reply) == {"reasoning_content": "Hm", "content": "Hi"}


def test_a_marker_spelt_with_ordinary_tokens_still_begins_a_constrained_call():
    exchange = Exchange(QWEN, tools=TOOLS)
    assert exchange.allows(exchange.words.defuse("<tool_call>") + F.removeprefix("<tool_call>"))
    assert not exchange.allows(exchange.words.defuse("<tool_call> and more"))


@given(st.lists(st.sampled_from([*'<>/ \n{}"\\a', "<tool_call>", "think>", "<function=", "f"])))
def test_text_without_a_call_or_a_thought_is_kept_whole(parts):
    text = "." + "".join(parts)
    assert Exchange(THINKER, tools=TOOLS[1:], reasoning_effort="none").read_parts(
        [".", *parts]
    ) == {"content": text}


@given(st.sampled_from([QWEN, THINKER, OSS, NEMO]), st.data())
def test_any_text_reads_the_same_however_it_is_split(template, data):
    words = [F, xml(a="x", b=1), '[TOOL_CALLS][{"name": "g", "arguments": {}}', "<think>"]
    words += ["</think>", NEXT, "<|channel|>analysis<|message|>", " to=functions.g", " \n", '\\"']
    word = st.sampled_from(words)
    cut_word = st.builds(lambda text, size: text[:size], word, st.integers(1, 70))
    text = "".join(data.draw(st.lists(word | cut_word, max_size=5)))
    exchange, cut = Exchange(template, tools=TOOLS), data.draw(st.booleans())
    assert exchange.read_parts(text, cut) == exchange.read_parts([text], cut)


@pytest.mark.parametrize(("template", "reply"), [(QWEN, F), (CODER, xml(a='x"y', b=12))])
def test_a_cut_call_is_a_prefix_and_is_valid_only_when_whole(template, reply):
    exchange = Exchange(template, tools=TOOLS)
    [(_, whole)] = exchange.read(reply)["calls"]
    for size in range(1, len(reply) + 1):
        message = exchange.read_parts(reply[:size], cut=True)
        if "calls" not in message:
            assert message == {"content": reply[:size]}
            continue
        [(_, arguments)] = message.pop("calls")
        assert not message
        if arguments != whole:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    assert arguments == whole


def test_arguments_and_reasoning_stream_as_they_come():
    reader = Exchange(THINKER, tools=TOOLS).turn.new_reader()
    assert reader.push("Hm") == [{"reasoning_content": "Hm"}]
    first = reader.push("</think><tool_call><function=f>")[0]["tool_calls"][0]
    assert first["function"] == {"name": "f", "arguments": ""}
    reader.push("<parameter=a>\none")
    for text, fragment in [(" two", " two"), ('"', '\\"')]:
        call = {"index": 0, "function": {"arguments": fragment}}
        assert reader.push(text) == [{"tool_calls": [call]}]


@pytest.mark.parametrize("run", [" ", "<", "<tool_call>", "<tool_call><function=f><parameter="])
def test_the_reader_looks_only_a_short_way_ahead(run):
    reader = Exchange(CODER, tools=TOOLS).turn.new_reader()
    for text in [run] * 50 + [" "] * 2000 + ["x"] * 2000:
        reader.push(text)
        assert len(reader._text) < 400


@pytest.mark.parametrize(
    ("schema", "written", "value", "forbidden"),
    [
        ({"type": "string"}, "\n 12 \n", "\n 12 \n", None),
        ({"type": "string"}, "", "", None),
        ({"type": "string", "enum": ["1", "true"]}, "1", "1", "2"),
        ({"enum": ["a", 1]}, "1", 1, "b"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é\n", "é\n", "abcd"),
        ({"type": "string", "pattern": r"^\d+/[a-z]$"}, "12/a", "12/a", "12/ab"),
        ({"type": "string", "pattern": "b"}, "abc", "abc", "ac"),
        ({"type": "boolean"}, "False", False, "None"),
        ({"type": "number", "maximum": 2}, "-1.5", -1.5, "3"),
        ({"type": ["string", "null"]}, "null", None, None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, "3", "3", None),
        ({}, '{"x": [1]}', {"x": [1]}, None),
        ({}, "NaN", "NaN", None),
        ({"$ref": "#/$defs/unit"}, "1", "1", "2"),
        ({"allOf": [{"$ref": "#/$defs/unit"}], "title": "Unit"}, "1", "1", "2"),
        ({"type": "array", "items": {"$ref": "#/$defs/unit"}}, '["1"]', ["1"], "[1]"),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"a": []}]', [{"a": []}], "[{}]"),
    ],
)
def test_a_tagged_value_is_typed_and_held_by_its_schema(schema, written, value, forbidden):
    whole = {"properties": {"a": schema}, "required": ["a"], "$defs": {"unit": {"enum": ["1"]}}}
    exchange = Exchange(CODER, tools=with_schema(whole), tool_choice="required")
    assert exchange.allows(xml(a=written))
    assert parsed(exchange.read(xml(a=written))) == [("f", {"a": value})]
    assert forbidden is None or not exchange.allows(xml(a=forbidden))


def test_tagged_arguments_come_once_each_in_any_order():
    exchange = Exchange(CODER, tools=TOOLS)
    assert exchange.allows(xml(b=1, a="x"))
    assert not exchange.allows(xml(b=1))
    assert not exchange.allows(xml(a="x", c=1))
    assert not exchange.allows(xml(a="x", b=1).replace("=b", "=a"))
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    exchange = Exchange(CODER, tools=with_schema(schema))
    assert exchange.allows(xml(a="1", ab=2))
    assert not exchange.allows(xml(ab="x"))
    assert parsed(exchange.read(xml(a="1", ab=2))) == [("f", {"a": "1", "ab": 2})]
    many = {f"p{n}": {"type": "integer"} for n in range(70)}
    assert Exchange(CODER, tools=[tool("f", **many)]).allows(xml(p69=1, p0=2))


def test_tool_choice():
    def allowed(**body):
        exchange = Exchange(QWEN, tools=TOOLS, **body)
        replies = {"text": "Hi", "f": F, "g": G, "both": F + G, "preface": "Hi" + F}
        replies["thought"] = "<think>Hm</think>\n\n" + F
        return {name for name, reply in replies.items() if exchange.allows(reply)}

    everything = {"text", "f", "g", "both", "preface", "thought"}
    only_g = [{"type": "function", "function": {"name": "g"}}]
    assert allowed() == everything
    assert allowed(parallel_tool_calls=False) == everything - {"both"}
    assert allowed(tool_choice="required") == allowed(tool_choice="any")
    assert allowed(tool_choice="required") == {"f", "g", "both", "thought"}
    assert allowed(tool_choice="required", reasoning_effort="none") == {"f", "g", "both"}
    assert allowed(tool_choice={"type": "function", "function": {"name": "f"}}) == {"f", "thought"}
    for mode, names in (("auto", {"text", "g"}), ("required", {"g"})):
        subset = {"mode": mode, "tools": only_g}
        assert allowed(tool_choice={"type": "allowed_tools", "allowed_tools": subset}) == names
    assert Exchange(QWEN, tools=TOOLS, tool_choice="none").read(F) == {"content": F}


@pytest.mark.parametrize("template", [QWEN, CODER])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$ref": "#/missing"}}},
        {"properties": {"a": {"$ref": "other.json"}}},
        {"properties": {"a": {"type": "strnig"}}},
        {"properties": {"a": 3}},
        {"properties": {"a": {"allOf": [3]}}},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": [], "required": "a"},
        {"type": "string"},
        {"anyOf": [{"$ref": "#"}, {"$ref": "#"}], "not": {}},
    ],
    ids=json.dumps,
)
def test_a_schema_with_a_mistake_or_no_value_fails_only_a_required_call(template, schema):
    tools = [tool("g", b={"type": "integer"}), *with_schema(schema)]
    exchange = Exchange(template, tools=tools)
    empty = xml() if template == CODER else G.replace('"g"', '"f"')
    assert exchange.allows(empty)
    assert parsed(exchange.read(empty)) == [("f", {})]
    assert not exchange.allows(empty.replace("=f", "=g").replace('"f"', '"g"'))
    with pytest.raises(Reject, match=r"cannot be enforced|is not valid") as refusal:
        Exchange(template, tools=tools, tool_choice="required")
    assert refusal.value.param == "tools[1].function.parameters"


def test_keywords_that_rule_nothing_out_do_not_fail_a_required_call():
    members = {"format": {"type": "string", "format": "path"}, "title": {"uniqueItems": False}}
    schema = {"$schema": "draft-07", "properties": members, "required": None}
    exchange = Exchange(QWEN, tools=with_schema(schema), tool_choice="required")
    assert exchange.allows(F.replace('"a": "x"', '"format": "x", "title": 1'))
    assert not exchange.allows(F.replace('"a": "x"', '"format": 1'))


@pytest.mark.parametrize(
    "schema", [{"allOf": [{"const": "x"}, True]}, {"oneOf": [{"const": "x"}, {"type": "null"}]}]
)
def test_a_bare_string_is_held_to_combined_schemas(schema):
    exchange = Exchange(CODER, tools=[tool("f", a=schema)], tool_choice="required")
    assert exchange.allows(xml(a="x"))
    assert not exchange.allows(xml(a="y"))


def test_blanks_are_bounded():
    exchange = Exchange(QWEN, tools=TOOLS, tool_choice="required")
    for at in [found.end() for found in re.finditer(r"^|[>:{}]", F)]:
        assert not exchange.allows(F[:at] + " " * 60 + F[at:]), at


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(template, markers):
    members = {
        "n": {"type": "integer", "minimum": 1, "maximum": 11},
        "s": {"type": "string", "maxLength": 3},
        "e": {"enum": ["a", "a1", None]},
        "l": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": members, "required": ["n", "s"]}
    tools = [*with_schema(schema), tool("f1")]
    body = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
    exchange, chance = Exchange(template, markers, **body), random.Random(1)
    replies = [reply for _ in range(6) if (reply := exchange.babble(chance))]
    assert replies
    for reply in replies:
        message = exchange.read_parts(reply)
        assert message["calls"] and "content" not in message, reply
        for name, arguments in parsed(message):
            jsonschema.validate(arguments, schema if name == "f" else {"const": {}})


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_constrained_answer_is_a_call_or_arrives_untouched(template):
    pattern = r"[ \n]{1,2}(<tool_call>|\[TOOL_CALLS\]|a)[ \n]"
    answer = {"lark_grammar": f"start: /{pattern}/"}
    chance = random.Random(1)
    for tools in ([], TOOLS[1:]):
        exchange = Exchange(template, answer=answer, tools=tools)
        replies = [reply for _ in range(6) if (reply := exchange.babble(chance))]
        assert replies
        for message in map(exchange.read_parts, replies):
            if "calls" in message:
                assert tools and "content" not in message
            else:
                assert re.fullmatch(pattern, message["content"])


def test_a_constrained_answer_after_a_thought_is_not_taken_for_another():
    exchange = Exchange(QWEN, answer={"lark_grammar": 'start: "<think>b</think>c"'})
    message = exchange.read("<think>a</think>\n\n<think>b</think>c")
    assert message == {"reasoning_content": "a", "content": "<think>b</think>c"}


def test_a_json_answer_is_not_taken_for_a_bare_call():
    exchange = Exchange(LLAMA, answer={"json_schema": {"type": "object"}}, tools=TOOLS)
    call = '{"name": "g", "parameters": {}}'
    for reply in ('{"name": "Ada"}', call):
        assert exchange.allows(reply)
        assert exchange.read(reply) == {"content": reply}
    assert exchange.allows("<|python_tag|>" + call)
    assert parsed(exchange.read("<|python_tag|>" + call)) == [("g", {})]
