"""Choose a sequence's next token, with llama.cpp's own samplers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from llama_cpp import llama_cpp

from tokenweir.engine.model import Model

_RANDOM_SEED = 0xFFFFFFFF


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
        settings = llama_cpp.llama_sampler_chain_default_params()
        settings.no_perf = True
        self._chain = llama_cpp.llama_sampler_chain_init(settings)
        for stage in _penalties(model, sampling, prompt) + _choosers(sampling):
            llama_cpp.llama_sampler_chain_add(self._chain, stage)

    def sample(self, row: int, may_end: bool) -> int:
        if not may_end:
            logits = llama_cpp.llama_get_logits_ith(self._model.context, row)
            for token in self._model.vocabulary.end_tokens:
                logits[token] = -math.inf
        return int(llama_cpp.llama_sampler_sample(self._chain, self._model.context, row))

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)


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
    # Dividing by less than this overflows the logits.
    if sampling.temperature < 1e-5 or sampling.top_k == 1:
        return [llama_cpp.llama_sampler_init_greedy()]
    seed = _RANDOM_SEED if sampling.seed == -1 else sampling.seed % _RANDOM_SEED
    return [
        llama_cpp.llama_sampler_init_top_k(min(sampling.top_k, 2**31 - 1)),
        llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1),
        llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1),
        llama_cpp.llama_sampler_init_temp(sampling.temperature),
        llama_cpp.llama_sampler_init_dist(seed),
    ]
