"""The ids and items that the translator makes, which no real Responses server knows."""

import re
import secrets
from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_blocks import STATE_PREFIX, unpack_state

#: A member that a request gains when its `previous_response_id` is replaced by stored items.
HISTORY = "tokenweir_history"
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "compaction": "cmp",
}
_match_id = re.compile(r"[a-z]{2,4}_(tw[0-9a-f]{32})(?:([io])([0-9]{1,7}))?").fullmatch
_SUMMARY_INTRO = "The earlier part of this conversation was replaced by this summary of it:"


def new_response_id() -> str:
    return f"resp_tw{secrets.token_hex(16)}"


def item_id(response_id: str, kind: Any, place: int, is_input: bool = False) -> str:
    prefix = _PREFIXES.get(str(kind), "item")
    return f"{prefix}{response_id.removeprefix('resp')}{'i' if is_input else 'o'}{place}"


def is_own_id(id: Any) -> bool:
    return type(id) is str and _match_id(id) is not None


def locate_item(id: str) -> tuple[str, bool, int] | None:
    """An item's response, whether it is of that one's input, and its place there."""
    found = _match_id(id)
    return (f"resp_{found[1]}", found[2] == "i", int(found[3])) if found and found[2] else None


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def input_items(body: Json) -> list[Any]:
    given = body.get("input")
    if type(given) is str:
        return [{"role": "user", "content": given}]
    return given if type(given) is list else []


def compacted_text(item: Json) -> str | None:
    """What the model is told in place of a compaction item, if the translator made it."""
    summary = (unpack_state(item.get("encrypted_content")) or {}).get("summary")
    return f"{_SUMMARY_INTRO}\n\n{summary}" if type(summary) is str else None


def with_summaries_as_text(body: Json) -> Json:
    """Messages in place of our compaction items. It is `body` itself if it has none."""
    items = input_items(body)
    if not any(map(_is_summary, items)):
        return body
    return body | {"input": [_disown(each) if _is_summary(each) else each for each in items]}


def _is_summary(item: Any) -> bool:
    return type(item) is dict and compacted_text(item) is not None


def without_own_items(body: Json) -> Json:
    """The request for a real Responses server. It is `body` itself if nothing has to go."""
    items = body.get("input")
    if type(items) is list and any(map(_is_own, items)):
        kept = [each for each in items if not (_is_own(each) and each.get("type") == "reasoning")]
        body = body | {"input": [_disown(each) if _is_own(each) else each for each in kept]}
    return {k: v for k, v in body.items() if k != HISTORY} if HISTORY in body else body


def _is_own(item: Any) -> bool:
    """A reference stays as it is, so that the server refuses it. Codex sends items without ids."""
    if type(item) is not dict or is_reference(item):
        return False
    packed = item.get("encrypted_content")
    return is_own_id(item.get("id")) or (type(packed) is str and packed.startswith(STATE_PREFIX))


def _disown(item: Json) -> Json:
    if (text := compacted_text(item)) is not None:
        return {"type": "message", "role": "user", "content": text}
    return {name: value for name, value in item.items() if name != "id"}


def as_listed(item: Json) -> Json:
    """An input item in the full form in which the API gives it back."""
    if item.get("type") not in (None, "message"):
        return {"status": "completed"} | item
    content = item.get("content")
    if type(content) is str and item.get("role") == "assistant":
        content = [{"type": "output_text", "text": content, "annotations": []}]
    elif type(content) is str:
        content = [{"type": "input_text", "text": content}]
    return {"status": "completed"} | item | {"type": "message", "content": content}
