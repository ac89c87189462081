"""Where the members of a Responses or Messages event stand in the whole reply."""

from typing import Any

Place = tuple[str | int, ...]
_INDICES = ("index", "output_index", "content_index", "summary_index", "annotation_index")
#: What tells a client which event this is, and what it belongs to.
STRUCTURE = frozenset({"type", "sequence_number", "item_id", *_INDICES})


def place_of(event: dict[str, Any], member: str) -> Place | None:
    """The path, in the whole reply, of what this member holds all or a piece of."""
    kind = str(event.get("type"))
    index, output, content, summary, annotation = (_number(event.get(name)) for name in _INDICES)
    if member in ("response", "message") or (kind, member) == ("message_delta", "delta"):
        return ()
    if kind.startswith("content_block"):
        inner = event[member]
        is_arguments = isinstance(inner, dict) and "partial_json" in inner
        return ("content", index, "input") if is_arguments else ("content", index)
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
