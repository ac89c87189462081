"""A request's tools as chat functions, and what each function stands for."""

from typing import Any

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_request import ToolNames
from tokenweir.apis.translate.responses.builtin_tools import BUILTINS, schema
from tokenweir.apis.translate.responses.fields import (
    FieldError,
    Unsupported,
    optional,
    read_each,
    read_object,
    required,
    word,
)

_NO_PARAMETERS = {"type": "object", "properties": {}}
_ONE_STRING = schema(1, input={"type": "string", "description": "The tool's whole input."})
_MODES = ("none", "auto", "required")


class Tools:
    """They keep the order in which they came, so those that a conversation loads come last."""

    def __init__(self) -> None:
        self.names = ToolNames()
        #: By the name in chat: `function`, `custom`, or one of BUILTINS.
        self.kinds: dict[str, str] = {}
        self._functions: dict[str, Json] = {}
        self._removed: set[str] = set()
        #: The types of those that only OpenAI can run.
        self._hosted: list[str] = []

    def add(self, tool: Json, namespace: str | None = None, about: str | None = None) -> None:
        kind = "function" if tool.get("type") is None else word(tool, "type")
        if kind == "function":
            function = self._offer(kind, word(tool, "name"), namespace)
            if description := optional(tool, "description", str) or about:
                function["description"] = description
            function["parameters"] = optional(tool, "parameters", dict) or _NO_PARAMETERS
            if optional(tool, "strict", bool):
                function["strict"] = True
        elif kind == "custom":
            texts = (optional(tool, "description", str), read_object(tool, "format", _grammar))
            function = self._offer(kind, word(tool, "name"), namespace)
            function["description"] = "\n\n".join(
                [*filter(None, texts), "Put the text in `input`."]
            )
            function["parameters"] = _ONE_STRING
        elif kind == "namespace" and namespace is None:
            name, about = word(tool, "name"), optional(tool, "description", str)
            read_each(required(tool, "tools", list), "tools", lambda t: self.add(t, name, about))
        elif kind in BUILTINS and _is_run_by_client(kind, tool):
            builtin, function = BUILTINS[kind], self._offer(kind, kind, None)
            function["description"] = optional(tool, "description", str) or builtin.description
            function["parameters"] = optional(tool, "parameters", dict) or builtin.parameters
        elif kind != "tool_search":  # The server's own search is not needed: no tool is hidden.
            self._hosted.append(kind)

    def update(self, change: Json) -> None:
        """The `tools` of a `configuration_update` item."""
        if (replacements := optional(change, "replace", list)) is not None:
            self._removed.update(self._functions)
            self._hosted.clear()
            read_each(replacements, "replace", self._add_or_restore)
        read_each(optional(change, "add", list) or [], "add", self._add_or_restore)
        for names in read_each(optional(change, "remove", list) or [], "remove", self._select):
            self._removed.update(names)

    def names_in(self, tools: list[Json]) -> list[str]:
        """The chat names of tools that have been added."""
        names = []
        for tool in tools:
            namespace = tool["name"] if tool.get("type") == "namespace" else None
            for each in tool["tools"] if namespace else [tool]:
                if each.get("type") in (None, "function", "custom"):
                    names.append(self.names.shorten(each["name"], namespace))
        return names

    def chat_fields(self, body: Json, server: ChatServer, is_lenient: bool) -> Json:
        offered = [name for name in self._functions if name not in self._removed]
        try:
            choice, offered = self._choose(body, offered, server)
        except Unsupported:
            if not is_lenient:
                raise
            choice = None
        if not offered:
            return {}
        fields: Json = {
            "tools": [{"type": "function", "function": self._functions[name]} for name in offered]
        }
        if choice is not None:
            fields["tool_choice"] = choice
        if body.get("parallel_tool_calls") is not None:
            fields["parallel_tool_calls"] = body["parallel_tool_calls"]
        return fields

    def _offer(self, kind: str, name: str, namespace: str | None) -> Json:
        short = self.names.shorten(name, namespace)
        if self.kinds.setdefault(short, kind) != kind:
            raise FieldError("", f"has the same name as a tool of another type: {name[:100]!r}.")
        self._removed.discard(short)
        function = self._functions[short] = {"name": short}
        return function

    def _add_or_restore(self, entry: Json) -> None:
        if (names := read_object(entry, "reference", self._select)) is None:
            self.add(entry)
        else:
            self._removed.difference_update(names)

    def _select(self, reference: Json) -> list[str]:
        """The chat names of the tools that a reference means. A hosted tool has none."""
        kind = word(reference, "type")
        if kind in BUILTINS:
            return [kind] if self.kinds.get(kind) == kind else []
        if kind not in ("function", "custom", "namespace"):
            return []
        name, namespace = word(reference, "name"), optional(reference, "namespace", str)
        if kind != "namespace" and (short := self.names.shorten(name, namespace)) in self.kinds:
            return [short]
        if namespace:
            return []
        # A namespace, or a function named without its namespace.
        part = 1 if kind == "namespace" else 0
        return [short for short in self.kinds if self.names.restore(short)[part] == name]

    def _choose(self, body: Json, offered: list[str], server: ChatServer) -> tuple[Any, list[str]]:
        choice = body.get("tool_choice")
        if type(choice) is dict:
            chosen = read_object(body, "tool_choice", lambda it: self._narrow(it, offered, server))
            assert chosen is not None
            return chosen
        if choice is not None and choice not in _MODES:
            raise FieldError("tool_choice", "must be none, auto, required or an object.")
        if not offered and choice != "none" and self._hosted:
            # Among others it is left out, since Codex sends web search in every turn.
            advice = f"It has only {self._hosted[0][:100]!r}, which OpenAI's servers run."
            raise Unsupported("tools", advice)
        if not offered and choice == "required":
            raise FieldError("tool_choice", "is `required`, but the request has no tools.")
        return choice, offered

    def _narrow(
        self, choice: Json, offered: list[str], server: ChatServer
    ) -> tuple[Any, list[str]]:
        kind = word(choice, "type")
        if kind == "allowed_tools":
            mode, references = choice.get("mode") or "auto", required(choice, "tools", list)
            if mode not in _MODES:
                raise FieldError("mode", "must be auto or required.")
            meant = {name for each in read_each(references, "tools", self._select) for name in each}
        else:
            mode, references, meant = "required", [choice], set(self._select(choice))
        allowed = [name for name in offered if name in meant]
        if not allowed:
            if not references and mode != "required":
                return "none", offered
            if all(each["type"] in ("function", "custom", "namespace") for each in references):
                raise FieldError("", "names no tool that is in `tools`.")
            raise Unsupported("", f"It asks for {references[0]['type'][:100]!r}.")
        named = [{"type": "function", "function": {"name": name}} for name in allowed]
        if mode == "required" and len(named) == 1:
            return named[0], offered
        if server.dialect == "openai":
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": named},
            }, offered
        # Other servers have no such choice, so the model must not see the rest.
        return mode, allowed


def _is_run_by_client(kind: str, tool: Json) -> bool:
    if kind == "tool_search":
        return tool.get("execution") == "client"
    return (optional(tool, "environment", dict) or {}).get("type") in (None, "local")


def _grammar(format: Json) -> str | None:
    if format.get("type") != "grammar":
        return None
    syntax, definition = word(format, "syntax"), required(format, "definition", str)
    return f"The input must match this {syntax} grammar:\n{definition}"
