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
_OPAQUE_PARTS = ("redacted_thinking", "reference", "server_tool_use", "mcp_tool_use", "cache_point")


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
    for part in map(_in_anthropic_shape, _parts(message)):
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
    if message["role"] == "user" and isinstance(message.get("images"), list):
        # Ollama's, in base64. The decoder goes by the file, and not by its media type.
        images = [_picture("image/png", each) for each in message.pop("images")]
        return images + _parts(message) if content else images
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
        return [_as_text(content)]
    return content if isinstance(content, list) else [content]


def _in_anthropic_shape(part: Any) -> Any:
    """A part of Bedrock's Converse API, of Cohere's or of the AI SDK's."""
    match part:
        case {"toolUse": dict(call)}:
            return {**call, "type": "tool_use", "id": call.get("toolUseId")}
        case {"toolResult": {"content": list(parts)} as result}:
            content = [
                _part(_as_text(each["json"]) if _is_json_part(each) else each) for each in parts
            ]
            return {
                "type": "tool_result",
                "tool_use_id": result.get("toolUseId"),
                "content": content,
            }
        case {"reasoningContent": dict(thought)}:
            return {"type": "thinking", "thinking": thought.get("reasoningText")}
        case {"cachePoint": dict()}:
            return {"type": "cache_point"}
        case {"type": "document", "document": {"data": data}} if isinstance(data, str | dict):
            return _as_text(data)
        case {"type": "tool-call"}:
            given = {name: part[name] for name in ("input", "args") if name in part}
            names = {"id": part.get("toolCallId"), "name": part.get("toolName")}
            return {"type": "tool_use", **names, **given}
        case {"type": "tool-result"}:
            content = part.get("output", part.get("result"))
            if "output" in part and isinstance(content, dict):
                content = content.get("value", content)
            names = {"tool_use_id": part.get("toolCallId"), "name": part.get("toolName")}
            return {"type": "tool_result", "content": content, **names}
    return part


def _is_json_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"json"}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
        case {"image": {"format": kind, "source": {"bytes": data}}}:
            return _picture(f"image/{kind}", data)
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
