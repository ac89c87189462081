import re
from dataclasses import dataclass

from tokenweir import Exchange, Rewrite, TextPlugin, counter, hookimpl


@dataclass
class Redact(TextPlugin):
    """Replace what matches `patterns` in prompts and replies, reasoning and tool calls included."""

    patterns: list[re.Pattern[str]]
    replacement: str = "[REDACTED]"
    prompts: bool = True
    replies: bool = True

    def __post_init__(self) -> None:
        if not self.patterns:
            raise ValueError("patterns: needs at least one regular expression")
        for pattern in map(re.compile, self.patterns):
            if pattern.search(""):
                raise ValueError(f"patterns: {pattern.pattern} matches everywhere, even in no text")
        self._in_prompts = self._counted_rewrite("prompt")
        self._in_replies = self._counted_rewrite("reply")

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        if self.prompts:
            self._in_prompts.request(exchange)

    def rewrite(self, exchange: Exchange) -> Rewrite | None:
        return self._in_replies if self.replies else None

    def _counted_rewrite(self, where: str) -> Rewrite:
        redactions = counter("redactions_total", "Matches that were replaced.", ["where"])

        def replace(match: re.Match[str]) -> str:
            redactions.labels(where).inc()
            return self.replacement

        return Rewrite(self.patterns, replace, kinds=("text", "reasoning", "arguments"))
