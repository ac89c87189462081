import base64
import copy
import json
import random
import re

import pytest

from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.chat_blocks import pack_state
from tokenweir.apis.translate.chat_request import estimate_tokens
from tokenweir.apis.translate.messages import (
    MessagesTranslator,
    model_list,
    without_billing_line,
    without_own_blocks,
)
from tokenweir.util.errors import Reject


def said(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def text(words):
    return {"type": "text", "text": words}


def use(id, name="ls", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def tool(name, **more):
    return {"name": name, "input_schema": SCHEMA, **more}


def document(**source):
    return {"type": "document", "source": source}


HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {"p": {"type": "string"}}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PDF = document(type="base64", media_type="application/pdf", data="JVBE")
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
BILLING = "x-anthropic-billing-header: cc_version=2.1.0; cch=0a1b2;"


def chat(*messages, dialect=None, is_lenient=False, **fields):
    body = {"model": "m", "max_tokens": 9, "messages": list(messages or [HI]), **fields}
    return MessagesTranslator(body, "1").request(ChatServer(dialect), is_lenient)


def contents(*messages, **options):
    return [(m["role"], m["content"]) for m in chat(*messages, **options)["messages"]]


def test_fields_are_carried_and_bookkeeping_is_not():
    same = {"temperature": 0, "top_p": 0.5, "top_k": 3, "nvext": {"a": 1}, "guided_regex": "a"}
    same |= {"cache_salt": "s", "chat_template_kwargs": {"a": 1}, "response_fields": ["id"]}
    dropped = {"context_management": {"edits": []}, "service_tier": "auto", "new": 1, "tools": []}
    assert chat(
        stream=True, stop_sequences=["x"], metadata={"user_id": "u"}, **same, **dropped
    ) == {
        "model": "m",
        "messages": [HI],
        "max_tokens": 9,
        "stop": ["x"],
        "user": "u",
        "stream": True,
        "stream_options": {"include_usage": True},
        **same,
    }
    assert chat(dialect="openai")["max_completion_tokens"] == 9
    assert len(chat(metadata={"user_id": "u" * 200})["user"]) == 64


@pytest.mark.parametrize(
    "system",
    [[text(BILLING), text("Be brief.")], [text(f"{BILLING}\nBe brief.")], f"{BILLING}\nBe brief."],
)
def test_only_the_billing_line_is_removed(system):
    assert contents(system=system) == [("system", "Be brief."), ("user", "hi")]
    cleaned = without_billing_line({"system": system})
    assert cleaned["system"] in ("Be brief.", [text("Be brief.")])
    assert without_billing_line(cleaned) is cleaned


def test_a_later_system_message_stays_in_place_as_user_text():
    messages = [HI, said("system", "A"), said("assistant", use("t")), said("system", "B")]
    assert contents(*messages, said("user", result("t", "ok"), "C"), system="S") == [
        ("system", "S"),
        ("user", "hi\n\nA"),
        ("assistant", ""),
        ("tool", "ok"),
        ("user", "B\n\nC"),
    ]


def test_a_system_message_may_end_with_its_turn_and_set_the_effort():
    note = said("system", "A") | {"clear_at": "next_user_message"}
    assert contents(HI, note) == [("user", "hi\n\nA")]
    assert contents(HI, note, said("assistant", "x"), HI)[0] == ("user", "hi")
    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert chat(HI, effort, output_config={"effort": "max"})["reasoning_effort"] == "low"


def test_an_assistant_turn_is_one_message():
    thinking = {"type": "thinking", "thinking": "Look first.", "signature": ""}
    redacted = {"type": "redacted_thinking", "data": "abc"}
    turn = [said("assistant", thinking, redacted, use("a", p="é")), said("assistant", "Ok")]
    call = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": '{"p":"é"}'}}
    assert chat(HI, *turn, said("user", result("a", None)))["messages"][1:] == [
        {
            "role": "assistant",
            "content": "Ok",
            "reasoning_content": "Look first.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]


def test_results_follow_the_order_of_their_calls_and_images_come_after():
    calls = said("assistant", use("a"), use("b"), use("c"))
    results = said("user", "So?", result("b", "No file", is_error=True), result("a", [IMAGE]))
    *_, a, b, c, user = chat(HI, calls, results)["messages"]
    assert [m["tool_call_id"] for m in (a, b, c)] == ["a", "b", "c"]
    assert (b["content"], c["content"]) == ("Error: No file", "[No result was given.]")
    assert user["content"][0] == text("So?") and user["content"][-1] == IMAGE_PART


def test_a_result_without_its_call_is_user_text():
    assert contents(said("user", result("x", "7"))) == [("user", "Result of tool call x:\n\n7")]


def test_documents_and_search_results():
    plain = document(type="text", data="Body") | {"title": "T"}
    encoded = document(type="base64", media_type="text/plain", data=base64.b64encode(b"B").decode())
    found = {"type": "search_result", "source": "u", "title": "S", "content": [text("Hit")]}
    [(_, content)] = contents(said("user", plain, encoded, found))
    assert content.split("\n\n") == [
        *("<document>\ntitle: T", "Body", "</document>", "<document>", "B", "</document>"),
        *("<search_result>\ntitle: S\nsource: u", "Hit", "</search_result>"),
    ]
    assert IMAGE_PART in contents(said("user", document(type="content", content=[IMAGE])))[0][1]
    file = contents(said("user", PDF), dialect="openai")[0][1][1]["file"]
    assert file["file_data"] == "data:application/pdf;base64,JVBE"
    read = [HI, said("assistant", use("a")), said("user", result("a", [PDF]))]
    assert "left out" in contents(*read, dialect="vllm")[-1][1]


def test_what_anthropics_servers_did_earlier_stays_in_the_history():
    hit = {"type": "web_search_result", "url": "u", "encrypted_content": "x" * 99}
    searched = said(
        "assistant",
        use("s", "web_search") | {"type": "server_tool_use"},
        result("s", [hit]) | {"type": "web_search_tool_result"},
        "Found.",
    )
    assert contents(HI, searched, HI)[2:4] == [
        ("tool", '{"type":"web_search_result","url":"u"}'),
        ("assistant", "Found."),
    ]
    compacted = said("assistant", {"type": "compaction", "content": "Short."}, "Next")
    system, summary, *rest = contents(HI, searched, HI, compacted, HI, system="S")
    assert system == ("system", "S") and summary[1].endswith("Short.")
    assert rest == [("assistant", "Next"), ("user", "hi")]


def test_tools():
    tools = [
        tool("a", description="A", strict=True, defer_loading=True, cache_control={}),
        SEARCH,
        {"type": "custom", "name": "b", "input_schema": {}, "input_examples": [{"p": 1}]},
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "edit"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20250124", "name": "computer"},
    ]
    a, b, *builtin = [each["function"] for each in chat(tools=tools)["tools"]]
    assert a == {"name": "a", "description": "A", "parameters": SCHEMA, "strict": True}
    assert b["parameters"] == {"type": "object", "properties": {}}
    assert b["description"].endswith('{"p":1}')
    fields = ["restart", "insert_text", "new_path", "scroll_amount"]
    assert all(f in t["parameters"]["properties"] for f, t in zip(fields, builtin, strict=True))


def test_tools_that_come_and_go():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("b")}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}}
    bookkeeping = said("system", {"type": "tool_addition"}, {"type": "new", "id": 1}, added)
    request = chat(HI, bookkeeping, tools=[tool("a")])
    assert [t["function"]["name"] for t in request["tools"]] == ["a", "b"]
    assert request["messages"] == [HI]
    assert "a is no longer" in contents(HI, said("system", removed), tools=[tool("a")])[0][1]


@pytest.mark.parametrize(("kind", "choice"), [("auto",) * 2, ("any", "required"), ("none",) * 2])
def test_tool_choice(kind, choice):
    given = {"type": kind, "disable_parallel_tool_use": True}
    request = chat(tools=[tool("a")], tool_choice=given)
    assert (request["tool_choice"], request["parallel_tool_calls"]) == (choice, False)


def test_long_names_are_short_everywhere_and_come_back():
    get, put = (f"mcp__docs.x__{'a' * 60}{end}{'b' * 40}" for end in ("_get", "_put"))
    body = {
        "messages": [HI, said("assistant", use("t", put)), said("user", result("t", "ok"))],
        "tools": [tool(get), tool(put)],
        "tool_choice": {"type": "tool", "name": put},
    }
    translator = MessagesTranslator(body, "1")
    request = translator.request(ChatServer())
    first, second = (each["function"]["name"] for each in request["tools"])
    assert first != second and re.fullmatch(r"[\w-]{1,64}", second)
    assert chat(tools=[tool(put)])["tools"][0]["function"]["name"] == second
    [call] = request["messages"][1]["tool_calls"]
    assert call["function"]["name"] == request["tool_choice"]["function"]["name"] == second
    [block] = translator.reply({"choices": [{"message": {"tool_calls": [call]}}]})["content"]
    assert block["name"] == put and block["id"] != "t"


ON, OFF = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False))


@pytest.mark.parametrize(
    ("dialect", "thinking", "effort", "expected"),
    [
        ("vllm", None, None, {}),
        ("vllm", {"type": "disabled"}, "high", OFF),
        ("sglang", {"type": "adaptive"}, "max", ON | {"reasoning_effort": "high"}),
        ("tokenweir", {"type": "disabled"}, None, {"reasoning_effort": "none"}),
        ("ollama", {"type": "adaptive"}, "low", {}),
        ("openai", {"type": "disabled"}, None, {}),
        (
            "openai",
            {"type": "enabled", "budget_tokens": 8000},
            None,
            {"reasoning_effort": "medium"},
        ),
        (
            "llamacpp",
            {"type": "enabled", "budget_tokens": 1024},
            None,
            ON | {"reasoning_effort": "low", "thinking_budget_tokens": 1024},
        ),
    ],
)
def test_thinking(dialect, thinking, effort, expected):
    request = chat(dialect=dialect, thinking=thinking, output_config={"effort": effort})
    assert request == chat(dialect=dialect) | expected


def test_structured_output():
    form = {"type": "json_schema", "schema": SCHEMA}
    request = chat(output_config={"format": form})
    assert request["response_format"]["json_schema"]["schema"] == SCHEMA
    assert chat(output_format=form) == request


def test_a_prefill_is_continued_and_an_empty_one_is_dropped():
    request = chat(HI, said("assistant", "{"), dialect="vllm")
    assert request["messages"][-1] == {"role": "assistant", "content": "{"}
    assert request["continue_final_message"] and not request["add_generation_prompt"]
    assert chat(HI, said("assistant", "")) == chat(HI)
    assert contents(HI, said("assistant", "x"), said("user"))[-1] == ("user", "")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [SEARCH]}, "tools"),
        (
            {"tools": [SEARCH, tool("a")], "tool_choice": {"type": "tool", "name": "web_search"}},
            "tool_choice",
        ),
        ({"tools": [tool("a")], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [tool("a"), tool("a")]}, "tools.1.name"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.type"),
        ({"tools": [{"type": "browser_toolset_20260801"}]}, "tools.0.type"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"thread": {"type": "continue"}}, "thread"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 0, "stream": True}, "max_tokens"),
        ({"temperature": "1"}, "temperature"),
        ({"stop_sequences": [""]}, "stop_sequences.0"),
        ({"output_config": {"effort": "huge"}}, "output_config.effort"),
        ({"system": [IMAGE]}, "system.0.type"),
        ({"messages": []}, "messages"),
        ({"messages": [HI, said("assistant", "The")]}, "messages"),
        ({"messages": [HI, said("assistant", use("a"))]}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [HI, said("user", "a", text(1))]}, "messages.1.content.1.text"),
        ({"messages": [said("user", PDF)]}, "messages.0.content.0.source"),
        ({"messages": [said("user", document(type="file"))]}, "messages.0.content.0.source"),
        ({"messages": [said("user", IMAGE_PART)]}, "messages.0.content.0.type"),
        (
            {"messages": [said("user", PDF | {"citations": {"enabled": True}})]},
            "messages.0.content.0.citations",
        ),
    ],
)
def test_a_refusal_names_the_field(fields, param):
    with pytest.raises(Reject) as caught:
        chat(dialect="ollama", **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert caught.value.message.startswith(f"{param}: ")
    assert "messages" in chat(dialect="ollama", is_lenient=True, **fields)


def test_a_lenient_translation_keeps_the_rest():
    message = said("user", "a", document(type="url", url="u"), 7, "b")
    assert contents(message, is_lenient=True, container="c") == [("user", "a\n\nb")]


def test_an_input_that_is_nested_too_deeply():
    deep = {}
    for _ in range(100_000):
        deep = {"a": deep}
    with pytest.raises(Reject, match="too deeply"):
        chat(HI, said("assistant", use("a", p=deep)), HI)


def test_our_own_thinking_is_removed_for_anthropic():
    ours = {"type": "thinking", "thinking": "a", "signature": pack_state({})}
    theirs = ours | {"signature": "EqQB"}
    body = {"messages": [HI, said("assistant", ours, theirs), HI, said("assistant", ours)]}
    cleaned = without_own_blocks(body)
    assert cleaned == {"messages": [HI, said("assistant", theirs), HI]}
    assert without_own_blocks(cleaned) is cleaned and len(body["messages"]) == 4


def test_the_estimate_counts_every_part():
    words = "word " * 300
    least = estimate_tokens(chat())
    thought = {"type": "thinking", "thinking": words}
    for larger in (
        chat(system=words),
        chat(tools=[tool("a", description=words)]),
        chat(said("user", IMAGE)),
        chat(said("user", PDF)),
        chat(said("user", "7" * 300)),
        chat(said("user", "語" * 300)),
        chat(HI, said("assistant", use("a", p=words)), HI),
        chat(HI, said("assistant", thought), HI),
    ):
        assert estimate_tokens(larger) >= least + 290


def test_the_model_list():
    listing = model_list([{"id": "a", "created": 86400, "max_model_len": 8}, {"id": "b"}])
    assert (listing["first_id"], listing["last_id"], listing["has_more"]) == ("a", "b", False)
    assert listing["data"][0] == {
        "type": "model",
        "id": "a",
        "display_name": "a",
        "created_at": "1970-01-02T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": 8,
    }
    assert model_list([])["first_id"] is None


@pytest.mark.parametrize("seed", range(30))
def test_each_turn_is_a_prefix_of_the_next(seed):
    rng = random.Random(seed)
    server = ChatServer(rng.choice([None, "vllm"]))
    display = rng.choice(["omitted", "summarized"])
    body = {"messages": [HI], "tools": [tool("ls"), tool("x." * 40)]}
    body["thinking"] = {"type": "adaptive", "display": display}
    earlier, answer, ids = {"messages": [], "tools": []}, None, []
    for turn in range(8):
        body["system"] = [text(f"{BILLING}{turn}"), text("S")]
        translator = MessagesTranslator(body, str(turn))
        request = translator.request(server)
        for name in ("messages", "tools"):
            assert request[name][: len(earlier[name])] == earlier[name]
        if answer:
            again = request["messages"][len(earlier["messages"])]
            assert again["content"] == answer["content"]
            assert again.get("reasoning_content", "") == answer["reasoning_content"]
            for member in ("function", "extra_content"):
                calls = [call.get(member) for call in again.get("tool_calls", [])]
                assert calls == [call[member] for call in answer["tool_calls"]]
        earlier = copy.deepcopy(request)
        answer = {
            "content": rng.choice(["", "Ok.\n"]),
            "reasoning_content": rng.choice(["", "Hm"]),
            "tool_calls": [
                {
                    "id": rng.choice(["Bash:0", "c1", None]),
                    "function": {"name": offered["function"]["name"], "arguments": '{"p":"é"}'},
                    "extra_content": rng.choice([None, {"signature": str(turn)}]),
                }
                for offered in rng.choices(request["tools"], k=rng.randrange(3))
            ],
        }
        content = translator.reply({"choices": [{"message": answer}]})["content"]
        new_ids = [block["id"] for block in content if block["type"] == "tool_use"]
        ids += new_ids
        blocks = [result(id, rng.choice(["ok", [IMAGE], [PDF], []])) for id in new_ids]
        blocks += rng.sample(["more", IMAGE], rng.randrange(3))
        rng.shuffle(blocks)
        added = {"type": "tool_addition", "tool": {"definition": tool(f"t{turn}")}}
        notes = [said("system", f"{turn} left"), said("system", added)]
        body["messages"] += [said("assistant", *content), said("user", *blocks)]
        body["messages"] += rng.sample(notes, rng.randrange(3))
    assert len(set(ids)) == len(ids)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_any_damage_gives_a_request_or_a_400_and_never_changes_the_body():
    state = pack_state({"calls": {"a": 1}, "reasoning": 2, "reasoning_details": [1]})
    change = {"type": "tool_addition", "tool": {"name": "a", "definition": tool("c")}}
    found = {"type": "search_result", "title": "t", "source": "s", "content": [text("x")]}
    reference = {"type": "tool_reference", "tool_name": "a"}
    whole = {
        "model": "m",
        "max_tokens": 5,
        "stream": True,
        "temperature": 1,
        "system": [text(BILLING)],
        "stop_sequences": ["a"],
        "metadata": {"user_id": "u"},
        "resumption": {"token": None},
        "chat_template_kwargs": {},
        "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "tools": [
            tool("a", description="d", strict=True, input_examples=[{}]),
            SEARCH,
            {"type": "computer_20250124", "name": "c", "display_width_px": 1},
        ],
        "tool_choice": {"type": "tool", "name": "a", "disable_parallel_tool_use": True},
        "messages": [
            said("user", "a", IMAGE, found, document(type="content", content=[IMAGE])),
            said("system", "s", change) | {"clear_at": "never", "output_config": {"effort": "low"}},
            said(
                "assistant",
                {"type": "compaction", "content": "c", "tool_changes": [change]},
                result("s", {"content": PDF}) | {"type": "web_fetch_tool_result"},
                {"type": "thinking", "thinking": "t", "signature": state},
                use("a", p=1),
            ),
            said("user", result("a", [text("r"), PDF, reference], is_error=True)),
            said("assistant", "prefill"),
        ],
    }
    whole = json.dumps(whole)
    kinds = re.findall(r'"(?:type|role)": "(\w+)"', whole)
    junk = [None, True, 0, -1, 10**400, 1.5, "", "\ud800" * 70, [], [[]], [None], {}, {"type": []}]
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        body = json.loads(whole)
        for holder, key in rng.sample(list(places(body)), rng.randint(1, 3)):
            holder[key] = rng.choice(kinds if key == "type" and rng.random() < 0.7 else junk)
        before = json.dumps(body)
        server = ChatServer(rng.choice(["vllm", "llamacpp"]))
        translator = MessagesTranslator(body, "1")
        estimate_tokens(translator.request(server, is_lenient=True))
        without_own_blocks(without_billing_line(body))
        translator.reply({"choices": [{"message": {"content": "a"}, "stop_reason": "a"}]})
        try:
            estimate_tokens(translator.request(server))
            outcomes.add(200)
        except Reject as refusal:
            outcomes.add(refusal.status)
        assert json.dumps(body) == before
    assert outcomes == {200, 400}


def test_a_new_thread_is_answered_and_its_next_turn_is_asked_for_whole():
    assert chat(thread={"type": "create"}) == chat()
    with pytest.raises(Reject) as caught:
        chat(thread={"type": "continue", "previous_message_id": "msg_1"})
    _, error, _ = MessagesTranslator({}, "r").error(400, caught.value.json)
    assert json.loads(error)["error"]["details"] == {"error_code": "thread_not_found"}
