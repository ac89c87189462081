"""Read the error of any chat server. Each has its own shape, and its own words for an overflow."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenweir.util import jsonio

_MAX_MESSAGE = 4000
_OVERFLOW_CODES = ("context_length_exceeded", "exceed_context_size_error")
# These are about the caller or the service, even where they speak of too many tokens.
_NEVER_OVERFLOW = (401, 402, 403, 404, 429)


def _any_of(*wordings: str) -> re.Pattern[str]:
    """One pattern for all `wordings`, in which `#` captures a number."""
    pattern = "|".join(wordings).replace("#", r"(?<![\d,])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})")
    return re.compile(pattern, re.IGNORECASE)


_OVERFLOW = _any_of(
    r"maximum (?:context|prompt|model) length",
    r"(?:exceed\w*|longer than|greater than) [\w' ]{0,30}context[ _](?:length|size|window|limit)",
    r"context[ _](?:length|size|window)[ _](?:is only|(?:has been )?exceeded)",
    r"(?:prompt|input) (?:is )?too long",
    r"input (?:length|tokens?)\b.{0,40} exceeds? the (?:maximum|configured)",
    r"prompt token count of \d+ exceeds",
    r"exceeded model token limit",
    r"reduce the length of the messages",
    r"range of input length should be",
    r"`inputs` (?:tokens \+|must have less than)",
)
_LIMIT_ALONE = _any_of(
    r"max_(?:completion_|new_)?tokens\W{0,2} (?:is too large|must be (?:less than|<=|at most))",
    r"max_(?:completion_)?tokens=\d+ ?cannot be greater",
    r"max_tokens: \d+ > \d+",
    r"range of max_tokens",
)
_CONTEXT = _any_of(
    r"(?:context|prompt|model|allowed) (?:length|size|window) (?:is only |is |of |\()#",
    r"max_model_len=(?:max_total_tokens=)?#",
    r"# maximum",
    r"context limit: \d+ \+ \d+ > #",
    r"(?:tokens allowed \(|limit of |limit is |token limit: )#",
    r"`inputs` (?:tokens \+ `max_new_tokens` must be <=|must have less than) #",
    r"input length should be \[1, #",
)
_PROMPT = _any_of(
    r"(?<!bound for )# (?:input tokens|`inputs` tokens|tokens from the input)",
    r"# (?:in the messages|in your prompt|of text input)",
    r"(?:resulted in|contains|has|has about|too long:) # tokens",
    r"(?:request|input|input length|token count|requested tokens) \(#",
    r"(?:prompt \(length|token count of|current length is|tokens\. given:|requested:) #",
    r"context limit: #",
)
_TOOLS = _any_of(r"# (?:in the functions|of tool input)")
_LIMIT = _any_of(
    r"# (?:output tokens|`max_new_tokens`|(?:tokens )?(?:in|for) the (?:completion|output))",
    r"(?:is too large: |max_(?:completion_)?tokens=|context limit: \d+ \+ )#",
)


@dataclass(frozen=True, slots=True)
class Overflow:
    """A request that does not fit the model. A number is None if the server did not give it."""

    prompt_tokens: int | None = None
    context: int | None = None
    max_tokens: int | None = None
    # If so, the same request with a lower limit on the reply, or with none, may be answered.
    is_limit_at_fault: bool = False


@dataclass(frozen=True, slots=True)
class ChatError:
    message: str
    code: str | None = None
    param: str | None = None
    type: str | None = None
    overflow: Overflow | None = None


def read_error(status: int, error: Any) -> ChatError:
    """`error` is an error's JSON, text or bytes, of any shape."""
    members = _innermost(error)
    message = _message(members)[:_MAX_MESSAGE] or f"The backend gave an error ({status})."
    code, param = _word(members.get("code")), _word(members.get("param"))
    kind = _word(members.get("type")) or _word(members.get("error_type"))
    overflow = None
    if status not in _NEVER_OVERFLOW and code != "rate_limit_exceeded":
        is_labelled = code in _OVERFLOW_CODES or kind in _OVERFLOW_CODES
        overflow = _overflow(message, members, is_labelled)
    return ChatError(message, code, param, kind, overflow)


def _innermost(error: Any) -> dict[str, Any]:
    """The object that holds the message. A gateway may wrap it, or quote its JSON as text."""
    members: dict[str, Any] = {}
    for _ in range(8):
        if isinstance(error, bytes):
            error = error.decode(errors="replace")
        if isinstance(error, str) and error.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                error = jsonio.loads(error.encode())
        if isinstance(error, list) and error:
            error = error[0]
        if not isinstance(error, dict):
            break
        members |= error
        error = error.get("error") if isinstance(error.get("error"), dict) else _said(error)
    return members | {"message": error}


def _said(error: dict[str, Any]) -> Any:
    return next(filter(None, map(error.get, ("message", "error", "detail", "msg"))), None)


def _message(members: dict[str, Any]) -> str:
    message = members["message"]
    if not isinstance(message, str):
        return ""
    if isinstance(place := members.get("loc"), list):  # FastAPI names the field apart.
        return f"{'.'.join(map(str, place))}: {message}"
    return message.strip()


def _word(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _overflow(message: str, members: dict[str, Any], is_labelled: bool) -> Overflow | None:
    blames_limit = _LIMIT_ALONE.search(message) is not None
    if not (is_labelled or blames_limit or _OVERFLOW.search(message)):
        return None
    prompt = _count(members.get("n_prompt_tokens")) or _number(_PROMPT, message)
    context = _count(members.get("n_ctx")) or _number(_CONTEXT, message)
    limit = _number(_LIMIT, message)
    if prompt:
        prompt += _number(_TOOLS, message) or 0
    fills_context = bool(prompt and context and prompt >= context)
    return Overflow(prompt, context, limit, (blames_limit or bool(limit)) and not fills_context)


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _number(pattern: re.Pattern[str], message: str) -> int | None:
    match = pattern.search(message)
    return int(match[match.lastindex or 0].replace(",", "")) if match else None
