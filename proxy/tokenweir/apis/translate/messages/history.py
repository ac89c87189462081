"""A request's `system` and `messages`, as chat messages."""

from collections.abc import Callable
from typing import Any

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_blocks import pack_state, unpack_state
from tokenweir.apis.translate.chat_request import ChatMessages, Part
from tokenweir.apis.translate.messages.cleanup import strip_billing_line
from tokenweir.apis.translate.messages.content import Content, refuse_unless_bookkeeping
from tokenweir.apis.translate.messages.reading import (
    Mistake,
    each,
    one_of,
    optional,
    required,
    unsupported,
)
from tokenweir.apis.translate.messages.settings import read_effort
from tokenweir.apis.translate.messages.tools import Tools
from tokenweir.util import jsonio

#: The member of a signature's state that holds reasoning which the client asked not to be shown.
HIDDEN_REASONING = "reasoning"
_NO_STATE = pack_state({})  # Nearly every signature, so it is not worth decoding.
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class History:
    def __init__(self, body: Json, server: ChatServer, tools: Tools, is_lenient: bool) -> None:
        self.call_ids: set[str] = set()
        #: From the latest system message that sets one.
        self.effort: str | None = None
        self._body = body
        self._server = server
        self._tools = tools
        self._is_lenient = is_lenient
        self._chat = ChatMessages(server)
        self._content = Content(self._chat, tools, is_lenient)
        self._system_prompt: list[str] = []
        self._awaits_user = True
        self._awaits_result = False
        self._later_users = 0

    def read_system(self) -> None:
        if (system := self._body.get("system")) is not None:
            self._blocks(system, "system", self._system_block)
            self._system_prompt = [message["content"] for message in self._chat.finish()]

    def read_messages(self) -> None:
        messages = required(self._body, "messages", list)
        self._later_users = [m.get("role") for m in messages if isinstance(m, dict)].count("user")
        each(messages, "messages", self._message, self._is_lenient)
        if self._awaits_user and self._awaits_result:
            raise Mistake("messages", "the last `tool_use` must be followed by its `tool_result`.")

    def finish(self) -> list[Json]:
        return self._chat.finish()

    def _blocks(self, content: Any, path: str, read: Callable[[Json], None]) -> None:
        if isinstance(content, str):
            read({"type": "text", "text": content})
        elif isinstance(content, list):
            each(content, path, read, self._is_lenient)
        else:
            raise Mistake(path, "must be a string or an array of blocks.")

    def _message(self, message: Json) -> None:
        role, content = message.get("role"), message.get("content")
        if role == "user":
            self._later_users -= 1
            self._blocks(content, "content", self._user_block)
            if self._awaits_user:  # Even a message that says nothing ends the assistant's turn.
                self._chat.user([""])
                self._awaits_user = False
        elif role == "assistant":
            if not content:
                self._chat.assistant()
            self._awaits_user, self._awaits_result = True, False
            self._blocks(content, "content", self._assistant_block)
        else:
            one_of(message, "role", ("user", "assistant", "system"))
            self.effort = read_effort(message) or self.effort
            is_shown = message.get("clear_at") != "next_user_message" or not self._later_users
            if content is not None:
                self._blocks(content, "content", lambda b: self._system_block(b, is_shown))

    def _system_block(self, block: Json, is_shown: bool = True) -> None:
        kind = required(block, "type", str)
        if kind != "text":
            self._other_block(block, kind)
        elif is_shown:
            self._chat.system(strip_billing_line(required(block, "text", str)))

    def _user_block(self, block: Json) -> None:
        kind = block.get("type")
        if kind == "tool_result":
            self._result(block)
        elif kind == "text":
            if not (text := required(block, "text", str)):
                return
            self._chat.user((text,))
        elif kind in _TOOL_CHANGES or kind == "compaction":
            self._other_block(block, kind)
            return
        elif parts := self._content.of_user(block, required(block, "type", str)):
            self._chat.user(parts)
        else:
            return
        self._awaits_user = False

    def _assistant_block(self, block: Json) -> None:
        kind = block.get("type")
        if kind == "text":
            self._chat.assistant(required(block, "text", str))
        elif kind in _CALLS:
            self._call(block)
        elif kind == "thinking":
            text = required(block, "thinking", str)
            signature = block.get("signature")
            if state := None if signature == _NO_STATE else unpack_state(signature):
                hidden = state.get(HIDDEN_REASONING)
                text = hidden if isinstance(hidden, str) else text
            self._chat.assistant("", text, state)
        elif kind == "redacted_thinking":  # Only Anthropic can read it.
            self._chat.assistant()
        elif kind == "mcp_tool_result":
            self._result(block)
        elif (kind := required(block, "type", str)).endswith("_tool_result"):
            parts = self._content.of_server_result(block.get("content"))
            self._answer(block, parts)
        else:
            self._other_block(block, kind)

    def _call(self, block: Json) -> None:
        id, name = required(block, "id", str), required(block, "name", str)
        arguments = jsonio.dumps(required(block, "input", dict)).decode()
        self.call_ids.add(id)
        self._awaits_result = True
        self._chat.call(id, self._tools.names.shorten(name), arguments)

    def _result(self, block: Json) -> None:
        parts = self._content.of_result(block.get("content"))
        if optional(block, "is_error", bool) or block.get("status") == "failed":
            # Chat has no flag for this, so the text must say it.
            first = parts[0] if parts else None
            if not isinstance(first, str):
                parts.insert(0, "Error")
            elif first[:5].lower() != "error":
                parts[0] = f"Error: {first}" if first else "Error"
        self._answer(block, parts)

    def _answer(self, block: Json, parts: list[Part]) -> None:
        self._chat.result(required(block, "tool_use_id", str), parts)
        self._awaits_result = False

    def _other_block(self, block: Json, kind: str) -> None:
        if kind in _TOOL_CHANGES:
            self._change_tools(block)
        elif kind == "compaction":
            self._compact(block)
        else:
            refuse_unless_bookkeeping(block, kind)

    def _change_tools(self, block: Json) -> None:
        self._chat.system(self._tools.change(block))

    def _compact(self, block: Json) -> None:
        """The summary takes the place of everything before it."""
        if summary := optional(block, "content", str):
            self._chat = ChatMessages(self._server)
            for text in self._system_prompt:
                self._chat.system(text)
            self._chat.user([f"A summary of the conversation so far:\n\n{summary}"])
            changes = block.get("tool_changes") or []
            each(changes, "tool_changes", self._change_tools, self._is_lenient)
        elif block.get("encrypted_content"):
            raise unsupported("encrypted_content", "a summary that only Anthropic can read")
