"""What a stream's event does to the reply's texts: it adds to them, ends them, or repeats them."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenweir.apis.content import choices_of
from tokenweir.text.fields import Kind, Text, Trail, reply_texts, texts_under

Json = dict[str, Any]
#: The members that tell a choice, block or item from the others, with their values.
Owner = tuple[tuple[str, Hashable], ...]
_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")
_BLOCK_DELTAS: dict[Kind, tuple[str, str]] = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "message_delta", "message_stop")


class Piece(NamedTuple):
    text: Text
    owner: Owner
    #: Tells this text from its owner's others.
    name: Hashable
    is_json: bool
    #: Makes an event that adds nothing but the given text at the same place.
    carrier: Callable[[str], Json]


@dataclass(slots=True)
class Reading:
    pieces: list[Piece] = field(default_factory=list)
    #: Texts that the event holds in full, as the closing events of Responses do.
    wholes: list[Text] = field(default_factory=list)
    #: Owners that will say no more. An empty one stands for all.
    ended: list[Owner] = field(default_factory=list)


def read_event(json: Json) -> Reading:
    kind = json.get("type")
    if "choices" in json:
        return _read_chunk(json)
    if not isinstance(kind, str):
        return _read_native(json)
    reading = _read_response(json, kind) if kind.startswith("response") else _read_block(json, kind)
    reading.wholes += reply_texts(json.get("response") or json.get("message"))
    if kind in _LAST_EVENTS:
        reading.ended.append(())
    return reading


def _read_chunk(json: Json) -> Reading:
    reading = Reading()
    for text in texts_under(json, ("choices",)):
        trail = text._trail
        choice, member = trail[2]
        holder, key = trail[-1]
        if member == "message" or not isinstance(holder[key], str):
            reading.wholes.append(text)
            continue
        name = (text.kind, *[_step(holder, key) for holder, key in trail[2:]])
        carrier = functools.partial(_chunk_with, trail)
        reading.pieces.append(Piece(text, _by_index(choice), name, text.is_json, carrier))
    reading.ended = [_by_index(each) for each in choices_of(json) if each.get("finish_reason")]
    return reading


def _chunk_with(trail: Trail, text: str) -> Json:
    value: Any = text
    for holder, key in reversed(trail[1:]):
        if isinstance(holder, list):
            value = [value]
        else:
            value = {**_only(holder, ("index", "type")), key: value}
    value[0]["finish_reason"] = None
    return {**_only(trail[0][0], _IDENTITY), "choices": value}


def _read_native(json: Json) -> Reading:
    def carrier(text: str) -> Json:
        return {**_only(json, ("index",)), "content": text, "stop": False}

    owner = _by_index(json)
    texts = texts_under(json, ("content",))
    if not isinstance(json.get("content"), str):
        return Reading(wholes=texts)
    pieces = [Piece(text, owner, None, False, carrier) for text in texts]
    return Reading(pieces, ended=[owner] if json.get("stop") is True else [])


def _read_block(json: Json, kind: str) -> Reading:
    def carrier(of: Kind, text: str) -> Json:
        label, member = _BLOCK_DELTAS[of]
        delta = {"type": label, member: text}
        return {"type": "content_block_delta", **_only(json, ("index",)), "delta": delta}

    owner = _by_index(json)
    reading = Reading(ended=[owner] if kind == "content_block_stop" else [])
    for text in texts_under(json, ("content_block", "delta")):
        holder, key = text._trail[-1]
        is_blocks_own = len(text._trail) == 2 and key == _BLOCK_DELTAS[text.kind][1]
        if is_blocks_own and isinstance(holder[key], str):
            own_carrier = functools.partial(carrier, text.kind)
            reading.pieces.append(Piece(text, owner, text.kind, text.is_json, own_carrier))
        else:
            reading.wholes.append(text)
    return reading


def _read_response(json: Json, kind: str) -> Reading:
    def carrier(text: str) -> Json:
        return {**_only(json, ("type", "item_id", *names, "logprobs")), "delta": text}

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


def _step(holder: Any, key: Any) -> Any:
    """In a delta, an item of an array says by its `index` which one it adds to."""
    item = holder[key]
    index = item.get("index") if isinstance(key, int) and isinstance(item, dict) else None
    return index if isinstance(index, int) else key


def _by_index(json: Json) -> Owner:
    index = json.get("index")
    return (("index", index if isinstance(index, int) else 0),)


def _only(json: Json, names: tuple[str, ...]) -> Json:
    return {name: json[name] for name in names if name in json}
