"""Where an object may have only the properties that its schema lists.

JSON Schema allows others unless it says not to, but a model that may add properties invents them
until `max_tokens`. So the grammar allows others only where the schema asks for them.
"""

from typing import NamedTuple

from tokenweir.engine.grammar.json_schemas import Schema
from tokenweir.engine.grammar.schema_logic import Logic

_CHOICES = {"$ref", "anyOf", "oneOf"}
_SECOND_DESCRIPTIONS = {"not", "const", "enum", "contains", "patternProperties"}
_DESCRIBE_MEMBERS = {"properties", "additionalProperties", "items", "prefixItems"}


class Closing(NamedTuple):
    """What may be closed. Of two schemas for one value, each would rule out the other's names."""

    itself: bool = False
    #: Its properties and items.
    members: bool = False
    #: What it refers to, or each of its alternatives.
    parts: bool = False


def closing_of(schema: Schema, logic: Logic) -> Closing:
    """For a schema that is the only description of its value."""
    words = schema.keys() - {"type"}
    if len(words) == 1 and (words <= _CHOICES or len(schema.get("allOf", ())) == 1):
        return Closing(parts=True)
    parts = list(logic.in_place(schema))
    is_listed = any(each.get("properties") for each in logic.in_place(schema, only_certain=True))
    is_described_twice = any(each.keys() & _SECOND_DESCRIPTIONS for each in parts) or any(
        each.keys() & _DESCRIBE_MEMBERS for each in parts[1:]
    )
    is_left_open = any("unevaluatedProperties" in each for each in parts)
    return Closing(
        itself=is_listed and not is_left_open and logic.needs_only_listed(schema),
        members=not is_described_twice,
    )
