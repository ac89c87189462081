"""The system prompt and the tools, on each API."""

import copy

import pytest

from tokenweir import Exchange, Reject, hookimpl
from tokenweir.apis.endpoints import classify
from tokenweir.testing import run

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {}}
NOW = {"type": "function", "function": {"name": "now", "description": "d", "parameters": SCHEMA}}
MARK = {"cache_control": {"type": "ephemeral"}}


def exchange_on(path, **body):
    return Exchange("POST", classify("POST", f"/v1/{path}"), body=copy.deepcopy(body))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def part(text, **more):
    return {"type": "text", "text": text, **more}


LATER = said("system", "later")
TWO_PARTS = [
    ("chat/completions", {"messages": [said("system", "A"), said("developer", "B"), USER, LATER]}),
    ("chat/completions", {"messages": [said("System", [part("A"), part("B")]), USER, LATER]}),
    ("responses", {"instructions": "A", "input": [said("developer", [part("B")]), USER, LATER]}),
    ("responses/input_tokens", {"input": [said("system", "A\n\nB"), USER, LATER]}),
    ("messages", {"system": [part("A"), part("B", **MARK)], "messages": [USER, LATER]}),
    ("messages/count_tokens", {"system": "A", "messages": [said("system", "B"), USER, LATER]}),
]


@pytest.mark.parametrize(("path", "body"), TWO_PARTS)
@pytest.mark.parametrize("new", ["A", "B", "X", "A\n\nB\n\nC", "X\n\nA\n\nB", "A\n\n", "AB", ""])
def test_the_system_prompt_reads_as_it_was_written(path, body, new):
    exchange = exchange_on(path, **body)
    assert exchange.system_prompt == "A\n\nB"
    exchange.system_prompt = exchange.system_prompt
    assert exchange.body == body
    exchange.system_prompt = new
    assert exchange.system_prompt == new
    turns = exchange.body.get("messages") or exchange.body["input"]
    assert turns[-2:] == [USER, LATER]
    if not new:
        assert list(exchange.body.values()) == [[USER, LATER]]


def test_appending_keeps_the_blocks_and_their_marks():
    exchange = exchange_on("messages", system=[part("A"), part("B", **MARK)])
    exchange.system_prompt += " C"
    assert exchange.body["system"] == [part("A"), part("B C", **MARK)]


def test_a_system_message_keeps_its_tools_and_is_not_doubled():
    exchange = exchange_on("chat/completions", messages=[said("system", "A", tools=[NOW]), USER])
    exchange.system_prompt = ""
    exchange.system_prompt = "B"
    assert exchange.body == {"messages": [said("system", "B", tools=[NOW]), USER]}


class Adding:
    @hookimpl
    def on_request(self, exchange):
        exchange.system_prompt += "Be brief."
        exchange.tools.add(NOW)


@pytest.mark.parametrize(
    ("endpoint", "sent"),
    [
        ("chat", {"messages": [said("system", "Be brief."), USER], "tools": [NOW]}),
        (
            "responses",
            {
                "input": "Hi",
                "instructions": "Be brief.",
                "tools": [{"type": "function", "strict": False, **NOW["function"]}],
            },
        ),
        (
            "messages",
            {
                "messages": [USER],
                "max_tokens": 1024,
                "system": "Be brief.",
                "tools": [{"name": "now", "description": "d", "input_schema": SCHEMA}],
            },
        ),
        ("embeddings", {"input": "Hi"}),
    ],
)
def test_the_backend_gets_them_in_its_own_shape(endpoint, sent):
    result = run([Adding(), "validate"], "Hi", endpoint=endpoint)
    assert (result.status, result.sent) == (200, {"model": "mock", **sent})
    if endpoint != "embeddings":
        chat = result.exchange.as_chat()
        assert chat["messages"] == [said("system", "Be brief."), USER]
        for (tool,) in (chat["tools"], result.exchange.tools):
            assert tool["function"].items() >= NOW["function"].items()


@pytest.mark.parametrize("path", ["completions", "infill"])
def test_a_bare_prompt_is_no_way_round_them(path):
    exchange = exchange_on(path, prompt="Hi")
    exchange.system_prompt = ""
    exchange.tools.remove("now")
    assert (exchange.system_prompt, exchange.tools, exchange.body) == ("", (), {"prompt": "Hi"})
    with pytest.raises(Reject, match="a system prompt"):
        exchange.system_prompt = "Be brief."
    with pytest.raises(Reject, match="a tool"):
        exchange.tools.add(NOW)


FLAT = {"type": "function", "name": "now"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"tools": [NOW], "tool_choice": NOW, "parallel_tool_calls": True}),
        ("chat/completions", {"functions": [{"name": "now"}], "function_call": {"name": "now"}}),
        ("responses", {"tools": [FLAT], "tool_choice": "required"}),
        ("responses", {"tools": [{"type": "namespace", "name": "n", "tools": [FLAT]}]}),
        ("messages", {"tools": [{"name": "now"}], "tool_choice": {"type": "tool", "name": "now"}}),
    ],
)
def test_the_last_tool_takes_its_settings_with_it(path, body):
    exchange = exchange_on(path, **body)
    assert [tool["function"]["name"] for tool in exchange.tools] == ["now"]
    exchange.tools[0]["function"]["name"] = "only a copy"
    exchange.tools.remove("another")
    assert exchange.body == body
    exchange.tools.remove("now")
    assert exchange.body == {}


def test_other_tools_stay_and_a_choice_among_them_does_not_widen():
    search, other = {"type": "web_search"}, {"type": "function", "name": "other"}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [FLAT, search]}
    brought = [{"type": "additional_tools", "tools": [FLAT]}]
    exchange = exchange_on("responses", tools=[search, other], input=brought, tool_choice=choice)
    exchange.tools.remove("now")
    assert exchange.tools == (search, {"type": "function", "function": {"name": "other"}})
    assert exchange.body["tool_choice"]["tools"] == [search]
    exchange.tools.remove("web_search")
    assert (exchange.body["tools"], exchange.body["tool_choice"]) == ([other], "none")


def test_a_tool_replaces_its_namesake_and_needs_a_name():
    exchange = exchange_on("chat/completions", tools=[{"function": {"name": "now"}}])
    exchange.tools.add(NOW)
    assert exchange.body == {"tools": [NOW]}
    with pytest.raises(ValueError, match="a tool is like"):
        exchange.tools.add({"type": "function", "function": {}})
