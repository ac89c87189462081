"""Read a conversation that began at another provider into OpenAI's shape.

Text is taken only from places that `apis/texts.py` knows, so that plugins have seen all of it.
"""

import json
from collections.abc import Iterator
from typing import Any

from tokenweir.apis.texts import is_json_result
from tokenweir.engine.chat.fields import optional, required

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool", "human": "user"}
_ROLES |= dict.fromkeys(("model", "ai", "chatbot"), "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_PARTS = ("thinking", "reasoning")
_THOUGHT_FIELDS = (
    *("reasoning_content", "reasoning", "thinking"),
    *("reasoning_details", "thinking_blocks", "tool_plan"),
)
# What only the first provider can read or use: sealed thoughts, citations, and its own tools' work.
_OPAQUE_PARTS = ("redacted_thinking", "reference", "server_tool_use", "mcp_tool_use")


def in_openai_shape(given: Any, param: str) -> Iterator[Message]:
    """One message, after a message of its own for each tool result that it holds."""
    members = required(given, dict, param).items()
    message = {name: value for name, value in members if value is not None}
    role = required(message.get("role"), str, f"{param}.role")
    message["role"] = role = _ROLES.get(role.lower(), role)
    thoughts = [_thought(message.pop(name, None)) for name in _THOUGHT_FIELDS]
    calls = list(optional(message.pop("tool_calls", None), list, f"{param}.tool_calls") or ())
    if not calls and (legacy := message.pop("function_call", None)):
        calls.append({"function": legacy})
    message.pop("function_call", None)
    if role == "tool" and "tool_name" in message:
        message.setdefault("name", message.pop("tool_name"))
    listed = [call.get("id") for call in calls if isinstance(call, dict)]
    parts, inline_thoughts, has_results = [], [], False
    for part in _parts(message):
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind in _THOUGHT_PARTS:
            inline_thoughts.append(_thought(part))
        elif kind == "tool_use":
            # LangChain keeps each call in both places.
            calls += [] if part.get("id") in listed and part.get("id") else [part]
        elif kind == "tool_result":
            has_results = True
            result = {"tool_call_id": part.get("tool_use_id"), "name": part.get("name")}
            content = part.get("content")
            yield from in_openai_shape({"role": "tool", "content": content, **result}, param)
        elif kind not in _OPAQUE_PARTS and not kind.endswith("_tool_result"):
            parts.append(_part(part))
    message["content"] = parts
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    # Gateways send one thought under several names.
    if thought := next(filter(None, [*thoughts, "\n\n".join(filter(None, inline_thoughts))]), ""):
        message["reasoning_content"] = thought
    if parts or calls or not has_results:
        yield message


def _parts(message: Message) -> list[Any]:
    content = message.get("content", "")
    if message["role"] == "tool":
        return _result_parts(content)
    if not content and isinstance(message.get("parts"), list):
        return list(map(_from_gemini, message.pop("parts")))
    if message["role"] == "assistant":
        audio = message.get("audio")
        if content in ("", []):
            transcript = audio.get("transcript") if isinstance(audio, dict) else None
            content = message.get("refusal") or transcript or ""
        if content:
            message.pop("audio", None)  # It says the same, aloud.
    return content if isinstance(content, list) else [content]


def _result_parts(content: Any) -> list[Any]:
    if is_json_result(content):
        return [json.dumps(content, ensure_ascii=False)]
    return content if isinstance(content, list) else [content]


def _from_gemini(part: Any) -> Any:
    match part:
        case {"text": text, "thought": True}:
            return {"type": "thinking", "thinking": text}
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return {**call, "type": "tool_use"}
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            names = {"tool_use_id": result.get("id"), "name": result.get("name")}
            return {"type": "tool_result", "content": result.get("response"), **names}
        case {"inlineData": dict(media)} | {"inline_data": dict(media)}:
            return _picture(media.get("mimeType") or media.get("mime_type"), media.get("data"))
    return part


def _part(part: Any) -> Any:
    match part:
        case {"text": str(text)} if (part.get("type") or "text") in _TEXT_PARTS:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "image", "source": {"type": "base64"} as source}:
            return _picture(source.get("media_type"), source.get("data"))
    return part


def _picture(media_type: Any, data: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def _thought(value: Any) -> str:
    """The readable text of reasoning, however it is wrapped."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_thought, value)))
    if isinstance(value, dict):
        names = ("thinking", "reasoning", "text", "content", "summary")
        return next(filter(None, (_thought(value.get(name)) for name in names)), "")
    return value if isinstance(value, str) else ""


def _call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    function = call.get("function")
    if isinstance(custom := call.get("custom"), dict):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    elif function is None and "name" in call:
        given = (call[name] for name in ("arguments", "input", "args") if name in call)
        function = {"name": call["name"], "arguments": next(given, None)}
    return {"id": call.get("id"), "function": function}
