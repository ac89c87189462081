"""Put the events of a stream together as the whole reply that the server would have sent."""

import contextlib
from typing import Any

from tokenweir.apis.content import choices_of
from tokenweir.net.event import Event
from tokenweir.util import jsonio

Json = dict[str, Any]
# Strings of a delta that servers repeat. All others are pieces.
_REPEATED = frozenset({"role", "id", "type", "format", "name"})


class _Pieces(list[str]):
    """A string that is still growing. Joining it once keeps the work linear."""


class _Indexed(dict[int, Json]):
    """An array whose items say by `index` which one they add to."""

    def item(self, piece: Json) -> Json:
        index = piece.get("index")
        index = index if isinstance(index, int) else max(self, default=0)
        # Some servers give every tool call the same index, or none.
        if piece.get("id") and self.get(index, {}).get("id") not in (None, piece["id"]):
            index = max(self) + 1
        return self.setdefault(index, {})


class Assembler:
    """Give it each event of a stream, in any endpoint's format, then ask for the `json`."""

    def __init__(self) -> None:
        self._whole: Json = {}
        self._choices = _Indexed()
        self._blocks = _Indexed()

    def add(self, event: Event) -> None:
        """It takes a copy, so later edits of the event do not reach it."""
        json = event._peek() and jsonio.loads(event._current_bytes() or b"{}", "replace")
        if not json or event.is_error:
            return
        if "choices" in json or ("usage" in json and "type" not in json):
            self._add_chunk(json)
        elif isinstance(json.get("response"), dict):
            self._whole = json["response"]
        elif isinstance(json.get("type"), str):
            self._add_messages_event(json)
        else:
            _extend(self._whole, {"content": json.pop("content", None)})
            self._whole |= json

    @property
    def json(self) -> Json:
        """The reply so far. A Responses stream has its output only in its last event."""
        whole: Json = _settled(self._whole)
        choices, blocks = _settled(self._choices), _settled(self._blocks)
        whole |= {
            name: items for name, items in [("choices", choices), ("content", blocks)] if items
        }
        for choice in choices:
            if "delta" in choice:
                whole["object"] = "chat.completion"
                choice["message"] = _message_from(_object(choice.pop("delta")))
        for block in blocks:
            if isinstance(arguments := block.pop("partial_json", None), str):
                # A limit on tokens can end the arguments half-way.
                with contextlib.suppress(ValueError):
                    block["input"] = jsonio.loads(arguments.encode(errors="backslashreplace"))
        return whole

    def _add_chunk(self, chunk: Json) -> None:
        for piece in choices_of(chunk):
            choice = self._choices.item(piece)
            for name, value in piece.items():
                if name in ("delta", "text", "logprobs", "token_ids"):
                    _extend(choice, {name: value})
                elif value or name not in choice:
                    choice[name] = value
        for name, value in chunk.items():
            if value and name not in ("choices", "obfuscation"):
                self._whole[name] = value

    def _add_messages_event(self, event: Json) -> None:
        whole, delta = self._whole, event.get("delta")
        if isinstance(event.get("message"), dict):
            self._whole = event["message"]
        elif event["type"] == "message_delta" and isinstance(delta, dict):
            counts = {name: n for name, n in _object(event.get("usage")).items() if n is not None}
            whole |= {**delta, "usage": {**_object(whole.get("usage")), **counts}}
        elif event["type"] in ("content_block_start", "content_block_delta"):
            block = self._blocks.item(event)
            if isinstance(delta, dict):
                delta.pop("type", None)
                _extend(block, {"citations": [delta["citation"]]} if "citation" in delta else delta)
            else:
                _extend(block, _object(event.get("content_block")))


def _extend(whole: Json, delta: Json) -> None:
    for name, piece in delta.items():
        present = whole.get(name)
        if isinstance(piece, str) and name not in _REPEATED:
            if present is None:
                whole[name] = _Pieces([piece])
            elif isinstance(present, _Pieces):
                present.append(piece)
            elif isinstance(present, list) and piece:
                present.append({"type": "text", "text": piece})
        elif isinstance(piece, dict):
            if type(present) is not dict:
                whole[name] = present = {}
            _extend(present, piece)
        elif isinstance(piece, list) and piece:
            _extend_array(whole, name, piece)
        elif present is None or (piece and name != "role"):
            whole[name] = piece


def _extend_array(whole: Json, name: str, items: list[Any]) -> None:
    present = whole.get(name)
    if name in ("tool_calls", "reasoning_details"):
        if not isinstance(present, _Indexed):
            whole[name] = present = _Indexed()
        for item in items:
            if isinstance(item, dict):
                _extend(present.item(item), item)
    elif type(present) is list:
        present += items
    else:
        # Mistral's content is text in some chunks and parts in others.
        text = "".join(present) if isinstance(present, _Pieces) else ""
        whole[name] = [{"type": "text", "text": text}, *items] if text else items


def _settled(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, _Indexed):
        return [_settled(value[index]) for index in sorted(value)]
    if isinstance(value, dict):
        return {name: _settled(member) for name, member in value.items()}
    return value


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _message_from(delta: Json) -> Json:
    message = {"role": None, "content": None, **delta}
    message["role"] = message["role"] or "assistant"
    if isinstance(calls := message.get("tool_calls"), list):
        for call in calls:
            call.pop("index", None)
    return message
