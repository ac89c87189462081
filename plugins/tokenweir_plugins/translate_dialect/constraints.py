"""Find the constraint on a request's output, in whichever server's or API's spelling it came."""

import json
from typing import Any, Literal, NamedTuple

from tokenweir import Reject
from tokenweir_plugins._extension_fields import conflict, is_off, object_at

#: `object` is any JSON object. `other` has no equivalent elsewhere, as a structural tag has not.
Kind = Literal["json", "object", "regex", "choice", "grammar", "other"]
_KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")
#: The fields that hold nothing but a constraint.
PLAIN_FIELDS: dict[str, Kind] = {
    **{f"guided_{kind}": kind for kind in _KINDS},
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "ebnf": "grammar",
}
#: Where Responses and Messages keep what chat has in `response_format`.
FORMAT_HOLDERS = {"responses": "text", "messages": "output_config"}
ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    #: The path to it in the request, with dots.
    field: str
    kind: Kind
    value: Any

    @property
    def root(self) -> str:
        return self.field.partition(".")[0]

    @property
    def is_an_extension(self) -> bool:
        return self.root in PLAIN_FIELDS or self.root == "structured_outputs"


def constraints_in(body: dict[str, Any], endpoint: str) -> list[Constraint]:
    found = [
        Constraint(name, kind, body[name]) for name, kind in PLAIN_FIELDS.items() if name in body
    ]
    outputs = object_at(body, "structured_outputs")
    found += [Constraint(f"structured_outputs.{kind}", kind, outputs.get(kind)) for kind in _KINDS]
    found = [each for each in found if not is_off(each.field, each.value)]
    if outputs.get("json_object"):
        found.append(Constraint("structured_outputs.json_object", "object", ANY_OBJECT))
    if tag := outputs.get("structural_tag"):
        found.append(Constraint("structured_outputs.structural_tag", "other", tag))
    found += _in_format("response_format", object_at(body, "response_format"))
    if holder := FORMAT_HOLDERS.get(endpoint):
        found += _in_format(f"{holder}.format", object_at(object_at(body, holder), "format"))
    return found


def the_one_of(constraints: list[Constraint]) -> Constraint:
    """Several are fine if they agree, as when a client sends each server's spelling of one."""
    parsed = [_parsed(each) for each in constraints]
    first = next((each for each in parsed if each.kind != "object"), parsed[0])
    for other in parsed:
        is_implied = (first.kind, other.kind) == ("json", "object")
        if (other.kind, other.value) != (first.kind, first.value) and not is_implied:
            raise conflict(first.field, other.field)
    return first


def remove(body: dict[str, Any], constraint: Constraint) -> None:
    if constraint.field.endswith(".format"):
        del body[constraint.root]["format"]
    else:
        body.pop(constraint.root, None)


def _in_format(field: str, given: dict[str, Any]) -> list[Constraint]:
    kind = given.get("type")
    if kind in (None, "", "text"):
        return []
    if kind not in ("json_object", "json_schema"):
        return [Constraint(field, "other", given)]
    schema = given.get("schema")
    if field == "response_format":
        wrapped = object_at(given, "json_schema")
        if schema and not wrapped:
            # A spelling of llama.cpp's, in which other servers overlook the schema.
            return [Constraint("response_format.schema", "json", schema)]
        schema = wrapped.get("schema")
        if kind == "json_schema" and schema is None and {"type", "properties"} & wrapped.keys():
            message = "response_format: the schema belongs in json_schema.schema"
            raise Reject(message, param=field, code="invalid_value")
    if kind == "json_schema" and schema:
        return [Constraint(field, "json", schema)]
    return [Constraint(field, "object", ANY_OBJECT)]


def _parsed(constraint: Constraint) -> Constraint:
    """With a JSON schema as an object, and the type of the value checked."""
    field, kind, value = constraint
    if kind == "json" and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise Reject(f"{field} is not valid JSON: {error}", param=field) from None
    if kind == "json" and not isinstance(value, dict):
        raise Reject(f"{field} must be a JSON Schema object", param=field)
    if kind == "choice" and not (isinstance(value, list) and set(map(type, value)) == {str}):
        raise Reject(f"{field} must be a list of strings", param=field)
    if kind in ("regex", "grammar") and not isinstance(value, str):
        raise Reject(f"{field} must be a string", param=field)
    return Constraint(field, kind, value)
