"""The fields other than constraints that a server spells differently, or would ignore."""

from collections.abc import Callable
from typing import Any

from tokenweir_plugins._extension_fields import EXTENSION_FIELDS
from tokenweir_plugins.translate_dialect.request import Request

Body = dict[str, Any]
ByEndpoint = dict[str, tuple[str, ...]]
LENGTHS = ("min_tokens", "ignore_eos")
_LIMITS = ("max_tokens", "max_completion_tokens")
_TOKEN_RULES = ("stop_token_ids", "allowed_token_ids", "bad_words")
_TEXT_LOGPROBS = "message.output_text.logprobs"


def _count(body: Body, name: str) -> float:
    value = body.get(name)
    return value if isinstance(value, int | float) else 1


# For each field, whether its value in a request asks for more than leaving it out would.
_ASKS: dict[str, Callable[[Body], Any]] = {
    "n": lambda body: _count(body, "n") > 1,
    "best_of": lambda body: _count(body, "best_of") > max(1, _count(body, "n")),
    "functions": lambda body: body["functions"] and not body.get("tools"),
    "modalities": lambda body: body["modalities"] not in (None, [], ["text"]),
    "web_search_options": lambda body: body["web_search_options"] is not None,
    "include": lambda body: isinstance(body["include"], list) and _TEXT_LOGPROBS in body["include"],
    # Only in Responses, where it names a stored template.
    "prompt": lambda body: isinstance(body["prompt"], dict) and "id" in body["prompt"],
    # In Messages. A request that continues a thread holds only the newest turn.
    "thread": lambda body: (
        isinstance(body["thread"], dict) and body["thread"].get("type") != "create"
    ),
}
_ON_CHAT = ("functions", "web_search_options", "best_of")
_STATE = ("conversation", "prompt")
_ON_VLLM: ByEndpoint = {
    "chat": _ON_CHAT,
    "completions": ("best_of",),
    "responses": ("n", "conversation", "allowed_token_ids", "bad_words"),
    "messages": ("thread", "ignore_eos", *_TOKEN_RULES),
}
_ON_OLDER: ByEndpoint = {"responses": LENGTHS, "messages": ("thread", *LENGTHS)}
_NOT_ON_OLLAMA = ("n", "logit_bias", *LENGTHS, *_TOKEN_RULES)
# What each server takes and then ignores. What it refuses by itself is not listed.
_IGNORED: dict[str, ByEndpoint] = {
    "vllm": _ON_VLLM,
    "vllm-any": _ON_VLLM | _ON_OLDER,
    "vllm-legacy": {"chat": ("functions", "web_search_options")} | _ON_OLDER,
    "dynamo": _ON_OLDER,
    "sglang": {
        "chat": (*_ON_CHAT, "modalities", "allowed_token_ids", "bad_words"),
        "completions": ("best_of", "suffix", "allowed_token_ids", "bad_words"),
        "responses": ("n", "logit_bias", *_STATE, *LENGTHS, *_TOKEN_RULES),
        "messages": ("thread", *LENGTHS, *_TOKEN_RULES),
    },
    "llamacpp": {
        "chat": (*_ON_CHAT, "modalities", *_TOKEN_RULES),
        "completions": ("best_of", "suffix", "echo", *_TOKEN_RULES),
        "responses": ("background", "include", *_STATE, *_TOKEN_RULES),
        "messages": ("thread", "ignore_eos", *_TOKEN_RULES),
    },
    "ollama": {
        "chat": (*_ON_CHAT, "modalities", *_NOT_ON_OLLAMA),
        "completions": ("best_of", "echo", *_NOT_ON_OLLAMA),
        "responses": (
            *("previous_response_id", "background", "include", "top_logprobs", "stop"),
            *_STATE,
            *_NOT_ON_OLLAMA,
        ),
        "messages": ("thread", *_NOT_ON_OLLAMA),
    },
    "openai": dict.fromkeys(("chat", "completions", "responses", "messages"), LENGTHS),
}
#: The fields that some server would ignore.
AT_RISK = frozenset(
    name for lists in _IGNORED.values() for names in lists.values() for name in names
)


def is_in_force(body: Body, name: str) -> bool:
    return name in body and bool(_ASKS[name](body) if name in _ASKS else body[name])


def adapt_fields(request: Request) -> None:
    body = request.body
    # Strict servers refuse a null, which means the same as leaving the field out.
    for name in EXTENSION_FIELDS.intersection(body):
        if body[name] is None:
            del body[name]
    if request.dialect == "llamacpp":
        _for_llamacpp(request)
    else:
        _spell_limit(request)
    if request.dialect == "sglang" and body.get("top_k") == 0:
        body["top_k"] = -1
    for name in _IGNORED[request.dialect].get(request.endpoint, ()):
        if is_in_force(body, name):
            request.refuse(name)
        if name in LENGTHS:
            body.pop(name, None)


def _spell_limit(request: Request) -> None:
    body, dialect = request.body, request.dialect
    if request.endpoint not in ("chat", "completions"):
        return
    if dialect not in ("openai", "dynamo"):
        if body.get("n_predict") is not None and all(body.get(name) is None for name in _LIMITS):
            body["max_tokens"] = body.pop("n_predict")
        reads_newer_name = request.endpoint == "chat" and dialect != "ollama"
        if body.get("max_completion_tokens") is not None and not reads_newer_name:
            body["max_tokens"] = body.pop("max_completion_tokens")
    # Only llama.cpp takes -1 for "no limit".
    for name in _LIMITS:
        if body.get(name) != -1:
            continue
        if request.endpoint == "chat" or dialect in ("dynamo", "ollama"):
            del body[name]
        # On completions, a limit left out is 16 tokens. vLLM has null for none at all.
        elif dialect.startswith("vllm"):
            body[name] = None


def _for_llamacpp(request: Request) -> None:
    body = request.body
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    # On completions, it ignores a stop string that is not in a list.
    if request.endpoint == "completions" and isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    # With the end token banned and no stop strings, the reply runs to its limit anyway.
    is_implied = body.get("ignore_eos") is True and not body.get("stop")
    if body.pop("min_tokens", None) and not is_implied:
        request.refuse("min_tokens", ", except with ignore_eos and no stop strings")
