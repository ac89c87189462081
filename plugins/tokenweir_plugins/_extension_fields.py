"""The request fields that model servers add to OpenAI's."""

from typing import Any

from tokenweir import Endpoint, Exchange, Reject

GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
EXTENSION_FIELDS = frozenset(
    {"ignore_eos", "min_tokens", "top_k", "min_p", "repetition_penalty"}
    | {"guided_decoding_backend", "guided_whitespace_pattern", *GUIDES}
)


def openai_endpoint(exchange: Exchange) -> Endpoint:
    """Without /v1, two paths are llama.cpp's own, but to other servers they are still OpenAI's."""
    if (path := exchange.path) == "/completions":
        return "completions"
    if path == "/embeddings" and "input" in exchange.body:
        return "embeddings"
    return exchange.endpoint


def is_off(name: str, value: Any) -> bool:
    """Whether the field has a value that clients send for "no constraint", as SillyTavern does."""
    if isinstance(value, str) and name.endswith(("grammar", "ebnf", "json", "json_schema")):
        return not value.strip()
    return value is None or value in ("", [], {})


def object_at(holder: dict[str, Any], name: str) -> dict[str, Any]:
    """The member `name` if it is an object, or else an empty one."""
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def conflict(first: str, second: str) -> Reject:
    """Output can follow one constraint, and servers differ on which of two they would drop."""
    message = f"{first} and {second} both constrain the output; send only one of them"
    return Reject(message, param=first, code="conflicting_parameters")
