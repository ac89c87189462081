"""Short ways to write JSON Schema.

Alternatives are written as type lists and if/then, never anyOf, so that each failure points at
one field and one rule.
"""

from typing import Any

Schema = dict[str, Any]


def of(*types: str, **rules: Any) -> Schema:
    """A value of one of these types. Null always stands for a field left out."""
    return {"type": [*types, "null"], **rules}


def between(kind: str, minimum: float, maximum: float) -> Schema:
    return of(kind, minimum=minimum, maximum=maximum)


def given(schema: Schema) -> Schema:
    return {**schema, "type": [kind for kind in schema["type"] if kind != "null"]}


def object_of(required: dict[str, Schema] | None = None, **optional: Schema) -> Schema:
    needed = {name: given(schema) for name, schema in (required or {}).items()}
    return of("object", required=list(needed), properties=needed | optional)


def array_of(item: Schema, **rules: Any) -> Schema:
    return of("array", items=given(item), **rules)


def one_of(*values: str) -> Schema:
    return of("string", enum=[*values, None])


def when(name: str, value: str, /, **required: Schema) -> Schema:
    """If the member `name` is `value`, these members are required too."""
    condition = {"type": "object", "required": [name], "properties": {name: {"const": value}}}
    return {"if": condition, "then": object_of(required)}


TEXT = of("string")
FLAG = of("boolean")
ANY_OBJECT = of("object")
TEXTS = array_of(TEXT)
