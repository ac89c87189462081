"""Read a request's messages into the one shape that templates are written for."""

import contextlib
import hashlib
import itertools
import json
import re
from typing import Any

from tokenweir.engine.chat.fields import optional, required
from tokenweir.engine.chat.formats import Span
from tokenweir.engine.chat.history import Message as Message
from tokenweir.engine.chat.history import in_openai_shape
from tokenweir.engine.chat.parser import SHORT_ID
from tokenweir.engine.chat.tools import function_of
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.engine.images.marks import Marks, is_image
from tokenweir.util.errors import Reject


def read_messages(
    given: Any, thought: Span | None, has_short_ids: bool, marks: Marks
) -> list[Message]:
    """Text content, no nulls, arguments as objects, and an id and a name on every result."""
    if not required(given, list, "messages"):
        raise Reject("messages must not be empty", param="messages")
    messages = []
    unanswered: list[dict[str, Any]] = []
    for at, each in enumerate(given):
        param = f"messages[{at}]"
        for message in in_openai_shape(each, param):
            _read(message, param, thought, marks)
            unanswered = list(message.get("tool_calls", ())) or unanswered
            if message["role"] == "tool":
                _pair(message, unanswered, param)
            messages.append(message)
    for at, message in enumerate(messages):
        for n, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or _short(f"{at} {n}")
    if has_short_ids:
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short(call["id"])
            if message["role"] == "tool":
                message["tool_call_id"] = _short(message["tool_call_id"])
    return messages


def _read(message: Message, param: str, thought: Span | None, marks: Marks) -> None:
    if "audio" in message:
        raise unsupported(f"{param}.audio", "audio")
    message["content"] = _joined(message["content"], f"{param}.content", marks)
    calls = message.pop("tool_calls", ())
    calls = [_call(call, f"{param}.tool_calls[{at}]") for at, call in enumerate(calls)]
    if message["role"] != "assistant":
        message.pop("reasoning_content", None)
        return
    if calls:
        message["tool_calls"] = calls
    if thought and "reasoning_content" not in message:
        _lift_thought(message, thought)


def _pair(result: Message, unanswered: list[dict[str, Any]], param: str) -> None:
    """Find a result's call. Some providers give no ids, or give one id to every call."""
    identity = _id(result.get("tool_call_id"), f"{param}.tool_call_id")
    places = [at for at, call in enumerate(unanswered) if identity and call["id"] == identity]
    places = places or [at for at, call in enumerate(unanswered) if not (identity and call["id"])]
    named = [at for at in places if unanswered[at]["function"]["name"] == result.get("name")]
    if places:
        call = unanswered.pop((named or places)[0])
        if not call["id"] or any(call["id"] == each["id"] for each in unanswered):
            call["id"] = _short(f"{param} {len(unanswered)}")
        identity, result["name"] = call["id"], call["function"]["name"]
    result["tool_call_id"] = identity or _short(param)


def _id(given: Any, param: str) -> str:
    return str(given) if type(given) is int else optional(given, str, param) or ""


def _joined(parts: list[Any], param: str, marks: Marks) -> str:
    """A line break goes between two texts, and none beside an image."""
    return "".join(
        "".join(marks.add(part, param) for part in run)
        if are_images
        else "\n".join(_text_of(part, param) for part in run)
        for are_images, run in itertools.groupby(parts, is_image)
    )


def _lift_thought(message: Message, thought: Span) -> None:
    """Templates look for reasoning in earlier answers, and would not find it once defused."""
    reasoning, close, answer = message["content"].partition(thought.close)
    reasoning = reasoning.strip().removeprefix(thought.open)
    if close and thought.open not in reasoning:
        message.update(reasoning_content=reasoning.strip(), content=answer.lstrip())


def _call(given: Any, param: str) -> dict[str, Any]:
    name, function = function_of(given, param)
    function = {"name": name, "arguments": _as_object(function.get("arguments"))}
    return {"id": _id(given.get("id"), f"{param}.id"), "type": "function", "function": function}


def _as_object(arguments: Any) -> dict[str, Any]:
    """Templates walk the arguments' members, so a call that was cut short gets one too."""
    for _ in range(2):  # Some gateways encode them twice.
        with contextlib.suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments in (None, "", []) else {"input": arguments}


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
