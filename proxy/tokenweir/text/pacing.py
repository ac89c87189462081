"""Work through long text in slices, and let the event loop serve other requests between them."""

import asyncio
from typing import Protocol

#: Characters in a slice. They take a few milliseconds at worst, as JSON of many tiny strings.
SLICE = 8192
# Slices cost several times the work of one search, so a text up to this long is searched whole.
_WHOLE = 65536
# Starting on a text takes about as long as this many characters do.
_COST_OF_A_TEXT = 32


class Feeder(Protocol):
    @property
    def held(self) -> int:
        """How many characters it keeps in memory."""

    def feed(self, piece: str, last: bool) -> str: ...


class Pacer:
    def __init__(self) -> None:
        self._unpaused = 0

    async def feed(self, scanner: Feeder, text: str, last: bool) -> str:
        """What `scanner.feed` gives."""
        if last and len(text) <= _WHOLE:
            await self.count(len(text))
            return scanner.feed(text, last)
        done = []
        for start in range(0, len(text), SLICE):
            piece = text[start : start + SLICE]
            await self.count(len(piece))
            done.append(scanner.feed(piece, last and start + SLICE >= len(text)))
        return "".join(done)

    async def count(self, characters: int) -> None:
        if self._unpaused >= SLICE:
            self._unpaused = 0
            await asyncio.sleep(0)
        self._unpaused += characters + _COST_OF_A_TEXT
