"""A guess at the next tokens of one reply."""

from typing import Literal, NamedTuple

Source = Literal["request", "prediction", "earlier_reply", "model", "head"]


class Draft(NamedTuple):
    source: Source
    tokens: list[int]
    #: For each token, the chance that it and all before it are right.
    chances: list[float]

    def first(self, count: int) -> "Draft":
        return Draft(self.source, self.tokens[:count], self.chances[:count])
