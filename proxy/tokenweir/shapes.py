"""What the proxy says in an endpoint's own format: a text reply, its stream, and an error."""

import time
from collections.abc import Iterator
from typing import Any

from tokenweir import jsonio
from tokenweir.content import choices_of
from tokenweir.endpoints import Endpoint
from tokenweir.errors import Reject
from tokenweir.event import Event
from tokenweir.exchange import Exchange

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
ENDS_WITH_DONE: frozenset[Endpoint] = frozenset({"chat", "completions"})


def text_reply(exchange: Exchange, text: str) -> Json:
    model = exchange.body.get("model") or ""
    now = int(time.time())
    match exchange.endpoint:
        case "chat" | "completions":
            chat = exchange.endpoint == "chat"
            said: Json = {"text": text}
            if chat:
                said = {"message": {"role": "assistant", "content": text}}
            return {
                "id": f"{'chatcmpl' if chat else 'cmpl'}-{exchange.id}",
                "object": "chat.completion" if chat else "text_completion",
                "created": now,
                "model": model,
                "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
            }
        case "responses":
            message: Json = {"id": f"msg_{exchange.id}", "type": "message", "role": "assistant"}
            message["status"] = "completed"
            message["content"] = [{"type": "output_text", "text": text, "annotations": []}]
            return {
                "id": f"resp_{exchange.id}",
                "object": "response",
                "created_at": now,
                "model": model,
                "status": "completed",
                "output": [message],
                "parallel_tool_calls": True,
                "tool_choice": "auto",
                "tools": [],
                "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0},
            }
        case "messages":
            return {
                "id": f"msg_{exchange.id}",
                "type": "message",
                "role": "assistant",
                "model": model,
                "content": [{"type": "text", "text": text}],
                "stop_reason": "end_turn",
                "stop_sequence": None,
                "usage": {"input_tokens": 0, "output_tokens": 0},
            }
        case "native":
            return {"index": 0, "content": text, "model": model, "stop": True, "stop_type": "eos"}
    raise Reject(text)  # The endpoint has no shape for text, and the client should still read it.


def as_stream(exchange: Exchange, reply: Json) -> bytes:
    """The stream that a server would have sent in place of this whole reply."""
    match exchange.endpoint:
        case "responses":
            events = [
                Event(json={**event, "sequence_number": number}, event=event["type"])
                for number, event in enumerate(_responses_events(reply))
            ]
        case "messages":
            events = [Event(json=event, event=event["type"]) for event in _messages_events(reply)]
        case "native":
            opening = {"index": 0, "content": reply.get("content", ""), "stop": False}
            events = [Event(json=opening), Event(json={**reply, "content": "", "stop": True})]
        case _:
            events = [Event(json=chunk) for chunk in _chunks(exchange, reply)]
    ending = DONE if exchange.endpoint in ENDS_WITH_DONE else b""
    return b"".join(event._encode() for event in events) + ending


def _chunks(exchange: Exchange, reply: Json) -> Iterator[Json]:
    if not choices_of(reply):
        yield reply
        return
    envelope = {name: value for name, value in reply.items() if name != "usage"}
    if exchange.endpoint == "chat":
        envelope["object"] = "chat.completion.chunk"
    for index, choice in enumerate(choices_of(reply)):
        said = {"index": index, **choice, "finish_reason": None}
        closing = {"index": said["index"], "finish_reason": choice.get("finish_reason") or "stop"}
        if exchange.endpoint == "chat":
            said["delta"] = delta = {"role": "assistant", **said.pop("message", {})}
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]
            closing["delta"] = {}
        else:
            closing["text"] = ""
        yield {**envelope, "choices": [said]}
        yield {**envelope, "choices": [closing]}
    options = exchange.body.get("stream_options")
    if "usage" in reply and isinstance(options, dict) and options.get("include_usage"):
        yield {**envelope, "choices": [], "usage": reply["usage"]}


def _responses_events(reply: Json) -> Iterator[Json]:
    opening: Json = {**reply, "status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": opening}
    for output_index, item in enumerate(reply.get("output", ())):
        parts = item["content"] if item.get("type") == "message" else []
        added = {**item, "content": []} if parts else item
        yield {"type": "response.output_item.added", "output_index": output_index, "item": added}
        for index, part in enumerate(parts):
            at = {"item_id": item.get("id"), "output_index": output_index, "content_index": index}
            text = part.get("text")
            empty = part if text is None else {**part, "text": ""}
            yield {"type": "response.content_part.added", **at, "part": empty}
            if text is not None:
                yield {"type": "response.output_text.delta", **at, "delta": text, "logprobs": []}
                yield {"type": "response.output_text.done", **at, "text": text, "logprobs": []}
            yield {"type": "response.content_part.done", **at, "part": part}
        yield {"type": "response.output_item.done", "output_index": output_index, "item": item}
    yield {"type": "response.completed", "response": reply}


def _messages_events(reply: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}
    for index, block in enumerate(reply.get("content", ())):
        empty, delta = block, None
        if block.get("type") == "text":
            empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        elif block.get("type") == "tool_use":
            arguments = jsonio.dumps(block["input"]).decode()
            empty = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": arguments}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        if delta:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {name: reply.get(name) for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": ending, "usage": reply.get("usage", {})}
    yield {"type": "message_stop"}


def error_event(endpoint: Endpoint, error: Reject) -> Event:
    details = error.json["error"]
    if endpoint == "messages":
        kind = "api_error" if error.status >= 500 else details["type"]
        return Event(json={"type": "error", "error": {**details, "type": kind}}, event="error")
    if endpoint == "responses":
        # The API puts the details at the top, but OpenAI's SDKs raise only on an `error` member.
        return Event(json={**details, "type": "error", "error": details}, event="error")
    return Event(json=error.json)
