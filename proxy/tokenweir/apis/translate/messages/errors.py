"""Errors in Anthropic's shape."""

from typing import Any

from tokenweir.apis.messages import ERROR_TYPES, recovery_hint
from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_errors import Overflow, read_error

_TYPES = ERROR_TYPES | {408: "timeout_error", 409: "conflict_error"}


def messages_error(status: int, chat_error: Any, max_tokens: Any = None) -> tuple[int, Json]:
    """`max_tokens` is the client's, for a server whose error does not repeat it."""
    error = read_error(status, chat_error)
    message = error.message
    if error.overflow:
        status, message = 400, _overflow_message(error.overflow, message, max_tokens)
    elif status == 422:
        status = 400
    elif status < 400:
        status = 502
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details = {"type": kind, "message": message} | recovery_hint(error.code)
    return status, {"type": "error", "error": details}


def _overflow_message(overflow: Overflow, said: str, max_tokens: Any) -> str:
    """Claude Code matches these words exactly: it lowers its limit for one, and else compacts."""
    prompt, context = overflow.prompt_tokens, overflow.context
    if overflow.is_limit_at_fault:
        if prompt and context and type(limit := overflow.max_tokens or max_tokens) is int:
            numbers = f"{prompt} + {limit} > {context}"
            return f"input length and `max_tokens` exceed context limit: {numbers}"
        return said
    if prompt and context:
        return f"prompt is too long: {prompt} tokens > {context} maximum"
    return said if said.startswith("prompt is too long") else f"prompt is too long: {said}"
