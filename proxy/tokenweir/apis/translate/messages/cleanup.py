"""Remove from a Messages request what would harm it. Anything malformed is left as it is."""

import re
from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_blocks import STATE_PREFIX

_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^{_BILLING}.*\n*", re.MULTILINE)


def strip_billing_line(text: str) -> str:
    """Claude Code's line has a hash that changes, and would defeat a server's prefix cache."""
    return _BILLING_LINE.sub("", text) if _BILLING in text else text


def without_billing_line(body: Json) -> Json:
    """A copy, or `body` itself if its system prompt has no such line."""
    system = body.get("system")
    if isinstance(system, str):
        stripped: Any = strip_billing_line(system)
    elif isinstance(system, list):
        stripped = [kept for block in system for kept in _without_billing(block)]
    else:
        return body
    if stripped == system:
        return body
    copy = body | {"system": stripped}
    if not stripped:
        del copy["system"]
    return copy


def _without_billing(block: Any) -> list[Any]:
    if not isinstance(block, dict) or not isinstance(text := block.get("text"), str):
        return [block]
    if (rest := strip_billing_line(text)) == text:
        return [block]
    return [block | {"text": rest}] if rest.strip() else []


def without_own_blocks(body: Json) -> Json:
    """Anthropic refuses thinking that it did not sign. Gives a copy, or `body` if it has none."""
    messages = body.get("messages")
    if not isinstance(messages, list) or not any(map(_has_own_block, messages)):
        return body
    kept = []
    for message in messages:
        if not _has_own_block(message):
            kept.append(message)
        elif content := [block for block in message["content"] if not _is_own(block)]:
            kept.append(message | {"content": content})
    return body | {"messages": kept}


def _has_own_block(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) else None
    return isinstance(content, list) and any(map(_is_own, content))


def _is_own(block: Any) -> bool:
    if not isinstance(block, dict) or block.get("type") != "thinking":
        return False
    return isinstance(signature := block.get("signature"), str) and signature.startswith(
        STATE_PREFIX
    )
