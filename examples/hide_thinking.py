import re
from dataclasses import dataclass

from tokenweir import Exchange, Rewrite, TextPlugin


@dataclass
class HideThinking(TextPlugin):
    """Remove the <think> blocks that a server leaves in a reasoning model's answer."""

    tag: str = "think"

    def rewrite(self, exchange: Exchange) -> Rewrite | None:
        if exchange.headers.get("X-Show-Thinking") == "yes":
            return None
        tag = re.escape(self.tag)
        # With \Z, a block that max_tokens cut short goes too.
        return Rewrite(rf"(?s)<{tag}>.*?(</{tag}>\s*|\Z)", "")
