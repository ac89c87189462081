"""Say what a schema found wrong: the field, what is allowed, and what was sent."""

import difflib
import json
from collections.abc import Iterable
from typing import Any

from jsonschema import ValidationError

from tokenweir import Reject

_TYPES = {
    "array": "an array",
    "boolean": "true or false",
    "integer": "an integer",
    "null": "null",
    "number": "a number",
    "object": "an object",
    "string": "a string",
}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "greater than",
    "maximum": "at most",
    "exclusiveMaximum": "less than",
}
_SIZES = {"Items": "item", "Length": "character", "Properties": "key"}
_SHOWN = 80


def refusal(error: ValidationError) -> Reject:
    path = list(error.absolute_path)
    schema = error.schema if isinstance(error.schema, dict) else {}
    rule, sent = str(error.validator), error.instance
    allowed: Any = error.validator_value
    if rule == "required" and isinstance(sent, dict):
        param = _param([*path, next(name for name in allowed if name not in sent)])
        return Reject(f"{param} is required", param=param, code="missing_required_parameter")
    if rule == "additionalProperties" and isinstance(sent, dict) and "properties" in schema:
        name = next(name for name in sent if name not in schema["properties"])[:_SHOWN]
        close = difflib.get_close_matches(name, schema["properties"], n=1)
        param, hint = _param([*path, name]), f"; did you mean {close[0]}?" if close else ""
        return Reject(f"{param} is not a known field{hint}", param=param, code="unknown_parameter")
    param = _param(path)
    subject = param or "the request"
    if "propertyNames" in error.relative_schema_path:
        subject = f"each key of {subject}"
    is_size = rule[3:] in _SIZES and isinstance(sent, str | list | dict)
    got = len(sent) if is_size else _show(sent)  # type: ignore[arg-type]
    message = f"{subject} must {_demand(rule, allowed, schema)}, got {got}"
    code = "invalid_type" if rule == "type" else "invalid_value"
    return Reject(message, param=param or None, code=code)


def _demand(rule: str, allowed: Any, schema: dict[str, Any]) -> str:
    if rule == "type":
        kinds = [allowed] if isinstance(allowed, str) else [k for k in allowed if k != "null"]
        return f"be {' or '.join(_TYPES[kind] for kind in kinds or ['null'])}"
    if rule in _BOUNDS:
        bounds = [name for name in _BOUNDS if name in schema]
        if bounds == ["minimum", "maximum"]:
            return f"be between {schema['minimum']} and {schema['maximum']}"
        return f"be {' and '.join(f'{_BOUNDS[name]} {schema[name]}' for name in bounds)}"
    if rule[3:] in _SIZES:
        side = "least" if rule.startswith("min") else "most"
        return f"have at {side} {allowed} {_SIZES[rule[3:]]}{'' if allowed == 1 else 's'}"
    if rule == "enum":
        return f"be one of {', '.join(_show(each) for each in allowed if each is not None)}"
    if rule == "const":
        return f"be {_show(allowed)}"
    if rule == "pattern":
        return f"match {allowed}"
    if rule == "None":
        return "not have this field"
    return f"satisfy {json.dumps({rule: allowed})[: 3 * _SHOWN]}"


def _param(path: Iterable[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_SHOWN]}" for step in path)
    return "".join(steps).removeprefix(".")


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = json.dumps(value[:_SHOWN] if isinstance(value, str) else value, ensure_ascii=False)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
