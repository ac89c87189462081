"""Requests, replies and chunks in each endpoint's format."""

from collections.abc import Mapping
from typing import Any

from tokenweir.apis import replies
from tokenweir.apis.endpoints import GENERATING, Endpoint, Target
from tokenweir.apis.to_stream import Split, events_of
from tokenweir.backends.mock import words_of
from tokenweir.core.exchange import Exchange
from tokenweir.net.event import Event
from tokenweir.util import jsonio

Json = dict[str, Any]
#: Each function's name, and its arguments as an object or as JSON text.
Calls = Mapping[str, Json | str]
MODEL = "mock"
PATHS: dict[Endpoint, str] = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "embeddings": "/v1/embeddings",
    "native": "/completion",
}
_ENVELOPE = {"id": "chatcmpl-test", "object": "chat.completion.chunk", "created": 0, "model": MODEL}


def request(prompt: str, endpoint: Endpoint) -> Json:
    if endpoint in ("chat", "messages"):
        body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}
        return {**body, "max_tokens": 1024} if endpoint == "messages" else body
    return {"model": MODEL, "prompt" if endpoint in ("completions", "native") else "input": prompt}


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
    if endpoint not in GENERATING:
        raise ValueError(f"{endpoint} has no reply made of text; give its JSON as a dict")
    whole = replies.text_reply(
        Exchange("POST", Target(endpoint, "", ""), body={"model": MODEL}, id="test"), text
    )
    calls = [
        (f"call_{number}", name, given if isinstance(given, str) else jsonio.dumps(given).decode())
        for number, (name, given) in enumerate((tool_calls or {}).items())
    ]
    if reasoning or calls:
        if endpoint not in _ADDERS:
            raise ValueError(f"a reply of {endpoint} has no reasoning or tool calls")
        _ADDERS[endpoint](whole, text, reasoning, calls)
    said = [text, reasoning, *(arguments for _, _, arguments in calls)]
    return whole | replies.usage(endpoint, 1, sum(len(words_of(each)) for each in said))


def events(whole: Json, *, endpoint: Endpoint = "chat", split: Split = words_of) -> list[Event]:
    """The stream of a whole reply, with each of its texts cut by `split`: `list` gives letters."""
    return events_of(endpoint, whole, split)


def _add_to_chat(whole: Json, text: str, reasoning: str, calls: list[tuple[str, str, str]]) -> None:
    (choice,) = whole["choices"]
    if reasoning:
        choice["message"]["reasoning_content"] = reasoning
    if calls:
        choice["finish_reason"] = "tool_calls"
        choice["message"]["content"] = text or None
        choice["message"]["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in calls
        ]


def _add_to_response(
    whole: Json, text: str, reasoning: str, calls: list[tuple[str, str, str]]
) -> None:
    output = whole["output"] = whole["output"] if text else []
    if reasoning:
        summary = [{"type": "summary_text", "text": reasoning}]
        output.insert(0, {"id": "rs_test", "type": "reasoning", "summary": summary})
    for id, name, arguments in calls:
        call = {"id": f"fc_{id}", "type": "function_call", "call_id": id, "status": "completed"}
        output.append({**call, "name": name, "arguments": arguments})


def _add_to_message(
    whole: Json, text: str, reasoning: str, calls: list[tuple[str, str, str]]
) -> None:
    content = whole["content"] = whole["content"] if text else []
    if reasoning:
        content.insert(0, {"type": "thinking", "thinking": reasoning, "signature": "c2lnbmVk"})
    for id, name, arguments in calls:
        whole["stop_reason"] = "tool_use"
        parsed = jsonio.loads(arguments.encode())
        content.append({"type": "tool_use", "id": id, "name": name, "input": parsed})


_ADDERS = {"chat": _add_to_chat, "responses": _add_to_response, "messages": _add_to_message}
