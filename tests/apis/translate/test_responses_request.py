import base64
import copy
import json
import random

import pytest

from responses_kit import (
    ARGUMENTS,
    LS,
    NOTES,
    PATCH,
    SEARCH,
    TOOLS,
    call,
    chat_request,
    places_in,
    translator,
    whole,
)
from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.responses import ResponsesTranslator, is_own_id, without_own_items
from tokenweir.util.errors import Reject

PNG = "data:image/png;base64,AAAA"
IMAGE = {"type": "input_image", "image_url": PNG, "detail": "auto"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": PNG}}
WEB = {"type": "web_search"}
OPENAI = ChatServer("openai")


def user(content):
    return {"role": "user", "content": content}


def function_call(id, arguments="{}", **more):
    return {"type": "function_call", "call_id": id, "name": "ls", "arguments": arguments, **more}


def output(id, content):
    return {"type": "function_call_output", "call_id": id, "output": content}


def messages(*items, **fields):
    return chat_request(input=list(items), **fields)["messages"]


def offered(request):
    return [tool["function"]["name"] for tool in request.get("tools", ())]


def test_bookkeeping_is_neither_refused_nor_sent():
    request = chat_request(
        input=[user([{"type": "input_text", "text": "hi"}, {"type": "new"}]), {"type": "newer"}],
        store=False,
        background=False,
        include=["reasoning.encrypted_content"],
        client_metadata={"a": 1},
        metadata={"a": "b"},
        truncation="auto",
        text={"verbosity": "low", "format": {"type": "text"}},
        reasoning={"summary": "auto"},
        tools=[],
        tool_choice="auto",
        parallel_tool_calls=True,
        user="u",
    )
    assert request == {"model": "m", "messages": [user("hi")]}


def test_settings():
    same = {"temperature": 0, "top_p": 0.5, "prompt_cache_key": "k", "seed": 1, "top_k": 3}
    same |= {"nvext": {"a": 1}, "guided_regex": "a", "cache_salt": "s", "response_fields": ["id"]}
    schema = {"name": "n", "schema": {"type": "object"}, "strict": True}
    request = chat_request(
        **same,
        stream=True,
        max_output_tokens=9,
        top_logprobs=2,
        reasoning={"effort": "high"},
        text={"format": {"type": "json_schema", **schema}},
    )
    assert request == same | {
        "model": "m",
        "messages": [user("hi")],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 9,
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "high",
        "response_format": {"type": "json_schema", "json_schema": schema},
    }


def test_openai_gets_its_own_fields():
    request = chat_request(OPENAI, max_output_tokens=9, text={"verbosity": "low"}, user="u")
    assert request.items() >= {"max_completion_tokens": 9, "verbosity": "low", "user": "u"}.items()


def test_only_the_first_message_is_a_system_message():
    first, later = ({"role": "developer", "content": text} for text in "BC")
    expected = [{"role": "system", "content": "A\n\nB"}, user("hi\n\nC")]
    assert messages(first, user("hi"), later, instructions="A") == expected


@pytest.mark.parametrize("member", ["summary", "content"])
def test_one_turn_is_one_message(member):
    reasoning = {"type": "reasoning", "content": None, member: [{"type": "text", "text": "Hm"}]}
    said = {"role": "assistant", "content": [{"type": "output_text", "text": "Ok"}]}
    turn = [reasoning, function_call("c1"), said, function_call("c2")]
    _, assistant, *results = messages(user("hi"), *turn, output("c1", "a"), output("c2", "b"))
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hm", "Ok")
    assert [each["id"] for each in assistant["tool_calls"]] == ["c1", "c2"]
    assert [(it["tool_call_id"], it["content"]) for it in results] == [("c1", "a"), ("c2", "b")]


def test_an_image_in_a_result_follows_the_results():
    turn = [function_call("a"), function_call("b"), output("a", [IMAGE]), output("b", "x")]
    sent = messages(user("hi"), *turn)
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert sent[-1]["content"][-1] == CHAT_IMAGE


def test_an_unreadable_file_in_a_result_does_not_fail_every_later_turn():
    file = {"type": "input_file", "file_id": "f", "filename": "a.pdf"}
    assert "a.pdf" in messages(function_call("a"), output("a", [file]))[-1]["content"]


TEXT = base64.b64encode(b"a: 1").decode()
PDF = "data:application/pdf;base64,JVBERi0="
CHAT_PDF = [{"type": "file", "file": {"filename": "a", "file_data": PDF}}]
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (IMAGE, [CHAT_IMAGE]),
        ({"type": "input_file", "filename": "a.png", "file_data": "AAAA"}, [CHAT_IMAGE]),
        ({"type": "input_file", "filename": "a", "file_data": PDF}, CHAT_PDF),
        ({"type": "input_file", "filename": "a", "file_data": "JVBERi0="}, CHAT_PDF),
        ({"type": "input_file", "filename": "a.py", "file_data": TEXT}, "a: 1"),
        ({"type": "input_file", "file_url": f"data:application/x-yaml;base64,{TEXT}"}, "a: 1"),
        ({"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AAAA"}, [AUDIO]),
        (AUDIO, [AUDIO]),
    ],
)
def test_media(part, expected):
    assert messages(user([part])) == [user(expected)]


@pytest.mark.parametrize("arguments", ["", " ", '{"a":', "[1]", "null", "{} {}"])
def test_earlier_arguments_are_always_an_object(arguments):
    (sent,) = messages(function_call("a", arguments))[0]["tool_calls"]
    expected = {"invalid_arguments": arguments} if arguments.strip() else {}
    assert json.loads(sent["function"]["arguments"]) == expected


def test_tools():
    request = chat_request(tools=[LS | {"strict": True}, PATCH, WEB, NOTES, {"name": "bare"}])
    ls, patch, _, bare = (tool["function"] for tool in request["tools"])
    assert offered(request) == ["ls", "patch", "mcp__notes__find", "bare"]
    assert ls == {"name": "ls", "parameters": {"type": "object"}, "strict": True}
    assert "start: /.+/s" in patch["description"] and patch["parameters"]["required"] == ["input"]
    assert bare["parameters"]["type"] == "object"


def test_long_and_clashing_names_come_back():
    long = [LS | {"name": "a" * 70 + ending} for ending in ("_get", "_put")]
    tools = [*long, LS | {"name": "mcp__notes__find"}, NOTES]
    names = offered(chat_request(tools=tools))
    assert len(set(names)) == 4 and max(map(len, names)) <= 64
    reply = translator(tools=tools).reply(whole(tool_calls=[call(name, "{}") for name in names]))
    expected = [(tool["name"], None) for tool in tools[:3]] + [("find", "mcp__notes")]
    assert [(item["name"], item.get("namespace")) for item in reply["output"]] == expected


def test_tools_that_a_search_finds_come_last():
    search = {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "x"}}
    found = {"type": "tool_search_output", "call_id": "s", "tools": [NOTES]}
    request = chat_request(tools=[SEARCH, LS], input=[user("hi"), search, found])
    assert offered(request) == ["tool_search", "ls", "mcp__notes__find"]
    assert request["messages"][-1]["content"].endswith(": mcp__notes__find")


def test_configuration_updates():
    tools = {"add": [NOTES], "remove": [{"type": "function", "name": "ls"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": tools}
    request = chat_request(tools=[LS], reasoning={"effort": "high"}, input=[user("hi"), update])
    assert (offered(request), request["reasoning_effort"]) == (["mcp__notes__find"], "low")


RUN = {"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 1}}
RESULTS = [
    ({"type": "shell_call_output", "call_id": "c", "output": [RUN]}, "Exit code: 1\nstdout:\na"),
    ({"type": "apply_patch_call_output", "call_id": "c", "status": "failed"}, "Status: failed"),
    ({"type": "local_shell_call_output", "id": "c", "output": "a"}, "a"),
    ({"type": "custom_tool_call_output", "call_id": "c", "output": "a"}, "a"),
]


@pytest.mark.parametrize(("item", "text"), RESULTS)
def test_results(item, text):
    expected = {"role": "tool", "tool_call_id": "c", "content": text}
    assert messages(function_call("c"), item)[-1] == expected


def test_what_a_hosted_tool_found_stays_in_the_history():
    hosted = {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "42"}
    sent = messages(user("hi"), {"type": "web_search_call", "id": "w"}, hosted)
    assert [each["content"] for each in sent] == ["hi", "", "42"]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        *((mode, mode) for mode in ("none", "auto", "required")),
        ({"type": "function", "name": "ls"}, named("ls")),
        ({"type": "function", "name": "find"}, named("mcp__notes__find")),
        ({"type": "custom", "name": "patch"}, named("patch")),
        ({"type": "apply_patch"}, named("apply_patch")),
        ({"type": "allowed_tools", "mode": "required", "tools": [LS, WEB]}, named("ls")),
    ],
)
def test_tool_choice(choice, expected):
    request = chat_request(tools=TOOLS, tool_choice=choice)
    assert (request["tool_choice"], len(request["tools"])) == (expected, len(TOOLS))


def test_allowed_tools():
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": [LS, PATCH]}}
    request = chat_request(**fields)
    assert (offered(request), request["tool_choice"]) == (["ls", "patch"], "auto")
    allowed = chat_request(OPENAI, **fields)["tool_choice"]["allowed_tools"]
    assert allowed == {"mode": "auto", "tools": [named("ls"), named("patch")]}


def with_part(**part):
    return {"input": [user([{"type": "input_text", "text": "hi"}, part])]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [WEB]}, "tools"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "tools"),
        ({"tools": [LS, WEB], "tool_choice": WEB}, "tool_choice"),
        ({"input": [user("hi"), {"type": "item_reference", "id": "rs_1"}]}, "input[1].id"),
        ({"input": [user("hi"), {"id": "rs_1"}]}, "input[1].id"),
        ({"input": [user("hi"), {"type": "computer_call"}]}, "input[1].type"),
        (
            {"input": [user("hi"), {"type": "compaction", "encrypted_content": "gA"}]},
            "input[1].encrypted_content",
        ),
        (with_part(type="input_image", file_id="f"), "input[0].content[1].file_id"),
        (with_part(type="input_file", file_url="https://a.test"), "input[0].content[1].file_url"),
        (with_part(type="input_file", file_data=PDF), "input[0].content[1].file_data"),
        (with_part(type="input_video"), "input[0].content[1].type"),
    ],
)
def test_refused_by_name_unless_lenient(fields, param):
    with pytest.raises(Reject) as raised:
        chat_request(ChatServer("vllm"), **fields)
    assert (raised.value.status, raised.value.param) == (400, param)
    assert f"`{param}` is not supported" in raised.value.message
    assert chat_request(ChatServer("vllm"), True, **fields)["messages"] == [user("hi")]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 1}, "input"),
        ({"input": [1]}, "input[0]"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [NOTES | {"tools": [{}]}]}, "tools[0].tools[0].name"),
        ({"tools": [LS, PATCH | {"name": "ls"}]}, "tools[1]"),
        ({"tools": [LS], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_malformed(fields, param):
    with pytest.raises(Reject) as raised:
        chat_request(**fields)
    assert (raised.value.param, raised.value.code) == (param, "invalid_value")


def test_without_own_items():
    made = translator(include=["reasoning.encrypted_content"])
    reasoning, message = made.reply(whole(reasoning_content="Hm", content="a"))["output"]
    assert all(map(is_own_id, (made.response["id"], reasoning["id"], message["id"])))
    foreign = {"type": "reasoning", "id": "rs_1", "encrypted_content": "gA"}
    body = {"input": [user("hi"), foreign, 1]}
    assert without_own_items(body) is body
    items = [reasoning, reasoning | {"id": None}, foreign, message]
    expected = [foreign, {name: value for name, value in message.items() if name != "id"}]
    assert without_own_items({"input": items}) == {"input": expected}
    assert "id" in message


def test_any_damage_gives_a_request_or_a_400():
    said = whole(reasoning="a", content="b", tool_calls=[call(*it) for it in ARGUMENTS.items()])
    made = translator(tools=TOOLS, include=["reasoning.encrypted_content"]).reply(said)["output"]
    change = {"add": [{"reference": LS}], "remove": [NOTES], "replace": [PATCH, LS]}
    items = [
        user([IMAGE, AUDIO, {"type": "input_file", "file_data": PDF, "filename": "a"}]),
        *made,
        *(item for item, _ in RESULTS),
        {"type": "tool_search_output", "call_id": "s", "tools": [NOTES, SEARCH]},
        {"type": "file_search_call", "id": "f", "queries": ["a"], "results": [{"text": "b"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": change},
    ]
    valid = {"input": items, "tools": TOOLS, "model": "m", "include": [], "top_logprobs": 1}
    valid |= {"text": {"format": {"type": "json_schema", "schema": {}}}, "reasoning": {}}
    valid |= {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [LS, SEARCH]}}
    text = json.dumps(valid)
    assert chat_request(**valid)["tools"]
    junk = [None, True, 0, -1, 1.5, "", "x", "\ud800", [], [None], [[]], [{}], {}, {"type": []}]
    junk += [{"type": "namespace"}, "namespace", "tokenweir.e30=", "data:", *copy.deepcopy(items)]
    dice, refused = random.Random(1), 0
    for _ in range(3000):
        body = json.loads(text)
        for holder, key in dice.sample(list(places_in(body)), dice.randint(1, 2)):
            holder[key] = dice.choice(junk)
        before = json.dumps(body)
        it = ResponsesTranslator(body, "r1")
        without_own_items(body)
        try:
            it.request(ChatServer(), dice.random() < 0.2)
            it.reply(said)
        except Reject as reject:
            assert reject.status == 400 and reject.param
            it.error(400, reject.json)
            refused += 1
        assert json.dumps(body) == before
    assert 500 < refused < 2900


@pytest.mark.parametrize(
    ("dialect", "last_role"), [("llamacpp", "user"), ("ollama", "user"), ("vllm", "assistant")]
)
def test_a_last_assistant_message_is_not_taken_for_a_prefill(dialect, last_role):
    items = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Let me see."}]
    messages = chat_request(ChatServer(dialect), input=items)["messages"]
    assert (messages[:2], messages[-1]["role"]) == (items, last_role)
