"""As much of a schema as llguidance can hold a reply to. The final check answers for the rest."""

import enum
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tokenweir.engine.grammar.closing import Closing, closing_of
from tokenweir.engine.grammar.complaints import UNSATISFIABLE, complaint_about
from tokenweir.engine.grammar.json_schemas import (
    BOUNDS,
    DEFS,
    JsonSchema,
    Schema,
    as_object,
    listed_values,
    numbers_in,
    types_of,
)
from tokenweir.engine.grammar.patterns import ANYTHING, regular
from tokenweir.engine.grammar.schema_logic import Logic, ways, without_values
from tokenweir.engine.grammar.string_formats import ADVISED, ASSERTED, pattern_of

_Key = tuple[str | bool, ...]
_LARGEST_EXACT = 2**53 - 1
# No reply is this long, and llguidance fails on far larger counts.
_LARGEST_COUNT = 2**24
_MOST_WAYS = 64
# A set of values from a short list is spelt out in every order: 326 arrays for five values.
_MOST_IN_A_SET, _MOST_SET_ARRAYS = 5, 1500
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_TAKE_OTHER_NAMES = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]")


class Rigour(enum.IntEnum):
    """What to attempt, from most to least. The first that llguidance takes is used."""

    ALL = enum.auto()
    #: Without each pattern, length or bound that llguidance refuses when it is tried alone.
    TRIED = enum.auto()
    #: Also without what `not`, `if`, dependencies, `uniqueItems` and counts of properties add.
    NO_LOGIC = enum.auto()
    #: Also with one description of each value, where the schema demands several at once.
    NO_INTERSECTIONS = enum.auto()


def enforceable(schema: JsonSchema, rigour: Rigour, root: Schema | None = None) -> Schema:
    """`root` takes the place of the schema's own."""
    root = schema.root if root is None else root
    writer = _Writer(schema, rigour, set())
    written = writer.whole(root)
    if empty := without_values(written["$defs"]):
        keys = {key for key, name in writer.names.items() if name in empty}
        return _Writer(schema, rigour, keys).whole(root)
    return written


def why_not(schema: Schema) -> str:
    """Why no grammar can be made of what `enforceable` gave, in terms of the client's schema."""
    logic, part, path = Logic(schema["$defs"]), schema, list[str]()
    is_empty = False
    while found := UNSATISFIABLE.search(complaint_about({**part, "$defs": schema["$defs"]})):
        is_empty = True
        described = (each.get("properties", {}) for each in logic.in_place(part))
        members = [each[found[1]] for each in described if found[1] in each]
        path += [found[1]] if found[1] is not None else []
        if not members or len(path) > 20:
            break
        part = {"allOf": [logic.resolved(each) for each in members]}
    if path:
        return f"no value fits its required property {'.'.join(path)[-200:]}"
    return "no value fits it" if is_empty else "it is too complex"


class _Writer:
    def __init__(self, schema: JsonSchema, rigour: Rigour, empty: set[_Key]) -> None:
        """`empty` has the keys of definitions that no value fits."""
        self._empty = empty
        self._defs, self._rigour = dict(schema.defs), rigour
        self._logic = Logic(self._defs)
        self._written: Schema = {}
        self.names: dict[_Key, str] = {}
        self._unwritten: list[tuple[str, Any, bool]] = []
        self._verdicts: dict[str, bool] = {}
        self._set_arrays = 0

    def whole(self, root: Schema) -> Schema:
        top = as_object(self._write(root, is_sole=True))
        while self._unwritten:
            name, part, is_sole = self._unwritten.pop()
            self._written[name] = self._write(part, [_MOST_WAYS], is_sole)
        return {**top, "$defs": self._written}

    def _define(self, key: _Key, part: Any, is_sole: bool = False) -> str:
        key = (*key, is_sole)
        if key not in self.names:
            self.names[key] = str(len(self.names))
            self._unwritten.append((self.names[key], part, is_sole))
        return DEFS + self.names[key]

    def _write(self, schema: Any, room: list[int] | None = None, is_sole: bool = False) -> Any:
        """`room` holds how many more times the alternatives for this one value may multiply.

        `is_sole` says that no other schema describes the value, so its objects may be closed.
        """
        if isinstance(schema, bool):
            return schema
        closing = closing_of(schema, self._logic) if is_sole else Closing()
        if (schema.get("$ref"), closing.parts) in self._empty:
            return False
        if "format" in schema and schema.keys() <= {"type", "format"} and room is None:
            # Its pattern is long, and so is compiled once for all the properties that have it.
            return {"$ref": self._define((json.dumps(schema),), schema)}
        room = room or [_MOST_WAYS]
        # llguidance cannot close every combination of parts, and their own rules matter more.
        if closing.itself and (self._rigour is Rigour.ALL or schema.keys().isdisjoint(_COMBINERS)):
            schema = {"unevaluatedProperties": False, **schema}
        if self._rigour is Rigour.NO_INTERSECTIONS:
            schema = self._one_description(schema)
        own = self._scalars(schema) | self._array(schema, closing.members)
        own |= self._object(schema, closing.members)
        parts = own.pop("allOf", [])
        if own.keys() == {"type"} and self._repeats_type(schema):
            own = {}
        # llguidance orders properties as it meets them, so the keywords keep their order.
        written: Schema = {}
        for word, rule in schema.items():
            if word == "$ref":
                target = self._defs[rule.removeprefix(DEFS)]
                written[word] = self._define((rule,), target, closing.parts)
            elif word in ("allOf", "anyOf"):
                written[word] = [self._write(each, room, closing.parts) for each in rule]
            elif word == "oneOf" and "anyOf" in schema:
                parts.append({"anyOf": self._branches(rule, room, closing.parts)})
            elif word == "oneOf":
                written["anyOf"] = self._branches(rule, room, closing.parts)
            elif word == "properties":
                # All together, or llguidance would apply `additionalProperties` without the rest.
                written |= own
        written |= own
        if self._rigour < Rigour.NO_LOGIC:
            for clause in self._clauses(schema):
                if (count := max(ways(clause), 1)) <= room[0] and clause is not True:
                    room[0] //= count
                    parts.append(self._write(clause, [1]))
        return {"allOf": [written, *parts]} if parts else written

    def _repeats_type(self, schema: Schema) -> bool:
        """llguidance cannot add even that to a definition that refers to itself."""
        kinds = set(types_of(schema))
        choices = [schema[word] for word in ("anyOf", "oneOf") if word in schema]
        choices += [[{"$ref": schema["$ref"]}]] if "$ref" in schema else []
        return any(
            all(kinds.issuperset(types_of(self._logic.resolved(each))) for each in choice)
            for choice in choices
        )

    def _clauses(self, schema: Schema) -> Iterator[Any]:
        yield from self._logic.clauses(schema)
        if "oneOf" in schema and not any(self._logic.tags(schema["oneOf"])):
            yield self._logic.exclusions(schema["oneOf"])

    def _branches(self, branches: list[Any], room: list[int], is_sole: bool) -> list[Any]:
        written = []
        for branch, tags in zip(branches, self._logic.tags(branches), strict=True):
            target = self._logic.resolved(branch)
            required = target.get("required", [])
            if missing := [tag for tag in tags if tag not in required]:
                # A definition of its own, since llguidance cannot add to one that refers to itself.
                tagged = target | {"required": required + missing}
                written.append({"$ref": self._define((str(id(target)), *missing), tagged, is_sole)})
            else:
                written.append(self._write(branch, room, is_sole))
        return written

    def _one_description(self, schema: Schema) -> Schema:
        """An object's members from all the parts that it must fit, or else just one part."""
        combiners = [word for word in _COMBINERS if word in schema]
        if not combiners or (len(schema) == 1 and len(schema.get("allOf", ())) < 2):
            return schema
        parts = list(self._logic.in_place(schema, only_certain=True))
        if not any("properties" in each for each in parts):
            word = combiners[0]
            return {word: schema[word][:1] if word == "allOf" else schema[word]}
        members: Schema = {}
        for each in parts:
            for name, member in each.get("properties", {}).items():
                # By reference, since a member may lead back to this very schema.
                members[name] = members.get(name) or self._by_reference(member)
        required = dict.fromkeys(name for each in parts for name in each.get("required", ()))
        kind = next(({"type": each["type"]} for each in parts if "type" in each), {})
        return kind | {"properties": members, "required": list(required)}

    def _by_reference(self, part: Any) -> Any:
        if not part or part is True:
            return part
        self._defs[f"@{id(part)}"] = part
        return {"$ref": f"{DEFS}@{id(part)}"}

    def _scalars(self, schema: Schema) -> Schema:
        own = {"type": schema["type"]} if "type" in schema else {}
        for word in ("const", "enum"):
            if word in schema and all(map(_is_exact, numbers_in(schema[word]))):
                own[word] = schema[word]
        own |= _counts(schema, "Length") | _counts(schema, "Items")
        numeric = {}
        for word in (*BOUNDS, "multipleOf"):
            if word in schema and abs(schema[word]) <= _LARGEST_EXACT:
                numeric[word] = schema[word]
            elif word in schema and BOUNDS.get(word, 0) * schema[word] > 0:
                # Generated schemas give 64-bit bounds. What lies within narrower ones fits those.
                numeric[word] = BOUNDS[word] * _LARGEST_EXACT
        own |= self._accepted({"type": "number"}, numeric)
        lengths: Schema = {word: own[word] for word in ("minLength", "maxLength") if word in own}
        patterns = [
            pattern
            for pattern in self._patterns(schema)
            if self._accepted({"type": "string", **lengths}, {"pattern": pattern})
        ]
        if patterns:
            own["pattern"] = patterns[0]
        if patterns[1:] and self._rigour < Rigour.NO_INTERSECTIONS:
            own["allOf"] = [{"pattern": each} for each in patterns[1:]]
        return own

    def _patterns(self, schema: Schema) -> list[str]:
        patterns = regular(schema["pattern"]) if "pattern" in schema else []
        name = schema.get("format")
        is_advised = name in ADVISED and not schema.keys() & {"pattern", "minLength", "maxLength"}
        if name in ASSERTED or is_advised:
            patterns += regular(pattern_of(schema["format"]))
        return patterns

    def _accepted(self, base: Schema, rules: Schema) -> Schema:
        """Those of the rules that llguidance takes. It is right to refuse what no value fits."""
        if self._rigour is Rigour.ALL:
            return rules
        kept: Schema = {}
        for word, rule in rules.items():
            trial = base | kept | {word: rule}
            if (key := json.dumps(trial)) not in self._verdicts:
                complaint = complaint_about(trial)
                self._verdicts[key] = not complaint or bool(UNSATISFIABLE.match(complaint))
            if self._verdicts[key]:
                kept[word] = rule
        return kept

    def _array(self, schema: Schema, is_sole: bool) -> Schema:
        write = functools.partial(self._write, is_sole=is_sole)
        own: Schema = {}
        if "prefixItems" in schema:
            own["prefixItems"] = list(map(write, schema["prefixItems"]))
        if "items" in schema:
            own["items"] = write(schema["items"])
        elif "unevaluatedItems" in schema and not schema.keys() & {*_COMBINERS, "contains", "if"}:
            own["items"] = self._write(schema["unevaluatedItems"])
        if "contains" in schema:
            least = max(schema.get("minContains", 1), schema.get("minItems", 0))
            own["minItems"] = min(least, _LARGEST_COUNT)
        if schema.get("uniqueItems") and "prefixItems" not in schema:
            own |= self._set(schema)
        return own

    def _set(self, schema: Schema) -> Schema:
        item = self._logic.resolved(schema.get("items", True))
        values = [True, False] if item.get("type") == "boolean" else None
        values = listed_values(item) or values
        if values is None or self._rigour >= Rigour.NO_LOGIC:
            return {}
        values = list({json.dumps(each): each for each in values}.values())
        most = min(len(values), schema.get("maxItems", len(values)))
        own: Schema = {"maxItems": most}
        if most > _MOST_IN_A_SET or "anyOf" in schema or "oneOf" in schema:
            return own
        count = sum(math.perm(len(values), size) for size in range(most + 1))
        if self._set_arrays + count <= _MOST_SET_ARRAYS and all(map(_is_exact, numbers_in(values))):
            self._set_arrays += count
            arrays = [a for size in range(most + 1) for a in itertools.permutations(values, size)]
            others = {"type": ["string", "number", "boolean", "null", "object"]}
            own["anyOf"] = [{"enum": list(map(list, arrays))}, others]
        return own

    def _object(self, schema: Schema, is_sole: bool) -> Schema:
        write = functools.partial(self._write, is_sole=is_sole)
        members = {name: write(each) for name, each in schema.get("properties", {}).items()}
        others = write(schema.get("additionalProperties", True))
        by_pattern = schema.get("patternProperties", {})
        if "unevaluatedProperties" in schema and "additionalProperties" not in schema:
            within = list(self._logic.in_place(schema))[1:]
            if not any(each.keys() & _TAKE_OTHER_NAMES for each in within):
                others = self._write(schema["unevaluatedProperties"])
                parts = (name for each in within for name in each.get("properties", ()))
                members |= {name: True for name in parts if name not in members}
        own: Schema = {}
        if by_pattern:
            own["patternProperties"], others = self._by_pattern(by_pattern, others)
        elif "propertyNames" in schema and others is not False:
            names = self._logic.resolved(schema["propertyNames"])
            if (listed := listed_values(names)) is not None:
                value = self._shared(others)
                members |= {n: value for n in listed if isinstance(n, str) and n not in members}
                others = False
            elif pattern := self._name_pattern(names):
                own["patternProperties"], others = {pattern: others}, False
                if members:  # A pattern also binds the listed properties, so leave those alone.
                    own["patternProperties"] = {pattern: True}
        if members:
            own["properties"] = members
        if others is not True:
            own["additionalProperties"] = others
        if "required" in schema:
            own["required"] = schema["required"]
        if (counts := _counts(schema, "Properties")) and self._rigour < Rigour.NO_LOGIC:
            own |= _countable(own, counts)
        return own

    def _shared(self, written: Any) -> Any:
        """Stands for a schema that would otherwise be repeated."""
        if not isinstance(written, dict) or written.keys() <= {"$ref", "type"}:
            return written
        name = self.names[(f"shared {len(self.names)}",)] = str(len(self.names))
        self._written[name] = written
        return {"$ref": DEFS + name}

    def _name_pattern(self, names: Schema) -> str | None:
        patterns = self._patterns(names)
        if not patterns and names.keys() & {"minLength", "maxLength"}:
            patterns = [f"^{ANYTHING}{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"]
        if patterns and self._rigour < Rigour.NO_INTERSECTIONS:
            return self._accepted({"type": "string"}, {"pattern": patterns[0]}).get("pattern")
        return None

    def _by_pattern(self, given: Schema, others: Any) -> tuple[Schema, Any]:
        """`patternProperties`, and what is then left for `additionalProperties`."""
        values = [self._write(each) for each in given.values()]
        patterns = [(regular(each) or [""])[0] for each in given]
        # A pattern that lost a look-ahead would bind names that the original does not.
        is_faithful = others is False or not any(map(_LOOKS_AROUND.search, given))
        if self._rigour < Rigour.NO_INTERSECTIONS and is_faithful:
            for each in (
                dict(zip(patterns, values, strict=True))
                if len(set(patterns)) == len(given)
                else {},
                # llguidance takes only patterns that no name fits two of.
                {"|".join(f"(?:{pattern})" for pattern in patterns): {"anyOf": values}},
            ):
                if each and self._accepted({}, {"patternProperties": dict.fromkeys(each, True)}):
                    return each, others
        return {}, True if others is True else {"anyOf": [*values, others]}


def _counts(schema: Schema, of: str) -> Schema:
    words = [word for word in (f"min{of}", f"max{of}") if word in schema]
    return {word: schema[word] for word in words if schema[word] <= _LARGEST_COUNT}


def _countable(written: Schema, counts: Schema) -> Schema:
    """llguidance counts optional properties only up to one, and only in a closed object."""
    needed = written.get("required", ())
    if written.get("properties", {}).keys() <= set(needed):
        return counts
    if written.get("additionalProperties") is not False or "patternProperties" in written:
        return {}
    least, most = counts.get("minProperties", 0), counts.get("maxProperties")
    kept = {"minProperties": len(needed) + 1} if least > len(needed) else {}
    return kept | ({"maxProperties": most} if most == len(needed) + 1 else {})


def _is_exact(number: int | float) -> bool:
    """llguidance reads every number as a 64-bit float."""
    return isinstance(number, float) or Decimal(repr(float(Decimal(number)))) == number
