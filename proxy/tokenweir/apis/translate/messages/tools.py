"""A request's tools and `tool_choice`, as chat's."""

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_request import ToolNames
from tokenweir.apis.translate.messages.builtin_tools import builtin_tool
from tokenweir.apis.translate.messages.reading import (
    Mistake,
    one_of,
    optional,
    required,
    unsupported,
)
from tokenweir.util import jsonio

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_CLIENT_TOOLSETS = ("browser_toolset", "computer_toolset")


class Tools:
    """Tools are only ever added at the end, since they come first in a server's prompt."""

    def __init__(self, names: ToolNames) -> None:
        self.names = names
        #: Chat's tools, by the client's name for each.
        self.offered: dict[str, Json] = {}
        #: The type of each tool that only Anthropic's servers can run, by its name.
        self._left_out: dict[str, str] = {}
        self._removed: set[str] = set()

    def add(self, tool: Json) -> None:
        if isinstance(name := tool.get("name"), str) and name in self.offered:
            raise Mistake("name", "tool names must be unique.")
        self._define(tool)

    def _define(self, tool: Json) -> None:
        schema = optional(tool, "input_schema", dict)
        description = optional(tool, "description", str)
        if schema is None and (kind := optional(tool, "type", str)) not in (None, "custom"):
            if kind == "function":
                raise Mistake("type", "this is chat's form; give `name` and `input_schema`.")
            if kind.startswith(_CLIENT_TOOLSETS):
                raise unsupported("type", f"the toolset {kind:.80}")
            if (builtin := builtin_tool(tool)) is None:
                self._left_out[optional(tool, "name", str) or kind] = kind
                return
            description, schema = builtin
        if not (name := required(tool, "name", str)):
            raise Mistake("name", "must not be empty.")
        if not schema or "type" not in schema or "properties" not in schema:
            # Some servers and templates fail without these two.
            schema = {"type": "object", "properties": {}} | (schema or {})
        if "input_examples" in tool and (examples := optional(tool, "input_examples", list)):
            lines = [jsonio.dumps(example).decode() for example in examples]
            description = "\n".join([description or "", "Examples of input:", *lines]).lstrip()
        function: Json = {"name": self.names.shorten(name)}
        if description is not None:
            function["description"] = description
        function["parameters"] = schema
        if "strict" in tool and optional(tool, "strict", bool):
            function["strict"] = True
        self.offered[name] = {"type": "function", "function": function}

    def change(self, block: Json) -> str:
        """Apply a `tool_addition` or `tool_removal`. Gives a note for the model, or nothing."""
        tool = optional(block, "tool", dict) or {}
        if definition := optional(tool, "definition", dict, "tool"):
            try:
                self._define(definition)
            except Mistake as mistake:
                raise mistake.within("tool.definition") from None
        name = optional(definition or tool, "name", str, "tool")
        is_removal = block.get("type") == "tool_removal"
        if name not in self.offered or is_removal == (name in self._removed):
            return ""
        self._removed ^= {name}
        state = "no longer available. Do not call it" if is_removal else "available again"
        return f"[The tool {self.names.shorten(name)} is {state}.]"

    def choice(self, body: Json) -> Json:
        """The chat request's `tool_choice` and `parallel_tool_calls`."""
        given = optional(body, "tool_choice", dict)
        kind = (
            "auto" if given is None else one_of(given, "type", (*_CHOICES, "tool"), "tool_choice")
        )
        choice: str | Json | None = _CHOICES.get(kind)
        if given and kind == "tool":
            name = required(given, "name", str, "tool_choice")
            if name in self._left_out:
                raise unsupported("tool_choice", f"the server tool {self._left_out[name]:.80}")
            if name not in self.offered or name in self._removed:
                raise Mistake("tool_choice.name", f"there is no tool called {name:.200}.")
            choice = {"type": "function", "function": {"name": self.names.shorten(name)}}
        if not self.offered:
            # With no tool at all, the model would make up what a search had found.
            if self._left_out and kind != "none":
                server_tool = next(iter(self._left_out.values()))
                raise unsupported("tools", f"the server tool {server_tool:.80}")
            if kind == "any":
                raise Mistake("tool_choice", "`any` needs at least one tool.")
        if not given or not self.offered:
            return {}
        if optional(given, "disable_parallel_tool_use", bool, "tool_choice"):
            return {"tool_choice": choice, "parallel_tool_calls": False}
        return {"tool_choice": choice}
