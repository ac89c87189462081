"""Choose a sequence's next token, with llama.cpp's own samplers."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.model import Model

_RANDOM_SEED = 0xFFFFFFFF
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_GROUPS = 1024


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
    seed: int = -1


def recommended_sampling(model: Model) -> Sampling:
    """The defaults, with whatever the model's makers put in the GGUF in their place."""
    keys = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    found = {name: model.metadata(f"general.sampling.{key}") for name, key in keys.items()}
    usual = Sampling()
    return Sampling(**{name: type(getattr(usual, name))(v) for name, v in found.items() if v})


class Sampler:
    def __init__(self, model: Model, sampling: Sampling, prompt: list[int]) -> None:
        self._model = model
        penalties = _penalties(model, sampling, prompt)
        # Dividing by a lower temperature overflows the logits.
        greedy = sampling.temperature < 1e-5 or sampling.top_k == 1
        choosers = [llama_cpp.llama_sampler_init_greedy()] if greedy else _choosers(sampling)
        #: How many of the best logits can be chosen; 0 when penalties may reorder them first.
        self._contenders = 0 if penalties else 1 if greedy else sampling.top_k
        settings = llama_cpp.llama_sampler_chain_default_params()
        settings.no_perf = True
        self._chain = llama_cpp.llama_sampler_chain_init(settings)
        for stage in penalties + choosers:
            llama_cpp.llama_sampler_chain_add(self._chain, stage)

    def sample(self, row: int, may_end: bool) -> int:
        logits = self._model.logits(row)
        if not may_end:
            for token in self._model.vocabulary.end_tokens:
                logits[token] = -math.inf
        if self._contenders == 1:
            return int(logits.argmax())
        shortlist = _shortlist(logits, self._contenders)
        if shortlist is None:
            return int(llama_cpp.llama_sampler_sample(self._chain, self._model.context, row))
        candidates = np.zeros(len(shortlist), _CANDIDATE)
        candidates["id"], candidates["logit"] = shortlist, logits[shortlist]
        first = llama_cpp.llama_token_data.from_buffer(candidates.data)
        array = llama_cpp.llama_token_data_array(ctypes.pointer(first), len(shortlist), -1, False)
        llama_cpp.llama_sampler_apply(self._chain, ctypes.byref(array))
        return int(candidates["id"][array.selected])

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)


def _shortlist(logits: NDArray[np.float32], count: int) -> NDArray[np.intp] | None:
    """A few tokens among which the `count` best are sure to be, or None if that cannot be told.

    Handing llama.cpp the whole vocabulary takes longer than a GPU takes to compute the token.
    """
    if not 0 < count <= _GROUPS // 4 or len(logits) < _GROUPS:
        return None
    # Each group's best is a different token, so at least `count` tokens reach this bar.
    bests = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    bests.partition(-count)
    (tokens,) = (logits >= bests[-count]).nonzero()
    return tokens if len(tokens) >= count else None


def _penalties(
    model: Model, sampling: Sampling, prompt: list[int]
) -> list[llama_cpp.llama_sampler_p]:
    """As in vLLM: the repetition penalty counts the prompt too, and the other two do not."""
    window = (model.vocabulary.size, model.context_length)
    stages = []
    if sampling.repetition_penalty != 1:
        repeats = llama_cpp.llama_sampler_init_penalties(*window, sampling.repetition_penalty, 0, 0)
        for token in set(prompt):
            llama_cpp.llama_sampler_accept(repeats, token)
        stages.append(repeats)
    if sampling.frequency_penalty or sampling.presence_penalty:
        amounts = (sampling.frequency_penalty, sampling.presence_penalty)
        stages.append(llama_cpp.llama_sampler_init_penalties(*window, 1, *amounts))
    return stages


def _choosers(sampling: Sampling) -> list[llama_cpp.llama_sampler_p]:
    seed = _RANDOM_SEED if sampling.seed == -1 else sampling.seed % _RANDOM_SEED
    return [
        llama_cpp.llama_sampler_init_top_k(min(sampling.top_k, 2**31 - 1)),
        llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1),
        llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1),
        llama_cpp.llama_sampler_init_temp(sampling.temperature),
        llama_cpp.llama_sampler_init_dist(seed),
    ]
