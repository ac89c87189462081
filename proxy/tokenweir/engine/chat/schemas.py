"""Take a tool's JSON Schema apart, for the formats that write each argument on its own."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, NoReturn

import jsonschema_rs
import referencing
import referencing.exceptions
import referencing.jsonschema
from llguidance import LLMatcher

from tokenweir.engine.grammar.json_schemas import (
    Keywords,
    Schema,
    Unenforceable,
    binding_keywords,
    rewrite,
)

# Qwen's templates print these values as Python does, and so its models write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_ACROSS_MEMBERS = _COMBINERS | {
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_MOST_BRANCHES = 512


class Parameters:
    def __init__(self, schema: Schema) -> None:
        self._root = rewrite(schema, _without_hints)
        resource = referencing.jsonschema.DRAFT202012.create_resource(self._root)
        self._resolver = referencing.Registry[Any]().with_resource("", resource).resolver()
        self._values: dict[str | None, Value] = {}
        top = self._root
        with contextlib.suppress(ValueError):
            [top] = self.branches({"type": "object", **top})
        members, needed = top.get("properties", {}), top.get("required", [])
        is_sound = (
            top.get("type", "object") == "object"
            and isinstance(members, dict)
            and isinstance(needed, list)
            and all(isinstance(key, str) for key in needed)
        )
        self.is_plain = is_sound and not top.keys() & _ACROSS_MEMBERS
        self.required: list[str] = list(dict.fromkeys(needed)) if is_sound else []
        self._others = top.get("additionalProperties", True)
        self._members = dict.fromkeys(self.required, self._others) | (members if is_sound else {})
        self.listed = list(self._members)  # Those that are required come first.
        self.keys = [key for key in self.listed if self._members[key] is not False]
        # A model that may add members invents them, so it may only where the schema says so.
        is_listed = self.is_plain and "properties" in top
        self.is_open = top.get("additionalProperties", not is_listed) is not False
        self.whole = self._root if "type" in self._root else {"type": "object", **self._root}
        if is_listed and "$ref" not in self._root and set(self.required) <= members.keys():
            self.whole = {"additionalProperties": False, **self.whole}
        if self.whole["type"] != "object":
            self.whole = {"type": "object", "allOf": [self.standalone(self._root)]}
            self.whole["$defs"] = self.whole["allOf"][0].get("$defs", {})

    def value(self, key: str | None) -> "Value":
        """The parameter of this name, or any that the schema does not list."""
        listed = key if key in self._members else None
        if listed not in self._values:
            schema = self._others if listed is None else self._members[listed]
            self._values[listed] = Value(schema, self)
        return self._values[listed]

    def allows(self, arguments: Any) -> bool:
        """Raises ValueError if the schema cannot be checked."""
        try:
            validator = jsonschema_rs.Draft202012Validator(
                self._root, validate_formats=True, retriever=_refuse
            )
        except jsonschema_rs.ReferencingError as error:
            raise ValueError(error) from None
        return validator.is_valid(arguments)

    def standalone(self, part: Any) -> Schema:
        """A part of the schema, with all that it refers to."""
        moved: Schema = rewrite({"allOf": [part]}, _pointing_into_defs)
        if moved != {"allOf": [part]}:
            moved["$defs"] = {"root": rewrite(self._root, _pointing_into_defs)}
        return moved

    def branches(self, schema: Any) -> list[Schema]:
        """The alternatives that a schema allows, each with one type."""
        found: list[Schema] = []
        pending = [schema]
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return found
            each = pending.pop()
            if each is False:
                continue
            each = _merged(each, {})
            if (alternatives := self._alternatives(each)) is None:
                found.append(each)
            else:
                pending += reversed(alternatives)
        raise Unenforceable("it has too many alternatives")

    def _alternatives(self, schema: Schema) -> list[Any] | None:
        """The schema with one choice in it unfolded, or None if it has none."""
        for word in ("$ref", "allOf", "anyOf", "oneOf"):
            if word in schema:
                rest = {key: rule for key, rule in schema.items() if key != word}
                parts = [self._resolve(schema[word])] if word == "$ref" else schema[word]
                if not isinstance(parts, list):
                    raise Unenforceable(f"{word} must be an array")
                if word == "allOf":
                    return [
                        functools.reduce(lambda merged, part: _merged(part, merged), parts, rest)
                    ]
                return [_merged(part, rest) for part in parts if part is not False]
        kinds = schema.get("type", list(_TYPES))
        return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else None

    def _resolve(self, reference: Any) -> Any:
        try:
            return self._resolver.lookup(reference).contents
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            raise Unenforceable(f"{str(reference)[:80]!r} is not part of it") from None


class Value:
    """One parameter, which is written bare if it is a string and as JSON if not."""

    def __init__(self, schema: Any, parameters: Parameters) -> None:
        self.problem = ""
        try:
            branches = parameters.branches(schema)
        except Unenforceable as error:
            self.problem, branches = str(error), parameters.branches({})
        branches = [branch for branch in branches if _has_values(branch)]
        self.strings = [branch for branch in branches if branch["type"] == "string"]
        others = [branch for branch in branches if branch["type"] != "string"]
        if any(branch.keys() & _COMBINERS for branch in self.strings):
            self.problem = "not and if cannot be enforced on a string"
        elif self.strings and len(branches) > 1 and _overlaps(parameters.standalone(schema)):
            self.problem = "the branches of a oneOf overlap"
        self.json: Schema | None = None
        if others:
            self.json = parameters.standalone({"anyOf": others} if self.strings else schema)

    def to_json(self, written: str) -> str:
        text = PYTHON_WORDS.get(written.strip(), written.strip())
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text, parse_constant=_refuse)
            if not self.strings or self.allows(text):
                return text
        return json.dumps(written, ensure_ascii=False)

    def allows(self, text: str) -> bool:
        """Whether this JSON is one of the values that are not strings."""
        return self._is_valid(json.loads(text))

    @functools.cached_property
    def _is_valid(self) -> Callable[[Any], bool]:
        try:
            return jsonschema_rs.Draft202012Validator(
                self.json or False, retriever=_refuse
            ).is_valid
        except (ValueError, jsonschema_rs.ReferencingError):
            return lambda value: not isinstance(value, str)


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _has_values(branch: Schema) -> bool:
    """False for what `enum` alone leaves of a type, which decides whether a value is a string."""
    values = listed_values(branch)
    is_string = branch["type"] == "string"
    return values is None or any(isinstance(value, str) == is_string for value in values)


def _overlaps(schema: Schema) -> bool:
    """Whether a value may fit two branches of a `oneOf`, which `branches` takes for `anyOf`."""
    return '"oneOf"' in json.dumps(schema) and "oneOf" in _complaint_about(schema)


def _complaint_about(schema: Schema) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _merged(schema: Any, rest: Schema) -> Schema:
    if schema is True:
        return rest
    if not isinstance(schema, dict):
        raise Unenforceable("a schema must be an object")
    for word in (schema.keys() & rest.keys()) - _ANNOTATIONS:
        if schema[word] != rest[word]:
            raise Unenforceable(f"it gives {word} twice for one value")
    return {**rest, **schema}


def _without_hints(schema: Schema) -> Keywords:
    """Tools are often described loosely, so whatever binds nothing is left out."""
    for word, rule in binding_keywords(schema):
        is_hint = (
            word in ("$schema", "$id", "x-guidance")
            or word in _ANNOTATIONS
            or (rule is None and word != "const")
            or (word == "format" and not _is_known_format(str(rule)[:40]))
        )
        if not is_hint:
            yield word, rule


@functools.lru_cache(maxsize=64)
def _is_known_format(name: str) -> bool:
    return not _complaint_about({"type": "string", "format": name})


def _pointing_into_defs(schema: Schema) -> Keywords:
    for word, rule in schema.items():
        is_local = word == "$ref" and isinstance(rule, str) and rule.startswith("#")
        yield word, "#/$defs/root" + rule[1:] if is_local else rule


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)
