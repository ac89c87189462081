"""The content parts of a message or of a tool's output."""

import re

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_request import ChatMessages, Part, unreadable_document
from tokenweir.apis.translate.responses.fields import (
    FieldError,
    Unsupported,
    optional,
    required,
    word,
)

_TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_is_media = re.compile("image|audio|video|file|document|screenshot|encrypted").search
_match_data_url = re.compile(r"data:([^;,]{0,200})[^,]{0,200};base64,").match
_is_textual = re.compile(r"application/(x-)?(.+\+)?(xml|json|yaml|toml|sh|javascript)").fullmatch
_IMAGES = {".jpg": "image/jpeg"} | {f".{n}": f"image/{n}" for n in ("jpeg", "png", "gif", "webp")}
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}
_SEND_DATA = "Send the data itself, in base64."


def read_part(part: Json, chat: ChatMessages) -> Part:
    """Bookkeeping gives an empty text."""
    kind = word(part, "type")
    if kind in _TEXTS:
        return required(part, "text", str)
    if kind == "refusal":
        return required(part, "refusal", str)
    if kind == "input_image":
        if part.get("file_id") and not part.get("image_url"):
            raise Unsupported("file_id", _SEND_DATA)
        detail = optional(part, "detail", str)
        detail = "high" if detail == "original" else detail
        return chat.image(word(part, "image_url"), None if detail == "auto" else detail)
    if kind == "input_file":
        return _read_file(part, chat)
    if kind == "input_audio":
        return _read_audio(part)
    if _is_media(kind):
        raise Unsupported("type", f"It is {kind[:100]!r}.")
    return optional(part, "text", str) or ""


def read_output_part(part: Json, chat: ChatMessages) -> Part:
    """A tool's output stays in the history, so refusing it would fail every later turn too."""
    try:
        return read_part(part, chat)
    except Unsupported:
        return unreadable_document(str(part.get("filename") or part["type"])[:200])


def _read_file(part: Json, chat: ChatMessages) -> Part:
    url, filename = optional(part, "file_url", str), optional(part, "filename", str)
    if not part.get("file_data") and not (url and url.startswith("data:")):
        for name in ("file_id", "file_url"):
            if part.get(name):
                raise Unsupported(name, _SEND_DATA)
    data = optional(part, "file_data", str) or url or word(part, "file_data")
    media_type = ""
    if head := _match_data_url(data):
        media_type, data = head[1], data[head.end() :]
    if media_type in ("", "application/octet-stream"):
        extension = "." + (filename or "").rpartition(".")[2].lower()
        is_pdf = data.startswith("JVBER")  # "%PDF" in base64.
        media_type = "application/pdf" if is_pdf else _IMAGES.get(extension, "text/plain")
    elif _is_textual(media_type):
        media_type = "text/plain"
    if (document := chat.document(media_type, data, filename)) is None:
        raise Unsupported("file_data", f"It cannot read this {media_type} file; send its text.")
    return document


def _read_audio(part: Json) -> Part:
    if (audio := optional(part, "input_audio", dict)) is not None:
        return {"type": "input_audio", "input_audio": audio}
    if part.get("file_id"):
        raise Unsupported("file_id", _SEND_DATA)
    url = word(part, "audio_url")
    if not url.startswith("data:"):
        raise Unsupported("audio_url", _SEND_DATA)
    if (head := _match_data_url(url)) is None:
        raise FieldError("audio_url", "must hold base64.")
    subtype = head[1].rpartition("/")[2]
    format = optional(part, "format", str) or _AUDIO_FORMATS.get(subtype, subtype)
    return {"type": "input_audio", "input_audio": {"data": url[head.end() :], "format": format}}
