import copy
from dataclasses import dataclass, field
from typing import Any

from tokenweir import Endpoint, Exchange, Reject, hookimpl
from tokenweir_plugins._extension_fields import EXTENSION_FIELDS

# All are the one limit, or a client could get round a cap by another spelling.
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


@dataclass
class SetParams:
    """Remove, default, override and cap the fields of requests, in that order."""

    defaults: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    caps: dict[str, int | float] = field(default_factory=dict)
    remove: list[str] = field(default_factory=list)
    endpoints: list[Endpoint] | None = None

    def __post_init__(self) -> None:
        for option in ("defaults", "overrides", "caps"):
            for name, value in getattr(self, option).items():
                if name in _OUTPUT_LIMITS and not (type(value) is int and value >= 0):
                    raise ValueError(f"{option}: {name} must be a count of tokens, got {value}")

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        listed = self.endpoints
        if not (exchange.generates if listed is None else exchange.endpoint in listed):
            # Other fields would be foreign to the translation, but a cap must hold all the same.
            if listed and exchange.client_endpoint in listed:
                self._apply_caps(exchange)
            return
        body = exchange.body
        for path in self.remove:
            for holder, name in _places(body, path):
                del holder[name]
        # It takes hardly any of a response's fields, and OpenAI refuses the others.
        if exchange.path.lower().endswith("/responses/compact"):
            return
        for path, value in self.defaults.items():
            if all(holder[name] is None for holder, name in _places(body, path)):
                _set(exchange, path, value)
        for path, value in self.overrides.items():
            _set(exchange, path, value)
        self._apply_caps(exchange)

    def _apply_caps(self, exchange: Exchange) -> None:
        for path, cap in self.caps.items():
            _cap(exchange, path, cap)


def _places(body: dict[str, Any], path: str) -> list[tuple[dict[str, Any], str]]:
    """Each object that has this field, and the name that it has there."""
    if path in _OUTPUT_LIMITS:
        return [(body, name) for name in _OUTPUT_LIMITS if name in body]
    *parents, name = path.split("/")
    holder: Any = body
    for parent in parents:
        holder = holder.get(parent) if isinstance(holder, dict) else None
    holders = [holder, body.get("nvext")] if path in EXTENSION_FIELDS else [holder]
    return [(each, name) for each in holders if isinstance(each, dict) and name in each]


def _set(exchange: Exchange, path: str, value: Any) -> None:
    if path in _OUTPUT_LIMITS:
        is_unset = not _places(exchange.body, path)
        if is_unset and (path, exchange.endpoint) == ("max_completion_tokens", "chat"):
            exchange.body[path] = value  # OpenAI's reasoning models take no other spelling.
        exchange.max_output_tokens = value
        return
    *parents, name = path.split("/")
    holders = [holder for holder, _ in _places(exchange.body, path)]
    for holder in holders or [_made(exchange.body, parents)]:
        # A copy, since later plugins edit the request in place.
        holder[name] = copy.deepcopy(value)


def _made(holder: dict[str, Any], parents: list[str]) -> dict[str, Any]:
    for parent in parents:
        if not isinstance(holder.get(parent), dict):
            holder[parent] = {}
        holder = holder[parent]
    return holder


def _cap(exchange: Exchange, path: str, cap: float) -> None:
    if path in _OUTPUT_LIMITS:
        if exchange.max_output_tokens is None or exchange.max_output_tokens > cap:
            _set(exchange, path, cap)
        return
    for holder, name in _places(exchange.body, path):
        value = holder[name]
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float):
            # Some servers would read "9000" as a number.
            raise Reject(f"{path} must be a number", param=path, code="invalid_type")
        is_unlimited = (name == "top_k" and value <= 0) or (name == "top_logprobs" and value < 0)
        if is_unlimited or not value <= cap:
            holder[name] = cap
