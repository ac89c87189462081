"""The model's own probabilities, before any sampling setting or constraint."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# JSON has no infinity. This is what OpenAI reports for a token with next to no chance.
_LOWEST = -9999.0


class Score(NamedTuple):
    logprob: float
    #: The likeliest tokens with their logprobs, best first.
    top: list[tuple[int, float]]


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    logprobs: NDArray[np.float32] = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return np.fmax(logprobs, _LOWEST, out=logprobs)


def score(logprobs: NDArray[np.float32], token: int, alternatives: int) -> Score:
    top = []
    if alternatives:
        best = logprobs.argpartition(-alternatives)[-alternatives:]
        top = sorted(zip(best.tolist(), logprobs[best].tolist(), strict=True), key=_best_first)
    return Score(float(logprobs[token]), top)


def _best_first(entry: tuple[int, float]) -> tuple[float, int]:
    return -entry[1], entry[0]
