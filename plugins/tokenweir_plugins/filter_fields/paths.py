"""Select parts of a JSON value by path."""

from collections.abc import Iterable, Sequence
from typing import Any

MISSING: Any = object()
#: What stays whatever the paths say. True keeps a member whole; arrays are entered implicitly.
Needed = dict[str, "Needed | bool"]


class Paths:
    """A set of paths as a tree, so that a value is walked once however many there are."""

    __slots__ = ("by_name", "ends", "implicit")

    def __init__(self, paths: Iterable[Sequence[str]] = ()) -> None:
        self.by_name: dict[str, Paths] = {}
        self.ends = False
        #: The paths that enter an array here without naming an index.
        self.implicit: Paths | None = None
        for path in paths:
            self._add(path)

    def _add(self, path: Sequence[str]) -> None:
        node = self
        for name in path:
            child = node.by_name.setdefault(name, Paths())
            if name != "*" and not _is_index(name):
                node.implicit = node.implicit or Paths()
                node.implicit.by_name[name] = child
                node.implicit.implicit = node.implicit
            node = child
        node.ends = True

    def keep(self, value: Any, needed: Needed | None = None) -> Any:
        """Only what the paths name. `needed` is given for the chunks of a stream."""
        return _or_empty(_Pruner(True, needed is not None).prune(value, [self], needed), value)

    def drop(self, value: Any, needed: Needed | None = None) -> Any:
        return _or_empty(_Pruner(False, needed is not None).prune(value, [self], needed), value)

    def prune_member(
        self,
        keep: bool,
        value: Any,
        places: Sequence[Sequence[str | int]],
        needed: Needed | bool | None = None,
    ) -> Any:
        """Keep or drop within a value that stands at each of `places`. It may come to MISSING."""
        if needed is True:
            return value
        reached = []
        for place in places:
            nodes = [self]
            for step in place:
                inner = [node for node in nodes if node.ends] + _entering(nodes, str(step))
                if isinstance(step, int):
                    inner += [node.implicit for node in nodes if node.implicit]
                nodes = inner
            reached += nodes
        return _Pruner(keep, in_stream=False).prune(value, reached, needed)


class _Pruner:
    def __init__(self, keeps_named: bool, in_stream: bool) -> None:
        self._keeps_named = keeps_named
        self._in_stream = in_stream

    def prune(self, value: Any, paths: list[Paths], needed: Any) -> Any:
        named = False
        for each in paths:
            named = named or each.ends
        if named or not paths or not isinstance(value, (dict, list)):
            return value if named == self._keeps_named else _skeleton(value, needed)
        pruned: Any
        if isinstance(value, list):
            items = [self._prune_item(item, at, paths, needed) for at, item in enumerate(value)]
            pruned = [item for item in items if item is not MISSING]
        else:
            pruned = {}
            for name, member in value.items():
                need = needed.get(name) if needed else None
                kept = member if need is True else self.prune(member, _entering(paths, name), need)
                if kept is not MISSING:
                    pruned[name] = kept
        return pruned if pruned or needed or not self._keeps_named else MISSING

    def _prune_item(
        self, item: Any, position: int, paths: list[Paths], needed: Needed | bool | None
    ) -> Any:
        # In a chunk, a choice or tool call gives its own place, and SDKs need that to join them up.
        numbered = self._in_stream and isinstance(item, dict) and "index" in item
        inner = _entering(paths, str(item["index"] if numbered else position))
        inner += [each.implicit for each in paths if each.implicit]
        kept = self.prune(item, inner, needed)
        if numbered and kept is not MISSING and "index" not in kept:
            return {"index": item["index"], **kept}
        return kept


def split(path: str, value: Any) -> list[str]:
    """The names in a path. Dots part them only if it has no slash and is no key of `value`."""
    if "/" in path:
        return path.strip("/").split("/")
    return [path] if isinstance(value, dict) and path in value else path.split(".")


def look_up(value: Any, path: Sequence[str]) -> Any:
    """What is at a path: a list where the path spreads over an array, or MISSING."""
    if not path:
        return value
    name, rest = path[0], path[1:]
    if isinstance(value, dict):
        if name == "*":
            members = {key: look_up(member, rest) for key, member in value.items()}
            return {key: each for key, each in members.items() if each is not MISSING} or MISSING
        return look_up(value[name], rest) if name in value else MISSING
    if not isinstance(value, list):
        return MISSING
    if _is_index(name):
        return look_up(value[int(name)], rest) if int(name) < len(value) else MISSING
    items = (look_up(item, rest if name == "*" else path) for item in value)
    return [item for item in items if item is not MISSING] or MISSING


def _entering(paths: list[Paths], name: str) -> list[Paths]:
    inner = []
    for each in paths:
        if name in each.by_name:
            inner.append(each.by_name[name])
        if "*" in each.by_name and name != "*":
            inner.append(each.by_name["*"])
    return inner


def _skeleton(value: Any, needed: Needed | bool | None) -> Any:
    if not needed:
        return MISSING
    if needed is True or value is None:
        return value
    if isinstance(value, list):
        return [_skeleton(item, needed) for item in value if isinstance(item, dict)]
    if not isinstance(value, dict):
        return MISSING
    members = {name: _skeleton(each, needed.get(name)) for name, each in value.items()}
    return {name: each for name, each in members.items() if each is not MISSING}


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10


def _or_empty(pruned: Any, original: Any) -> Any:
    return type(original)() if pruned is MISSING else pruned
