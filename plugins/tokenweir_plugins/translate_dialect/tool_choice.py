"""`tool_choice` for servers that ignore some of its forms: they get only the tools it allows."""

from typing import Any

from tokenweir_plugins._extension_fields import object_at
from tokenweir_plugins.translate_dialect.request import Request


def adapt_tool_choice(request: Request) -> None:
    body, choice = request.body, request.body.get("tool_choice")
    is_messages = request.endpoint == "messages"
    if request.dialect not in ("llamacpp", "ollama") or request.endpoint == "completions":
        return
    # llama.cpp reads every form that is a word, and no other but `auto` and `any` on Messages.
    if not choice or (request.dialect == "llamacpp" and isinstance(choice, str)):
        return
    mode, names = _read(choice)
    if mode == "none":
        body.pop("tools", None)
        del body["tool_choice"]
        return
    if mode != "auto" and (mode != "required" or request.dialect == "ollama"):
        request.refuse("tool_choice", ": it cannot be made to call a tool in this way")
    if names is None:
        return
    tools = body.get("tools")
    body["tools"] = [t for t in tools if _name_of(t) in names] if isinstance(tools, list) else []
    if mode == "required" and not body["tools"]:
        request.refuse("tool_choice", ", which names none of the request's tools")
    body["tool_choice"] = {"type": "any"} if is_messages else mode


def _read(choice: Any) -> tuple[Any, set[str] | None]:
    """The mode in chat's words, and the names of the tools that it is limited to, if any."""
    kind = choice.get("type", "function") if isinstance(choice, dict) else choice
    if isinstance(choice, dict) and kind in ("function", "tool"):
        return "required", {_name_of(choice)}
    if isinstance(choice, dict) and kind == "allowed_tools":
        allowed = object_at(choice, "allowed_tools") or choice
        tools = allowed.get("tools")
        return allowed.get("mode"), set(map(_name_of, tools if isinstance(tools, list) else ()))
    return "required" if kind == "any" else kind, None


def _name_of(tool: Any) -> str:
    """Chat has the name inside `function`, and the other APIs beside `type`."""
    return str((object_at(tool, "function") or tool).get("name")) if isinstance(tool, dict) else ""
