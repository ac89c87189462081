"""Requests, replies and chunks in each endpoint's format."""

from collections.abc import Mapping
from typing import Any

from tokenweir.apis.base import Split
from tokenweir.apis.endpoints import APIS, Endpoint, usual_path
from tokenweir.backends.mock import words_of
from tokenweir.net.event import Event
from tokenweir.util import jsonio

Json = dict[str, Any]
#: Each function's name, and its arguments as an object or as JSON text.
Calls = Mapping[str, Json | str]
MODEL = "mock"
PATHS = {name: usual_path(name) for name, api in APIS.items() if api.paths}
_ENVELOPE = {"id": "chatcmpl-test", "object": "chat.completion.chunk", "created": 0, "model": MODEL}


def request(prompt: str, endpoint: Endpoint) -> Json:
    return {"model": MODEL, **APIS[endpoint]("").sample_request(prompt)}


def chunk(
    content: str | None = None, *, finish_reason: str | None = None, index: int = 0, **delta: Any
) -> Json:
    """One chunk of a chat stream. Further keywords, such as `role`, go in its delta."""
    if content is not None:
        delta["content"] = content
    return {
        **_ENVELOPE,
        "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}],
    }


def reply(
    text: str = "",
    *,
    endpoint: Endpoint = "chat",
    reasoning: str = "",
    tool_calls: Calls | None = None,
) -> Json:
    """A whole reply. Its usage counts a word as a token."""
    if endpoint not in APIS or not (api := APIS[endpoint]("")).generates:
        raise ValueError(f"{endpoint} has no reply made of text; give its JSON as a dict")
    whole = api.text_reply("test", MODEL, text)
    calls = [
        (f"call_{number}", name, given if isinstance(given, str) else jsonio.dumps(given).decode())
        for number, (name, given) in enumerate((tool_calls or {}).items())
    ]
    if reasoning or calls:
        api.add_to_reply(whole, text, reasoning, calls)
    said = [text, reasoning, *(arguments for _, _, arguments in calls)]
    return whole | api.usage(1, sum(len(words_of(each)) for each in said))


def events(whole: Json, *, endpoint: Endpoint = "chat", split: Split = words_of) -> list[Event]:
    """The stream of a whole reply, with each of its texts cut by `split`: `list` gives letters."""
    return APIS[endpoint]("").events({}, whole, split)
