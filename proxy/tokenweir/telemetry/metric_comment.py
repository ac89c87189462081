"""The `llm_metrics` comment, for whoever writes or reads one."""

from typing import Self

import msgspec

_NAME = "llm_metrics "
_encode = msgspec.json.Encoder().encode


class TokenMetrics(msgspec.Struct, omit_defaults=True, frozen=True):
    """The figures of one comment. The times are in the last comment of a stream only."""

    input_tokens: int | None
    output_tokens: int
    chunk_tokens: int
    estimated: bool = False
    ttft_ms: float | None = None
    itl_ms: float | None = None
    duration_ms: float | None = None

    def to_comment(self) -> str:
        return _NAME + _encode(self).decode()

    @classmethod
    def from_comment(cls, comment: str | bytes) -> Self | None:
        """Read a comment, with or without its leading colon. Any other line gives None."""
        text = comment.decode(errors="replace") if isinstance(comment, bytes) else comment
        text = text.lstrip(": ")
        if not text.startswith(_NAME):
            return None
        try:
            return msgspec.json.decode(text.removeprefix(_NAME), type=cls)
        except msgspec.DecodeError:
            return None
