"""The request fields that model servers add to OpenAI's."""

from typing import Any

from tokenweir import Endpoint, Exchange, Reject

GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
EXTENSION_FIELDS = frozenset(
    {"ignore_eos", "min_tokens", "top_k", "min_p", "repetition_penalty"}
    | {"guided_decoding_backend", "guided_whitespace_pattern", *GUIDES}
)
GENERATING = frozenset({"chat", "completions", "responses", "messages", "native"})


def openai_endpoint(exchange: Exchange) -> Endpoint:
    """Without /v1, two paths are llama.cpp's own, but to other servers they are still OpenAI's."""
    if exchange.path == "/completions":
        return "completions"
    if exchange.path == "/embeddings" and "input" in exchange.body:
        return "embeddings"
    return exchange.endpoint


def guides_in(body: dict[str, Any]) -> list[str]:
    """The guided_* fields that constrain the output. An empty list of choices does not."""
    return [name for name in GUIDES if body.get(name) not in (None, [])]


def refuse_rival_constraints(body: dict[str, Any], *native_fields: str) -> None:
    """Output can follow one constraint, and servers differ on which of two they would drop."""
    guides = guides_in(body)
    if not guides:
        return
    rivals = guides[1:] + [name for name in native_fields if body.get(name)]
    response_format = body.get("response_format")
    if isinstance(response_format, dict) and response_format.get("type") not in (None, "text"):
        rivals.append("response_format")
    if rivals:
        message = f"{guides[0]} and {rivals[0]} both constrain the output; send only one of them"
        raise Reject(message, param=guides[0], code="conflicting_parameters")
