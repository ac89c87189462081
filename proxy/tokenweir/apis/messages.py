"""Anthropic's Messages."""

import contextlib
import functools
from collections.abc import Container, Iterator

from tokenweir.apis.assembly import extend, items_of
from tokenweir.apis.base import Api, Call, Json, Split, in_one_piece
from tokenweir.apis.deltas import Piece, Progress, Reading, by_index, only
from tokenweir.apis.texts import Kind, texts_under
from tokenweir.apis.translate.base import Translator
from tokenweir.apis.usage import Counts, as_object, read_counts, usage_in
from tokenweir.net import headers
from tokenweir.net.event import Event
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

_BLOCK_DELTAS: dict[Kind, tuple[str, str]] = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_SHARED_BY_TOOLS = ("name", "description", "strict")
ERROR_TYPES = {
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
THREAD_NOT_FOUND = "thread_not_found"


def is_from_its_client(request_headers: Container[str]) -> bool:
    """For the paths that Anthropic's clients share with OpenAI's."""
    return "anthropic-version" in request_headers


def for_chat_server(sent: headers.Headers, query: str) -> tuple[headers.Headers, str]:
    """A translated request's headers and query, without what only Anthropic's API knows."""
    headers.offer_key_as_bearer(sent)
    kept = "&".join(each for each in query.split("&") if each != "beta=true")
    return headers.without_prefixes(sent, ("anthropic-",)), kept


def recovery_hint(code: str | None) -> Json:
    """With this in an error, Anthropic's SDKs send the whole history again, unasked."""
    return {"details": {"error_code": code}} if code == THREAD_NOT_FOUND else {}


class Messages(Api):
    endpoint = "messages"
    paths = ("/messages",)
    generates = is_catch_all = True
    key_header = "x-api-key"
    limit_fields = ("max_tokens",)
    last_events = ("message_stop",)
    turns_field, system_field = "messages", "system"

    @functools.cached_property
    def translator(self) -> type[Translator]:
        from tokenweir.apis.translate.messages import MessagesTranslator

        return MessagesTranslator

    def without_translated_parts(self, request: Json) -> Json:
        from tokenweir.apis.translate.messages import without_own_blocks

        return without_own_blocks(request)

    def keepalive(self, last_sent: bytes) -> bytes:
        return b'event: ping\ndata: {"type":"ping"}\n\n'

    def tool_as_chat(self, tool: Json) -> Json:
        if tool.get("type") not in (None, "custom"):
            return tool
        schema = {"parameters": tool["input_schema"]} if "input_schema" in tool else {}
        return {"type": "function", "function": only(tool, _SHARED_BY_TOOLS) | schema}

    def tool_from_chat(self, tool: Json) -> Json:
        if "function" not in tool:
            return tool
        schema = tool["function"].get("parameters") or {"type": "object", "properties": {}}
        return only(tool["function"], _SHARED_BY_TOOLS) | {"input_schema": schema}

    @staticmethod
    def recognises(json: Json) -> bool:
        kind = json.get("type")
        return isinstance(kind, str) and not (kind.startswith("response") or "choices" in json)

    @staticmethod
    def has_output(json: Json) -> bool:
        return json.get("type") != "message_delta" and Api.has_output(json)

    @classmethod
    def follow(cls, event: Json, progress: Progress) -> tuple[int, Counts | None]:
        output, counts = super().follow(event, progress)
        if event["type"] in ("message_start", "message_delta"):
            progress.usage |= {name: value for name, value in usage_in(event).items() if value}
            counts = read_counts({"usage": progress.usage})
            if event["type"] == "message_start":
                # Its output count is a placeholder.
                progress.usage.pop("output_tokens", None)
                counts = counts._replace(output=None)
        return output, counts

    @classmethod
    def read_event(cls, json: Json) -> Reading:
        def carrier(of: Kind, text: str) -> Json:
            label, member = _BLOCK_DELTAS[of]
            delta = {"type": label, member: text}
            return {"type": "content_block_delta", **only(json, ("index",)), "delta": delta}

        owner, reading = by_index(json), super().read_event(json)
        if json["type"] in ("content_block_stop", "message_delta"):
            reading.ended.append(() if json["type"] == "message_delta" else owner)
        for text in texts_under(json, ("content_block", "delta")):
            holder, key = text._trail[-1]
            is_blocks_own = len(text._trail) == 2 and key == _BLOCK_DELTAS[text.kind][1]
            if is_blocks_own and isinstance(holder[key], str):
                own_carrier = functools.partial(carrier, text.kind)
                reading.pieces.append(Piece(text, owner, text.kind, text.is_json, own_carrier))
            else:
                reading.wholes.append(text)
        return reading

    @staticmethod
    def assemble(whole: Json, event: Json) -> None:
        delta = event.get("delta")
        if isinstance(event.get("message"), dict):
            whole |= event["message"]
        elif event["type"] == "message_delta" and isinstance(delta, dict):
            counts = {name: n for name, n in as_object(event.get("usage")).items() if n is not None}
            whole |= {**delta, "usage": {**as_object(whole.get("usage")), **counts}}
        elif event["type"] in ("content_block_start", "content_block_delta"):
            block = items_of(whole, "content").item(event)
            if isinstance(delta, dict):
                delta.pop("type", None)
                extend(block, {"citations": [delta["citation"]]} if "citation" in delta else delta)
            else:
                extend(block, as_object(event.get("content_block")))

    @staticmethod
    def finish_assembly(whole: Json) -> None:
        for block in blocks if isinstance(blocks := whole.get("content"), list) else ():
            if isinstance(arguments := as_object(block).pop("partial_json", None), str):
                # A limit on tokens can end the arguments half-way.
                with contextlib.suppress(ValueError):
                    block["input"] = jsonio.loads(arguments.encode(errors="backslashreplace"))

    def text_reply(self, id: str, model: str, text: str, is_cut_off: bool = False) -> Json:
        return {
            "id": f"msg_{id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens" if is_cut_off else "end_turn",
            "stop_sequence": None,
            **self.usage(0, 0),
        }

    def events(self, request: Json, reply: Json, split: Split = in_one_piece) -> list[Event]:
        return [Event(json=each, event=each["type"]) for each in _events(reply, split)]

    def error(self, error: Reject, request_headers: Container[str]) -> Json:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        details = error.json["error"] | {"type": ERROR_TYPES.get(error.status, usual)}
        return {"type": "error", "error": details | recovery_hint(error.code)}

    def sample_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1024}

    def add_to_reply(self, reply: Json, text: str, reasoning: str, calls: list[Call]) -> None:
        content = reply["content"] = reply["content"] if text else []
        if reasoning:
            content.insert(0, {"type": "thinking", "thinking": reasoning, "signature": "c2lnbmVk"})
        for id, name, arguments in calls:
            reply["stop_reason"] = "tool_use"
            parsed = jsonio.loads(arguments.encode())
            content.append({"type": "tool_use", "id": id, "name": name, "input": parsed})


def _events(reply: Json, split: Split) -> Iterator[Json]:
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
