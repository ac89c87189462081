"""How an `on_stream` hook says that it has no use for plain tokens."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

from tokenweir.net.event import Event


class TokenBypass:
    """While that of every hook is open, plain tokens go to the client without meeting any."""

    _stage: AsyncIterator[Event]

    def __init__(
        self, events: AsyncIterator[Event], comment: Callable[[], str | None] | None = None
    ) -> None:
        """`comment` is called after each token that goes by, and may give a comment to send."""
        self._events = events
        self._comment = comment
        self.is_open = False

    def around(self, stage: AsyncIterator[Event]) -> Self:
        """What the hook returns. Wrapped in another plugin's generator, it is just `stage`."""
        self._stage = stage
        return self

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._stage

    def __anext__(self) -> Awaitable[Event]:
        return anext(self._stage)
