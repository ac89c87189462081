"""Fit the context, the KV cache and the slots to the model and to the memory there is."""

import contextlib
import logging
from dataclasses import dataclass, replace

import numpy as np

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama import hardware
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.shortlist import SHORTLIST
from tokenweir.util.errors import StartupError

log = logging.getLogger("tokenweir")
_MOST_IDS = 256  # llama.cpp's own limit.
_CELL_PADDING = 256  # llama.cpp rounds the cache up to this.
_LEAST_CONTEXT = 1024
_LONGEST_EMBEDDED = 8192
# The rest is for llama.cpp's working buffers, other models and the machine's other work.
_SHARE_OF_MEMORY = 0.5
_SHARE_FOR_HOST_CACHE, _MOST_HOST_BYTES = 0.125, 8 * 2**30


@dataclass(frozen=True)
class _Aims:
    """What is worth having where memory is no object."""

    context: int
    slots: int
    tokens_a_slot: int
    step_tokens: int


_ON_CPU = _Aims(context=32_768, slots=8, tokens_a_slot=2048, step_tokens=256)
_ON_GPU = _Aims(context=131_072, slots=32, tokens_a_slot=4096, step_tokens=1024)


@dataclass(frozen=True)
class Memory:
    """How a model remembers a sequence."""

    bytes_a_token: int
    #: What a sequence takes whatever its length: a recurrent state.
    bytes_a_sequence: int
    can_cut: bool
    #: What a draft model or head takes for each slot.
    drafting_bytes: int = 0


def measure_memory(model: Model, drafter: Model | None = None, drafting_cells: int = 0) -> Memory:
    """By trial, since architectures differ in ways that no metadata sums up."""
    layout = Layout(context=8, capacity=8, slots=1, step_tokens=8, ids=1)
    with contextlib.closing(Context(model, layout)) as trial:
        memory = _measure(trial, is_head=False)
        if drafter is None:
            return memory
        with contextlib.closing(Context(drafter, layout, drafts_for=trial)) as drafting:
            a_token = _measure(drafting, is_head=drafter is model).bytes_a_token
    return replace(memory, drafting_bytes=a_token * drafting_cells)


def _measure(trial: Context, is_head: bool) -> Memory:
    sizes, states = [], np.zeros((4, trial.model.width), np.float32) if is_head else None
    for position in (0, 4):
        trial.add(0, position, [0] * 4, 1, states)
        trial.step()
        sizes.append(trial.bytes_of(0))
    a_token = (sizes[1] - sizes[0]) // 4
    return Memory(a_token, sizes[0] - 4 * a_token, can_cut=trial.cut(0, 2))


def plan(
    options: EngineOptions,
    trained: int,
    memory: Memory,
    free: int,
    on_gpu: bool,
    least_step: int = 0,
) -> Layout:
    """What the options set stands, and the rest is as large as is useful and fits."""
    aims = _ON_GPU if on_gpu else _ON_CPU
    aims = replace(aims, step_tokens=max(aims.step_tokens, least_step))
    budget = int(free * _SHARE_OF_MEMORY)
    # Sequences beyond the running ones hold cached prefixes, and are free unless recurrent.
    ids_a_slot = 4 if memory.can_cut else 2
    a_slot = memory.drafting_bytes + (0 if memory.can_cut else ids_a_slot * memory.bytes_a_sequence)
    affordable = budget // 2 // a_slot if a_slot else aims.slots
    slots = options.slots or max(1, min(aims.slots, affordable))
    ids = min(max(ids_a_slot * slots, 4), _MOST_IDS)
    # Each cell also takes a column of the attention mask.
    a_cell = memory.bytes_a_token + 4 * aims.step_tokens
    budget -= ids * memory.bytes_a_sequence + slots * memory.drafting_bytes
    fitting = max(_LEAST_CONTEXT, budget // a_cell)
    fitting = options.cache_tokens or fitting // _CELL_PADDING * _CELL_PADDING
    context = options.context or min(trained, aims.context, fitting)
    useful = max(context, slots * min(context, aims.tokens_a_slot))
    capacity = options.cache_tokens or max(context, min(useful, fitting))
    padded = -(-capacity // _CELL_PADDING) * _CELL_PADDING
    step_tokens = min(max(aims.step_tokens, 2 * slots), padded)
    return Layout(context, capacity, slots, step_tokens, ids)


def context_for_generating(model: Model, memory: Memory, least_step: int = 0) -> Context:
    """`least_step` is how many tokens a step must be able to hold."""
    options, trained, free = model.options, model.trained_context, model.free_memory
    if (options.context or 0) > trained:
        log.warning("The model was trained on %d tokens; expect nonsense past that", trained)
    shortlists = bool(model.gpus) and model.vocabulary.size > SHORTLIST
    # Working buffers can outgrow their share, above all without flash attention.
    layouts = (
        plan(options, trained, memory, free >> n, bool(model.gpus), least_step) for n in range(8)
    )
    for layout in dict.fromkeys(layouts):
        try:
            return Context(
                model, replace(layout, shortlists=shortlists, host_bytes=_host_bytes(model))
            )
        except StartupError as error:
            problem = error
    raise StartupError(f"{problem}; if memory is short, lower context, cache_tokens or slots")


def _host_bytes(model: Model) -> int:
    if (mebibytes := model.options.host_cache_mib) is not None:
        return int(mebibytes * 2**20)
    return min(_MOST_HOST_BYTES, int(hardware.free_memory() * _SHARE_FOR_HOST_CACHE))


def context_for_embedding(model: Model) -> Context:
    """An input is computed in one step, since its tokens may attend to later ones."""
    options = model.options
    context = options.context or min(model.trained_context, _LONGEST_EMBEDDED)
    if context > model.trained_context:
        raise StartupError(f"context is {context}, but the model has {model.trained_context}")
    step_tokens = max(context, 2048 if model.gpus else 512)
    slots = options.slots or 64
    return Context(model, Layout(context, step_tokens, slots, step_tokens, ids=slots))
