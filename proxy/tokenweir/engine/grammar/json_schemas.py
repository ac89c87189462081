"""Read a JSON Schema of any draft into one plain form, for both the grammar and the final check.

That form is draft 2020-12 with only the keywords that bind a value. Each `$ref` in it names an
entry of the root's `$defs`, so nothing that reads it can be led to a file or the network.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import referencing
import referencing.exceptions
import referencing.jsonschema

from tokenweir.engine.grammar.complaints import has_no_value
from tokenweir.engine.grammar.patterns import regular, respelt
from tokenweir.engine.grammar.string_formats import ADVISED, ASSERTED, pattern_of

Schema = dict[str, Any]

DEFS = "#/$defs/"
TYPES = ("string", "number", "boolean", "null", "array", "object")
BOUNDS = {"minimum": -1, "maximum": 1, "exclusiveMinimum": -1, "exclusiveMaximum": 1}
COUNTS = {side + of for side in ("min", "max") for of in ("Length", "Items", "Properties")}
_ONE_SCHEMA = {
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Tools that were written by hand, or for Gemini, name types as Python does or in capitals.
_TYPE_NAMES = {name: name for name in (*TYPES, "integer")} | {"str": "string", "int": "integer"}
_TYPE_NAMES |= {"float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_NAMES_A_PART = re.compile(r'"(?:\$?id|\$anchor|\$dynamicAnchor)": "')
# The JSON readers of llguidance and the validator refuse deep nesting, so deeper parts are moved.
_DEEPEST = 20
# What `referencing` raises on a schema that is malformed.
_LOOKUP_ERRORS = (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError)


class Unenforceable(ValueError):
    """No grammar can be made of a schema."""


class JsonSchema:
    def __init__(self, given: Any) -> None:
        #: The first mistake in the schema, with its place. The keyword at fault is left out.
        self.problem = ""
        #: Each pattern, and a place where it stands.
        self.patterns: dict[str, str] = {}
        self._names: dict[int, str] = {}
        self._unread: list[tuple[str, Any, str, Any]] = []
        self._with_name_rules: list[Schema] = []
        self._draft = _draft_of(given)
        registry = referencing.Registry[Any]().with_resource("", self._draft.create_resource(given))
        self._has_names = bool(_NAMES_A_PART.search(json.dumps(given)))
        if self._has_names:
            with contextlib.suppress(*_LOOKUP_ERRORS):
                registry = registry.crawl()
        self._top = registry.resolver()
        self.root = as_object(self._read(given, "", self._top, 0))
        self.defs: Schema = {}
        while self._unread:
            name, part, place, resolver = self._unread.pop()
            self.defs[name] = self._read(part, place, resolver, 0)
        for holder in self._with_name_rules:
            rule = as_object(holder["propertyNames"])
            target = self.defs.get(rule.get("$ref", "").removeprefix(DEFS), rule)
            holder["propertyNames"] = _as_text(as_object(target)) or holder["propertyNames"]

    @property
    def whole(self) -> Schema:
        return {**self.root, "$defs": self.defs}

    def _read(self, given: Any, place: str, resolver: Any, depth: int) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._note(place, "must be a schema, which is an object or a boolean")
            return True
        if depth > _DEEPEST:
            return {"$ref": self._define(given, place, resolver)}
        if self._has_names:
            with contextlib.suppress(*_LOOKUP_ERRORS):
                resolver = resolver.in_subresource(self._draft.create_resource(given))

        def part(value: Any, at: str) -> Any:
            return self._read(value, at, resolver, depth + 1)

        schema: Schema = {}
        for word, rule in _in_present_words(given).items():
            at = f"{place}.{word}" if place else word
            try:
                if word in _REFERENCES:
                    schema["$ref"] = self._follow(rule, resolver)
                elif (read := self._keyword(word, rule, at, part)) is not None or word == "const":
                    schema[word] = read
            except ValueError as error:
                self._note(at, str(error))
        if "propertyNames" in schema:
            self._with_name_rules.append(schema)
        if "format" in schema and _overrules_format(schema):
            del schema["format"]
        return schema

    def _keyword(self, word: str, rule: Any, at: str, part: Callable[[Any, str], Any]) -> Any:
        """The keyword's value in the plain form, or None if it binds nothing."""
        if word in _ONE_SCHEMA:
            return part(rule, at)
        if word in _SCHEMA_LISTS:
            listed = _must_be(list, "an array of schemas", rule)
            return [part(each, f"{at}[{n}]") for n, each in enumerate(listed)] or None
        if word in ("properties", "dependentSchemas", "patternProperties"):
            # PHP writes an empty object as an empty array.
            members = {} if rule == [] else _must_be(dict, "an object", rule)
            parts = {name: part(each, f"{at}.{name}") for name, each in members.items()}
            if word == "patternProperties":
                return {self._pattern(name, at): each for name, each in parts.items()}
            return parts
        if word == "pattern":
            return self._pattern(_must_be(str, "a string", rule), at)
        return _plain_value(word, rule)

    def _pattern(self, given: str, at: str) -> str:
        self.patterns.setdefault(pattern := respelt(given), at)
        return pattern

    def _follow(self, reference: Any, resolver: Any) -> str:
        _must_be(str, "a string", reference)
        # Generators give parts an `$id` and still point from the top of the file.
        for start in (resolver, self._top):
            with contextlib.suppress(*_LOOKUP_ERRORS):
                found = start.lookup(reference)
                place = reference.removeprefix("#").strip("/").replace("/", ".")
                return self._define(found.contents, place, found.resolver)
        ending = "" if reference.startswith("#") else "; the engine does not fetch schemas"
        raise ValueError(f"names {reference[:100]!r}, which is not part of the schema{ending}")

    def _define(self, part: Any, place: str, resolver: Any) -> str:
        if id(part) not in self._names:
            self._names[id(part)] = name = str(len(self._names))
            self._unread.append((name, part, place[-200:], resolver))
        return DEFS + self._names[id(part)]

    def _note(self, place: str, problem: str) -> None:
        self.problem = self.problem or f"{place[-200:] or 'it'} {problem}"


def as_object(schema: Any) -> Schema:
    return schema if isinstance(schema, dict) else {} if schema else {"allOf": [False]}


def listed_values(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    return [schema["const"]] if "const" in schema else schema.get("enum")


def types_of(schema: Schema) -> list[str]:
    kinds = schema.get("type", TYPES)
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _as_text(names: Schema) -> Schema | None:
    """pydantic and zod describe a key that is a number as one, though JSON's keys are strings."""
    values = listed_values(names) or []
    if not all(isinstance(each, str) for each in values):
        return {"enum": [each if isinstance(each, str) else json.dumps(each) for each in values]}
    fraction = {"integer": "", "number": r"(?:\.[0-9]+)?"}.get(str(names.get("type")))
    return None if fraction is None else {"pattern": f"^-?[0-9]+{fraction}$"}


def _overrules_format(schema: Schema) -> bool:
    """A format is only a note, so `"format": "time"` must not undo a pattern for "09:30"."""
    if "pattern" not in schema:
        return listed_values(schema) is not None
    patterns = [*regular(pattern_of(schema["format"])), *regular(schema["pattern"])]
    return has_no_value({"type": "string", "allOf": [{"pattern": each} for each in patterns]})


def _draft_of(given: Any) -> referencing.Specification[Any]:
    """It decides only how parts are named. Keywords are read in the spelling of any draft."""
    drafts = referencing.jsonschema
    given = given if isinstance(given, dict) else {}
    usual = drafts.DRAFT7 if "definitions" in given else drafts.DRAFT202012
    usual = drafts.DRAFT4 if isinstance(given.get("id"), str) else usual
    return drafts.specification_with(str(given.get("$schema")), default=usual)


def _in_present_words(given: Schema) -> Schema:
    """One subschema's keywords as draft 2020-12 has them. A null is a keyword left out."""
    schema = {word: rule for word, rule in given.items() if rule is not None or word == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = (
            schema["items"],
            schema.get("additionalItems", True),
        )
    for bound, switch in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(switch), bool) and schema.pop(switch) and bound in schema:
            schema[switch] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(members := schema.get("properties"), dict):
        marked = [
            n for n, m in members.items() if isinstance(m, dict) and m.get("required") is True
        ]
        if marked and isinstance(required := schema.get("required", []), list):
            schema["required"] = required + marked
    if isinstance(dependencies := schema.get("dependencies"), dict):
        for name, rule in dependencies.items():
            word = "dependentRequired" if isinstance(rule, list | str) else "dependentSchemas"
            if isinstance(others := schema.get(word, {}), dict):
                schema[word] = others | {name: [rule] if isinstance(rule, str) else rule}
    return schema


def _plain_value(word: str, rule: Any) -> Any:
    if word == "type":
        names = [str(each).lower() for each in (rule if isinstance(rule, list) else [rule])]
        if "any" in names or not names:
            return None
        if unknown := [name for name in names if name not in _TYPE_NAMES]:
            raise ValueError(f"has {unknown[0][:40]!r}, which is no type of JSON's")
        kinds = list(dict.fromkeys(_TYPE_NAMES[name] for name in names))
        return kinds if len(kinds) > 1 else kinds[0]
    if word in ("const", "enum"):
        if not all(map(_is_number, numbers_in(rule))):
            raise ValueError("has a number that JSON cannot write")
        return rule if word == "const" else _must_be(list, "an array", rule)
    if word == "required":
        return _names(rule)
    if word == "dependentRequired":
        return {name: _names(each) for name, each in _must_be(dict, "an object", rule).items()}
    if word == "format":
        return rule if isinstance(rule, str) and (rule in ASSERTED or rule in ADVISED) else None
    if word == "uniqueItems":
        return _must_be(bool, "a boolean", rule) or None
    if word in COUNTS or word in ("minContains", "maxContains"):
        if not _is_number(rule) or rule < 0 or rule % 1:
            raise ValueError("must be a whole number, 0 or more")
        return min(int(rule), 2**53)
    if word in BOUNDS or word == "multipleOf":
        if word in BOUNDS and rule == BOUNDS[word] * math.inf:
            return None
        if not _is_number(rule) or (word == "multipleOf" and rule <= 0):
            raise ValueError("must be a number" + " above 0" * (word == "multipleOf"))
        return rule
    return None


def numbers_in(value: Any) -> Iterator[int | float]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(each)
    elif type(value) in (int, float):
        yield value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _names(rule: Any) -> list[str]:
    if not isinstance(rule, list) or not all(isinstance(each, str) for each in rule):
        raise ValueError("must be an array of names")
    return list(dict.fromkeys(rule))


def _must_be(kind: type, wording: str, rule: Any) -> Any:
    if not isinstance(rule, kind):
        raise ValueError(f"must be {wording}")
    return rule
