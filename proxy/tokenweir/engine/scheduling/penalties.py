"""What holds repetition back: the three penalties, and DRY."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import samplers
from tokenweir.engine.llama.vocabulary import Vocabulary, well_formed
from tokenweir.engine.scheduling.sampling_settings import Dry, Sampling


class Penalty(Protocol):
    def count(self, tokens: Sequence[int]) -> None:
        """Note the reply's next tokens."""

    def apply(self, logits: NDArray[np.float32]) -> None: ...


class Together:
    def __init__(self, parts: list[Penalty]) -> None:
        self._parts = parts

    def count(self, tokens: Sequence[int]) -> None:
        for part in self._parts:
            part.count(tokens)

    def apply(self, logits: NDArray[np.float32]) -> None:
        for part in self._parts:
            part.apply(logits)


class Penalties:
    """As in vLLM: the repetition penalty counts the prompt too, and the other two do not.

    llama.cpp's own would look up every token of the vocabulary, at each step.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._seen = np.unique(
            np.array(prompt if sampling.repetition_penalty != 1 else (), np.intp)
        )
        self._places = {token: place for place, token in enumerate(self._seen.tolist())}
        self._deductions = np.zeros(len(self._seen), np.float32)
        self._generated: set[int] = set()

    def count(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            place = self._places.setdefault(token, len(self._places))
            if place == len(self._seen):
                self._seen = np.append(self._seen, token)
                self._deductions = np.append(self._deductions, np.float32(0))
            self._deductions[place] += self._sampling.frequency_penalty
            if token not in self._generated:
                self._generated.add(token)
                self._deductions[place] += self._sampling.presence_penalty

    def apply(self, logits: NDArray[np.float32]) -> None:
        seen, factor = logits[self._seen], self._sampling.repetition_penalty
        logits[self._seen] = np.where(seen > 0, seen / factor, seen * factor) - self._deductions


class RecentPenalties(Penalties):
    """The same, for only the last tokens."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._recent = np.array(prompt, np.intp)
        self._replied = 0
        self.count(())

    def count(self, tokens: Sequence[int]) -> None:
        sampling, new = self._sampling, np.fromiter(tokens, np.intp)
        self._recent = recent = np.append(self._recent, new)[-sampling.penalty_window :]
        self._replied = min(self._replied + len(new), len(recent))
        self._seen, places = np.unique(recent, return_inverse=True)
        times = np.bincount(places[len(recent) - self._replied :], minlength=len(self._seen))
        deductions = times * sampling.frequency_penalty + (times > 0) * sampling.presence_penalty
        self._deductions = deductions.astype(np.float32)


class InChain:
    """One of llama.cpp's that comes after a filter. Its chain applies it, and owns it."""

    def __init__(self, sampler: int, history: Sequence[int]) -> None:
        self._sampler = sampler
        samplers.accept(sampler, history)

    def count(self, tokens: Sequence[int]) -> None:
        samplers.accept(self._sampler, tokens)

    def apply(self, logits: NDArray[np.float32]) -> None:
        pass


class DryPenalty:
    """llama.cpp's DRY, shown only the tokens that have occurred, since it lowers no others."""

    def __init__(self, dry: Dry, prompt: Sequence[int]) -> None:
        self._sampler = samplers.clone(dry.sampler)
        weakref.finalize(self, samplers.free, self._sampler)
        self._known: set[int] = set()
        self._seen = np.empty(0, np.intp)
        self.count(prompt[-dry.window :])

    def count(self, tokens: Sequence[int]) -> None:
        samplers.accept(self._sampler, tokens)
        if new := set(tokens) - self._known:
            self._known |= new
            self._seen = np.append(self._seen, list(new))

    def apply(self, logits: NDArray[np.float32]) -> None:
        candidates = samplers.candidates(self._seen, logits[self._seen])
        samplers.apply(self._sampler, candidates)
        logits[self._seen] = candidates["logit"]


@functools.lru_cache(maxsize=16)
def make_dry(
    vocabulary: Vocabulary,
    multiplier: float,
    base: float,
    allowed_length: int,
    window: int,
    breakers: tuple[str, ...],
) -> Dry:
    """Slow, since llama.cpp searches the whole vocabulary for each breaker."""
    texts = (ctypes.c_char_p * len(breakers))(*(well_formed(each).encode() for each in breakers))
    sampler = llama_cpp.llama_sampler_init_dry(
        vocabulary.handle, multiplier, base, allowed_length, window, texts, len(texts)
    )
    dry = Dry(samplers.address_of(sampler), window)
    weakref.finalize(dry, samplers.free, dry.sampler)
    return dry
