"""Conversations that began elsewhere. Each word in capitals must reach the model's prompt."""

import json
import re

import pytest

from chat_kit import NOT_FOR_CHAT, Exchange, calling, every_template, source, tool, vocabulary
from tokenweir.apis.texts import PROMPT_ROLES, prompt_texts
from tokenweir.engine.chat import Chat
from tokenweir.util.errors import Reject

QWEN, HERMES = "Qwen-Qwen3-0.6B", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
TOOLS = [tool("f", a={"type": "string"})]
ARGUMENTS = {"a": "ARGUMENT"}
TEXT = json.dumps(ARGUMENTS)


def says(role, content, **members):
    return {"role": role, "content": content, **members}


def calls(*listed, **members):
    return says("assistant", None, tool_calls=list(listed), **members)


def call(identity="c1", arguments=TEXT, name="f"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content="RESULT", identity="c1", **members):
    return says("tool", content, tool_call_id=identity, **members)


def part(kind, **members):
    return {"type": kind, **members}


ASK, ANSWER, AGAIN = says("user", "QUESTION"), says("assistant", "ANSWER"), says("user", "AGAIN")
THINKING = part("thinking", thinking="pondering", signature="x")
USE = part("tool_use", id="toolu_01", name="f", input=ARGUMENTS)
USED = part("tool_result", tool_use_id="toolu_01", content=[part("text", text="RESULT")])
SDK_CALL = {"toolCallId": "c1", "toolName": "f"}
DETAILS = [part("reasoning.encrypted", data="x"), part("reasoning.text", text="pondering")]
#: Each says what `[ASK, calls(call(), reasoning_content="pondering"), result()]` does.
WITH_THOUGHT = {
    "deepseek": [ASK, calls(call() | {"index": 0}, reasoning_content="pondering"), result()],
    "openrouter": [ASK, calls(call(), refusal=None, reasoning_details=DETAILS), result()],
    "litellm": [ASK, calls(call(), thinking_blocks=[THINKING], function_call=None), result()],
    "anthropic": [
        says("user", [part("text", text="QUESTION", cache_control={"type": "ephemeral"})]),
        says("assistant", [part("redacted_thinking", data="x"), THINKING, USE]),
        says("user", [USED]),
    ],
    "langchain": [
        says("human", "QUESTION"),
        says(
            "ai", [THINKING, USE], tool_calls=[{"id": "toolu_01", "name": "f", "args": ARGUMENTS}]
        ),
        result(identity="toolu_01"),
    ],
    "mistral": [
        ASK,
        calls(call(arguments=ARGUMENTS), prefix=False)
        | {"content": [part("thinking", thinking=[part("text", text="pondering")])]},
        result(name="f"),
    ],
    "ollama": [
        ASK,
        calls({"function": {"name": "f", "arguments": ARGUMENTS}}, thinking="pondering"),
        says("tool", "RESULT", tool_name="f"),
    ],
    "cohere": [ASK, calls(call(), tool_plan="pondering"), result()],
    "cohere documents": [
        ASK,
        calls(call(), tool_plan="pondering"),
        result([part("document", document={"data": "RESULT"})]),
    ],
    "bedrock": [
        says("user", [{"text": "QUESTION"}, {"cachePoint": {"type": "default"}}]),
        says(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "pondering", "signature": "x"}}},
                {"toolUse": {"toolUseId": "c1", "name": "f", "input": ARGUMENTS}},
            ],
        ),
        says("user", [{"toolResult": {"toolUseId": "c1", "content": [{"text": "RESULT"}]}}]),
    ],
    **{
        f"ai sdk with {given}": [
            ASK,
            says(
                "assistant",
                [
                    part("reasoning", text="pondering"),
                    part("tool-call", **SDK_CALL, **{given: ARGUMENTS}),
                ],
            ),
            says("tool", [part("tool-result", **SDK_CALL, **outcome)]),
        ]
        for given, outcome in [
            ("args", {"result": "RESULT"}),
            ("input", {"output": part("text", value="RESULT")}),
        ]
    },
    "encoded twice": [
        ASK,
        calls(call(7, json.dumps(TEXT)), reasoning="pondering"),
        result(identity=7),
    ],
}
HISTORIES = WITH_THOUGHT | {
    "gemini": [
        {"role": "user", "parts": [{"text": "QUESTION"}]},
        {
            "role": "model",
            "parts": [
                {"text": "pondering", "thought": True},
                {"functionCall": {"name": "f", "args": ARGUMENTS}, "thoughtSignature": "x"},
            ],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "f", "response": {"r": "RESULT"}}}],
        },
    ],
    "empty ids": [ASK, calls(call(""), call("")), result(identity=""), result("OTHER", "")],
    "one id": [ASK, calls(call(), call()), result(), result("OTHER")],
    "odd ids": [ASK, calls(call("functions.f:0|" * 9)), result(identity="functions.f:0|" * 9)],
    "legacy": [
        ASK,
        says("assistant", None, function_call=call()["function"]),
        says("function", "RESULT", name="f"),
    ],
    "custom tool": [
        ASK,
        calls(part("custom", id="c1", custom={"name": "f", "input": "CODE"})),
        result(),
    ],
    "cut arguments": [ASK, calls(call(arguments='{"a": "ARGUMENT')), result()],
    "no arguments": [
        ASK,
        calls(call(arguments=""), call("c2", "null")),
        result(),
        result(None, "c2"),
    ],
    "list arguments": [ASK, calls(call(arguments=["ARGUMENT"])), result()],
    "json results": [
        ASK,
        calls(call(), call("c2")),
        result({"r": "RESULT"}),
        result([{"r": "OTHER"}, 1], "c2"),
    ],
    "json in parts": [
        ASK,
        calls(call(), call("c2")),
        result([part("document", document={"data": {"r": "RESULT"}})]),
        says("user", [{"toolResult": {"toolUseId": "c2", "content": [{"json": {"r": "OTHER"}}]}}]),
    ],
    "responses parts": [
        says("user", [part("input_text", text="QUESTION")]),
        says("assistant", [part("reasoning", summary=[]), part("output_text", text="ANSWER")]),
        AGAIN,
    ],
    "searched": [
        ASK,
        says(
            "assistant",
            [part("server_tool_use", id="s"), part("web_search_tool_result"), {"text": "ANSWER"}],
        ),
        AGAIN,
    ],
    "refusals": [
        ASK,
        says("assistant", "", refusal="NEVER"),
        AGAIN,
        says("assistant", [part("refusal", refusal="STILL")]),
        AGAIN,
    ],
    "spoken": [ASK, says("assistant", None, audio={"id": "a", "transcript": "ANSWER"}), AGAIN],
    "empty answers": [
        ASK,
        says("assistant", None, tool_calls=[]),
        AGAIN,
        says("assistant", []),
        ASK,
    ],
    "greeting": [says("system", "RULE"), says("assistant", "HELLO"), ASK],
    "only a rule": [says("system", "RULE")],
    "runs": [ASK, says("user", "MORE"), ANSWER, says("assistant", "ALSO"), AGAIN],
    "late rules": [
        says("System", "RULE"),
        says("developer", "SECOND"),
        ASK,
        ANSWER,
        says("developer", "LATE"),
        AGAIN,
        says("system", "LAST"),
    ],
    "rule before a result": [ASK, calls(call()), says("system", "LATE"), result()],
    "user after a result": [ASK, calls(call()), result(), AGAIN],
    "user beside a result": [
        ASK,
        says("assistant", [USE]),
        says("user", [USED, part("text", text="AGAIN")]),
    ],
    "text and then a call": [
        ASK,
        ANSWER,
        AGAIN,
        says("assistant", "let me look"),
        calls(call()),
        result(),
    ],
    "cut at a result": [says("system", "RULE"), result(), ANSWER, AGAIN],
    "cut at a call": [calls(call()), result(), ANSWER, AGAIN],
    "stray result": [ASK, ANSWER, result(), AGAIN],
    "unanswered": [ASK, calls(call(), call("c2")), result(), AGAIN, calls(call("c3")), ASK],
    "calls apart": [ASK, calls(call()), calls(call("c2")), result(), result("OTHER", "c2")],
}


def words_of(text):
    return set(re.findall(r"\b[A-Z]{4,}\b", text))


@pytest.mark.parametrize("template", [t for t in every_template() if not NOT_FOR_CHAT.search(t)])
def test_every_template_takes_every_history_and_loses_nothing(template):
    for name, messages in HISTORIES.items():
        before = json.dumps(messages)
        for tools in ([], TOOLS) if "RESULT" in before else ([],):
            prompt = Exchange(template, messages=messages, tools=tools).turn.prompt
            assert not [word for word in words_of(before) if word not in prompt], name
        assert json.dumps(messages) == before


@pytest.mark.parametrize("name", WITH_THOUGHT)
def test_each_shape_gives_the_same_prompt(name):
    usual = [ASK, calls(call(), reasoning_content="pondering"), result()]
    prompt = Exchange(QWEN, messages=WITH_THOUGHT[name], tools=TOOLS).turn.prompt
    assert prompt == Exchange(QWEN, messages=usual, tools=TOOLS).turn.prompt
    assert "pondering" in prompt


@pytest.mark.parametrize("name", HISTORIES)
def test_plugins_see_all_the_text_that_the_model_does(name):
    body = {"messages": json.loads(json.dumps(HISTORIES[name]))}
    for text in prompt_texts(body, PROMPT_ROLES):
        text.value = re.sub(r"[A-Z]{4,}|pondering", "x", text.value)
    prompt = Exchange(QWEN, **body).turn.prompt
    assert not words_of(prompt) and "pondering" not in prompt


async def test_the_default_chain_lets_each_through(client):
    for name, messages in HISTORIES.items():
        reply = await client.chat(messages=messages, max_tokens=1)
        assert reply.status == 200, (name, reply.body)


def test_results_without_ids_meet_their_calls_by_name():
    messages = [ASK, calls(call(None), call(None, name="g"))]
    messages += [says("tool", "G", name="g"), says("tool", "F", name="f")]
    prompt = Exchange("openai-gpt-oss-120b", messages=messages).turn.prompt
    assert re.findall(r'functions\.(\w) to=assistant.*?"(\w)"', prompt) == [("f", "F"), ("g", "G")]


BEDROCK_IMAGE = {"image": {"format": "png", "source": {"bytes": "eA=="}}}


@pytest.mark.parametrize(
    "message",
    [
        says("user", "QUESTION", images=["eA=="]),
        says("user", [BEDROCK_IMAGE]),
        says("user", [{"toolResult": {"content": [{"json": 1}, BEDROCK_IMAGE]}}]),
    ],
)
def test_another_providers_image_is_not_lost(message):
    (image,) = Exchange(QWEN, messages=[message]).turn.marks.images
    assert image.url == "data:image/png;base64,eA=="


def test_text_that_plugins_would_not_see_does_not_reach_the_model():
    beside_text = {"toolResult": {"content": [{"text": "a", "json": "HIDDEN"}]}}
    assert "HIDDEN" not in Exchange(QWEN, messages=[says("user", [beside_text])]).turn.prompt
    as_parts = part("document", document={"data": [part("x", member="HIDDEN")]})
    with pytest.raises(Reject, match="content of the type 'document'"):
        Exchange(QWEN, messages=[result([as_parts])])


def test_a_final_message_marked_as_a_prefix_is_continued():
    messages = [ASK, says("assistant", "Once upon ", prefix=True)]
    assert Exchange(QWEN, messages=messages).turn.prompt.endswith("Once upon ")


def test_a_separate_template_for_tools_serves_only_requests_with_tools():
    words, plain = vocabulary("tokens"), source("microsoft-Phi-3.5-mini-instruct")
    both = Chat(plain, words, None, source(HERMES))
    assert both.format_name == "hermes"
    messages = [ASK, calling(("f", {})), result(identity="call_0")]
    for fields, template in [
        ({}, plain),
        ({"tools": TOOLS, "tool_choice": "none"}, plain),
        ({"tools": TOOLS}, source(HERMES)),
    ]:
        body = {"messages": messages, **fields}
        ours, alone = both.prepare(body, None), Chat(template, words).prepare(body, None)
        assert (ours.prompt, ours.grammar) == (alone.prompt, alone.grammar)
