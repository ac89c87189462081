"""Turn a whole reply into the events of its stream."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenweir.apis.content import choices_of
from tokenweir.apis.endpoints import Endpoint
from tokenweir.net.event import Event
from tokenweir.util import jsonio

Json = dict[str, Any]
#: Cuts a text into the pieces that it is sent in.
Split = Callable[[str], Iterable[str]]
_MESSAGE_TEXTS = ("reasoning", "reasoning_content", "content", "refusal")
# For each type of part or item in Responses: its text's member, and the name of its events.
_RESPONSE_TEXTS = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("text", "reasoning_text"),
    "summary_text": ("text", "reasoning_summary_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
_RESPONSE_PARTS = {"summary": "reasoning_summary_part", "content": "content_part"}


def in_one_piece(text: str) -> list[str]:
    return [text]


def events_of(
    endpoint: Endpoint, reply: Json, split: Split = in_one_piece, with_usage: bool = False
) -> list[Event]:
    match endpoint:
        case "responses":
            return [
                Event(json={**event, "sequence_number": number}, event=event["type"])
                for number, event in enumerate(_responses_events(reply, split))
            ]
        case "messages":
            return [Event(json=each, event=each["type"]) for each in _messages_events(reply, split)]
        case "native" if not choices_of(reply):
            pieces = split(reply.get("content", ""))
            frames = [{"index": 0, "content": piece, "stop": False} for piece in pieces]
            return [Event(json=each) for each in [*frames, {**reply, "content": "", "stop": True}]]
    return [Event(json=chunk) for chunk in _chunks(endpoint == "chat", reply, split, with_usage)]


def _chunks(is_chat: bool, reply: Json, split: Split, with_usage: bool) -> Iterator[Json]:
    if not choices_of(reply):
        yield reply
        return
    envelope = {name: value for name, value in reply.items() if name != "usage"}
    if is_chat:
        envelope["object"] = "chat.completion.chunk"
    for position, choice in enumerate(choices_of(reply)):
        others = {name: value for name, value in choice.items() if name not in ("message", "text")}
        said: list[Json]
        if not is_chat:
            said = [{"text": piece} for piece in split(choice.get("text") or "")] or [{"text": ""}]
        else:
            # openai-python counts twice the logprobs of a choice's first chunk.
            at_once = split is in_one_piece and not choice.get("logprobs")
            message = {"role": "assistant", **(choice.get("message") or {})}
            said = [{"delta": delta} for delta in _deltas(message, None if at_once else split)]
        said[-1] |= others
        index = choice.get("index", position)
        for each in said:
            yield {**envelope, "choices": [{"index": index, **each, "finish_reason": None}]}
        closing = {"index": index, "finish_reason": choice.get("finish_reason") or "stop"}
        closing["delta" if is_chat else "text"] = {} if is_chat else ""
        yield {**envelope, "choices": [closing]}
    if with_usage and "usage" in reply:
        yield {**envelope, "choices": [], "usage": reply["usage"]}


def _deltas(message: Json, split: Split | None) -> Iterator[Json]:
    calls = [{"index": n, **call} for n, call in enumerate(message.get("tool_calls") or ())]
    if split is None:
        yield {**message, "tool_calls": calls} if calls else message
        return
    texts = [name for name in _MESSAGE_TEXTS if isinstance(message.get(name), str)]
    opening = {name: value for name, value in message.items() if name != "tool_calls"}
    yield opening | dict.fromkeys(texts, "")
    for name in texts:
        yield from ({name: piece} for piece in split(message[name]) if piece)
    for call in calls:
        arguments = (call.get("function") or {}).get("arguments")
        if not isinstance(arguments, str):
            yield {"tool_calls": [call]}
            continue
        yield {"tool_calls": [{**call, "function": {**call["function"], "arguments": ""}}]}
        for piece in split(arguments):
            yield {"tool_calls": [{"index": call["index"], "function": {"arguments": piece}}]}


def _responses_events(reply: Json, split: Split) -> Iterator[Json]:
    opening: Json = {**reply, "status": "in_progress", "output": [], "usage": None}
    opening.pop("output_text", None)
    yield {"type": "response.created", "response": opening}
    for output_index, item in enumerate(reply.get("output", ())):
        lists = [name for name in _RESPONSE_PARTS if isinstance(item.get(name), list)]
        added: Json = _emptied(item) | {name: [] for name in lists}
        yield {"type": "response.output_item.added", "output_index": output_index, "item": added}
        in_item = {"item_id": item.get("id"), "output_index": output_index}
        yield from _text_events(item, in_item, split)
        for name in lists:
            for index, part in enumerate(item[name]):
                at, stem = {**in_item, f"{name}_index": index}, f"response.{_RESPONSE_PARTS[name]}"
                yield {"type": f"{stem}.added", **at, "part": _emptied(part)}
                yield from _text_events(part, at, split)
                yield {"type": f"{stem}.done", **at, "part": part}
        yield {"type": "response.output_item.done", "output_index": output_index, "item": item}
    ending = "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}


def _emptied(part: Json) -> Json:
    member, _ = _RESPONSE_TEXTS.get(part.get("type", ""), (None, None))
    return {**part, member: ""} if member else part


def _text_events(part: Json, at: Json, split: Split) -> Iterator[Json]:
    member, name = _RESPONSE_TEXTS.get(part.get("type", ""), ("", ""))
    if isinstance(text := part.get(member), str):
        at = {**at, "logprobs": []} if name == "output_text" else at
        for piece in split(text):
            yield {"type": f"response.{name}.delta", **at, "delta": piece}
        extra = {key: part[key] for key in ("name", "logprobs") if part.get(key)}
        yield {"type": f"response.{name}.done", **at, member: text, **extra}


def _messages_events(reply: Json, split: Split) -> Iterator[Json]:
    yield {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}
    for index, block in enumerate(reply.get("content", ())):
        kind = block.get("type", "")
        empty, deltas = block, []
        if kind in ("text", "thinking"):
            empty = {**block, kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in split(block[kind])]
            if block.get("signature"):
                empty["signature"] = ""
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif kind.endswith("tool_use"):
            pieces = split(jsonio.dumps(block["input"]).decode())
            empty = {**block, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {name: reply.get(name) for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": ending, "usage": reply.get("usage", {})}
    yield {"type": "message_stop"}
