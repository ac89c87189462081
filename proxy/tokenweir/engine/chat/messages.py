"""Read a request's messages into the one shape that templates are written for."""

import contextlib
import hashlib
import json
import re
from typing import Any

from tokenweir.engine.chat.fields import optional, required
from tokenweir.engine.chat.formats import Span
from tokenweir.engine.chat.parser import SHORT_ID
from tokenweir.engine.chat.tools import function_of
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.util.errors import Reject

Message = dict[str, Any]
_ROLES = {"developer": "system", "function": "tool"}


def read_messages(given: Any, thought: Span | None, has_short_ids: bool) -> list[Message]:
    """Text content, no nulls, arguments as objects, and an id and a name on every result."""
    if not required(given, list, "messages"):
        raise Reject("messages must not be empty", param="messages")
    messages = []
    unanswered: dict[str, str] = {}
    for at, each in enumerate(given):
        param = f"messages[{at}]"
        message = _message(each, param, thought)
        if calls := message.get("tool_calls"):
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        if message["role"] == "tool":
            identity = optional(message.get("tool_call_id"), str, f"{param}.tool_call_id")
            identity = message["tool_call_id"] = identity or next(iter(unanswered), param)
            if name := unanswered.pop(identity, None):
                message.setdefault("name", name)
        messages.append(message)
    if has_short_ids:
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short(call["id"])
            if message["role"] == "tool":
                message["tool_call_id"] = _short(message["tool_call_id"])
    return messages


def _message(given: Any, param: str, thought: Span | None) -> Message:
    members = required(given, dict, param).items()
    message = {name: value for name, value in members if value is not None}
    role = required(message.get("role"), str, f"{param}.role")
    message["role"] = _ROLES.get(role, role)
    if "audio" in message:
        raise unsupported(f"{param}.audio", "audio")
    content = message.get("content", message.get("refusal", ""))
    parts = content if isinstance(content, list) else [content]
    message["content"] = "\n".join(_text_of(part, f"{param}.content") for part in parts)
    calls = optional(message.pop("tool_calls", None), list, f"{param}.tool_calls") or []
    calls = [_call(call, f"{param}.tool_calls[{at}]") for at, call in enumerate(calls)]
    if legacy := message.pop("function_call", None):
        calls.append(_call({"function": legacy}, f"{param}.function_call"))
    reasoning = [message.pop(name, None) for name in ("reasoning_content", "reasoning")]
    if role == "assistant":
        if calls:
            message["tool_calls"] = calls
        if text := next((each for each in reasoning if each and isinstance(each, str)), None):
            message["reasoning_content"] = text
        elif thought:
            _lift_thought(message, thought)
    return message


def _lift_thought(message: Message, thought: Span) -> None:
    """Templates look for reasoning in earlier answers, and would not find it once defused."""
    reasoning, close, answer = message["content"].partition(thought.close)
    reasoning = reasoning.strip().removeprefix(thought.open)
    if close and thought.open not in reasoning:
        message.update(reasoning_content=reasoning.strip(), content=answer.lstrip())


def _call(given: Any, param: str) -> dict[str, Any]:
    name, function = function_of(given, param)
    arguments: Any = function.get("arguments") or {}
    # A call that was cut short is not JSON, and goes to the template as it is.
    with contextlib.suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    identity = optional(given.get("id"), str, f"{param}.id") or _short(param)
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _short(identity: str) -> str:
    if re.fullmatch(f"[a-zA-Z0-9]{{{SHORT_ID}}}", identity):
        return identity
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:SHORT_ID]


def _text_of(part: Any, param: str) -> str:
    if isinstance(part, dict):
        if part.get("type") not in ("text", "refusal"):
            raise unsupported(param, f"content of the type {str(part.get('type'))[:40]!r}")
        part = part.get(part["type"])
    if not isinstance(part, str):
        raise Reject(f"{param} must be text, or an array of text parts", param=param)
    return part
