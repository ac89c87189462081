"""What a user or a tool shows the model, as parts of a chat message."""

from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_request import ChatMessages, Part, unreadable_document
from tokenweir.apis.translate.messages.reading import (
    Mistake,
    each,
    one_of,
    optional,
    required,
    unsupported,
)
from tokenweir.apis.translate.messages.tools import Tools
from tokenweir.util import jsonio

# A block of an unknown type that has none of these members is taken for bookkeeping.
_CONTENT_MEMBERS = ("source", "data", "content", "text", "url", "file_id")


def refuse_unless_bookkeeping(block: Json, kind: str) -> None:
    if _has_content(block, kind) or kind in ("tool_use", "tool_result"):
        raise unsupported("type", f"a block of type {kind:.80} in this place")


def _has_content(block: Json, kind: str) -> bool:
    return any(map(block.get, (kind, *_CONTENT_MEMBERS)))


class Content:
    """A client cannot take back what a tool returned, so a refusal of that would repeat at every
    turn. There, what the server cannot read becomes a note to the model instead.
    """

    def __init__(self, chat: ChatMessages, tools: Tools, is_lenient: bool) -> None:
        self._chat = chat
        self._tools = tools
        self._is_lenient = is_lenient

    def of_user(self, block: Json, kind: str) -> list[Part]:
        if kind in ("document", "search_result") and not self._is_lenient:
            citations = optional(block, "citations", dict)
            if citations and citations.get("enabled"):
                raise unsupported("citations", "citations")
        parts = self._parts(block, kind)
        if parts is None:
            refuse_unless_bookkeeping(block, kind)
        return parts or []

    def of_result(self, content: Any) -> list[Part]:
        if content is None or isinstance(content, str):
            return [content or ""]
        parts: list[Part] = []
        each(content, "content", lambda b: parts.extend(self._of_tool(b)), self._is_lenient)
        return parts

    def of_server_result(self, content: Any) -> list[Part]:
        """From a tool that Anthropic ran, earlier in the conversation."""
        if isinstance(content, dict) and isinstance(page := content.get("content"), dict):
            return self._of_tool(page)
        results = content if isinstance(content, list) else [content]
        return [_as_text(result) for result in results]

    def _of_tool(self, block: Json) -> list[Part]:
        kind = required(block, "type", str)
        try:
            parts = self._parts(block, kind)
        except Mistake as mistake:
            if mistake.code is None:
                raise
            return [unreadable_document(optional(block, "title", str) or kind)]
        if parts is not None:
            return parts
        if kind == "tool_reference":
            name = self._tools.names.shorten(required(block, "tool_name", str))
            return [f"The tool {name} is available."]
        if block.get("source") or block.get("data"):
            return [unreadable_document(kind)]
        return [_as_text(block)] if kind == "browser_state" or _has_content(block, kind) else []

    def _parts(self, block: Json, kind: str) -> list[Part] | None:
        if kind == "text":
            return [required(block, "text", str)]
        if kind == "image":
            return [self._image(required(block, "source", dict))]
        if kind == "document":
            return _enclosed("document", block, ("title", "context"), self._document(block))
        if kind == "search_result":
            parts = self._inner(block.get("content"), "content")
            return _enclosed("search_result", block, ("title", "source"), parts)
        return None

    def _image(self, source: Json) -> Part:
        kind = one_of(source, "type", ("base64", "url", "file"), "source")
        if kind == "file":
            raise unsupported("source", "an image given by its file_id")
        if kind == "url":
            return self._chat.image(required(source, "url", str, "source"))
        media_type = required(source, "media_type", str, "source")
        data = required(source, "data", str, "source")
        return self._chat.image(f"data:{media_type};base64,{data}")

    def _document(self, block: Json) -> list[Part]:
        source = required(block, "source", dict)
        kind = one_of(source, "type", ("text", "content", "base64", "url", "file"), "source")
        if kind == "text":
            return [required(source, "data", str, "source")]
        if kind == "content":
            return self._inner(source.get("content"), "source.content")
        if kind != "base64":
            raise unsupported("source", f"a document given by its {kind}")
        media_type = required(source, "media_type", str, "source")
        part = self._chat.document(media_type, required(source, "data", str, "source"))
        if part is None:
            raise unsupported("source", f"this document ({media_type:.80}); send its text")
        return [part]

    def _inner(self, content: Any, path: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []

        def read(block: Json) -> None:
            parts.extend(self._parts(block, one_of(block, "type", ("text", "image"))) or ())

        each(content, path, read, self._is_lenient)
        return parts


def _enclosed(tag: str, block: Json, labels: tuple[str, ...], parts: list[Part]) -> list[Part]:
    """Tags show the model where a source ends and the user's own words begin."""
    lines = [f"{name}: {value}" for name in labels if (value := optional(block, name, str))]
    return ["\n".join([f"<{tag}>", *lines]), *parts, f"</{tag}>"]


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        value = {
            k: v for k, v in value.items() if not k.startswith(("encrypted_", "cache_control"))
        }
    return jsonio.dumps(value).decode()
