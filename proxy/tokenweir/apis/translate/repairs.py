"""Mend a translated request that a server refused for something its client never chose to send."""

import re
from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_errors import read_error

_LIMITS = ("max_tokens", "max_completion_tokens")
# Fields that only tune the answer, and that some servers or models refuse.
_OPTIONAL = (
    *("reasoning_effort", "chat_template_kwargs", "thinking_budget_tokens", "verbosity"),
    *("prompt_cache_key", "stream_options"),
)
_NO_IMAGES = re.compile(
    r"image(s|_url|.inputs?|.content)?\W{1,2}(is |are )?not supported|not a multimodal"
    r"|not support.{0,30}(image(?!s? ?(format|type|size|/))|vision|multimodal)"
    r"|unknown variant `image_url`|missing data required for image",
    re.IGNORECASE,
)
_IMAGE_NOTE = {"type": "text", "text": "[An image was here, but this model cannot see images.]"}


def repaired(request: Json, status: int, error: Any) -> Json | None:
    """A copy that is worth sending to the same server, or None if the error stands."""
    found = read_error(status, error)
    if found.overflow:
        # Agents allow for far more output than they expect. Without a limit, the context is one.
        limits = [name for name in _LIMITS if name in request]
        return _without(request, *limits) if limits and found.overflow.is_limit_at_fault else None
    if _NO_IMAGES.search(found.message):
        # An image stays in the history, so the same refusal would come at every turn.
        given = request.get("messages") or []
        messages = [_without_images(each) for each in given]
        return request | {"messages": messages} if messages != given else None
    named = f"{found.param} {found.message}" if status < 500 else ""
    if "max_tokens" in request and "max_completion_tokens" in named and "nsupported" in named:
        return _without(request, "max_tokens") | {"max_completion_tokens": request["max_tokens"]}
    refused = [name for name in _OPTIONAL if name in request and name in named]
    return _without(request, *refused) if refused else None


def _without(request: Json, *names: str) -> Json:
    return {name: value for name, value in request.items() if name not in names}


def _without_images(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    is_image = [isinstance(part, dict) and part.get("type") == "image_url" for part in parts]
    kept = [_IMAGE_NOTE if image else part for part, image in zip(parts, is_image, strict=True)]
    return message | {"content": kept}
