"""What the choices of a chat or completions reply or chunk say."""

from typing import Any

# Fields that say nothing when they are empty. Any other field says something unless it is null.
_MAY_BE_EMPTY = frozenset(
    {
        "annotations",
        "content",
        "content_filter_results",
        "finish_reason",
        "function_call",
        "reasoning",
        "reasoning_content",
        "reasoning_details",
        "refusal",
        "text",
        "token_ids",
        "tool_calls",
    }
)
_ENVELOPE = frozenset(
    {"id", "object", "created", "model", "system_fingerprint", "service_tier", "obfuscation"}
    | {"choices"}
)
_CHOICE_PARTS = frozenset({"index", "delta", "message", "logprobs"})
_ROLE = frozenset({"role"})


def choices_of(json: Any) -> list[dict[str, Any]]:
    """The choices of a chat or completions reply or chunk; `[]` for anything else."""
    choices = json.get("choices") if isinstance(json, dict) else None
    if not isinstance(choices, list):
        return []
    return [choice for choice in choices if isinstance(choice, dict)]


def choice_has_output(choice: dict[str, Any]) -> bool:
    said = choice.get("delta") or choice.get("message")
    if isinstance(said, dict):
        return bool(said.get("content")) or _says_something(said, _ROLE)
    return bool(said or choice.get("text"))


def is_blank(json: Any) -> bool:
    """Whether a chat or completions chunk says nothing, apart from a role.

    Whitespace, finish reasons, usage and unknown fields all say something.
    """
    if not isinstance(json, dict) or not isinstance(json.get("choices"), list):
        return False
    for choice in json["choices"]:
        if not isinstance(choice, dict) or choice_has_output(choice):
            return False
        logprobs = choice.get("logprobs")
        if any(logprobs.values()) if isinstance(logprobs, dict) else logprobs:
            return False
        if _says_something(choice, _CHOICE_PARTS):
            return False
        # vLLM, whose choices have a `stop_reason`, gives its fingerprint only once.
        if "stop_reason" in choice and json.get("system_fingerprint"):
            return False
    return not _says_something(json, _ENVELOPE)


def _says_something(fields: dict[str, Any], apart_from: frozenset[str]) -> bool:
    for name, value in fields.items():
        if value is not None and name not in apart_from and (value or name not in _MAY_BE_EMPTY):
            return True
    return False
