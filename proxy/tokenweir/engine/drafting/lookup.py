"""Drafts that need no model: find the reply's last tokens in a text, and copy what follows."""

import bisect
import itertools
from array import array
from collections.abc import Callable, Container, Hashable
from typing import NamedTuple

import numpy as np

from tokenweir.engine.drafting.draft import Draft, Source

# A longer match is likelier to go on. Each band of lengths starts from a usual chance, which
# weighs as much as a few of the reply's own outcomes.
_BANDS = (2, 3, 4, 6, 8, 12, 20, 40)
_USUAL_CHANCES = (0.15, 0.3, 0.48, 0.68, 0.82, 0.9, 0.95, 0.97, 0.98)
_USUAL_WEIGHT, _MOST_WEIGHT = 4, 64
# In a reply that has lately been new text, a match is likely a mere turn of phrase.
_TRUST_IN_NEW_TEXT, _RECENCY = 0.5, 0.1
# A copy of one line or paragraph ends where its source goes on with a line break.
_TRUST_IN_FIRST_LINE_BREAK = 0.5
_LONGEST_SEARCHED = 16
# A match of this length is a copy under way. One that breaks off at an edit mostly resumes
# within a few tokens, so a match there counts as longer than it is.
_COPYING, _LONGEST_EDIT, _RESUMED_BONUS = 16, 12, 8
_REMEMBERED_TOKENS, _REMEMBERED_OWNERS, _PROMPT_TAIL = 2**15, 256, 1
_END_OF_REPLY = -1


class Text(NamedTuple):
    source: Source
    tokens: "array[int]"


class Lookup:
    """Follows one reply. It learns from every token, drafted or not, how far to trust a match."""

    def __init__(
        self,
        tokens: "array[int]",
        prompt_length: int,
        others: list[Text],
        piece: Callable[[int], bytes],
    ) -> None:
        """`tokens` is the prompt, to which the reply is appended. `piece` gives a token's text."""
        self._tokens = tokens
        self._piece = piece
        self._is_one_line = True
        self._texts = [*others, Text("request", tokens)]
        self._seen = prompt_length
        self._chances = list(_USUAL_CHANCES)
        self._weights = [_USUAL_WEIGHT] * len(_USUAL_CHANCES)
        #: The share of the last tokens that a match foresaw.
        self._foreseen = 1.0
        #: The match: its text, the place of the token that it expects next, and its length.
        self._text, self._place, self._length = self._texts[-1], 0, 0
        #: Where a copy broke off, and how long the reply was then.
        self._left: tuple[Text, int, int] | None = None
        for text in others:
            if text.source == "prediction":
                self._text, self._length = text, _RESUMED_BONUS

    def follow(self) -> bool:
        """Take in the reply's new tokens. True if a `search` may find a better match."""
        tokens, text = self._tokens, self._text.tokens
        for at in range(self._seen, len(tokens)):
            self._foreseen *= 1 - _RECENCY
            self._is_one_line = self._is_one_line and b"\n" not in self._piece(tokens[at])
            if not self._length:
                continue
            is_right = self._place < len(text) and text[self._place] == tokens[at]
            band = bisect.bisect_right(_BANDS, self._length)
            self._weights[band] = weight = min(self._weights[band] + 1, _MOST_WEIGHT)
            self._chances[band] += (is_right - self._chances[band]) / weight
            if is_right:
                self._foreseen += _RECENCY
                self._place += 1
                self._length += 1
            else:
                if self._length >= _COPYING:
                    self._left = (self._text, self._place, at)
                self._length = 0
        self._seen = len(tokens)
        return self._length < _LONGEST_SEARCHED

    def search(self) -> None:
        tokens = self._tokens
        for text in self._texts:
            place, length = _longest_match(text.tokens, 0, len(text.tokens) - 1, tokens)
            if length > self._length:
                self._text, self._place, self._length = text, place, length
        if self._left and len(tokens) - self._left[2] <= _LONGEST_EDIT:
            text, start, _ = self._left
            end = min(start + _LONGEST_EDIT, len(text.tokens) - 1)
            place, length = _longest_match(text.tokens, start, end, tokens, prefers=0)
            if length and length + _RESUMED_BONUS > self._length:
                self._text, self._place, self._length = text, place, length + _RESUMED_BONUS

    def draft(self, most: int, least_chance: float, ends: Container[int]) -> Draft | None:
        """It stops before any of the tokens that end a reply, since nothing can follow those."""
        chance = _TRUST_IN_NEW_TEXT + (1 - _TRUST_IN_NEW_TEXT) * self._foreseen
        matched, chances = self._length, self._chances
        if not matched or chance * chances[bisect.bisect_right(_BANDS, matched)] < least_chance:
            return None
        # Many replies open alike and then part, so a short match does not earn a long draft.
        most = min(most, 1 + matched * 3 // 2)
        ahead = self._text.tokens[self._place : self._place + most]
        # A match that runs into the reply's own end is a loop, and would go round again.
        following = itertools.cycle(ahead) if self._text.tokens is self._tokens else ahead
        draft, is_one_line = Draft(self._text.source, [], []), self._is_one_line
        for length, token in zip(range(matched, matched + most), following, strict=False):
            if token < 0 or token in ends:
                break
            chance *= chances[bisect.bisect_right(_BANDS, length)]
            if is_one_line and b"\n" in self._piece(token):
                chance, is_one_line = chance * _TRUST_IN_FIRST_LINE_BREAK, False
            if chance < least_chance:
                break
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft if draft.tokens else None


def _longest_match(
    text: "array[int]", start: int, end: int, tokens: "array[int]", prefers: int = -1
) -> tuple[int, int]:
    """The place after the longest match of the end of `tokens`, and its length.

    Its last token lies between `start` and `end`. Of equals, `prefers` picks the first or last.
    """
    values = np.frombuffer(text, np.int32)
    places = (values[start:end] == tokens[-1]).nonzero()[0]
    if not len(places):
        return 0, 0
    places += start
    length = 1
    while length < min(_LONGEST_SEARCHED, len(tokens)):
        longer = places[values.take(places - length, mode="clip") == tokens[-1 - length]]
        if not len(longer):
            break
        places, length = longer, length + 1
    return int(places[prefers]) + 1, length


class EarlierReplies:
    """Each owner's latest replies, end to end."""

    def __init__(self) -> None:
        #: The owner that was last served comes last.
        self._by_owner: dict[Hashable, array[int]] = {}

    def of(self, owner: Hashable) -> "array[int] | None":
        return self._by_owner.get(owner)

    def add(self, owner: Hashable, tokens: "array[int]", prompt_length: int) -> None:
        # A new array, since running replies hold places in the old one.
        joined = self._by_owner.pop(owner, array("i"))
        joined = joined + tokens[max(0, prompt_length - _PROMPT_TAIL) :]
        joined.append(_END_OF_REPLY)
        self._by_owner[owner] = joined[-_REMEMBERED_TOKENS:]
        if len(self._by_owner) > _REMEMBERED_OWNERS:
            del self._by_owner[next(iter(self._by_owner))]
