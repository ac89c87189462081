"""Take the images out of a request's messages, and leave marks for the template to carry along."""

import re
import secrets
from typing import Any, NamedTuple

from tokenweir.util.errors import Reject

_KINDS = ("image_url", "input_image", "image")


class Given(NamedTuple):
    url: str
    #: Where it is in the request.
    param: str


class Marked:
    """A request's messages, with a mark in the text where each image was."""

    def __init__(self, messages: Any) -> None:
        self.images: list[Given] = []
        self._mark = ""
        self.messages = messages
        if isinstance(messages, list):
            self.messages = [self._message(each, at) for at, each in enumerate(messages)]

    def _message(self, message: Any, number: int) -> Any:
        content = message.get("content") if isinstance(message, dict) else None
        if not isinstance(content, list) or not any(map(_is_image, content)):
            return message
        # Random, so that no client can type it.
        self._mark = self._mark or secrets.token_hex(16)
        # Text parts get a line break between them, but none goes beside an image.
        runs: list[Any] = []
        follows_image = False
        for at, part in enumerate(content):
            if is_image := _is_image(part):
                param = f"messages[{number}].content[{at}]"
                self.images.append(Given(_url_of(part, param), param))
                part = f"{self._mark}{len(self.images) - 1}x"
            elif isinstance(part, dict) and part.get("type") in ("text", "input_text"):
                part = part["text"] if isinstance(part.get("text"), str) else part
            is_joined = (is_image or follows_image) and isinstance(part, str)
            if is_joined and runs and isinstance(runs[-1], list):
                runs[-1].append(part)
            else:
                runs.append([part] if isinstance(part, str) else part)
            follows_image = is_image
        parts = [{"type": "text", "text": "".join(r)} if isinstance(r, list) else r for r in runs]
        return {**message, "content": parts}

    def split(self, prompt: str) -> tuple[list[str], list[int]]:
        """The texts around the images in the rendered prompt, and which image each one is."""
        pieces = re.split(rf"{self._mark}(\d+)x", prompt)
        numbers = list(map(int, pieces[1::2]))
        for dropped in sorted(set(range(len(self.images))) - set(numbers)):
            param = self.images[dropped].param
            raise Reject(f"The model's chat template leaves out the image {param}", param=param)
        return pieces[::2], numbers


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def _url_of(part: dict[str, Any], param: str) -> str:
    """From chat's shape, or from the one in which Responses or Messages keeps an image."""
    url = part.get("image_url") or part.get("source")
    if isinstance(url, dict):
        data = url.get("data")
        url = f"data:;base64,{data}" if isinstance(data, str) else url.get("url")
    if not isinstance(url, str):
        raise Reject(f"{param} needs an image_url with a url, which is a data URL", param=param)
    return url
