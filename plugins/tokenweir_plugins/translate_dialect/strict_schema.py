"""Fit a JSON Schema to OpenAI's strict mode, the only one in which OpenAI enforces it.

That mode wants every object closed and every property required. Both only narrow a schema, so an
answer still satisfies the original. Keywords that the mode lacks stay, for OpenAI to refuse.
"""

import graphlib
from collections.abc import Iterator
from typing import Any

from tokenweir_plugins._extension_fields import object_at

Schema = dict[str, Any]
_DEFINITIONS = ("$defs", "definitions")
_NOTES = ("default", "examples", "discriminator", "$schema", "$comment")


def strict_schema(schema: Schema) -> Schema:
    """Raises ValueError, with the cause, if the narrowed schema would be of no use."""
    strict: Schema = _narrowed(schema, "#")
    # A recursive model often comes as a reference to its definition, which may not be the root.
    strict = _definitions(strict).get(str(strict.get("$ref")), {}) | strict
    strict.pop("$ref", None)
    if strict.get("type") != "object":
        raise ValueError("OpenAI enforces only a schema whose root is an object")
    holds = {path: set(_always_held(each)) for path, each in _definitions(strict).items()}
    try:
        graphlib.TopologicalSorter(holds).prepare()
    except graphlib.CycleError as cycle:
        raise ValueError(
            f"OpenAI requires every property, so {cycle.args[1][0][:80]} would hold itself "
            "without end; let that property be null"
        ) from None
    return strict


def _narrowed(given: Any, path: str) -> Any:
    if not isinstance(given, dict):
        return given
    schema = {name: value for name, value in given.items() if name not in _NOTES}
    match schema.get("allOf"):
        case [dict(only)] if schema.keys().isdisjoint(only):
            del schema["allOf"]
            return _narrowed(schema | only, path)
    # With a discriminator, no value fits two alternatives, so the two keywords mean the same.
    if "discriminator" in given and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if "$ref" in schema:
        schema = {k: v for k, v in schema.items() if k not in ("title", "description")}
    for name in ("properties", *_DEFINITIONS):
        if members := object_at(schema, name):
            schema[name] = {k: _narrowed(v, f"{path}/{name}/{k}") for k, v in members.items()}
    if "items" in schema:
        schema["items"] = _narrowed(schema["items"], f"{path}/items")
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [_narrowed(each, f"{path}/anyOf") for each in schema["anyOf"]]
    kinds = schema.get("type")
    if "properties" in schema or "object" in (kinds if isinstance(kinds, list) else [kinds]):
        _close(schema, path)
    return schema


def _close(schema: Schema, path: str) -> None:
    properties, others = object_at(schema, "properties"), schema.get("additionalProperties")
    required = schema.get("required")
    has_unlisted = isinstance(required, list) and any(str(n) not in properties for n in required)
    if has_unlisted or (not properties and others is not False):
        raise ValueError(f"OpenAI enforces only objects that list their properties: {path[:80]}")
    schema.setdefault("type", "object")
    schema.update(properties=properties, required=list(properties), additionalProperties=False)


def _definitions(root: Schema) -> dict[str, Schema]:
    """What a `$ref` may name, by that name."""
    return {"#": root} | {
        f"#/{holder}/{name}": each
        for holder in _DEFINITIONS
        for name, each in object_at(root, holder).items()
        if isinstance(each, dict)
    }


def _always_held(schema: Any) -> Iterator[str]:
    """The references that every value of this schema has to follow."""
    if isinstance(schema, dict):
        if isinstance(schema.get("$ref"), str):
            yield schema["$ref"]
        if schema.get("type") == "object":
            for each in object_at(schema, "properties").values():
                yield from _always_held(each)
