"""OpenAI's `prediction` field: what the client expects the reply to be, and how much of it was."""

import collections
from array import array
from collections.abc import Iterator, Sequence

import msgspec

from tokenweir.engine.llama.vocabulary import Vocabulary

# Single tokens recur by chance, so a token counts as predicted only within a run of this many.
_RUN = 3
_CHARACTERS_A_TOKEN = 8


class _TextPart(msgspec.Struct):
    text: str


class Prediction(msgspec.Struct):
    content: str | list[_TextPart] = ""

    def tokens(self, vocabulary: Vocabulary, context: int) -> "array[int]":
        """No more than a reply could hold."""
        parts = self.content
        text = parts if isinstance(parts, str) else "".join([part.text for part in parts])
        return array(
            "i", vocabulary.tokenize_reply(text[: context * _CHARACTERS_A_TOKEN])[:context]
        )


def count_accepted(predicted: Sequence[int], reply: Sequence[int]) -> int:
    """How many of the predicted tokens appear in the reply."""
    length = min(_RUN, len(predicted), len(reply))
    unused = collections.Counter(_runs(reply, length))
    accepted = counted_up_to = 0
    for start, run in enumerate(_runs(predicted, length)):
        if unused[run]:
            unused[run] -= 1
            accepted += start + length - max(start, counted_up_to)
            counted_up_to = start + length
    return min(accepted, len(reply))


def _runs(tokens: Sequence[int], length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(tokens[start:] for start in range(length)), strict=False)
