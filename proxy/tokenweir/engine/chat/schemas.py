"""A tool's JSON Schema for the grammar: whole, and taken apart for the formats that write each
argument on its own."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jsonschema_rs

from tokenweir.engine.grammar.complaints import has_no_value
from tokenweir.engine.grammar.enforceable import Rigour, enforceable
from tokenweir.engine.grammar.json_schemas import (
    BOUNDS,
    COUNTS,
    DEFS,
    TYPES,
    JsonSchema,
    Schema,
    listed_values,
    types_of,
)
from tokenweir.engine.grammar.schema_logic import Logic

# Qwen's templates print these values as Python does, and so its models write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NOT_STRINGS = [kind for kind in TYPES if kind != "string"]

_REFERENCE = re.compile(rf'"\$ref": "{re.escape(DEFS)}(\d+)"')
_MOST_STEPS = 4096
_MOST_VARIANTS = 16
_QUICK_TO_CHECK = {"type", "const", "enum", "required", "multipleOf", *BOUNDS, *COUNTS}


class Parameters:
    def __init__(self, schema: JsonSchema, rigour: Rigour = Rigour.ALL) -> None:
        self.whole = enforceable(schema, rigour, _as_arguments(schema))
        self._rigour = rigour
        self._values: dict[str, Value] = {}

    @functools.cached_property
    def _branches(self) -> list[Schema]:
        top = {word: rule for word, rule in self.whole.items() if word != "$defs"}
        return self.branches(top)

    @functools.cached_property
    def variants(self) -> list["Members"]:
        """The sets of arguments that the schema allows. Many are taken together, as one."""
        if len(self._branches) > _MOST_VARIANTS:
            return [self.any_variant]
        variants = [Members([branch], self) for branch in self._branches]
        return [each for each in variants if set(each.required) <= set(each.keys)]

    @functools.cached_property
    def any_variant(self) -> "Members":
        return Members(self._branches or [{}], self)

    def value(self, schema: Any) -> "Value":
        if (key := json.dumps(schema)) not in self._values:
            # Intersections are what leave a parameter with no value, and finding that out is slow.
            is_doubtful = self._rigour > Rigour.ALL or len(self._branches) > 1
            is_empty = is_doubtful and has_no_value(self.standalone(schema))
            self._values[key] = Value(False if is_empty else schema, self)
        return self._values[key]

    def standalone(self, part: Any) -> Schema:
        """A part of the schema, with all that it refers to."""
        every, defs = self.whole["$defs"], dict[str, Any]()
        pending = [part]
        while pending:
            for name in _REFERENCE.findall(json.dumps(pending.pop())):
                if name in every and name not in defs:
                    pending.append(defs.setdefault(name, every[name]))
        return {"allOf": [part], "$defs": defs}

    def branches(self, schema: Any) -> list[Schema]:
        """The alternatives that a schema allows, or one that allows all if they are too many."""
        found: list[Schema] = []
        pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]
        for _ in range(_MOST_STEPS):
            if not pending:
                return found
            merged, parts = pending.pop()
            if not parts:
                found.append(merged)
                continue
            part, *rest = parts
            if part is True:
                pending.append((merged, rest))
            elif part is not False and types_of(merged := _merged(merged, part)):
                rest = [*part.get("allOf", ()), *rest]
                if "$ref" in part:
                    rest.insert(0, self.whole["$defs"][part["$ref"].removeprefix(DEFS)])
                pending += [(merged, [one, *rest]) for one in reversed(part.get("anyOf", [True]))]
        return [{}]


class Members:
    """The arguments that one or more branches of a schema allow."""

    def __init__(self, branches: list[Schema], parameters: Parameters) -> None:
        needed = [each.get("required", []) for each in branches]
        self.required = [key for key in needed[0] if all(key in each for each in needed)]
        names = (key for each in branches for key in each.get("properties", ()))
        self.listed = list(dict.fromkeys([*self.required, *names]))
        self._values = {
            key: parameters.value(_any_of([_member(each, key) for each in branches]))
            for key in [*self.listed, None]
        }
        #: Those that can be written. The required ones come first.
        self.keys = [key for key in self.listed if self._values[key].is_possible]
        self.is_open = self._values[None].is_possible

    def value(self, key: str | None) -> "Value":
        """The parameter of this name, or any that the schema does not list."""
        return self._values.get(key) or self._values[None]


class Value:
    """One parameter, which is written bare if it is a string and as JSON if not."""

    def __init__(self, schema: Any, parameters: Parameters) -> None:
        branches = parameters.branches(schema)
        self.strings = [each for each in branches if _allows(each, is_string=True)]
        self._others = [each for each in branches if _allows(each, is_string=False)]
        self.is_possible = bool(self.strings or self._others)
        self.json: Schema | None = None
        if self._others:
            part = {"allOf": [schema, {"type": _NOT_STRINGS}]} if self.strings else schema
            self.json = parameters.standalone(part)

    def to_json(self, written: str) -> str:
        text = PYTHON_WORDS.get(written.strip(), written.strip())
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text, parse_constant=_refuse)
            if not self.strings or self.allows(text):
                return text
        return json.dumps(written, ensure_ascii=False)

    def allows(self, text: str) -> bool:
        """Whether this JSON looks like one of the values that are not strings."""
        return self._is_valid(json.loads(text))

    @functools.cached_property
    def _is_valid(self) -> Callable[[Any], bool]:
        outline = {"type": _NOT_STRINGS, "anyOf": [*map(_outline, self._others), False]}
        return jsonschema_rs.Draft202012Validator(outline).is_valid


def _as_arguments(schema: JsonSchema) -> Schema:
    """The schema's root, held to objects."""
    logic = Logic(schema.defs)
    root = logic.resolved(schema.root)
    if "object" not in types_of(root):
        return {"allOf": [False]}
    root = {"type": "object", **root} | {"type": "object"}
    # Unlike in any other object, an empty list of properties here means that there are none.
    is_listed = any("properties" in each for each in logic.in_place(root, only_certain=True))
    is_closed = is_listed and logic.needs_only_listed(root)
    return {"unevaluatedProperties": False, **root} if is_closed else root


def _any_of(schemas: list[Any]) -> Any:
    distinct = list({json.dumps(each): each for each in schemas}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _both(one: Any, other: Any) -> Any:
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _member(branch: Schema, key: str | None) -> Any:
    if key in branch.get("properties", ()):
        return branch["properties"][key]
    by_pattern = branch.get("patternProperties", {}).values()
    return _any_of([*by_pattern, branch.get("additionalProperties", True)])


def _merged(merged: Schema, part: Schema) -> Schema:
    """The keywords of both, but for the choices and references in `part`."""
    both = {word: rule for word, rule in part.items() if word not in ("$ref", "allOf", "anyOf")}
    both |= merged
    for word in part.keys() & merged.keys() & {*BOUNDS, *COUNTS}:
        both[word] = (max if "min" in word.lower() else min)(merged[word], part[word])
    ours, theirs = ({*types_of(each)} for each in (merged, part))
    for kinds in (ours, theirs):
        kinds |= {"integer"} if "number" in kinds else set()
    both["type"] = sorted(ours & theirs)
    if (values := listed_values(part)) is not None:
        earlier = listed_values(merged)
        allowed = set(map(json.dumps, values if earlier is None else earlier))
        both.pop("const", None)
        both["enum"] = [each for each in values if json.dumps(each) in allowed]
    if "pattern" in part:
        both["patterns"] = [*merged.get("patterns", ()), part["pattern"]]
    if "required" in part:
        both["required"] = list(dict.fromkeys([*merged.get("required", ()), *part["required"]]))
    if part.keys() & {"properties", "additionalProperties", "patternProperties"}:
        names = [*merged.get("properties", ()), *part.get("properties", ())]
        both["properties"] = {n: _both(_member(merged, n), _member(part, n)) for n in names}
        both["additionalProperties"] = _both(_member(merged, None), _member(part, None))
        both.pop("patternProperties", None)
    return both


def _allows(branch: Schema, is_string: bool) -> bool:
    """Whether the branch allows some string, or else something that is not one."""
    values = listed_values(branch)
    return any((kind == "string") == is_string for kind in types_of(branch)) and (
        values is None or any(isinstance(value, str) == is_string for value in values)
    )


def _outline(schema: Any) -> Any:
    """Without the patterns and references that can make a check take long."""
    if not isinstance(schema, dict):
        return schema
    outline = {word: rule for word, rule in schema.items() if word in _QUICK_TO_CHECK}
    for word in schema.keys() & {"allOf", "anyOf"}:
        outline[word] = list(map(_outline, schema[word]))
    if "items" in schema and "prefixItems" not in schema:
        outline["items"] = _outline(schema["items"])
    members = schema.get("properties", {}).items()
    return outline | {"properties": {name: _outline(each) for name, each in members}}


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)
