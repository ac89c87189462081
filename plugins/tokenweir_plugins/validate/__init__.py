import asyncio
import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tokenweir import Exchange, Reject, TranslationEdits, hookimpl
from tokenweir_plugins._extension_fields import object_at, openai_endpoint
from tokenweir_plugins.validate.checker import SchemaCheck
from tokenweir_plugins.validate.keywords import Schema
from tokenweir_plugins.validate.schemas import request_schemas

# One schema for all was written for these, whose requests are much alike.
_TAKE_ONE_SCHEMA = ("chat", "completions", "embeddings")
# These take a part of an API's request, so what that requires may be missing.
_PARTIAL = {
    "/responses/compact": "responses",
    "/responses/input_tokens": "responses",
    "/messages/count_tokens": "messages",
}


@dataclass
class Validate:
    """Refuse invalid requests, saying what is allowed."""

    strict: bool = False
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    schema: dict[str, Any] = field(default_factory=dict)
    roles: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        schemas = request_schemas(self.strict, self.roles)
        for name, bounds in self.limits.items():
            _change_bounds(schemas, name, bounds)
        own_schemas = self.schema
        if not own_schemas.keys() <= schemas.keys():
            own_schemas = dict.fromkeys(_TAKE_ONE_SCHEMA, self.schema)
        self._checks: dict[str, list[SchemaCheck]] = {}
        for endpoint, schema in schemas.items():
            self._checks[endpoint] = [SchemaCheck("limits", schema)]
            if own := own_schemas.get(endpoint):
                self._checks[endpoint].append(SchemaCheck("schema", own))
        # A translation has fields that `strict` would refuse, and that no client chose to send.
        self._for_translations = self
        if self.strict:
            self._for_translations = Validate(False, self.limits, self.schema, self.roles)
        self._judges_clients_body = self.strict or not own_schemas.keys() <= {*_TAKE_ONE_SCHEMA}
        for path, endpoint in _PARTIAL.items():
            required = [name for name in schemas[endpoint]["required"] if name == "messages"]
            schema = schemas[endpoint] | {"required": required, "additionalProperties": True}
            self._checks[path] = [SchemaCheck("limits", schema)]

    @hookimpl
    async def on_request(self, exchange: Exchange) -> None:
        endpoint = openai_endpoint(exchange)
        if endpoint in ("responses", "tokenize"):
            endpoint = next(filter(exchange.path.lower().endswith, _PARTIAL), endpoint)
        if exchange.client_endpoint == exchange.endpoint:
            return await self._check(endpoint, exchange.body)
        if self._judges_clients_body and (sent := TranslationEdits.of(exchange).client_body):
            await self._check(exchange.client_endpoint, sent)
        return await self._for_translations._check(endpoint, exchange.body)

    async def _check(self, endpoint: str, body: dict[str, Any]) -> None:
        checks = self._checks.get(endpoint)
        if checks is None:
            return
        for check in checks:
            if not check.surely_accepts(body):
                # In a thread: on a long conversation this takes long enough to stall other streams.
                await asyncio.to_thread(check.decide, body)
        _refuse_nan(body, "")
        if isinstance(body.get("nvext"), dict):
            _refuse_nan(body["nvext"], "nvext.")
        if endpoint == "chat":
            _check_tool_choice(body)
            if body.get("top_logprobs") and not body.get("logprobs"):
                _refuse("top_logprobs", "needs logprobs to be true")
        elif endpoint == "completions":
            best_of, choices = body.get("best_of"), body.get("n") or 1
            if best_of and best_of < choices:
                _refuse("best_of", f"must be at least n ({choices}), got {best_of}")
        if self.strict and body.get("stream_options") is not None and not body.get("stream"):
            _refuse("stream_options", "needs stream to be true")


def _change_bounds(schemas: dict[str, Schema], name: str, bounds: dict[str, Any]) -> None:
    roots = [schema["properties"] for schema in schemas.values()]
    places = [fields for root in roots for fields in (root, root["nvext"]["properties"])]
    if not any(name in fields for fields in places):
        known = ", ".join(sorted({name for fields in places for name in fields}))
        raise ValueError(f"limits: there is no field {name}; choose from {known}")
    if unknown := bounds.keys() - _BOUND_KEYWORDS:
        known = ", ".join(sorted(_BOUND_KEYWORDS))
        raise ValueError(f"limits: {name} has no bound {min(unknown)}; choose from {known}")
    for fields in places:
        if name in fields:
            changed = fields[name] | bounds
            fields[name] = {rule: value for rule, value in changed.items() if value is not None}


_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "enum", "pattern"}
_BOUND_KEYWORDS |= {side + size for side in ("min", "max") for size in ("Items", "Length")}


def _refuse_nan(fields: dict[str, Any], prefix: str) -> None:
    """NaN passes every bound, as it is neither above nor below one."""
    for name, value in fields.items():
        if isinstance(value, float) and math.isnan(value):
            _refuse(prefix + name, "must be a number, got NaN")


def _check_tool_choice(body: dict[str, Any]) -> None:
    choice = body.get("tool_choice")
    is_named = isinstance(choice, dict) and choice.get("type") in ("function", None)
    if choice != "required" and not is_named:
        return
    # Messages may bring tools of their own.
    lists = [each.get("tools") for each in (body, *body["messages"])]
    tools = [tool for each in lists if isinstance(each, list) for tool in each]
    if choice == "required" and not tools:
        _refuse("tool_choice", 'is "required", but there are no tools')
    if is_named:
        functions = [object_at(tool, "function") for tool in tools if isinstance(tool, dict)]
        names = [str(each["name"]) for each in functions if "name" in each]
        if (name := body["tool_choice"]["function"]["name"]) not in names:
            offered = ", ".join(names)[:400] or "there are none"
            _refuse("tool_choice.function.name", f"must name a tool ({offered}), got {name[:80]!r}")


def _refuse(param: str, problem: str) -> NoReturn:
    raise Reject(f"{param} {problem}", param=param, code="invalid_value")
