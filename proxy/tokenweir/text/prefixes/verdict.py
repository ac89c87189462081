"""Whether a turn missed the prefix cache, why, and what that cost."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from tokenweir.core.exchange import Exchange
from tokenweir.text.prefixes.prompt import Parting

# Servers cache whole blocks, and templates rewrite a turn's end, so a small loss is normal.
_NORMAL_TOKENS, _NORMAL_SHARE = 64, 0.25


class Served(NamedTuple):
    """Where a turn ran, and the server's counts of its prompt."""

    replica: str
    input_tokens: int | None
    cached_tokens: int | None

    @classmethod
    def of(cls, exchange: Exchange) -> Self | None:
        """For a finished exchange. None if no backend read the prompt."""
        backend, stats = exchange.backend, exchange.stats
        is_read = exchange.outcome == "ok" or (stats.has_output and exchange.outcome != "answered")
        if backend is None or not is_read:
            return None
        return cls(backend.url or backend.name, stats.input_tokens, stats.cached_tokens)


@dataclass(frozen=True, slots=True)
class CacheMiss:
    """`str()` of it is a sentence that holds no text of the prompt."""

    #: The prompt changed, the turn went to another replica, or the server no longer had the prefix.
    cause: Literal["changed", "moved", "evicted"]
    parting: Parting | None
    #: The last turn's tokens that were computed again. None if the server counts no tokens.
    tokens: int | None
    #: Whether `tokens` was worked out from characters, since the server reports no cached tokens.
    is_estimated: bool

    @classmethod
    def of(cls, parting: Parting | None, last: Served, now: Served) -> Self | None:
        """None if the turn extended the last one and nothing shows that the cache missed."""
        has_moved, cached = now.replica != last.replica, now.cached_tokens
        if cached is None and last.cached_tokens and now.input_tokens and not has_moved:
            cached = 0  # vLLM leaves the count out when it is zero.
        known = [count for count in (last.input_tokens, now.input_tokens) if count]
        tokens = reusable = min(known, default=None)
        if reusable and cached is not None:
            tokens = max(0, reusable - cached)
        elif reusable and parting and not has_moved:
            kept = round((last.input_tokens or reusable) * (1 - parting.share))
            tokens = max(0, reusable - kept)
        if parting and cached is not None and tokens is not None:
            # The counts show that the server ignores this change, or had both prompts cached.
            expected = parting.share * (last.input_tokens or 0)
            if expected > 4 * _NORMAL_TOKENS and tokens < expected / 10:
                return None
        if parting:
            return cls("changed", parting, tokens, cached is None)
        if cached is None or not last.input_tokens:
            return cls("moved", None, tokens, True) if has_moved else None
        if (tokens or 0) <= max(_NORMAL_TOKENS, last.input_tokens * _NORMAL_SHARE):
            return None
        return cls("moved" if has_moved else "evicted", None, tokens, False)

    def __str__(self) -> str:
        why = {
            "changed": f"the prompt changed at {self.parting}",
            "moved": "the prompt only grew, but it went to another replica",
            "evicted": "the prompt only grew, but the server no longer had it in its cache",
        }[self.cause]
        if self.tokens is None:
            return why
        about = "about " if self.is_estimated else ""
        return f"{why}; {about}{self.tokens:,} tokens were computed again"
