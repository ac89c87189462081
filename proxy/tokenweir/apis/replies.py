"""What the proxy says in an endpoint's own format: a text reply, its stream, and an error."""

import re
import time
from collections.abc import Container
from typing import Any

from tokenweir.apis.endpoints import Endpoint
from tokenweir.apis.to_stream import events_of
from tokenweir.core.exchange import Exchange
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
ENDS_WITH_DONE: frozenset[Endpoint] = frozenset({"chat", "completions"})
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# A stored response can be fetched as a stream too.
_RESPONSES_STREAM = re.compile(r"/responses/[^/]+$")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,15})')


def text_reply(exchange: Exchange, text: str, is_cut_off: bool = False) -> Json:
    """`is_cut_off` says that the text ran into the limit on output."""
    model = exchange.body.get("model") or ""
    now = int(time.time())
    match exchange.endpoint:
        case "chat" | "completions":
            chat = exchange.endpoint == "chat"
            said: Json = {"text": text}
            if chat:
                said = {"message": {"role": "assistant", "content": text}}
            reason = "length" if is_cut_off else "stop"
            return {
                "id": f"{'chatcmpl' if chat else 'cmpl'}-{exchange.id}",
                "object": "chat.completion" if chat else "text_completion",
                "created": now,
                "model": model,
                "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": reason}],
                **usage(exchange.endpoint, 0, 0),
            }
        case "responses":
            message: Json = {"id": f"msg_{exchange.id}", "type": "message", "role": "assistant"}
            message["status"] = status = "incomplete" if is_cut_off else "completed"
            message["content"] = [{"type": "output_text", "text": text, "annotations": []}]
            return {
                "id": f"resp_{exchange.id}",
                "object": "response",
                "created_at": now,
                "model": model,
                "status": status,
                "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
                "output": [message],
                "parallel_tool_calls": True,
                "tool_choice": "auto",
                "tools": [],
                **usage(exchange.endpoint, 0, 0),
            }
        case "messages":
            return {
                "id": f"msg_{exchange.id}",
                "type": "message",
                "role": "assistant",
                "model": model,
                "content": [{"type": "text", "text": text}],
                "stop_reason": "max_tokens" if is_cut_off else "end_turn",
                "stop_sequence": None,
                **usage(exchange.endpoint, 0, 0),
            }
        case "native":
            reason = "limit" if is_cut_off else "eos"
            return {"index": 0, "content": text, "model": model, "stop": True, "stop_type": reason}
    raise Reject(text)  # The endpoint has no shape for text, and the client should still read it.


def usage(endpoint: Endpoint, read: int, written: int) -> Json:
    """The members of a reply that give its counts of tokens."""
    if endpoint == "native":
        return {"tokens_evaluated": read, "tokens_predicted": written}
    if endpoint in ("responses", "messages"):
        counts = {"input_tokens": read, "output_tokens": written}
    else:
        counts = {"prompt_tokens": read, "completion_tokens": written}
    return {
        "usage": counts if endpoint == "messages" else counts | {"total_tokens": read + written}
    }


def as_stream(endpoint: Endpoint, request: Json, reply: Json) -> bytes:
    events = events_of(endpoint, reply, with_usage=asks_for_usage(request))
    return b"".join(event._encode() for event in events) + stream_ending(endpoint)


def asks_for_usage(request: Json) -> bool:
    options = request.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


def stream_ending(endpoint: Endpoint) -> bytes:
    return DONE if endpoint in ENDS_WITH_DONE else b""


def error_reply(endpoint: Endpoint, path: str, sent: Container[str], error: Reject) -> Json:
    is_anthropics = endpoint == "messages" or (
        endpoint in ("tokenize", "models", "other")
        and ("anthropic-version" in sent or "/messages/" in path)
    )
    if not is_anthropics:
        return error.json
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    details = error.json["error"] | {"type": _ANTHROPIC_ERRORS.get(error.status, usual)}
    return {"type": "error", "error": details}


def error_event(endpoint: Endpoint, path: str, error: Reject, last_sent: bytes) -> Event:
    """`last_sent` holds the last event that the client was given, if any."""
    json = error_reply(endpoint, path, (), error)
    if endpoint == "responses" or _RESPONSES_STREAM.search(path):
        # The AI SDK takes the event only with a number, and with a code that is text.
        numbers = _SEQUENCE_NUMBER.findall(last_sent)
        details = json["error"] | {"code": str(error.code or json["error"]["type"])}
        # The API puts the details at the top, but OpenAI's SDKs raise only on an `error` member.
        json = {**details, "type": "error", "error": details}
        json["sequence_number"] = int(numbers[-1]) + 1 if numbers else 0
    return Event(json=json, event=json.get("type"))
