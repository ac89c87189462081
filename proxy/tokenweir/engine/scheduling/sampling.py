"""Choose each sequence's next token. llama.cpp's samplers draw it, from as few as is exact."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings
from tokenweir.engine.llama.context import SHORTLIST, Context
from tokenweir.engine.llama.model import Model

_RANDOM_SEED = 0xFFFFFFFF
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_GROUPS = 1024
_LOWEST_FINITE = float(np.finfo(np.float32).min)
#: The logit of a banned token. Finite, so that a grammar that allows nothing else can have it.
BANNED = -1e30
_apply = bindings.bind("llama_sampler_apply", None, ctypes.c_void_p, ctypes.c_void_p)
_sample = bindings.bind(
    "llama_sampler_sample", ctypes.c_int32, *[ctypes.c_void_p] * 2, ctypes.c_int32
)


class _Candidates(ctypes.Structure):
    """llama_token_data_array, with a plain address that is quick to set."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


@dataclass(frozen=True)
class Sampling:
    """The defaults are llama-server's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    #: How many of the last tokens the penalties count; -1 for all.
    penalty_window: int = -1
    temperature_last: bool = True
    seed: int = -1
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def contenders(self) -> int:
        """How many of the best logits can be chosen; 0 for all."""
        # Dividing by a lower temperature overflows the logits.
        return 1 if self.temperature < 1e-5 else max(self.top_k, 0)

    @property
    def has_penalties(self) -> bool:
        is_set = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(is_set and self.penalty_window)


def recommended_sampling(model: Model) -> Sampling:
    """The defaults, with whatever the model's makers put in the GGUF in their place."""
    keys = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    found = {name: model.metadata(f"general.sampling.{key}") for name, key in keys.items()}
    usual = Sampling()
    return Sampling(**{name: type(getattr(usual, name))(v) for name, v in found.items() if v})


class Sampler:
    def __init__(self, context: Context, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._context = context
        self._contenders = sampling.contenders
        self._ends, self._suppressed = _special_tokens(context.model)
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        kind = _Penalties if sampling.penalty_window < 0 else _RecentPenalties
        self.penalties = kind(sampling, prompt) if sampling.has_penalties else None
        self._chain = _chain(sampling)
        self._candidates = _Candidates()
        self._candidates_address = ctypes.addressof(self._candidates)

    @property
    def can_use_shortlist(self) -> bool:
        """Whether every token that could be drawn is sure to be in the device's shortlist."""
        spare = SHORTLIST - len(self._ends) - len(self._suppressed)
        return 0 < self._contenders <= spare and not (self.penalties or len(self._biased))

    def sample(
        self,
        logits: NDArray[np.float32],
        row: int,
        may_end: bool,
        allowed: NDArray[np.bool_] | None,
    ) -> int:
        """Draw from a whole row of the context's logits, which this changes."""
        if len(self._biased):
            logits[self._biased] += self._biases
        if self.penalties:
            self.penalties.apply(logits)
        if len(self._suppressed):
            logits[self._suppressed] = BANNED
        if not may_end:
            logits[self._ends] = BANNED
        if allowed is not None:
            np.putmask(logits, ~allowed, -math.inf)
        if self._contenders == 1:
            return int(logits.argmax())
        if len(logits) > 2 * _GROUPS and 0 < self._contenders <= _GROUPS // 4:
            tokens = _shortlist(logits, self._contenders)
            candidates = np.zeros(len(tokens), _CANDIDATE)
            candidates["id"], candidates["logit"] = tokens, logits[tokens]
            return int(candidates["id"][self.draw(candidates.ctypes.data, len(tokens))])
        return int(_sample(self._chain, self._context.handle, self._context.outputs[row]))

    def draw(self, address: int, count: int) -> int:
        """Reorder the candidates there, and return the place of the one that is drawn."""
        candidates = self._candidates
        candidates.data, candidates.size, candidates.sorted = address, count, False
        _apply(self._chain, self._candidates_address)
        return int(candidates.selected)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)


def sample_shortlists(
    context: Context, rows: list[int], samplers: list[Sampler], may_end: list[bool]
) -> list[int]:
    """Draw for each of the rows that the device has cut down to its best tokens."""
    tokens, logits = context.shortlists(rows)
    ends, suppressed = _special_tokens(context.model)
    if len(suppressed):
        logits[np.isin(tokens, suppressed)] = BANNED
    if not all(may_end):
        is_end = (tokens[:, :, None] == ends).any(axis=2)
        logits[is_end & ~np.array(may_end)[:, None]] = BANNED
    candidates = np.zeros(tokens.shape, _CANDIDATE)
    candidates["id"], candidates["logit"] = tokens, logits
    first, stride = candidates.ctypes.data, candidates.strides[0]
    drawn = [each.draw(first + at * stride, SHORTLIST) for at, each in enumerate(samplers)]
    return list(candidates["id"][range(len(rows)), drawn].tolist())


class _Penalties:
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

    def count(self, tokens: Iterable[int]) -> None:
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


class _RecentPenalties(_Penalties):
    """The same, for only the last tokens."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._recent = np.array(prompt, np.intp)
        self._replied = 0
        self.count(())

    def count(self, tokens: Iterable[int]) -> None:
        sampling, new = self._sampling, np.fromiter(tokens, np.intp)
        self._recent = recent = np.append(self._recent, new)[-sampling.penalty_window :]
        self._replied = min(self._replied + len(new), len(recent))
        self._seen, places = np.unique(recent, return_inverse=True)
        times = np.bincount(places[len(recent) - self._replied :], minlength=len(self._seen))
        deductions = times * sampling.frequency_penalty + (times > 0) * sampling.presence_penalty
        self._deductions = deductions.astype(np.float32)


@functools.cache
def _special_tokens(model: Model) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Those that end a reply, and those that the model's makers never want drawn."""
    count = ctypes.c_int32()
    first = llama_cpp.llama_vocab_get_suppress_tokens(model.vocabulary.handle, ctypes.byref(count))
    suppressed = first[: count.value] if count.value else []
    return np.fromiter(model.vocabulary.end_tokens, np.intp), np.array(suppressed, np.intp)


def _shortlist(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """A few tokens among which the `count` best are sure to be.

    Handing llama.cpp the whole vocabulary takes longer than a GPU takes to compute the token.
    """
    # Each group's best is a different token, so at least `count` tokens reach this bar.
    bests = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    bests.partition(-count)
    (tokens,) = (logits >= max(bests[-count], _LOWEST_FINITE)).nonzero()
    if not len(tokens):
        raise RuntimeError("the model's logits are not numbers")
    return tokens


def _chain(sampling: Sampling) -> llama_cpp.llama_sampler_p:
    if sampling.contenders == 1:
        stages = [llama_cpp.llama_sampler_init_greedy()]
    else:
        seed = _RANDOM_SEED if sampling.seed == -1 else sampling.seed % _RANDOM_SEED
        stages = [
            llama_cpp.llama_sampler_init_top_k(min(sampling.top_k, 2**31 - 1)),
            llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1),
            llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1),
            llama_cpp.llama_sampler_init_dist(seed),
        ]
        # The temperature has no bearing on which tokens top_k keeps.
        place = 3 if sampling.temperature_last else 1
        stages.insert(place, llama_cpp.llama_sampler_init_temp(sampling.temperature))
    settings = llama_cpp.llama_sampler_chain_default_params()
    settings.no_perf = True
    chain: llama_cpp.llama_sampler_p = llama_cpp.llama_sampler_chain_init(settings)
    for stage in stages:
        llama_cpp.llama_sampler_chain_add(chain, stage)
    return chain
