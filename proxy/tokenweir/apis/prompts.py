"""What a request asks for: its size, its number of choices, and the conversation that it is in.

Servers take one API's members on another's path, so these go by the members that are there.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenweir.apis.translate.messages.cleanup import strip_billing_line
from tokenweir.apis.usage import as_count

SYSTEM_ROLES = ("system", "developer")
# Claude Code's, Codex's, and those of other agents.
_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id", "x-session-id")
_PROMPT_CHARACTERS = 512
_CHARACTERS_A_TOKEN = 4
_MOST_CHOICES = 128
_TOKENS_AN_ATTACHMENT = 1000
_BASE64_START = re.compile(r"data:[\w/+.-]+;base64,|[A-Za-z0-9+/]{2000}")


def choices_in(body: dict[str, Any]) -> int:
    wanted = body.get("n")
    return min(wanted, _MOST_CHOICES) if type(wanted) is int and wanted > 0 else 1


def choices_for_all_prompts(body: dict[str, Any]) -> int:
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and not any(isinstance(each, int) for each in prompt)
    return (as_count(body.get("n")) or 1) * (len(body["prompt"]) if is_batch else 1)


def estimate_prompt(body: dict[str, Any], names: Iterable[str]) -> int:
    """Roughly the tokens of a request, for when no server has counted them."""
    characters = 0
    pending = [body[name] for name in (*names, "tools", "functions") if name in body]
    for value in pending:  # It grows as the loop goes.
        kind = type(value)
        if kind is str:
            size = len(value)
            is_attachment = size > 4000 and _BASE64_START.match(value) and " " not in value
            characters += _TOKENS_AN_ATTACHMENT * _CHARACTERS_A_TOKEN if is_attachment else size
        elif kind is dict:
            pending += value.values()
        elif kind is list and value and type(value[0]) is int:
            characters += len(value) * _CHARACTERS_A_TOKEN
        elif kind is list:
            pending += value
    return -(-characters // _CHARACTERS_A_TOKEN)


def conversation_digest(body: dict[str, Any], headers: Mapping[str, str]) -> bytes | None:
    """A digest of what stays the same from turn to turn, and differs between conversations."""
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    named = body.get("prompt_cache_key") or next(
        filter(None, map(headers.get, _SESSION_HEADERS)), None
    )
    if isinstance(named, str):
        texts = [named]
    elif not turns:
        return None
    elif isinstance(turns, list) and isinstance(turns[0], dict):
        texts = [_text(body.get("system") or body.get("instructions"))]
        for turn in turns:
            texts.append(_text(turn))
            if not isinstance(turn, dict) or turn.get("role") not in SYSTEM_ROLES:
                break
    elif "input" in body:
        texts = [_text(body.get("instructions")), _text(turns)]
    else:
        start = turns[:_PROMPT_CHARACTERS] if isinstance(turns, str | list) else turns
        texts = [str(start)[:_PROMPT_CHARACTERS]]
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).digest()


def _text(value: Any) -> str:
    """The text alone, since clients move marks such as `cache_control` from turn to turn."""
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text"))
    if isinstance(value, list):
        return "".join(map(_text, value))
    return strip_billing_line(value) if isinstance(value, str) else ""
