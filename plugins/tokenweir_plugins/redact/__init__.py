import itertools
import re
from dataclasses import dataclass
from typing import Any

from tokenweir import Exchange, Reject, Reply, Rewrite, TextPlugin, counter, hookimpl
from tokenweir_plugins._extension_fields import object_at
from tokenweir_plugins.redact.accents import in_either_form

# Where servers take a prompt as token ids.
_PROMPT_FIELDS = ["prompt", "input", "content", "input_prefix", "input_suffix"]
_PROMPT_FIELDS += ["input_ids", "prompt_token_ids", "token_data"]


@dataclass
class Redact(TextPlugin):
    """Replace what matches `patterns` in prompts and replies, reasoning and tool calls included."""

    patterns: list[re.Pattern[str]]
    replacement: str = "[REDACTED]"
    prompts: bool = True
    replies: bool = True
    allow_token_ids: bool = False

    def __post_init__(self) -> None:
        if not self.patterns:
            raise ValueError("patterns: needs at least one regular expression")
        for pattern in map(re.compile, self.patterns):
            if pattern.search(""):
                raise ValueError(f"patterns: {pattern.pattern} matches everywhere, even in no text")
        self._in_prompts = self._counted_rewrite("prompt")
        self._in_replies = self._counted_rewrite("reply")

    @hookimpl
    async def on_request(self, exchange: Exchange) -> None:
        if self.prompts:
            if not self.allow_token_ids:
                _refuse_token_ids(exchange.body)
                _refuse_token_ids(object_at(exchange.body, "nvext"))
            await self._in_prompts.request_async(exchange)

    @hookimpl
    async def on_response(self, exchange: Exchange, reply: Reply) -> None:  # type: ignore[override]
        """In slices, so that a huge reply holds up no other request."""
        if self.replies:
            await self._in_replies.reply_async(exchange, reply)

    def rewrite(self, exchange: Exchange) -> Rewrite | None:
        return self._in_replies if self.replies else None

    def _counted_rewrite(self, where: str) -> Rewrite:
        redactions = counter("redactions_total", "Matches that were replaced.", ["where"])

        def replace(match: re.Match[str]) -> str:
            redactions.labels(where).inc()
            return self.replacement

        patterns = [in_either_form(re.compile(each)) for each in self.patterns]
        return Rewrite(patterns, replace, kinds=("text", "reasoning", "arguments", "error", "echo"))


def _refuse_token_ids(fields: dict[str, Any]) -> None:
    for name in _PROMPT_FIELDS:
        if _holds_numbers(fields.get(name)):
            message = (
                f"{name} holds token ids, which cannot be redacted. Send text, or set "
                "`allow_token_ids` on the redact plugin."
            )
            raise Reject(message, param=name, code="unsupported_value")


def _holds_numbers(prompt: Any) -> bool:
    """In a list, or in a list of lists."""
    if not isinstance(prompt, list):
        return False
    inner = itertools.chain.from_iterable(each for each in prompt if isinstance(each, list))
    return not {int, float}.isdisjoint(map(type, itertools.chain(prompt, inner)))
