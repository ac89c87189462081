"""Write `not`, `if`, dependencies and `oneOf` with `anyOf` and `allOf`, which a grammar can hold.

All schemas here are in the plain form of json_schemas.py.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tokenweir.engine.grammar.json_schemas import (
    COUNTS,
    DEFS,
    TYPES,
    Schema,
    as_object,
    listed_values,
    types_of,
)
from tokenweir.engine.grammar.patterns import none_of

_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_MOST_STEPS = 20_000
_DEEPEST = 6
_MOST_PASSES = 32
_MOST_EXCLUSIVE_BRANCHES = 6
_MOST_EXCLUDED_CHARACTERS, _LONGEST_EXCLUDED = 600, 48


class Logic:
    def __init__(self, defs: Schema) -> None:
        self._defs = defs
        # References can make a short schema unfold without end.
        self._steps = itertools.count()

    def resolved(self, schema: Any) -> Schema:
        """What a schema stands for, if it is nothing but a reference."""
        for _ in range(_DEEPEST):
            schema = as_object(schema)
            if schema.keys() == {"$ref"}:
                schema = self._defs[schema["$ref"].removeprefix(DEFS)]
            elif schema.keys() == {"allOf"} and len(schema["allOf"]) == 1:
                schema = schema["allOf"][0]
            else:
                break
        return as_object(schema)

    def in_place(self, schema: Any, only_certain: bool = False) -> Iterator[Schema]:
        """The schema, and those within it that may, or must, describe the same value."""
        pending, seen = [schema], set()
        while pending:
            each = pending.pop()
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                yield each
                parts = [self._defs.get(each.get("$ref", "").removeprefix(DEFS))]
                parts += each.get("allOf", ())
                if not only_certain:
                    parts += [*each.get("anyOf", ()), *each.get("oneOf", ())]
                    parts += [each.get(word) for word in ("if", "then", "else")]
                    parts += each.get("dependentSchemas", {}).values()
                pending += reversed(parts)

    def needs_only_listed(self, schema: Schema) -> bool:
        """Whether nothing in it asks for a property that it does not list."""
        parts = list(self.in_place(schema))
        listed = {name for each in parts for name in each.get("properties", ())}
        return not any(
            each.keys() & {"patternProperties", "propertyNames", "const", "enum"}
            or each.get("minProperties", 0) > len(listed)
            or not listed.issuperset(each.get("required", ()))
            or not all(map(listed.issuperset, each.get("dependentRequired", {}).values()))
            for each in parts
        )

    def clauses(self, schema: Schema) -> Iterator[Any]:
        """What the schema's `not`, `if` and dependencies demand, each as one more schema."""
        if "not" in schema:
            yield self._negated(schema["not"])
        if "if" in schema and schema.keys() & {"then", "else"}:
            holds = {"allOf": [schema["if"], schema.get("then", True)]}
            fails = {"allOf": [self._negated(schema["if"]), schema.get("else", True)]}
            yield {"anyOf": [holds, fails]}
        needs = [(name, {"required": n}) for name, n in schema.get("dependentRequired", {}).items()]
        for name, rule in [*needs, *schema.get("dependentSchemas", {}).items()]:
            yield {"anyOf": [{"properties": {name: False}}, rule]}

    def tags(self, branches: list[Any]) -> list[list[str]]:
        """For each branch of a `oneOf`, the properties whose fixed values tell it from the others.

        A tag with a default is optional, but an object without it would fit several branches.
        """
        values = [
            {
                name: set(map(repr, listed))
                for name, member in self.resolved(branch).get("properties", {}).items()
                if (listed := listed_values(self.resolved(member)))
            }
            for branch in branches
        ]
        by_name: dict[str, list[set[str]]] = {}
        for name, listed_here in itertools.chain.from_iterable(each.items() for each in values):
            by_name.setdefault(name, []).append(listed_here)
        tags = {
            name
            for name, sets in by_name.items()
            if len(sets) > 1
            and (max(map(len, sets)) == 1 or sum(map(len, sets)) == len(set().union(*sets)))
        }
        return [[name for name in each if name in tags] for each in values]

    def exclusions(self, branches: list[Any]) -> Any:
        """Demands that at most one of these fits, if they are few and each requires something."""
        resolved = [self.resolved(each) for each in branches]
        are_few = 1 < len(resolved) <= _MOST_EXCLUSIVE_BRANCHES
        if not are_few or not all("required" in each for each in resolved):
            return True
        negated = [self._negated(each) for each in resolved]
        return {
            "anyOf": [{"allOf": negated[:at] + negated[at + 1 :]} for at in range(len(negated))]
        }

    def _negated(self, schema: Any, depth: int = 0) -> Any:
        """Allows every value that the schema does not, and more where that cannot be written."""
        if isinstance(schema, bool):
            return not schema
        if depth > _DEEPEST or next(self._steps) > _MOST_STEPS:
            return True
        ways = [way for word in schema for way in self._ways_to_break(schema, word, depth + 1)]
        ways = [way for way in ways if way is not False]
        return True if True in ways else {"anyOf": ways} if ways else False

    def _ways_to_break(self, schema: Schema, word: str, depth: int) -> Iterator[Any]:
        rule = schema[word]
        if word == "required":
            yield from ({"type": "object", "properties": {name: False}} for name in rule)
        elif word == "properties":
            for name, member in rule.items():
                if wrong := self._negated(member, depth):
                    yield {"type": "object", "required": [name], "properties": {name: wrong}}
        elif word == "type":
            others = [kind for kind in TYPES if kind not in types_of(schema)]
            yield bool(others) and {"type": others}
        elif word in ("const", "enum"):
            yield from _other_values([rule] if word == "const" else rule)
        elif word in _OPPOSITE_BOUNDS:
            yield {"type": "number", _OPPOSITE_BOUNDS[word]: rule}
        elif word in COUNTS:
            opposite, count = ("max", rule - 1) if word.startswith("min") else ("min", rule + 1)
            yield count >= 0 and {"type": _COUNTED[word[3:]], opposite + word[3:]: count}
        elif word == "allOf":
            yield from (self._negated(each, depth) for each in rule)
        elif word == "anyOf":
            yield {"allOf": [self._negated(each, depth) for each in rule]}
        elif word == "$ref":
            yield self._negated(self._defs[rule.removeprefix(DEFS)], depth)
        else:
            yield rule if word == "not" else True


def _other_values(values: list[Any]) -> Iterator[Any]:
    texts = [each for each in values if isinstance(each, str)]
    numbers = sorted({each for each in values if type(each) in (int, float)})
    sizes = list(map(len, texts))
    is_short = sum(sizes) <= _MOST_EXCLUDED_CHARACTERS and max(sizes or [0]) <= _LONGEST_EXCLUDED
    kinds = ["array", "object"]
    if texts and is_short:
        yield {"type": "string", "pattern": none_of(texts)}
    else:
        kinds.append("string")
    for low, high in itertools.pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        yield {"type": "number"} | {word: n for word, n in bounds.items() if n is not None}
    if words := [word for word in (True, False, None) if not any(word is v for v in values)]:
        yield {"enum": words}
    yield {"type": kinds}


def ways(schema: Any) -> int:
    """About how many alternatives llguidance makes of a schema's choices, where they multiply."""
    if not isinstance(schema, dict):
        return int(schema)
    either = sum(map(ways, schema["anyOf"])) if "anyOf" in schema else 1
    return either * math.prod(map(ways, schema.get("allOf", ())))


def without_values(defs: Schema) -> set[str]:
    """The definitions that are `false` or require themselves, in a schema for llguidance.

    It would begin such a value, and find no way to end it.
    """
    empty = set(defs)

    def has_value(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return bool(schema)
        needed = [*schema.get("allOf", ())]
        if schema.get("type") == "object":
            members = schema.get("properties", {})
            needed += [members[name] for name in schema.get("required", ()) if name in members]
        elif schema.get("type") == "array" and schema.get("minItems"):
            needed += schema.get("prefixItems", [schema.get("items", True)])[:1]
        return (
            schema.get("$ref", "").removeprefix(DEFS) not in empty
            and all(map(has_value, needed))
            and any(map(has_value, schema.get("anyOf", [True])))
        )

    for _ in range(_MOST_PASSES):
        before = len(empty)
        for name in reversed(defs):
            if name in empty and has_value(defs[name]):
                empty.remove(name)
        if len(empty) == before:
            return empty
    return set()
