import json

import pytest

from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.messages import MessagesTranslator
from tokenweir.util.errors import Failure

HI = {"role": "user", "content": "hi"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 2}


def new(dialect=None, **fields):
    translator = MessagesTranslator({"model": "m", "max_tokens": 9, "messages": [HI]} | fields, "1")
    translator.request(ChatServer(dialect))
    return translator


def call(arguments, index=0, name="ls"):
    return {"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}


def delta(**members):
    return {"choices": [{"delta": members}]}


def events_in(frames):
    assert frames.endswith(b"\n\n")
    events = []
    for frame in frames.split(b"\n\n")[:-1]:
        name, data = frame.split(b"\n")
        events.append(json.loads(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events


def add_up(frames):
    """The message that a stream amounts to. It fails on any event that is out of order."""
    start, *events, last, stop = events_in(frames)
    assert [e["type"] for e in (start, last, stop)] == [
        f"message_{name}" for name in ("start", "delta", "stop")
    ]
    blocks, block = [], None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            blocks.append(block | {"input": json.loads(arguments)} if arguments else block)
            block = None
        elif block["type"] == "tool_use":
            arguments += event["delta"]["partial_json"]
        else:
            name = event["delta"]["type"].removesuffix("_delta")
            block[name] += event["delta"][name]
    assert block is None
    return start["message"] | last["delta"] | {"content": blocks, "usage": last["usage"]}


def answer(message, choice=None, usage=USAGE, **fields):
    """The whole reply, once it is checked that the stream says the same."""
    choice = {"finish_reason": "stop"} | (choice or {})
    whole = new(**fields).reply({"choices": [{"message": message, **choice}], "usage": usage})
    translator = new(**fields)
    chunks = [{"choices": [{"delta": message, **choice}]}, {"choices": [], "usage": usage}]
    assert add_up(b"".join(map(translator.feed, chunks)) + translator.end()) == whole
    return whole


def test_a_plain_reply():
    assert answer({"content": "Hi"}) == {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": "Hi"}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 100,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": 2,
        },
    }


def test_the_input_counts_add_up_to_the_prompt():
    details = {
        "prompt_tokens_details": {"cached_tokens": 80, "cache_write_tokens": 15},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    assert answer({}, usage=USAGE | details)["usage"] == {
        "input_tokens": 5,
        "cache_creation_input_tokens": 15,
        "cache_read_input_tokens": 80,
        "output_tokens": 2,
        "output_tokens_details": {"thinking_tokens": 1},
    }


@pytest.mark.parametrize(
    ("message", "choice", "reason", "sequence"),
    [
        ({"content": "a"}, {"finish_reason": "length"}, "max_tokens", None),
        ({"content": "a"}, {"finish_reason": "content_filter"}, "refusal", None),
        ({"content": "a"}, {"finish_reason": "tool_calls"}, "end_turn", None),
        ({"content": "a"}, {"stop_reason": "</v>"}, "stop_sequence", "</v>"),
        ({"content": "a"}, {"matched_stop": "</v>"}, "stop_sequence", "</v>"),
        ({"content": "a"}, {"matched_stop": "<|im_end|>"}, "end_turn", None),
        ({"content": "a"}, {"stop_reason": 7}, "end_turn", None),
        ({"refusal": "No."}, {}, "refusal", None),
        ({"tool_calls": [call("{}")]}, {}, "tool_use", None),
    ],
)
def test_stop_reasons(message, choice, reason, sequence):
    reply = answer(message, choice, stop_sequences=["</v>"])
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


@pytest.mark.parametrize(
    ("arguments", "input"),
    [("", {}), (None, {}), ("null", {}), ({"p": 1}, {"p": 1}), ('"{\\"p\\":1}"', {"p": 1})],
)
def test_an_input_is_always_an_object(arguments, input):
    assert answer({"tool_calls": [call(arguments)]})["content"][0]["input"] == input


@pytest.mark.parametrize("arguments", ["{'p': 1}", "[1]", '{"p":1}}', "0"])
def test_a_call_that_cannot_be_read_is_an_error(arguments):
    with pytest.raises(Failure, match="not a JSON object"):
        new().reply({"choices": [{"message": {"tool_calls": [call(arguments)]}}]})
    translator = new()
    translator.feed(delta(tool_calls=[call(arguments)]))
    with pytest.raises(Failure, match="not a JSON object"):
        translator.end()


@pytest.mark.parametrize("finish", ["length", "tool_calls"])
def test_a_cut_call_does_not_look_finished(finish):
    choice = {"message": {"tool_calls": [call('{"p":"a","q":"he')]}, "finish_reason": finish}
    reply = new().reply({"choices": [choice]})
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})


def test_a_failed_stream_ends_in_an_error_and_leaves_its_call_open():
    translator = new()
    frames = translator.keepalive() + translator.feed(delta(tool_calls=[call('{"p":')]))
    events = events_in(frames + translator.fail(503, "Gone."))
    assert [event["type"] for event in events[:-1]] == [
        *("message_start", "ping", "content_block_start", "content_block_delta")
    ]
    assert events[-1] == {
        "type": "error",
        "error": {"type": "overloaded_error", "message": "Gone."},
    }


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_stream_adds_up_to_the_whole_reply_at_every_split(display):
    thinking = {"type": "adaptive", "display": display}
    thought, text, first, second = 'Hm, "100%"\n', " \nOk %s é\ud83d\n", '{"p":"a}"}', '{"q":[1]}'
    message = {"reasoning_content": thought, "content": text}
    whole = answer(message | {"tool_calls": [call(first), call(second, 1)]}, thinking=thinking)
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", *["tool_use"] * 2]
    assert whole["content"][0]["thinking"] == ("" if display == "omitted" else thought)
    for at in range(len(text) + 1):
        translator = new(thinking=thinking)
        frames = [translator.reasoning(thought[:at]), translator.reasoning(thought[at:])]
        frames += [translator.text(text[:at]), translator.text(text[at:])]
        rests = [
            {"index": n, "function": {"arguments": a[at:]}} for n, a in enumerate((first, second))
        ]
        for entry in (call(first[:at]), call(second[:at], 1), *rests):
            frames.append(translator.feed(delta(tool_calls=[entry])))
        frames += [translator.feed({"usage": USAGE}), translator.end()]
        assert add_up(b"".join(frames)) == whole


def test_each_token_is_sent_at_once():
    translator = new()
    for say in (translator.reasoning, translator.text):
        say("a")
        assert list(events_in(say("b"))[0]["delta"].values())[1] == "b"


@pytest.mark.parametrize("reply", [{}, {"choices": None}, {"choices": [{}], "usage": {}}])
def test_a_reply_may_have_been_cut_down(reply):
    assert new().reply(reply)["content"] == []


def test_a_prefill_that_the_server_repeats_is_removed():
    messages = [HI, {"role": "assistant", "content": "1, "}]
    reply = {"choices": [{"message": {"content": "1, 2"}}]}
    assert new("llamacpp", messages=messages).reply(reply)["content"][0]["text"] == "2"
    assert new("vllm", messages=messages).reply(reply)["content"][0]["text"] == "1, 2"


def test_a_limit_of_zero_gives_no_content():
    reply = new(max_tokens=0).reply({"choices": [{"message": {"content": "a"}}]})
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")


INVALID = "invalid_request_error"


@pytest.mark.parametrize(
    ("status", "said", "expected"),
    [
        (
            500,
            "request (5000 tokens) exceeds the available context size (4096 tokens)",
            (400, INVALID, "prompt is too long: 5000 tokens > 4096 maximum"),
        ),
        (
            422,
            "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 900 `inputs` tokens and "
            "32000 `max_new_tokens`",
            (
                400,
                INVALID,
                "input length and `max_tokens` exceed context limit: 900 + 32000 > 4096",
            ),
        ),
        (
            400,
            "input exceeds the context length",
            (400, INVALID, "prompt is too long: input exceeds the context length"),
        ),
        (400, "max_tokens is too large: 9", (400, INVALID, "max_tokens is too large: 9")),
        (422, "No.", (400, INVALID, "No.")),
        (401, "No.", (401, "authentication_error", "No.")),
        (429, "No.", (429, "rate_limit_error", "No.")),
        (200, "No.", (502, "api_error", "No.")),
    ],
)
def test_errors(status, said, expected):
    status, body, content_type = new().error(status, {"error": {"message": said}})
    error = {"type": expected[1], "message": expected[2]}
    assert (status, json.loads(body)) == (expected[0], {"type": "error", "error": error})
    assert content_type == "application/json"
