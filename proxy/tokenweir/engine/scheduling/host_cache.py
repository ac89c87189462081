"""Prefixes that have left the KV cache, kept in host memory where that beats computing them."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.llama.context import Context

# A step of fewer tokens does not show how quickly prompts are computed.
_PROMPT_STEP = 32
# Most prefixes are never asked for again, so saving one may take only this share of its worth.
_SHARE_FOR_SAVING = 0.05
# A cautious figure for a copy into fresh memory.
_BYTES_A_SECOND = 1e9


class Saved(NamedTuple):
    tokens: "array[int]"
    salt: object
    state: NDArray[np.uint8]


class HostCache:
    def __init__(self, context: Context, can_cut: bool, most_bytes: int) -> None:
        self._context = context
        self._can_cut = can_cut
        self._most_bytes = most_bytes
        #: Least recently used first.
        self._saved: list[Saved] = []
        self._seconds_a_token = 0.0

    @property
    def size(self) -> int:
        return sum(len(each.state) for each in self._saved)

    def note_speed(self, tokens: int, seconds: float) -> None:
        if tokens >= _PROMPT_STEP:
            self._seconds_a_token = seconds / tokens

    def offer(self, sequence: int, tokens: "array[int]", salt: object, lost: int) -> None:
        """Save a sequence that is about to be evicted, by which `lost` of its tokens would go."""
        if not self._most_bytes or is_unshared(salt) or lost < _PROMPT_STEP:
            return
        if any(self._stands_in(each.tokens, tokens) for each in self._of(salt)):
            return
        size = self._context.bytes_of(sequence)
        worth = _SHARE_FOR_SAVING * lost * self._seconds_a_token
        if size > self._most_bytes or size / _BYTES_A_SECOND > worth:
            return
        self._saved = [
            each
            for each in self._saved
            if each.salt != salt or not self._stands_in(tokens, each.tokens)
        ]
        while self.size + size > self._most_bytes:
            del self._saved[0]
        self._saved.append(Saved(tokens, salt, self._context.save(sequence, size)))

    def find(self, tokens: "array[int]", salt: object, at_hand: int) -> Saved | None:
        """The one that saves most time, if the KV cache has only the first `at_hand` tokens."""
        wanted, best, most_gained = np.array(tokens, np.int32), None, 0.0
        for each in self._of(salt):
            common = common_length(wanted, each.tokens, len(each.tokens))
            gained = (common - at_hand) * self._seconds_a_token
            gained -= len(each.state) / _BYTES_A_SECOND
            if gained > most_gained and (self._can_cut or common == len(each.tokens)):
                best, most_gained = each, gained
        # The sort is stable, so this only moves it to the end.
        self._saved.sort(key=lambda each: each is best)
        return best

    def _of(self, salt: object) -> list[Saved]:
        return [each for each in self._saved if each.salt == salt]

    def _stands_in(self, longer: "array[int]", shorter: "array[int]") -> bool:
        may_be_cut = self._can_cut or len(longer) == len(shorter)
        return may_be_cut and longer[: len(shorter)] == shorter


def is_unshared(salt: object) -> bool:
    """A request with `cache_prompt: false` gets a bare object, which equals no other salt."""
    return type(salt) is object


def common_length(wanted: np.ndarray, tokens: "array[int]", limit: int) -> int:
    limit = min(limit, len(wanted))
    if not limit:
        return 0
    differs = wanted[:limit] != np.frombuffer(tokens, np.int32, limit)
    first = int(differs.argmax())
    return first if differs[first] else limit
