"""Where llguidance reads a JSON Schema differently from its author, for answers and for tools."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

Schema = dict[str, Any]
Keywords = Iterator[tuple[str, Any]]

_DATA = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = {"minimum": -1, "maximum": 1, "exclusiveMinimum": -1, "exclusiveMaximum": 1}
_WITH_NUMBERS = ("const", "enum", *_BOUNDS)
_LARGEST_EXACT = 2**53 - 1
_RULES_OUT_NOTHING = (("propertyNames", {"type": "string"}), ("uniqueItems", False))


class Unenforceable(ValueError):
    """No grammar can hold a value to all that its schema says."""


def rewrite(schema: Any, change: Callable[[Schema], Keywords]) -> Any:
    """A copy in which each subschema has the keywords that `change` gives it."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = {}
    for word, rule in change(schema):
        if word in _SCHEMAS_BY_NAME and isinstance(rule, dict):
            rewritten[word] = {name: rewrite(part, change) for name, part in rule.items()}
        else:
            rewritten[word] = rule if word in _DATA else rewrite(rule, change)
    return rewritten


def binding_keywords(schema: Schema) -> Keywords:
    """Leave out what llguidance refuses though it rules out no value."""
    return (each for each in schema.items() if each not in _RULES_OUT_NOTHING)


def exact_keywords(schema: Schema) -> Keywords:
    """The binding ones, unless llguidance would accept them and then let a wrong value pass."""
    least, required = schema.get("minProperties"), schema.get("required")
    has_free_names = schema.get("additionalProperties") is not False or schema.get(
        "patternProperties"
    )
    counted = len(required) if isinstance(required, list) else 0
    if has_free_names and isinstance(least, int) and least > counted + 1:
        raise Unenforceable("minProperties could be met by writing one name twice")
    # Generated schemas give 64-bit bounds. Whatever lies within narrower ones satisfies those too.
    schema = schema | {
        word: sign * _LARGEST_EXACT
        for word, sign in _BOUNDS.items()
        if isinstance(schema.get(word), int | float) and sign * schema[word] > _LARGEST_EXACT
    }
    for word in _WITH_NUMBERS:
        _refuse_rounded(schema.get(word))
    return binding_keywords(schema)


def _refuse_rounded(value: Any) -> None:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _refuse_rounded(each)
    elif isinstance(value, int) and Decimal(repr(float(Decimal(value)))) != value:
        raise Unenforceable(f"{str(value)[:40]} has more digits than a 64-bit float keeps")
