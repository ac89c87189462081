"""What one reply may hold. The grammar enforces this, and the reader relies on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenweir.engine.chat.formats import CallFormat, ProseFormat, marker
from tokenweir.engine.chat.tools import Tool


@dataclass(frozen=True)
class Plan:
    prose: ProseFormat
    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_thinking: bool = False  # The prompt has opened the thought.
    is_verbatim: bool = False  # The answer is constrained, so no character may be taken from it.

    @property
    def layouts(self) -> list[str]:
        return self.prose.layouts + (self.calls.layouts if self.calls else [])

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers that begin a call in the midst of the answer."""
        if self.calls is None or self.calls.stands_alone or self.is_verbatim:
            return ()
        return tuple(dict.fromkeys(map(marker, self.calls.openings)))
