import json
import random

import pytest

from responses_kit import (
    ARGUMENTS,
    TOOLS,
    call,
    chat_request,
    chunk,
    events_in,
    frames_of,
    names_of,
    places_in,
    split,
    translator,
    whole,
    without_ids,
)
from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.responses import CompactTranslator, without_own_items
from tokenweir.util.errors import Failure

CALLS = [call(name, arguments, f"c{n}") for n, (name, arguments) in enumerate(ARGUMENTS.items())]
FULL = whole(reasoning_content="Hm, é", content=" Hi 100%d\n", refusal="No", tool_calls=CALLS)
OVERFLOW = {"error": {"type": "exceed_context_size_error", "message": "Too long."}}


def test_whole_reply():
    response = translator(tools=TOOLS).reply(FULL)
    reasoning, text, refusal, *calls = without_ids(response["output"])
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm, é"}]
    assert (reasoning["summary"], text["content"][0]["text"]) == ([], " Hi 100%d\n")
    assert refusal["content"] == [{"type": "refusal", "refusal": "No"}]
    expected = [
        {"type": "function_call", "name": "ls", "arguments": '{"p":"é"}'},
        {"type": "custom_tool_call", "name": "patch", "input": 'a\n"b" 😀 é\\'},
        {
            "type": "function_call",
            "namespace": "mcp__notes",
            "name": "find",
            "arguments": '{"q":1}',
        },
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "x"}},
        {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": 5}},
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "apply_patch_call", "operation": json.loads(ARGUMENTS["apply_patch"])},
    ]
    assert calls == [
        e | {"call_id": f"c{n}", "status": "completed"} for n, e in enumerate(expected)
    ]
    assert response["usage"] == {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 80, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": 107,
    }


def test_calls_go_back_as_the_model_made_them():
    items = translator(tools=TOOLS).reply(FULL)["output"]
    sent = chat_request(tools=TOOLS, input=items)["messages"][0]["tool_calls"]
    found = {each["function"]["name"]: json.loads(each["function"]["arguments"]) for each in sent}
    assert found == {name: json.loads(arguments) for name, arguments in ARGUMENTS.items()}


@pytest.mark.parametrize("summary", [None, "auto"])
@pytest.mark.parametrize("size", range(1, 50))
def test_a_stream_adds_up_to_the_whole_reply(size, summary):
    fields = {"tools": TOOLS, "reasoning": {"summary": summary}}
    expected = translator(**fields).reply(FULL)
    events = events_in(frames_of(translator(**fields), split(FULL, size)))
    final = events[-1]["response"]
    assert without_ids(final["output"]) == without_ids(expected["output"])
    assert (final["status"], final["usage"]) == ("completed", expected["usage"])
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    for index, item in enumerate(final["output"][:6]):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["item"]["id"] == item["id"] and own[0]["item"]["status"] == "in_progress"
        assert {event["item_id"] for event in own[1:-1]} == {item["id"]}
        holder = (item.get("content") or item.get("summary") or [item])[0]
        text = next(holder[n] for n in ("text", "refusal", "arguments", "input") if n in holder)
        assert "".join(event.get("delta", "") for event in own) == text


def test_every_event_of_each_item():
    reply = whole(reasoning_content="Hm", content="Hi", tool_calls=[call("ls", "")])
    made = translator(reasoning={"summary": "auto"})
    events = events_in(frames_of(made, split(reply, 9)))
    expected = """created in_progress
        output_item.added reasoning_summary_part.added reasoning_summary_text.delta
        reasoning_summary_text.done reasoning_summary_part.done output_item.done
        output_item.added content_part.added output_text.delta
        output_text.done content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done completed"""
    assert names_of(events) == expected.split()
    assert events[-2]["item"]["arguments"] == "{}"


def test_short_cuts_and_keepalives():
    made = translator()
    frames = [made.keepalive(), made.open(), made.reasoning("a"), made.reasoning("b")]
    frames += [made.text("\ud83d"), made.keepalive(), made.text("\ude00"), made.end()]
    events = events_in(b"".join(frames))
    assert [e["delta"] for e in events if "delta" in e] == ["a", "b", "\ud83d", "\ude00"]
    assert names_of(events).count("in_progress") == 2
    assert events[-1]["response"]["output"][1]["content"][0]["text"] == "😀"


def test_a_long_call_that_is_held_back_shows_signs_of_life():
    reply = whole(tool_calls=[call("shell", json.dumps({"commands": ["x" * 500]}))])
    events = events_in(frames_of(translator(tools=TOOLS), split(reply, 1)))
    assert names_of(events).count("in_progress") == 3


@pytest.mark.parametrize("arguments", ['{"patch":"a\\nb"}', "a\nb", '"a\\nb"', '{"input":"a\nb"}'])
def test_a_custom_tool_with_arguments_of_another_shape(arguments):
    chunks = split(whole(tool_calls=[call("patch", arguments)]), 2)
    events = events_in(frames_of(translator(tools=TOOLS), chunks))
    assert "".join(e.get("delta", "") for e in events) == events[-2]["item"]["input"] == "a\nb"


def test_a_call_that_does_not_fit_its_builtin_tool_is_not_run_as_one():
    reply = whole(tool_calls=[call("apply_patch", '{"type":"create_file","path":"a"}')])
    assert translator(tools=TOOLS).reply(reply)["output"][0]["type"] == "function_call"


@pytest.mark.parametrize("finish", ["length", "tool_calls"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_cut_call_cannot_be_run(name, finish):
    reply = whole(finish, tool_calls=[call(name, ARGUMENTS[name][:-1])])
    events = events_in(frames_of(translator(tools=TOOLS), split(reply, 3)))
    assert events[-1]["type"] == "response.incomplete"
    assert events[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"
    for item in (e["item"] for e in events if e["type"].endswith("item.done")):
        with pytest.raises(json.JSONDecodeError):
            json.loads(item["arguments"])


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (502, "cut", "server_error"),
        (500, OVERFLOW, "context_length_exceeded"),
        (429, {"error": {"message": "slow"}}, "rate_limit_exceeded"),
        (429, {"error": {"message": "spent", "code": "insufficient_quota"}}, "insufficient_quota"),
        (403, {"error": {"message": "blocked"}}, "invalid_prompt"),
    ],
)
def test_a_failed_stream(status, error, code):
    made = translator()
    events = events_in(made.feed(chunk(tool_calls=[call("ls", "{}")])) + made.fail(status, error))
    assert events[-1]["type"] == "response.failed" and "output_item.done" not in names_of(events)
    assert events[-1]["response"]["error"]["code"] == code and made.response is None


def test_an_overflow_is_a_failed_stream_for_a_client_that_streams():
    status, frames, kind = translator(stream=True).error(400, OVERFLOW)
    assert (status, kind) == (200, "text/event-stream")
    assert events_in(frames)[-1]["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("stream", "status", "error", "expected"),
    [
        (False, 500, OVERFLOW, (400, "input", "context_length_exceeded")),
        (True, 400, "max_tokens is too large: 9", (400, "max_output_tokens", "invalid_value")),
        (True, 400, {"error": {"message": "a", "param": "messages[0]"}}, (400, "input", None)),
        (True, 503, "<html>", (503, None, None)),
    ],
)
def test_other_errors_keep_a_status(stream, status, error, expected):
    status, body, kind = translator(stream=stream).error(status, error)
    error = json.loads(body)["error"]
    assert (status, error["param"], error["code"]) == expected and kind == "application/json"


def test_logprobs_and_citations():
    entry = {"token": "a", "logprob": -1.0, "bytes": [97]}
    citation = {"url": "https://a.test", "title": "t", "start_index": 0, "end_index": 1}
    said = {"content": "a", "annotations": [{"type": "url_citation", "url_citation": citation}]}
    choice = {"logprobs": {"content": [entry | {"top_logprobs": [entry | {"bytes": None}]}]}}
    events = events_in(frames_of(translator(), [{"choices": [choice | {"delta": said}]}]))
    reply = translator().reply({"choices": [choice | {"message": said}]})
    (part,) = reply["output"][0]["content"]
    assert part["logprobs"] == events[4]["logprobs"] == [entry | {"top_logprobs": [entry]}]
    assert (
        part["annotations"] == [events[5]["annotation"]] == [{"type": "url_citation", **citation}]
    )
    assert events[-2]["item"]["content"] == [part]


def test_reasoning_and_signatures_come_back_from_encrypted_content_alone():
    extra = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    reply = whole(reasoning_content="Hm", tool_calls=[call("ls", "{}", "c") | extra])
    made = translator(include=["reasoning.encrypted_content"])
    items = events_in(frames_of(made, split(reply, 1)))[-1]["response"]["output"]
    (sent, _) = chat_request(input=[item | {"content": None} for item in items])["messages"]
    assert sent["reasoning_content"] == "Hm" and sent["tool_calls"][0].items() >= extra.items()


COMPACT = {"input": [{"role": "user", "content": "hi"}, {"type": "compaction_trigger"}]}


def test_compaction():
    request = chat_request(**COMPACT, tools=TOOLS)
    assert request["tool_choice"] == "none" and "summary" in request["messages"][-1]["content"]
    chunks = split(whole(reasoning_content="Hm", content="We fixed it."), 2)
    events = events_in(frames_of(translator(**COMPACT), chunks))
    assert names_of(events)[2:] == ["output_item.added", "output_item.done", "completed"]
    (item,) = events[-1]["response"]["output"]
    (message,) = chat_request(input=[item])["messages"]
    assert item["type"] == "compaction" and message["content"].endswith("We fixed it.")
    assert without_own_items({"input": [item]})["input"] == [message | {"type": "message"}]


def test_the_compact_endpoint():
    history = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    made = CompactTranslator({"model": "m", "input": history}, "r1")
    assert len(made.request(ChatServer())["messages"]) == 3
    reply = made.reply(whole(content="Done."))
    assert reply["object"] == "response.compaction"
    assert [item.get("role") or item["type"] for item in reply["output"]] == ["user", "compaction"]


def test_a_conversation_is_not_replaced_by_half_a_summary():
    assert translator(**COMPACT).reply(whole("length", content="We"))["output"] == []
    with pytest.raises(Failure, match="no complete summary"):
        translator(**COMPACT).reply(whole(content=" "))


def test_any_damage_to_the_chunks_gives_an_orderly_stream():
    odd = chunk(content="a", annotations=[{"url_citation": {}}], reasoning_details=[{"text": "a"}])
    odd["choices"][0]["logprobs"] = {"content": [{"token": "a", "top_logprobs": []}]}
    text, dice, endings = json.dumps([odd, *split(FULL, 20)]), random.Random(1), set()
    junk = [None, True, 0, 3, 1.5, "", " ", "}", "\ud800", "length", [], [None], [{}], {}]
    for _ in range(1000):
        chunks = json.loads(text)
        chunks.insert(dice.randrange(len(chunks)), chunks.pop(dice.randrange(len(chunks))))
        for each in dice.sample(chunks, 3):
            holder, key = dice.choice(list(places_in(each)))
            holder[key] = dice.choice(junk)
        made, frames = translator(tools=TOOLS), []
        try:
            for each in chunks:
                frames.append(made.feed(each))
            frames.append(made.end())
        except Failure as failure:
            frames.append(made.fail(failure.status, failure.json))
        events = events_in(b"".join(frames))
        indices = [event["output_index"] for event in events if "output_index" in event]
        assert indices == sorted(indices)
        endings.add(names_of(events)[-1])
    assert endings == {"completed", "incomplete", "failed"}
