"""Replace the matches in one text that arrives in pieces."""

import re
from collections.abc import Callable, Sequence

from tokenweir.text.partial_regex import Pattern

Replace = Callable[[re.Match[str]], str]
#: A stretch of the original, and what takes its place. None leaves it as it is.
Edit = tuple[str, str | None]
# Held text is searched again once it has grown by this part, so that the work stays linear.
_GROWTH = 1 / 64
# Pieces this long are no model's tokens, so nobody waits for each, and the text may double first.
_LONG_PIECE = 1000
# Searching for an unfinished match takes memory for each character held. Past this many, the text
# is searched only once more, when it ends.
_MAX_WINDOW = 2**20


class Scanner:
    def __init__(self, patterns: Sequence[Pattern], replace: Replace) -> None:
        self._patterns = patterns
        self._replace = replace
        self._context = max([pattern.context for pattern in patterns])
        #: What is held back, after as much released text as a pattern may look behind at.
        self._window = ""
        self._released = 0
        #: Where in the window each pattern's search goes on.
        self._resume = [0] * len(patterns)
        self._unsearched: list[str] = []
        self._unsearched_size = 0

    @property
    def held(self) -> int:
        return len(self._window) + self._unsearched_size

    def feed(self, piece: str, last: bool) -> str:
        """What can be sent now that `piece` has come."""
        found = self._advance(piece, last)
        if isinstance(found, str):
            return found
        return "".join([old if new is None else new for old, new in found])

    def edits(self, piece: str, last: bool) -> list[Edit]:
        """As `feed`. If text does follow the `last`, a match across the gap loses its remainder."""
        found = self._advance(piece, last)
        if isinstance(found, str):
            return [(found, None)] if found else []
        return found

    def _advance(self, piece: str, last: bool) -> list[Edit] | str:
        """The edits, or just the text if there are none. This runs for every token."""
        size, growth = len(self._window), 1 if len(piece) > _LONG_PIECE else _GROWTH
        if not last and (self._unsearched_size + len(piece) < size * growth or size > _MAX_WINDOW):
            self._unsearched.append(piece)
            self._unsearched_size += len(piece)
            return ""
        if self._unsearched:
            piece = "".join(self._unsearched) + piece
            self._unsearched, self._unsearched_size = [], 0
        self._window = text = self._window + piece
        if not text:
            return ""
        resume, held = self._resume, len(text)
        if last:
            return self._release(self._matches_before(held + 1, resume[:]), held)
        has_matches = False
        for number, pattern in enumerate(self._patterns):
            undecided, has_match = pattern.look(text, resume[number])
            has_matches |= has_match
            if undecided < held:
                held = undecided
        found: list[Edit] | str
        if has_matches:
            found = self._release(self._matches_before(held, resume), held)
        else:
            found = text[self._released : held]
            if held > self._released:
                self._released = held
        spent = held - self._context if held > self._context else 0
        self._window = text[spent:]
        self._released -= spent
        for number, start in enumerate(resume):
            resume[number] = (start if start > held else held) - spent
        return found

    def _matches_before(self, limit: int, resume: list[int]) -> list[re.Match[str]]:
        found = []
        for number, pattern in enumerate(self._patterns):
            if resume[number] < limit:
                for match in pattern.matches(self._window, resume[number]):
                    if match.start() >= limit:
                        break
                    found.append(match)
                    resume[number] = match.end()
        if len(self._patterns) > 1:
            found.sort(key=lambda match: (match.start(), -match.end()))
        return found

    def _release(self, matches: list[re.Match[str]], up_to: int) -> list[Edit]:
        text, done = self._window, self._released
        edits: list[Edit] = []
        for match in matches:
            start, end = match.span()
            if start >= done:
                new = self._replace(match)
                if not isinstance(new, str):
                    raise TypeError(f"a replacement must be a str, not {type(new).__name__}")
                edits += [(text[done:start], None), (match[0], None if new == match[0] else new)]
            elif end > done:
                # It overlaps another pattern's match, whose replacement stands for both.
                edits.append((text[done:end], ""))
            done = max(done, end)
        edits.append((text[done:up_to], None))
        self._released = max(done, up_to)
        return edits
