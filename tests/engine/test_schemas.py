"""What the grammar enforces of a JSON Schema, and what the final check catches."""

import json
import random
import re

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_kit import Exchange
from schema_kit import WAYS, Held, holding
from tokenweir.engine.grammar import validation
from tokenweir.engine.grammar.json_schemas import JsonSchema
from tokenweir.engine.grammar.patterns import none_of
from tokenweir.engine.grammar.string_formats import ASSERTED
from tokenweir.util.errors import Reject

STRING, INTEGER, OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}
NODE = {"$ref": "#/$defs/node"}
ABC = {"type": "object", "properties": dict.fromkeys("abc", INTEGER)}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
OPEN = {"additionalProperties": True}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def text(pattern, **more):
    return STRING | {"pattern": pattern, **more}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def pet(kind):
    return {"type": "object", "properties": {"kind": {"const": kind, "default": kind}}}


def of_a(member, fits, *breaks, **more):
    return holding(member, **more), {"a": fits}, [{"a": each} for each in breaks]


#: A schema, a value that fits it, and values that the grammar itself rules out.
ENFORCED = {
    "unknown format": of_a(STRING | {"format": "path"}, "/tmp"),
    "leap day": of_a(STRING | {"format": "date"}, "2024-02-29", "2023-02-29", "1900-02-29"),
    "uuid4": of_a(STRING | {"format": "uuid4"}, "0" * 8 + "-0000-4000-8000-" + "0" * 12, "x"),
    "format against pattern": of_a(text(r"^\d\d:\d\d$", format="time"), "09:30", "9"),
    "e-mail": of_a(text(ZOD_EMAIL, format="email"), "a.b@c.de", ".a@c.de", "a..b@c.de"),
    "password": of_a(text(r"^(?=.*\d)(?=.*[A-Z]).{3,}$"), "a1B", "abC", "ab1", "A1"),
    "look-ahead in one branch": of_a(text("^(?=a)..$|^b$"), "b", "c"),
    "loose set": of_a(text(r"^[\w-.[]+\_\<{x}$"), "a-.[_<{x}", "a"),
    "python pattern": of_a(text(r"\A(?P<n>a{,2})\Z"), "aa", "aaa"),
    "dot": of_a(text("^a.b$"), "a/b", "a\rb"),
    "set of choices": of_a(array({"enum": [*"xyz"]}, uniqueItems=True), [*"zx"], [*"xyx"]),
    "keys from a list": of_a(
        OBJECT | {"propertyNames": {"enum": [*"xy"]}, "additionalProperties": array(INTEGER)},
        {"y": [1]}, {"z": [1]}, {"x": 1},
    ),
    "keys by pattern": of_a({"type": "object", "propertyNames": text("^x")}, {"xy": 1}, {"y": 1}),
    "overlapping name patterns": of_a(
        {"type": "object", "patternProperties": {"x": INTEGER, "y": INTEGER}}, {"xy": 1}, {"x": ""}
    ),
    "tags with defaults": of_a({"oneOf": [pet("cat"), pet("dog")]}, {"kind": "dog"}, {}),
    "not these": of_a(STRING | {"not": {"enum": ["no", "nor"]}}, "not", "no", "nor"),
    "not that number": of_a(INTEGER | {"not": {"const": 0}}, -1, 0),
    "not both": (ABC | {"not": {"required": ["a", "b"]}}, {"b": 1}, [{"a": 1, "b": 1}]),
    "one of two": (
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        [{"c": 1}, {"a": 1, "b": 1}],
    ),
    "if": (
        ABC
        | {"required": ["a"], "if": {"properties": {"a": {"const": 1}}}}
        | {"then": {"required": ["b"]}, "else": {"required": ["c"]}},
        {"a": 2, "c": 1},
        [{"a": 1, "c": 1}, {"a": 2, "b": 1}],
    ),
    "dependencies": (
        ABC | {"dependencies": {"a": ["b"], "b": {"properties": {"c": {"minimum": 5}}}}},
        {"a": 1, "b": 1, "c": 5},
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    "unevaluated": of_a({"allOf": [ABC], "unevaluatedProperties": False}, {"b": 1}, {"d": 1}),
    "only what is listed": (ABC, {"a": 1}, [{"a": 1, "d": 1}]),
    "only what is listed, at any depth": of_a(
        {"anyOf": [array(NODE), {"type": "null"}]}, [{"n": {"x": {}}}], [{"d": 1}],
        [{"n": {"x": {"d": 1}}}],
        **{"$defs": {"node": {"properties": {"n": OBJECT | {"additionalProperties": NODE}}}}},
    ),
    "only what a branch lists": of_a(
        {"oneOf": [pet("cat"), pet("dog")]}, {"kind": "dog"}, {"kind": "dog", "d": 1}
    ),
    "only what the parts list": of_a(
        {"allOf": [NODE, {"properties": {"d": INTEGER}}]}, {"a": 1, "d": 1}, {"e": 1},
        **{"$defs": {"node": ABC}},
    ),
    "others where it says so": of_a(ABC | OPEN, {"a": 1, "d": 1}),
    "others of one type": of_a(ABC | {"additionalProperties": STRING}, {"d": "x"}, {"d": 1}),
    "others where none is listed": of_a(OBJECT | {"properties": {}}, {"d": 1}),
    "others that are required": of_a(ABC | {"required": ["d"]}, {"d": 1}),
    "others that one needs": of_a(ABC | {"dependentRequired": {"a": ["d"]}}, {"a": 1, "d": 1}),
    "a member that two parts describe": of_a(
        {"allOf": [{"properties": {"m": each}} for each in (ABC, pet("cat"))]},
        {"m": {"a": 1, "kind": "cat"}},
    ),
    "not empty": of_a(ABC | {"minProperties": 1, "additionalProperties": False}, {"b": 1}, {}),
    "never": of_a(array(NODE), [], [1], **{"$defs": {"node": {"not": {}}}}),
    "draft 4": of_a(
        array([INTEGER | {"minimum": 0, "exclusiveMinimum": True}], additionalItems=False),
        [1], [0], [1, 1], **{"$schema": DRAFT_4},
    ),
    "draft 3": of_a({"type": "object", "properties": {"b": {"required": True}}}, {"b": 1}, {}),
    "other names of types": of_a({"type": "LIST", "items": {"type": "int"}}, [1], ["x"]),
    "huge limits": of_a(array(STRING | {"maxLength": 2**63}, maxItems=1e30), ["x"], [1]),
    "anchor": of_a({"$ref": "#n"}, 1, [], **{"$defs": {"x": {"$anchor": "n", **INTEGER}}}),
    "own address": of_a(
        {"$ref": "https://example.com/s#/definitions/a%20b"}, 1, [],
        **{"$id": "https://example.com/s", "definitions": {"a b": INTEGER}},
    ),
    "extends itself": of_a(
        {"allOf": [NODE], "type": "object"}, {"next": {"b": 1}}, {"next": {}},
        **{"$defs": {"node": {"properties": {"next": {"allOf": [NODE, {"required": ["b"]}]}}}}},
    ),
}  # fmt: skip
#: The same, but for a value that only the final check catches, and where it does.
CHECKED = {
    "set": (array(STRING, uniqueItems=True), ["x", "y"], ["x", "x"], "$.a: it has non-unique"),
    "optional set": (
        {"anyOf": [array(array(INTEGER, uniqueItems=True)), {"type": "null"}]},
        None, [[1], [2, 2]], "$.a[1]: it has non-unique",
    ),
    "look-ahead": (text("^(?!x)[a-z]+$"), "yx", "xy", "$.a: it does not match"),
    "back reference": (text(r"^(.)\1$"), "xx", "xy", "$.a: it does not match"),
    "stray anchor": (text("(^x|y$)z?"), "ay", "ax", "$.a: it does not match"),
    "contains": (array(INTEGER, contains={"const": 1}), [2, 1], [2], "$.a: "),
    "overlap": ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, 1, 2, "$.a: it is valid"),
    "large number": (INTEGER | {"const": 2**53 + 1}, 2**53 + 1, 2**53, "$.a: "),
    "tiny step": ({"type": "number", "multipleOf": 1e-12}, 0.5, 1e-13, "$.a: it is not a multiple"),
    "count": (ABC | {"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, "$.a: it has less than 2"),
    "odd name": (
        OBJECT | {"properties": {"b c": {"uniqueItems": True}}}, {}, {"b c": [1, 1]}, '$.a["b c"]: '
    ),
}  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_enforces(name, way):
    schema, fits, breaks = ENFORCED[name]
    held = Held(schema, way)
    held.assert_takes(fits)
    assert not list(filter(held.allows, breaks))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHECKED)
def test_the_final_check_names_the_place(name, way):
    member, fits, breaks, place = CHECKED[name]
    held = Held(holding(member), way)
    held.assert_takes({"a": fits})
    assert f"breaks its schema at {place}" in held.miss({"a": breaks})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("member", "problem"),
    [
        ({"type": "strnig"}, "properties.a.type has 'strnig'"),
        (3, "properties.a must be a schema"),
        (array({"minLength": "2"}), "properties.a.items.minLength must be a whole number"),
        (text("(a"), "properties.a.pattern is not a regular expression"),
        ({"$ref": "#/$defs/gone"}, "properties.a.$ref names '#/$defs/gone'"),
        ({"$ref": "http://127.0.0.1:1/a"}, "does not fetch"),
        ({"$ref": "#"}, "no value fits its required property a"),
        (holding(INTEGER | {"minimum": 2, "maximum": 1}), "fits its required property a.a"),
    ],
)
def test_a_mistake_in_a_schema_is_named(member, problem, way):
    with pytest.raises(Reject, match=re.escape(problem)) as refusal:
        Held(holding(member), way)
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_constraint")


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (path := tmp_path / "other.json").write_text("{}")
    for word in ("$ref", "$dynamicRef"):
        with pytest.raises(Reject, match="does not fetch"):
            Held(holding({word: path.as_uri()}), "format")
    Held(holding(INTEGER, **{"$schema": (tmp_path / "gone").as_uri()}), "format").assert_takes(
        {"a": 1}
    )


def test_deep_nesting_is_followed():
    schema, value = INTEGER, 1
    for _ in range(80):
        schema, value = holding(schema), {"a": value}
    Held(schema, "format").assert_takes(value)


def test_a_check_that_would_never_end_is_stopped_and_the_next_one_works(monkeypatch):
    monkeypatch.setattr(validation, "_CPU_SECONDS", 0.2)
    slow = JsonSchema({"items": {"not": {"pattern": r"^(?=a)(a|aa)+\1b$"}}})
    assert "cannot be checked" in validation.miss(slow, json.dumps(["a" * 90]))
    assert validation.miss(slow, '["a"]') == ""


def test_a_bare_value_is_typed_without_running_its_patterns():
    member = {"anyOf": [STRING, array(text(r"^(?=a)(a|aa)+\1b$"))]}
    tool = {"function": {"name": "f", "parameters": holding(member)}}
    value = (
        Exchange("Qwen3-Coder", tools=[tool]).turn.plan.tools["f"].parameters.any_variant.value("a")
    )
    assert value.allows(json.dumps(["a" * 60])) and not value.allows("[1]")


@pytest.mark.parametrize("name", ASSERTED)
def test_what_a_format_lets_the_model_write_passes_the_check(name):
    held, chance = Held(holding(STRING | {"format": name}), "format"), random.Random(1)
    replies = [reply for _ in range(12) if (reply := held.exchange.babble(chance))]
    assert replies
    assert [held.miss(json.loads(each)) for each in replies] == [None] * len(replies)


@given(st.sets(st.text("a]^-\n", max_size=3), min_size=1), st.text("a]^-\n", max_size=4))
def test_the_pattern_for_all_other_texts(texts, other):
    assert bool(re.fullmatch(none_of(texts), other)) == (other not in texts)


_LEAVES = [True, INTEGER, STRING, {"const": 1}, {"enum": ["x", None]}, {"minimum": 2}]
_LEAVES += [{"required": ["a"]}, {"maxLength": 1}, {"minItems": 1}, {"uniqueItems": True}]
_VALUES = [None, True, 1, 2, 1.5, "x", "xy", [], [1, 1], ["x"], {}, {"a": 1}, {"a": "x"}, {"b": 2}]


def _random_schema(chance, depth):
    if not depth:
        return chance.choice(_LEAVES)
    one, two, three = (_random_schema(chance, chance.randrange(depth)) for _ in range(3))
    return chance.choice(
        [
            *({word: [one, two]} for word in ("allOf", "anyOf", "oneOf")),
            *({word: one} for word in ("not", "items", "contains", "additionalProperties")),
            {"oneOf": [one]},
            {"if": one, "then": two, "else": three},
            {"properties": {"a": one}, "dependentSchemas": {"a": two}} | OPEN,
        ]
    )


def test_the_grammar_rules_out_no_valid_value_of_random_schemas():
    chance = random.Random(1)
    for _ in range(200):
        schema = holding(_random_schema(chance, 3))
        valid = [{"a": each} for each in _VALUES if jsonschema_rs.is_valid(schema, {"a": each})]
        if valid:
            held, tagged = Held(schema, "format"), Held(schema, "xml tool")
            assert {"a": None} not in valid or tagged.allows({"a": None}), schema
            assert [each for each in valid if not held.allows(each)] == [], schema
