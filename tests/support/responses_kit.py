"""Builders and checks for the tests of the Responses translator."""

import json

from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.responses import ResponsesTranslator

LS = {"type": "function", "name": "ls", "parameters": {"type": "object"}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
}
NOTES = {"type": "namespace", "name": "mcp__notes", "tools": [LS | {"name": "find"}]}
SEARCH = {"type": "tool_search", "execution": "client"}
TOOLS = [LS, PATCH, NOTES, SEARCH, *({"type": t} for t in ("shell", "local_shell", "apply_patch"))]
ARGUMENTS = {
    "ls": '{"p":"é"}',
    "patch": '{"input": "a\\n\\"b\\" \\ud83d\\ude00 \\u00e9\\\\"}',
    "mcp__notes__find": '{"q":1}',
    "tool_search": '{"query":"x"}',
    "shell": '{"commands":["ls"],"timeout_ms":5}',
    "local_shell": '{"command":["ls"]}',
    "apply_patch": '{"type":"update_file","path":"a","diff":"@@"}',
}
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 80},
    "completion_tokens_details": {"reasoning_tokens": 3},
}


def translator(**fields):
    made = ResponsesTranslator({"model": "m", "input": "hi", **fields}, "r1")
    made.request(ChatServer())
    return made


def chat_request(server=None, is_lenient=False, **fields):
    made = ResponsesTranslator({"model": "m", "input": "hi", **fields}, "r1")
    return made.request(server or ChatServer(), is_lenient)


def call(name, arguments, id=None, index=0):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def whole(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": USAGE}


def split(reply, size):
    """The chunks of a whole reply, with `size` characters in each."""

    def cut(text):
        return [text[at : at + size] for at in range(0, len(text), size)]

    (choice,) = reply["choices"]
    message = choice["message"]
    names = ("reasoning_content", "content", "refusal")
    chunks = [chunk(**{name: piece}) for name in names for piece in cut(message.get(name, ""))]
    for index, each in enumerate(message.get("tool_calls", ())):
        opening = each | call(each["function"]["name"], "", each["id"], index)
        rest = (call(None, piece, None, index) for piece in cut(each["function"]["arguments"]))
        chunks += [chunk(tool_calls=[entry]) for entry in (opening, *rest)]
    return [*chunks, chunk(choice["finish_reason"]), {"choices": [], "usage": reply["usage"]}]


def frames_of(made, chunks):
    return b"".join(map(made.feed, chunks)) + made.end()


def events_in(frames):
    """Also checks what every stream must keep to."""
    events = []
    for frame in frames.decode().removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


def names_of(events):
    return [event["type"].removeprefix("response.") for event in events]


def without_ids(items):
    return [{name: value for name, value in item.items() if name != "id"} for item in items]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])
