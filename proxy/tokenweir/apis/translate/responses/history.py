"""A request's input items as chat messages."""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_blocks import unpack_state
from tokenweir.apis.translate.chat_request import ChatMessages, Part
from tokenweir.apis.translate.responses.builtin_tools import BUILTINS, call_arguments
from tokenweir.apis.translate.responses.content import read_output_part, read_part
from tokenweir.apis.translate.responses.fields import (
    FieldError,
    Unsupported,
    optional,
    read_each,
    read_object,
    required,
    word,
)
from tokenweir.apis.translate.responses.own_items import compacted_text, is_reference
from tokenweir.apis.translate.responses.tools import Tools
from tokenweir.util import jsonio

SEND_HISTORY = "Send the earlier items themselves in `input`, with `store: false`."
# Calls that OpenAI's servers ran, with the members that hold what was asked and what came of it.
_HOSTED_CALLS = {
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
    "mcp_call": ("arguments", "output"),
}
_UNSUPPORTED = ("computer_call", "computer_call_output", "mcp_approval_response", "program")
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class History:
    def __init__(self, server: ChatServer, tools: Tools, is_lenient: bool) -> None:
        self.chat = ChatMessages(server)
        self.call_ids: set[str] = set()
        #: The `reasoning` and `text` that `configuration_update` items set.
        self.settings: Json = {}
        self.asks_for_compaction = False
        self._tools = tools
        self._is_lenient = is_lenient

    def add(self, item: Json) -> None:
        kind = item.get("type")
        if kind is None and "role" in item:
            kind = "message"
        if type(kind) is str and (read := self._READERS.get(kind)):
            return read(self, item)
        if is_reference(item):
            raise Unsupported("id", f"This `item_reference` is not stored here. {SEND_HISTORY}")
        if word(item, "type") in _UNSUPPORTED:
            raise Unsupported("type", f"It is {kind!r}.")
        # Any other item is bookkeeping, unless it says something, as a message from an agent does.
        if item.get("content") and type(item["content"]) in (str, list):
            self.chat.user(self._parts(item, "content"))
        return None

    def _parts(self, item: Json, name: str, read: Callable[..., Part] = read_part) -> list[Part]:
        content = item.get(name)
        if type(content) is str:
            return [content]
        if type(content) is not list:
            raise FieldError(name, "must be a string or an array.")
        return read_each(content, name, lambda part: read(part, self.chat), self._is_lenient)

    def _texts(self, item: Json, name: str) -> list[str]:
        parts = [] if item.get(name) is None else self._parts(item, name)
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts) and not self._is_lenient:
            raise Unsupported(name, "Only the user and tools can send more than text.")
        return texts

    def _message(self, item: Json) -> None:
        role = item.get("role")
        if role == "user":
            self.chat.user(self._parts(item, "content") or [""])
        elif role == "assistant":
            self.chat.assistant("".join(self._texts(item, "content")))
        elif role in ("developer", "system"):
            for part in self._parts(item, "content"):
                if isinstance(part, str):
                    self.chat.system(part)
                else:
                    self.chat.user([part])
        else:
            raise FieldError("role", "must be user, assistant, system or developer.")

    def _reasoning(self, item: Json) -> None:
        """The visible text comes first, since that is what a plugin may have edited."""
        state = unpack_state(item.get("encrypted_content")) or {}
        packed = state.pop("text", "")
        text = "".join(self._texts(item, "content")) or "\n\n".join(self._texts(item, "summary"))
        text = text or (packed if type(packed) is str else "")
        if text or state:
            self.chat.assistant(reasoning=text, state=state)

    def _call(self, id: str, name: str, namespace: str | None, arguments: str) -> None:
        self.call_ids.add(id)
        self.chat.call(id, self._tools.names.shorten(name, namespace or None), arguments)

    def _named_call(self, item: Json, arguments: str) -> None:
        namespace = optional(item, "namespace", str)
        self._call(word(item, "call_id"), word(item, "name"), namespace, arguments)

    def _function_call(self, item: Json) -> None:
        self._named_call(item, _as_json_object(required(item, "arguments", str)))

    def _custom_call(self, item: Json) -> None:
        self._named_call(item, _dumps({"input": required(item, "input", str)}))

    def _builtin_call(self, item: Json) -> None:
        if item.get("execution") != "server":
            kind = item["type"].removesuffix("_call")
            arguments = call_arguments(kind, required(item, BUILTINS[kind].member, dict))
            self._call(_call_id(item), kind, None, _dumps(arguments))

    def _hosted_call(self, item: Json) -> None:
        asked, outcome = _HOSTED_CALLS[item["type"]]
        if result := item.get(outcome) or item.get("error"):
            id, given = word(item, "id"), item.get(asked)
            arguments = (
                _as_json_object(str(given)) if asked == "arguments" else _dumps({asked: given})
            )
            name = optional(item, "name", str) or item["type"].removesuffix("_call")
            self._call(id, name, optional(item, "server_label", str), arguments)
            self.chat.result(id, [result if type(result) is str else _dumps(result)])

    def _output(self, item: Json) -> None:
        parts = self._parts(item, "output", read_output_part)
        if item.get("call_id") is None and item.get("name"):  # A notice that answers no call.
            self.chat.user([f"Output of {word(item, 'name')}:", *parts])
        else:
            self.chat.result(_call_id(item), parts)

    def _shell_output(self, item: Json) -> None:
        runs = read_each(required(item, "output", list), "output", _describe_run)
        self.chat.result(word(item, "call_id"), [*runs])

    def _patch_output(self, item: Json) -> None:
        lines = (f"Status: {word(item, 'status')}", optional(item, "output", str))
        self.chat.result(word(item, "call_id"), ["\n".join(filter(None, lines))])

    def _additional_tools(self, item: Json) -> None:
        read_each(required(item, "tools", list), "tools", self._tools.add)

    def _search_output(self, item: Json) -> None:
        self._additional_tools(item)
        if item.get("execution") != "server":
            names = ", ".join(self._tools.names_in(item["tools"]))
            text = f"These tools can now be called: {names}" if names else "No tools were found."
            self.chat.result(_call_id(item), [text])

    def _compaction(self, item: Json) -> None:
        if (text := compacted_text(item)) is not None:
            self.chat.user([text])
        elif item.get("encrypted_content") or item["type"] == "compaction":
            advice = "Another server made this compaction item, and only that one can read it."
            raise Unsupported("encrypted_content", advice)

    def _compaction_trigger(self, item: Json) -> None:
        self.asks_for_compaction = True

    def _configuration(self, item: Json) -> None:
        for name in ("reasoning", "text"):
            if change := optional(item, name, dict):
                self.settings[name] = self.settings.get(name, {}) | change
        read_object(item, "tools", self._tools.update)

    def _time(self, item: Json) -> None:
        self.chat.user([f"The time is now {word(item, 'current_time')}."])

    _READERS: ClassVar[dict[str, Callable[["History", Json], None]]] = {
        "message": _message,
        "reasoning": _reasoning,
        "function_call": _function_call,
        "custom_tool_call": _custom_call,
        **dict.fromkeys([f"{kind}_call" for kind in BUILTINS], _builtin_call),
        **dict.fromkeys(_HOSTED_CALLS, _hosted_call),
        "function_call_output": _output,
        "custom_tool_call_output": _output,
        "local_shell_call_output": _output,
        "shell_call_output": _shell_output,
        "apply_patch_call_output": _patch_output,
        "tool_search_output": _search_output,
        "additional_tools": _additional_tools,
        **dict.fromkeys(("compaction", "compaction_summary", "context_compaction"), _compaction),
        "compaction_trigger": _compaction_trigger,
        "configuration_update": _configuration,
        "current_time_reminder": _time,
    }


def _call_id(item: Json) -> str:
    """The output of a local shell call names its call in `id`."""
    is_in_id = not item.get("call_id") and item["type"].startswith("local_shell")
    return word(item, "id" if is_in_id else "call_id")


def _as_json_object(arguments: str) -> str:
    """Servers parse earlier calls, so one that a model botched would fail every later turn."""
    start = arguments.lstrip()[:1]
    try:
        if start == "{" and _check_json(arguments):
            return arguments
    except (ValueError, RecursionError):
        pass
    return _dumps({"invalid_arguments": arguments}) if start else "{}"


def _describe_run(run: Json) -> str:
    outcome = required(run, "outcome", dict)
    is_late = outcome.get("type") == "timeout"
    ending = "Timed out." if is_late else f"Exit code: {outcome.get('exit_code')}"
    streams = [
        f"{name}:\n{text}" for name in ("stdout", "stderr") if (text := optional(run, name, str))
    ]
    return "\n".join([ending, *streams])


def _dumps(value: Any) -> str:
    return jsonio.dumps(value).decode()
