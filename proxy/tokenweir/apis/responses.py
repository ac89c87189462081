"""OpenAI's Responses."""

import functools
import re
import time
from collections.abc import Iterator

from tokenweir.apis.base import Api, Call, Json, Split, in_one_piece
from tokenweir.apis.deltas import SEQUENCE_NUMBER, Piece, Reading, only
from tokenweir.apis.texts import Kind, Text, texts_under
from tokenweir.apis.translate.base import Translator
from tokenweir.net import sse
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject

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
_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,15})')


class Responses(Api):
    endpoint = "responses"
    paths = ("/responses", "/responses/compact")
    generates = True
    limit_fields = ("max_output_tokens", "max_tokens", "max_completion_tokens", "n_predict")
    last_events = ("response.completed", "response.incomplete")
    turns_field, system_field = "input", "instructions"

    @functools.cached_property
    def translator(self) -> type[Translator]:
        from tokenweir.apis.translate.responses import CompactTranslator, ResponsesTranslator

        return CompactTranslator if self.path.endswith("/compact") else ResponsesTranslator

    def without_translated_parts(self, request: Json) -> Json:
        from tokenweir.apis.translate.responses import without_own_items

        return without_own_items(request)

    def tool_as_chat(self, tool: Json) -> Json:
        if (kind := tool.get("type")) not in ("function", "custom"):
            return tool
        return {"type": kind, kind: {name: tool[name] for name in tool if name != "type"}}

    def tool_from_chat(self, tool: Json) -> Json:
        if "function" in tool:
            # Unlike chat, Responses takes a function for strict unless it is told otherwise.
            return {"type": "function", "parameters": None, "strict": False, **tool["function"]}
        return {"type": "custom", **tool["custom"]} if "custom" in tool else tool

    def output_limits(self, request: Json) -> dict[str, float]:
        # Compacting a conversation takes no limit.
        return {} if self.path.endswith("/compact") else super().output_limits(request)

    @staticmethod
    def recognises(json: Json) -> bool:
        return "choices" not in json and str(json.get("type")).startswith("response")

    @classmethod
    def read_event(cls, json: Json) -> Reading:
        own, usual = _read_item(json, json["type"]), super().read_event(json)
        return Reading(own.pieces, own.wholes + usual.wholes, own.ended + usual.ended, True)

    @staticmethod
    def assemble(whole: Json, event: Json) -> None:
        if isinstance(event.get("response"), dict):
            whole.clear()
            whole |= event["response"]

    def text_reply(self, id: str, model: str, text: str, is_cut_off: bool = False) -> Json:
        message: Json = {"id": f"msg_{id}", "type": "message", "role": "assistant"}
        message["status"] = status = "incomplete" if is_cut_off else "completed"
        message["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        return {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [message],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **self.usage(0, 0),
        }

    def usage(self, read: int, written: int) -> Json:
        return {"usage": super().usage(read, written)["usage"] | {"total_tokens": read + written}}

    def events(self, request: Json, reply: Json, split: Split = in_one_piece) -> list[Event]:
        return [
            Event(json={**event, SEQUENCE_NUMBER: number}, event=event["type"])
            for number, event in enumerate(_events(reply, split))
        ]

    def keepalive(self, last_sent: bytes) -> bytes | None:
        """None before `response.created`, which OpenAI's SDKs take only as the first event."""
        events = sse.Framer(len(last_sent)).feed(last_sent)
        last = next((json for event in reversed(events) if (json := event._peek())), None)
        if not last or last.get("type") in (*self.last_events, "response.failed", "error"):
            return None
        if last.get("type") in ("response.created", "response.in_progress"):
            json = last | {"type": "response.in_progress"}
        else:
            # As OpenAI sends it. Some clients fail on it, so it is only the second choice.
            json = {"type": "keepalive", SEQUENCE_NUMBER: last.get(SEQUENCE_NUMBER, 0)}
        return Event(json=json, event=json["type"])._encode()

    def error_event(self, error: Reject, last_sent: bytes) -> Event:
        # The AI SDK takes the event only with a number, and with a code that is text.
        numbers, details = _NUMBER.findall(last_sent), error.json["error"]
        details["code"] = str(error.code or details["type"])
        # The API puts the details at the top, but OpenAI's SDKs raise only on an `error` member.
        json = {**details, "type": "error", "error": details}
        json[SEQUENCE_NUMBER] = int(numbers[-1]) + 1 if numbers else 0
        return Event(json=json, event="error")

    def add_to_reply(self, reply: Json, text: str, reasoning: str, calls: list[Call]) -> None:
        output = reply["output"] = reply["output"] if text else []
        if reasoning:
            summary = [{"type": "summary_text", "text": reasoning}]
            output.insert(0, {"id": "rs_test", "type": "reasoning", "summary": summary})
        for id, name, arguments in calls:
            call = {"id": f"fc_{id}", "type": "function_call", "call_id": id, "status": "completed"}
            output.append({**call, "name": name, "arguments": arguments})


def _read_item(json: Json, kind: str) -> Reading:
    def carrier(text: str) -> Json:
        return {**only(json, ("type", "item_id", *names, "logprobs")), "delta": text}

    # llama-server gives no output_index, and some gateways give a new item_id every time.
    names = (
        "output_index" if "output_index" in json else "item_id",
        "content_index",
        "summary_index",
    )
    item = json.get("item")
    known = {"item_id": item.get("id"), **json} if isinstance(item, dict) else json
    owner = tuple((name, known[name]) for name in names if isinstance(known.get(name), int | str))
    said: Kind = "reasoning" if "reasoning" in kind else "arguments" if "call" in kind else "text"
    if isinstance(json.get("delta"), str):
        if not json["delta"] or kind.endswith("audio.delta"):
            return Reading()
        text = Text(said, "assistant", ((json, "delta"),))
        return Reading([Piece(text, owner, kind, "arguments" in kind, carrier)])
    repeated = ("item", "part", "text", "refusal", "transcript", "arguments", "input", "code")
    wholes = texts_under(json, repeated, said)
    return Reading(wholes=wholes, ended=[owner] if kind.endswith(".done") else [])


def _events(reply: Json, split: Split) -> Iterator[Json]:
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
