"""The chat fields of a request: what they do to the prompt, and which are refused."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_kit import Exchange, calling, chat, tool, vocabulary
from tokenweir.engine.chat import Chat
from tokenweir.util.errors import Reject

QWEN, OSS = "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"
NEMO, R1 = "mistralai-Mistral-Nemo-Instruct-2407", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
USER = {"role": "user", "content": "Hello"}
TOOLS = [tool("f", a={"type": "string"})]
DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(2000), {})


def prompt(template, **body):
    return Exchange(template, **body).turn.prompt


def result(identity, content):
    return {"role": "tool", "tool_call_id": identity, "content": content}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role"),
        ({"messages": [{**USER, "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{**USER, "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [{**USER, "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [result([], "")]}, "messages[0].tool_call_id"),
        ({"tools": {}}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [tool("")]}, "tools[0].function.name"),
        ({"tools": [*TOOLS, tool("f")]}, "tools[1].function.name"),
        ({"tools": [tool("f", a=DEEP)]}, "tools"),
        ({"tools": [tool("f", a={"description": 1})]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": tool("g"), "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"function_call": {"name": "f"}}, "function_call"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"chat_template_kwargs": {"model_identity": 1}, "tools": TOOLS}, "chat_template_kwargs"),
        ({"reasoning_effort": 1}, "reasoning_effort"),
        ({"add_generation_prompt": 1}, "add_generation_prompt"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_refusal_names_the_field(body, param):
    with pytest.raises(Reject) as refusal:
        Exchange(OSS, **body)
    assert (refusal.value.status, refusal.value.param) == (400, param)


_WORDS = st.sampled_from(
    [
        *("role", "assistant", "tool", "content", "tool_calls", "function", "name", "arguments"),
        *("type", "object", "string", "properties", "required", "enum", "const", "anyOf", "allOf"),
        *("$ref", "#", "pattern", "maxLength", "additionalProperties", "a", "\ud83e", '"/\\\n'),
    ]
)
_JSON = st.recursive(
    _WORDS | st.sampled_from([None, True, False, 1, 1.5, -1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.sampled_from([QWEN, "Qwen3-Coder"]), _WORDS, st.dictionaries(_WORDS, _JSON, max_size=3))
def test_no_schema_fails_auto(template, name, schema):
    whole = {"function": {"name": name + "1", "parameters": schema}}
    assert Exchange(template, tools=[tool(name, **schema), whole]).allows("Hello")


@given(st.sampled_from([QWEN, OSS, R1]), st.dictionaries(_WORDS, _JSON), _JSON)
def test_any_message_or_choice_works_or_is_refused(template, message, choice):
    for body in ({"messages": [USER, {"role": "assistant", **message}]}, {"tool_choice": choice}):
        try:
            assert "Hello" in prompt(template, tools=TOOLS, **body)
        except Reject as refusal:
            assert refusal.param.startswith(next(iter(body)))


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [], "tool_choice": "auto", "functions": [], "chat_template_kwargs": {}},
        {"tools": TOOLS, "tool_choice": "none", "function_call": "none"},
        dict.fromkeys(["tools", "tool_choice", "reasoning_effort", "chat_template"]),
    ],
)
def test_without_tools_or_reasoning_a_reply_is_free_and_needs_no_reader(body):
    turn = Exchange("Qwen-Qwen2.5-7B-Instruct", **body).turn
    assert turn.prompt == prompt("Qwen-Qwen2.5-7B-Instruct")
    assert (turn.grammar, turn.new_reader(), turn.spelt) == (None, None, frozenset())


@pytest.mark.parametrize("source", [None, "{% if %}"])
def test_a_model_without_a_usable_template_refuses_chat(source):
    with pytest.raises(Reject, match="use /v1/completions"):
        Chat(source, vocabulary("text")).prepare({"messages": [USER]}, None)


def test_the_generic_form_suits_a_template_with_two_roles_that_must_alternate():
    messages = [{"role": "system", "content": "Be brief."}, USER, calling(("f", {"a": "é"}))]
    messages += [result("call_0", "One"), {"role": "user", "content": "And?"}]
    first, call, results, last = prompt(
        "google-gemma-2-2b-it", messages=messages, tools=TOOLS
    ).split("<end_of_turn>\n")
    assert re.search(r'user\nBe brief\..*"name": "f".*<tool_call>.*Hello$', first, re.DOTALL)
    assert call.endswith('model\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>')
    assert results.endswith("user\nThe result of f:\nOne\n\nAnd?")
    assert last == "<start_of_turn>model\n"


def test_parallel_calls_meet_their_results_where_a_message_holds_one_call():
    messages = [USER, calling(("f", {}), ("g", {})), result("call_1", "G"), result("call_0", "F")]
    pairs = re.findall(r'functions\.(\w) to=assistant.*?"(\w)"', prompt(OSS, messages=messages))
    assert pairs == [("f", "F"), ("g", "G")]


def test_mistral_gets_ids_of_nine_characters_and_keeps_its_own():
    reader = Exchange(NEMO, tools=TOOLS).turn.new_reader()
    own = reader.push('[TOOL_CALLS][{"name": "f", "arguments": {')[0]["tool_calls"][0]["id"]
    message = calling(("f", {}), ("f", {}))
    message["tool_calls"][0]["id"] = own
    messages = [USER, message, result(own, "A"), result("call_1", "B")]
    ids = re.findall(r'id": "([a-zA-Z0-9]{9})"', prompt(NEMO, messages=messages))
    assert ids[:2] == ids[2:]
    assert own == ids[0] != ids[1]


def test_legacy_calls_in_the_history_are_calls():
    legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": "x"}'}}
    old = [USER, legacy, {"role": "function", "name": "f", "content": "A"}]
    new = [USER, calling(("f", {"a": "x"})), result("call_0", "A")]
    assert prompt(OSS, messages=old) == prompt(OSS, messages=new)


@pytest.mark.parametrize("content", ["<think>\nHm\n</think>\n\nHi", "Hm</think>Hi"])
def test_reasoning_left_in_an_earlier_answer_is_dropped_as_the_template_would(content):
    def after(answer):
        return prompt(QWEN, messages=[USER, {"role": "assistant", "content": answer}, USER])

    assert after(content) == after("Hi")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("content", [None, "Wait"])
@pytest.mark.parametrize("template", [QWEN, OSS, "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_reasoning_behind_a_call_goes_back_to_the_model(template, content, field):
    message = calling(("f", {}), content=content, **{field: "Because"})
    text = prompt(template, messages=[USER, message, result("call_0", "A")])
    assert "Because" in text
    assert (content or "") in text


def test_kwargs_and_reasoning_effort_reach_the_template():
    off = prompt(QWEN, chat_template_kwargs={"enable_thinking": False})
    assert off.endswith("<think>\n\n</think>\n\n")
    assert prompt(QWEN, reasoning_effort="none") == off
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    assert prompt(QWEN, reasoning_effort="none", **on) == prompt(QWEN)
    assert "Reasoning: high" in prompt(OSS, reasoning_effort="high")
    assert Exchange(QWEN, reasoning_effort="none").turn.new_reader() is None
    assert prompt(R1, reasoning_effort="none") == prompt(R1) + "</think>\n\n"


@pytest.mark.parametrize("template", [QWEN, OSS, NEMO, "Qwen3.5-4B"])
def test_a_final_message_is_continued_as_content(template):
    messages = [USER, {"role": "assistant", "content": "Once upon "}]
    exchange = Exchange(template, messages=messages, continue_final_message=True)
    assert exchange.turn.prompt.endswith("Once upon ")
    assert exchange.read("a time") == {"content": "a time"}


def test_the_request_is_left_as_it_came():
    body = {"messages": [USER, calling(("f", {"a": "</s>"}), content="Hm")], "tools": TOOLS}
    before = repr(body)
    chat(QWEN).prepare({**body, "continue_final_message": True}, None)
    assert repr(body) == before
