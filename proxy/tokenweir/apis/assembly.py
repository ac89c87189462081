"""Join the deltas of a stream into whole values."""

from typing import Any

Json = dict[str, Any]
# Strings of a delta that servers repeat. All others are pieces.
_REPEATED = frozenset({"role", "id", "type", "format", "name"})


class _Pieces(list[str]):
    """A string that is still growing. Joining it once keeps the work linear."""


class Indexed(dict[int, Json]):
    """An array whose items say by `index` which one they add to."""

    def item(self, piece: Json) -> Json:
        index = piece.get("index")
        index = index if isinstance(index, int) else max(self, default=0)
        # Some servers give every tool call the same index, or none.
        if piece.get("id") and self.get(index, {}).get("id") not in (None, piece["id"]):
            index = max(self) + 1
        return self.setdefault(index, {})


def extend(whole: Json, delta: Json) -> None:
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
            extend(present, piece)
        elif isinstance(piece, list) and piece:
            _extend_array(whole, name, piece)
        elif present is None or (piece and name != "role"):
            whole[name] = piece


def _extend_array(whole: Json, name: str, items: list[Any]) -> None:
    present = whole.get(name)
    if name in ("tool_calls", "reasoning_details"):
        for item in items:
            if isinstance(item, dict):
                extend(items_of(whole, name).item(item), item)
    elif type(present) is list:
        present += items
    else:
        # Mistral's content is text in some chunks and parts in others.
        text = "".join(present) if isinstance(present, _Pieces) else ""
        whole[name] = [{"type": "text", "text": text}, *items] if text else items


def settled(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, Indexed):
        return [settled(value[index]) for index in sorted(value)]
    if isinstance(value, dict):
        return {name: settled(member) for name, member in value.items()}
    return value


def items_of(whole: Json, name: str) -> Indexed:
    if not isinstance(items := whole.get(name), Indexed):
        whole[name] = items = Indexed()
    return items
