"""Filter the events of a Responses or Messages stream by paths written for the whole reply."""

from typing import Any

from tokenweir_plugins.filter_fields.paths import MISSING, Needed, Paths

Place = tuple[str | int, ...]
_INDICES = ("index", "output_index", "content_index", "summary_index", "annotation_index")
#: What tells a client which event this is, and what it belongs to.
_STRUCTURE = frozenset({"type", "sequence_number", "item_id", *_INDICES})
_IDENTITY: Needed = dict.fromkeys(
    ("type", "id", "object", "created_at", "model", "role", "status", "stop_reason"), True
)
_NEEDED: Needed = _IDENTITY | {"content": _IDENTITY, "output": _IDENTITY | {"content": _IDENTITY}}
#: SDKs append to these, so where one is filtered out it stays, empty.
_ACCUMULATED = frozenset(
    {
        "delta",
        "text",
        "thinking",
        "partial_json",
        "arguments",
        "refusal",
        "summary",
        "usage",
        "logprobs",
    }
)
#: Members of a delta that the whole reply calls something else.
_IN_WHOLE_REPLY = {"partial_json": "input", "citation": "citations"}


def filtered(event: dict[str, Any], paths: Paths, keep: bool) -> dict[str, Any]:
    kept = {}
    for name, value in event.items():
        if name not in _STRUCTURE:
            place = _place_of(event, name)
            places: list[Place] = [(name,)] if place is None else [(name,), place]
            if isinstance(value, dict) and name != "usage":
                value = _filtered_object(value, paths, keep, places)
            else:
                value = paths.prune_member(keep, value, places)
        if value is not MISSING:
            kept[name] = value
    return _with_accumulated(event, kept)


def _filtered_object(value: dict[str, Any], paths: Paths, keep: bool, places: list[Place]) -> Any:
    kept = {}
    for name, member in value.items():
        names = {name, _IN_WHOLE_REPLY.get(name, name)}
        inner = [(*place, each) for place in places for each in names]
        member = paths.prune_member(keep, member, inner, _NEEDED.get(name))
        if member is not MISSING:
            kept[name] = member
    return _with_accumulated(value, kept)


def _with_accumulated(original: dict[str, Any], kept: dict[str, Any]) -> dict[str, Any]:
    for name in _ACCUMULATED.intersection(original).difference(kept):
        kept[name] = type(original[name])()
    return kept


def _place_of(event: dict[str, Any], member: str) -> Place | None:
    """The path, in the whole reply, of what this member holds all or a piece of."""
    kind = str(event.get("type"))
    index, output, content, summary, annotation = (_number(event.get(name)) for name in _INDICES)
    if member in ("response", "message") or (kind, member) == ("message_delta", "delta"):
        return ()
    if kind.startswith("content_block"):
        return ("content", index)
    if "output_index" not in event:
        return None
    place: Place = ("output", output)
    if "content_index" in event:
        place += ("content", content)
    elif "summary_index" in event:
        place += ("summary", summary)
    if member in ("item", "part"):
        return place
    if member == "annotation":
        return (*place, "annotations", annotation)
    if member == "delta":
        # response.output_text.delta is a piece of `text`, function_call_arguments of `arguments`.
        member = kind.removesuffix(".delta").replace(".", "_").rpartition("_")[2]
    return (*place, member)


def _number(value: Any) -> int:
    return value if isinstance(value, int) else 0
