"""Read a request's tools, and its choice among them."""

import functools
from dataclasses import dataclass
from typing import Any

from tokenweir.engine.chat.fields import map_text, optional, required
from tokenweir.engine.chat.schemas import Parameters
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.engine.grammar.json_schemas import JsonSchema
from tokenweir.engine.llama.vocabulary import well_formed
from tokenweir.util.errors import Reject


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]
    param: str = "tools"
    is_strict: bool = False

    @property
    def listing(self) -> dict[str, Any]:
        """For templates, many of which fail if a member is missing."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}

    @functools.cached_property
    def json_schema(self) -> JsonSchema:
        return JsonSchema(self.schema)

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.json_schema)


@dataclass(frozen=True)
class Choice:
    listed: list[Tool]  # In the prompt.
    allowed: list[Tool]
    must_call: bool = False
    is_parallel: bool = True


def read_choice(body: dict[str, Any]) -> Choice:
    if body.get("functions") not in (None, []):
        raise unsupported("functions", "functions; send them as tools")
    if body.get("function_call") not in (None, "none", "auto"):
        raise unsupported("function_call", "function_call; send tool_choice")
    given = optional(body.get("tools"), list, "tools") or []
    is_parallel = optional(body.get("parallel_tool_calls"), bool, "parallel_tool_calls")
    choice = body.get("tool_choice")
    if choice == "none":
        # Shown tools that it may not call, a model would write the call as its answer.
        return Choice([], [])
    tools: dict[str, Tool] = {}
    for at, each in enumerate(given):
        tool = _tool(each, f"tools[{at}]")
        if tools.setdefault(tool.name, tool).schema != tool.schema:
            param = f"tools[{at}].function.name"
            raise Reject(f"{param}: two different tools are named {tool.name!r}", param=param)
    listed = allowed = list(tools.values())
    match choice:
        case None | "auto" | "required" | "any":
            mode = choice
        case {"type": "allowed_tools"}:
            param = "tool_choice.allowed_tools"
            subset = required(choice.get("allowed_tools"), dict, param)
            if (mode := subset.get("mode")) not in (None, "auto", "required"):
                raise Reject(f"{param}.mode must be auto or required", param=f"{param}.mode")
            named = required(subset.get("tools"), list, f"{param}.tools")
            allowed = [_named(each, tools, f"{param}.tools[{at}]") for at, each in enumerate(named)]
        case dict():
            mode, allowed, is_parallel = "required", [_named(choice, tools, "tool_choice")], False
        case _:
            message = "tool_choice must be none, auto, required or an object"
            raise Reject(message, param="tool_choice")
    must_call = mode in ("required", "any")
    if must_call and not allowed:
        raise Reject("tool_choice requires a call, but there are no tools", param="tool_choice")
    return Choice(listed, allowed, must_call, is_parallel is not False)


def function_of(holder: Any, param: str) -> tuple[str, dict[str, Any]]:
    """The name and the `function` of a tool, a choice or a call."""
    kind = required(holder, dict, param).get("type")
    if kind not in (None, "function"):
        raise unsupported(f"{param}.type", f"tools of the type {str(kind)[:40]!r}")
    function = required(holder.get("function"), dict, f"{param}.function")
    return well_formed(required(function.get("name"), str, f"{param}.function.name")), function


def _tool(given: Any, param: str) -> Tool:
    name, function = function_of(given, param)
    param += ".function"
    if not name:
        raise Reject(f"{param}.name must not be empty", param=f"{param}.name")
    description = optional(function.get("description"), str, f"{param}.description")
    schema = optional(function.get("parameters"), dict, f"{param}.parameters")
    schema = map_text(schema or {"type": "object", "properties": {}}, well_formed)
    return Tool(
        name, description or "", schema, f"{param}.parameters", function.get("strict") is True
    )


def _named(choice: Any, tools: dict[str, Tool], param: str) -> Tool:
    name, _ = function_of(choice, param)
    if name not in tools:
        raise Reject(f"{param} names {name[:80]!r}, which is not among the tools", param=param)
    return tools[name]
