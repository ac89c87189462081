"""A request's images stand in its messages as marks, which the template carries into the prompt."""

import re
import secrets
from typing import Any, NamedTuple

from tokenweir.util.errors import Reject

_KINDS = ("image_url", "input_image", "image")


class Given(NamedTuple):
    url: str
    param: str
    #: Among the request's images, from 0.
    number: int

    def refusal(self, problem: str, code: str = "invalid_image") -> Reject:
        message = f"Image {self.number + 1}, in {self.param}, {problem}."
        return Reject(message, param=self.param, code=code)


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


class Marks:
    def __init__(self) -> None:
        self.images: list[Given] = []
        self._stem = ""

    def add(self, part: dict[str, Any], param: str) -> str:
        """The mark for an image part."""
        url = part.get("image_url") or part.get("source")
        url = url.get("url") if isinstance(url, dict) else url
        if not isinstance(url, str):
            raise Given("", param, len(self.images)).refusal("has no URL", "invalid_image_url")
        self.images.append(Given(url, param, len(self.images)))
        # Random, so that no client can type it.
        self._stem = self._stem or secrets.token_hex(16)
        return f"{self._stem}{len(self.images) - 1}x"

    def split(self, prompt: str) -> tuple[list[str], list[int]]:
        """The texts around the marks, and the number of each mark's image."""
        if not self.images:
            return [prompt], []
        pieces = re.split(rf"{self._stem}(\d+)x", prompt)
        numbers = list(map(int, pieces[1::2]))
        if dropped := set(range(len(self.images))) - set(numbers):
            raise self.images[min(dropped)].refusal("is left out by the model's chat template")
        return pieces[::2], numbers
