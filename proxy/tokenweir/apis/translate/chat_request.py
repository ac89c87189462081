"""Build the parts of a chat request in a form that every server and chat template takes."""

import base64
import hashlib
import re
import string
from collections.abc import Iterable
from typing import Any

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_blocks import restore_state
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

# A part of a message: text, or one of chat's other content parts.
Part = str | Json

_EXTENSIONS = frozenset(
    {
        "nvext",
        "ignore_eos",
        "min_tokens",
        "top_k",
        "min_p",
        "repetition_penalty",
        "response_fields",
        "requested_fields",
        "cache_salt",
        "chat_template_kwargs",
    }
)
_MAX_NAME = 64
_is_valid_name = re.compile(rf"[A-Za-z0-9_-]{{1,{_MAX_NAME}}}").fullmatch
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_DIALECTS_WITH_FILES = (None, "auto", "openai", "generic")
_DIALECTS_THAT_SAY_REASONING = ("vllm", "vllm-any", "ollama")

_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_IMAGE = 2000
_TOKENS_OF_TEMPLATE = 32
_TOKENS_TO_EXPLAIN_TOOLS = 200
_BYTE_CLASSES = bytes.maketrans(
    (string.ascii_lowercase + string.ascii_uppercase + string.digits + string.punctuation).encode()
    + bytes(range(128, 256)),
    b"a" * 26 + b"A" * 26 + b"0" * 10 + b"." * 32 + b"u" * 128,
)
# Hashes and base64 change between digits, small letters and capitals all the time, unlike words.
_TOKEN_BREAKS = (b"0a", b"0A", b"aA", b"AA")


def extension_fields(body: Json) -> Json:
    """The proxy's own request fields, which mean the same on every API."""
    return {k: v for k, v in body.items() if k in _EXTENSIONS or k.startswith("guided_")}


class ToolNames:
    """Names that every server takes, and the way back to the client's own.

    A name depends on that tool alone, so it stays the same when other tools come and go.
    """

    def __init__(self) -> None:
        self._originals: dict[str, tuple[str, str | None]] = {}

    def shorten(self, name: str, namespace: str | None = None) -> str:
        original = (name, namespace)
        short = flat = f"{namespace}__{name}" if namespace else name
        if not _is_valid_name(flat) or self._originals.setdefault(flat, original) != original:
            digest = hashlib.sha256(ascii(original).encode()).hexdigest()[:10]
            short = _NOT_IN_A_NAME.sub("_", flat)
            if len(short) > _MAX_NAME - 11:
                # The start names the tool's server, and the end says what the tool does.
                short = f"{short[:20]}_{short[-32:]}"
            short = f"{short}_{digest}"
            if self._originals.setdefault(short, original) != original:
                raise Reject(f"Two tools would both be called {short}.", param="tools")
        return short

    def restore(self, short: str) -> tuple[str, str | None]:
        """The client's name and namespace. A name that the model made up stays as it is."""
        return self._originals.get(short) or (short, None)


class ChatMessages:
    """Takes a conversation piece by piece, and gives chat messages.

    Only the first message is a system message. Each assistant turn is one message, followed by
    a result for each of its calls and then by at most one user message. Later pieces never
    change an earlier turn, so a server's prefix cache keeps working.
    """

    def __init__(self, server: ChatServer) -> None:
        self._server = server
        self._messages: list[Json] = []
        self._system: list[str] = []
        # The turn being built: the assistant's message, and what answers it.
        self._assistant: Json | None = None
        self._states: list[Json] = []
        self._calls: list[Json] = []
        self._results: dict[str, list[Json]] = {}
        self._user: list[Part] = []

    def system(self, text: str) -> None:
        """Once the conversation has begun, this becomes user text in the same place."""
        if text:
            has_begun = self._messages or self._user or self._assistant is not None
            (self._user if has_begun else self._system).append(text)

    def user(self, parts: Iterable[Part]) -> None:
        self._user += parts

    def assistant(self, text: str = "", reasoning: str = "", state: Json | None = None) -> None:
        """Adds to the assistant's turn. `state` is from `unpack_state`."""
        message = self._open_turn()
        if text:
            message["content"] += text
        if reasoning:
            message["reasoning_content"] = reasoning = (
                message.get("reasoning_content", "") + reasoning
            )
            if self._server.dialect in _DIALECTS_THAT_SAY_REASONING:
                message["reasoning"] = reasoning
        if state:
            self._states.append(state)

    def call(self, id: str, name: str, arguments: str) -> None:
        """Adds a call to the assistant's turn. `name` is from `ToolNames.shorten`."""
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message = self._open_turn()
        message["tool_calls"] = self._calls
        self._calls.append(call)
        self._results[id] = []

    def result(self, call_id: str, parts: list[Part]) -> None:
        """A tool message holds only text, so images and files go to the next user message."""
        results = self._results.get(call_id)
        if results is None:  # Servers refuse a result that does not follow its call.
            self._user += [f"Result of tool call {call_id}:", *parts]
            return
        if len(parts) == 1 and isinstance(parts[0], str):
            text = parts[0]
        else:
            texts = [part for part in parts if isinstance(part, str)]
            if media := [part for part in parts if not isinstance(part, str)]:
                texts.append("[The attachments are in the next user message.]")
                self._user += [f"Attachments of tool call {call_id}:", *media]
            text = "\n\n".join(texts)
        results.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def image(self, url: str, detail: str | None = None) -> Part:
        image = {"url": url, "detail": detail} if detail else {"url": url}
        return {"type": "image_url", "image_url": image}

    def document(self, media_type: str, data: str, filename: str | None = None) -> Part | None:
        """The part for a file in base64, or None if this server cannot read it."""
        if media_type.startswith("text/") or media_type == "application/json":
            try:
                return base64.b64decode(data).decode()
            except ValueError:
                return None
        url = f"data:{media_type};base64,{data}"
        if media_type.startswith("image/"):
            return self.image(url)
        if self._server.dialect in _DIALECTS_WITH_FILES:
            file = {"filename": filename or "document.pdf", "file_data": url}
            return {"type": "file", "file": file}
        return None

    def finish(self) -> list[Json]:
        self._close_turn()
        if self._system:
            return [{"role": "system", "content": "\n\n".join(self._system)}, *self._messages]
        return self._messages

    def _open_turn(self) -> Json:
        if self._assistant is None or self._user or any(self._results.values()):
            self._close_turn()
            self._assistant = {"role": "assistant", "content": ""}
            self._messages.append(self._assistant)
        return self._assistant

    def _close_turn(self) -> None:
        while self._assistant and self._states:
            restore_state(self._assistant, self._states.pop(0))
        if self._calls:
            self._add_results()
            self._calls, self._results = [], {}
        if self._user:
            self._messages.append({"role": "user", "content": _content(self._user)})
            self._user = []

    def _add_results(self) -> None:
        """In the order of the calls, since many templates show no ids."""
        latest = {}
        for call in self._calls:
            id = call["id"]
            if results := self._results[id]:
                message = latest[id] = results.pop(0)
            else:
                message = {"role": "tool", "tool_call_id": id, "content": "[No result was given.]"}
            self._messages.append(message)
        for id, further_results in self._results.items():
            for result in further_results:
                latest[id]["content"] += "\n\n" + result["content"]


def unreadable_document(name: str) -> str:
    """What stands for a tool's file that the server cannot read."""
    return f"[A document ({name}) was left out here, because this model cannot read it.]"


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n\n".join(filter(None, texts))
    return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts if p]


def estimate_tokens(chat_request: Json) -> int:
    """The size of the prompt, for a server that cannot count it. It is meant to be too high."""
    count = _TOKENS_OF_TEMPLATE
    if tools := chat_request.get("tools"):
        count += _TOKENS_TO_EXPLAIN_TOOLS + _tokens_in(tools)
    if response_format := chat_request.get("response_format"):
        count += _tokens_in(response_format)
    for message in chat_request.get("messages") or ():
        content = message.get("content")
        count += _TOKENS_PER_MESSAGE + _tokens_in(message.get("tool_calls"))
        count += _tokens_in(message.get("reasoning_content") or message.get("reasoning"))
        if isinstance(content, list):
            count += sum(map(_tokens_in_part, content))
        else:
            count += _tokens_in(content)
    return count


def _tokens_in_part(part: Json) -> int:
    if part.get("type") == "text":
        return _tokens_in(part.get("text"))
    if part.get("type") == "file":  # A page is about 50 kB, and costs its text and its picture.
        return _TOKENS_PER_IMAGE + len(jsonio.dumps(part)) // 16
    return _TOKENS_PER_IMAGE


def _tokens_in(value: Any) -> int:
    """Many tokenizers give each digit and sign a token, and split other scripts finely."""
    if not value:
        return 0
    data = value.encode(errors="replace") if isinstance(value, str) else jsonio.dumps(value)
    classes = data.translate(_BYTE_CLASSES)
    singles = classes.count(b"0") + classes.count(b".")
    weight = len(data) - singles + classes.count(b"u") * 3 // 2
    return singles + sum(map(classes.count, _TOKEN_BREAKS)) + weight // _BYTES_PER_TOKEN + 1
