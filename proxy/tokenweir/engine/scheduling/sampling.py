"""Choose each sequence's next token. llama.cpp's samplers draw it, from as few as is exact."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings, samplers
from tokenweir.engine.llama.context import Context
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.shortlist import SHORTLIST
from tokenweir.engine.scheduling.penalties import (
    DryPenalty,
    InChain,
    Penalties,
    Penalty,
    RecentPenalties,
    Together,
)
from tokenweir.engine.scheduling.sampling_settings import LOWEST_TEMPERATURE
from tokenweir.engine.scheduling.sampling_settings import Sampling as Sampling

_RANDOM_SEED = 0xFFFFFFFF
_GROUPS = 1024
_LOWEST_FINITE = float(np.finfo(np.float32).min)
#: The logit of a banned token. Finite, so that a grammar that allows nothing else can have it.
BANNED = -1e30
_LOWEST_ALLOWED = -1e20
# llama.cpp's infill sampler compares every candidate with every other.
_MOST_FOR_INFILL = 128
_MIROSTAT_SAMPLE = 100  # How many tokens its first version estimates from, as in llama-server.
_sample = bindings.bind(
    "llama_sampler_sample", ctypes.c_int32, *[ctypes.c_void_p] * 2, ctypes.c_int32
)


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
        self._is_common = sampling.is_common
        self._sigmas = sampling.top_n_sigma if "top_n_sigma" in sampling.on_whole_row else 0
        penalties: list[Penalty] = []
        for name in sampling.on_whole_row:
            if name == "penalties":
                kind = Penalties if sampling.penalty_window < 0 else RecentPenalties
                penalties.append(kind(sampling, prompt))
            elif name == "dry" and sampling.dry:
                penalties.append(DryPenalty(sampling.dry, prompt))
        stages = _stages(sampling, context)
        windows = {
            "penalties": _window(sampling, context),
            "dry": sampling.dry and sampling.dry.window,
        }
        penalties += [
            InChain(stage, prompt[-size:]) for name, stage in stages if (size := windows.get(name))
        ]
        self.penalties = Together(penalties) if penalties else None
        self._adaptive = dict(stages).get("adaptive_p")
        settings = llama_cpp.llama_sampler_chain_default_params()
        settings.no_perf = True
        self._chain = llama_cpp.llama_sampler_chain_init(settings)
        for _, stage in stages:
            samplers.add_to_chain(self._chain, stage)
        # llama.cpp's own loop would show such a penalty each token a second time.
        self._draws_in_place = self._is_common and windows.keys().isdisjoint(sampling.in_chain)
        spare = SHORTLIST - len(self._ends) - len(self._suppressed)
        self._tries_shortlist = sampling.lifts_no_token and 0 < self._contenders <= spare
        #: Whether every token that could be drawn is sure to be in the device's shortlist.
        self.is_plain = self._tries_shortlist and not (self.penalties or len(self._biased))

    def sample(
        self,
        logits: NDArray[np.float32],
        row: int,
        may_end: bool,
        allowed: NDArray[np.bool_] | None,
    ) -> int:
        """Draw from a whole row of the context's logits, which this changes."""
        shortlists = self._context.shortlists if self._tries_shortlist else None
        # No token outside the shortlist is above this, or will be.
        bar = math.inf if shortlists is None else logits[shortlists[row]].min()
        if len(self._biased):
            logits[self._biased] += self._biases
        if self.penalties:
            self.penalties.apply(logits)
        if len(self._suppressed):
            logits[self._suppressed] = BANNED
        if not may_end:
            logits[self._ends] = BANNED
        if shortlists is not None:
            best = shortlists[row].astype(np.intp)
            best = best[logits[best] >= max(bar, _LOWEST_ALLOWED)]
            if len(best := best if allowed is None else best[allowed[best]]) >= self._contenders:
                return self._draw_among(best, logits)
        if allowed is not None:
            np.putmask(logits, ~allowed, -math.inf)
        if self._contenders == 1:
            return int(logits.argmax())
        if self._sigmas:
            _keep_within_sigmas(logits, self._sigmas)
        if len(logits) > 2 * _GROUPS and 0 < self._contenders <= _GROUPS // 4:
            tokens = _shortlist(logits, self._contenders)
        elif self._draws_in_place:
            return int(_sample(self._chain, self._context.handle, self._context.outputs[row]))
        else:
            tokens = np.arange(len(logits))
        if self._is_common:
            return self._draw_among(tokens, logits)
        # Some samplers would count a banned token, and the one for infill may draw it.
        tokens = tokens[logits[tokens] > _LOWEST_ALLOWED]
        if len(tokens) and logits[token := self._draw_among(tokens, logits)] > _LOWEST_ALLOWED:
            if self._adaptive:
                samplers.accept(self._adaptive, [token])
            return token
        return int(logits.argmax())

    def _draw_among(self, tokens: NDArray[np.intp], logits: NDArray[np.float32]) -> int:
        candidates = samplers.candidates(tokens, logits[tokens])
        return int(candidates["id"][samplers.apply(self._chain, candidates)])

    def draw(self, address: int, count: int) -> int:
        """Reorder the candidates there, and return the place of the one that is drawn."""
        return samplers.apply_at(self._chain, address, count)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)


def sample_shortlists(
    context: Context, rows: list[int], drawing: list[Sampler], may_end: list[bool]
) -> list[int]:
    """Draw for each of the rows, from its shortlist."""
    assert context.shortlists is not None
    tokens = context.shortlists[rows]
    logits = context.logits()[np.array(rows)[:, None], tokens]
    ends, suppressed = _special_tokens(context.model)
    if len(suppressed):
        logits[np.isin(tokens, suppressed)] = BANNED
    if not all(may_end):
        is_end = (tokens[:, :, None] == ends).any(axis=2)
        logits[is_end & ~np.array(may_end)[:, None]] = BANNED
    candidates = samplers.candidates(tokens, logits)
    first, stride = candidates.ctypes.data, candidates.strides[0]
    drawn = [each.draw(first + at * stride, SHORTLIST) for at, each in enumerate(drawing)]
    return list(candidates["id"][range(len(rows)), drawn].tolist())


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


def _keep_within_sigmas(logits: NDArray[np.float32], sigmas: float) -> None:
    if len(allowed := logits[logits > _LOWEST_ALLOWED]):
        np.putmask(logits, logits < allowed.max() - sigmas * allowed.std(), -math.inf)


def _window(sampling: Sampling, context: Context) -> int:
    most = context.layout.context
    return most if sampling.penalty_window < 0 else min(sampling.penalty_window, most)


def _stages(sampling: Sampling, context: Context) -> list[tuple[str, int]]:
    """llama.cpp's samplers by name, of which the last draws the token."""
    names = ["greedy"] if sampling.contenders == 1 else list(sampling.in_chain)
    if "infill" in names:
        names.insert(names.index("infill"), "bound")
    if not {"greedy", "mirostat", "adaptive_p"}.intersection(names):
        names.append("draw")
    return [(name, samplers.address_of(_stage(name, sampling, context))) for name in names]


def _stage(name: str, it: Sampling, context: Context) -> Any:
    seed = _RANDOM_SEED if it.seed == -1 else it.seed % _RANDOM_SEED
    vocabulary, keep = context.model.vocabulary, max(it.min_keep, 1)
    match name:
        case "greedy":
            return llama_cpp.llama_sampler_init_greedy()
        case "top_k":
            return llama_cpp.llama_sampler_init_top_k(min(it.top_k, vocabulary.size))
        case "top_p":
            return llama_cpp.llama_sampler_init_top_p(it.top_p, keep)
        case "min_p":
            return llama_cpp.llama_sampler_init_min_p(it.min_p, keep)
        case "temperature":
            is_cold = it.temperature < LOWEST_TEMPERATURE
            return llama_cpp.llama_sampler_init_temp(0 if is_cold else it.temperature)
        case "dynatemp":
            high = max(it.temperature + it.dynatemp_range, 100 * LOWEST_TEMPERATURE)
            # Above 0, since a temperature that comes out just above it overflows the logits.
            low = max(it.temperature - it.dynatemp_range, high * LOWEST_TEMPERATURE)
            middle = (high + low) / 2
            return llama_cpp.llama_sampler_init_temp_ext(
                middle, high - middle, it.dynatemp_exponent
            )
        case "typical_p":
            return llama_cpp.llama_sampler_init_typical(it.typical_p, keep)
        case "top_n_sigma":
            return llama_cpp.llama_sampler_init_top_n_sigma(it.top_n_sigma)
        case "xtc":
            return llama_cpp.llama_sampler_init_xtc(
                it.xtc_probability, it.xtc_threshold, keep, seed
            )
        case "penalties":
            amounts = (it.repetition_penalty, it.frequency_penalty, it.presence_penalty)
            window = _window(it, context)
            return llama_cpp.llama_sampler_init_penalties(vocabulary.size, window, *amounts)
        case "dry" if it.dry:
            return samplers.clone(it.dry.sampler)
        case "bound":
            return llama_cpp.llama_sampler_init_top_k(_MOST_FOR_INFILL)
        case "infill":
            return llama_cpp.llama_sampler_init_infill(vocabulary.handle)
        case "mirostat" if it.mirostat == 1:
            return llama_cpp.llama_sampler_init_mirostat(
                vocabulary.size, seed, it.mirostat_tau, it.mirostat_eta, _MIROSTAT_SAMPLE
            )
        case "mirostat":
            return llama_cpp.llama_sampler_init_mirostat_v2(seed, it.mirostat_tau, it.mirostat_eta)
        case "adaptive_p":
            return llama_cpp.llama_sampler_init_adaptive_p(
                it.adaptive_target, it.adaptive_decay, seed
            )
        case _:
            return llama_cpp.llama_sampler_init_dist(seed)
