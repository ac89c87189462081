"""A llama.cpp context: tokens in, logits or embeddings out. One thread alone may use it."""

import ctypes
import statistics
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings
from tokenweir.engine.llama.kernels import row_kernel_switch
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.shortlist import Shortlister
from tokenweir.engine.llama.thread_count import ThreadCount
from tokenweir.util.errors import StartupError

#: In a larger step the CPU sums attention by blocks of cells, so their places change the rounding.
MOST_TOKENS_THAT_REPEAT = 60
_NO_ROOM = 1
_KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # From enum ggml_type.
_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_AT_INDEX = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
_logits = bindings.bind("llama_get_logits", ctypes.c_void_p, ctypes.c_void_p)
_states = bindings.bind("llama_get_embeddings_nextn", ctypes.c_void_p, ctypes.c_void_p)
_embedding = bindings.bind("llama_get_embeddings_seq", *_AT_INDEX)


@dataclass(frozen=True)
class Layout:
    #: The most tokens of one request.
    context: int
    #: The tokens that the KV cache holds, for all sequences together.
    capacity: int
    #: How many sequences run at once.
    slots: int
    #: The most tokens in one step.
    step_tokens: int
    #: How many sequences there can be, running or cached.
    ids: int
    #: Whether the device picks out each row's best tokens.
    shortlists: bool = False
    #: The host memory for prefixes that have left the KV cache.
    host_bytes: int = 0

    @property
    def step_outputs(self) -> int:
        """The most tokens of a step that can have logits."""
        return min(max(self.ids, 64), self.step_tokens)


class Context:
    def __init__(self, model: Model, layout: Layout, drafts_for: "Context | None" = None) -> None:
        """One that drafts for a context of the same model runs that model's multi-token head."""
        self.model = model
        self.layout = layout
        self._is_head = drafts_for is not None and drafts_for.model is model
        self.handle = _create(model, layout, self._is_head)
        if drafts_for and self._is_head:
            llama_cpp.llama_set_embeddings_nextn(drafts_for.handle, True, False)
            llama_cpp.llama_set_embeddings_nextn(self.handle, True, True)
        self._shortlister = Shortlister(self.handle) if layout.shortlists else None
        #: For each output of the last step, its best tokens in no order, if they are known.
        self.shortlists: NDArray[np.int32] | None = None
        self._use_row_kernels = row_kernel_switch(self.handle)
        self._states: list[NDArray[np.float32]] = []
        self._step_size = 0
        self._memory = llama_cpp.llama_get_memory(self.handle)
        self._tokens, self._positions, self._ids = array("i"), array("i"), array("i")
        #: Where each token that will have logits stands in the step.
        self.outputs: list[int] = []
        self.threads = model.threads
        is_fixed = model.options.threads or model.threads == 1 or model.is_all_on_gpu
        self._thread_count: ThreadCount | None = None if is_fixed else ThreadCount(model.threads)
        if drafts_for:
            self._thread_count = drafts_for._thread_count

    def add(
        self,
        sequence: int,
        position: int,
        tokens: Sequence[int],
        outputs: int,
        states: NDArray[np.float32] | None = None,
    ) -> int:
        """Put a sequence's next tokens in the coming step, with logits for the last `outputs`.

        Returns the row of logits that the first of those will have. A head takes a hidden state
        with each token.
        """
        if states is not None:
            self._states.append(states)
        if not self._tokens:
            self.outputs = []
        row, count = len(self.outputs), len(tokens)
        self._tokens.extend(tokens)
        self._positions.extend(range(position, position + count))
        self._ids.extend([sequence] * count)
        end = len(self._tokens)
        self.outputs.extend(range(end - outputs, end))
        return row

    def add_image(
        self, sequence: int, positions: NDArray[np.int32], rows: NDArray[np.float32]
    ) -> None:
        """Make embeddings the whole of the coming step. `positions` has a row for each axis."""
        self.outputs = []
        self._states.append(rows)
        self._positions.frombytes(positions.tobytes())
        self._ids.extend([sequence] * len(rows))

    def set_causal(self, is_causal: bool) -> None:
        """If not, the tokens of a step also attend to those after them."""
        llama_cpp.llama_set_causal_attn(self.handle, is_causal)

    def start_step(self, must_repeat: bool = False, by_rows: bool = False) -> bool:
        """False if the cache had no room. A GPU works on after this returns.

        Fewer threads may round a sum otherwise, so a step that `must_repeat` has them all.
        """
        count = self._step_size = len(self._ids)
        if self._thread_count is not None:
            free = self._thread_count.for_next_step()
            if (threads := self.model.threads if must_repeat else free) != self.threads:
                llama_cpp.llama_set_n_threads(self.handle, threads, threads)
                self.threads = threads
        # The usual kernel splits one token's attention at a point that depends on the whole cache.
        self._use_row_kernels(by_rows or (must_repeat and count == 1))
        wanted = np.zeros(count, np.int8)
        wanted[self.outputs] = 1
        ones = np.ones(count, np.int32)
        # Each token points to a list of its sequences, which here is one long.
        id_lists = self._ids.buffer_info()[0] + 4 * np.arange(count, dtype=np.intp)
        batch = llama_cpp.llama_batch(n_tokens=count)
        addresses = {
            "token": self._tokens.buffer_info()[0] if self._tokens else 0,
            "pos": self._positions.buffer_info()[0],
            "n_seq_id": ones.ctypes.data,
            "seq_id": id_lists.ctypes.data,
            "logits": wanted.ctypes.data,
        }
        if self._states:
            addresses["embd"] = (states := np.concatenate(self._states)).ctypes.data
            self._states = [states]  # So that it lives until it has been read.
        for name, address in addresses.items():
            setattr(batch, name, ctypes.cast(address, type(getattr(batch, name))))
        status = llama_cpp.llama_decode(self.handle, batch)
        del self._tokens[:], self._positions[:], self._ids[:], self._states[:]
        if status not in (0, _NO_ROOM):
            raise RuntimeError(
                f"llama.cpp failed to decode ({status}): {bindings.failure_reason()}"
            )
        return not status

    def finish_step(self) -> None:
        """Wait for the GPU here, where the GIL is free."""
        llama_cpp.llama_synchronize(self.handle)
        if self._shortlister:
            self.shortlists = self._shortlister.read(len(self.outputs))
        if self._thread_count is not None:
            self._thread_count.note_step()

    def step(self) -> None:
        if not self.start_step():
            raise RuntimeError("the KV cache has no room for a step")
        self.finish_step()

    def warm_up(self) -> tuple[float, float]:
        """Page the weights in and load GPU kernels.

        Returns what a step of one token then takes, and what it takes more after another size.
        """
        layout = self.layout
        if not self.model.gpus:
            self._time_step(1, outputs=1)
            return self._time_step(1, outputs=1), 0
        self._time_step(layout.step_tokens // 4, outputs=1)
        self._time_step(layout.step_outputs, outputs=layout.step_outputs)
        changed = []
        # Each small size has kernels of its own. A slow first step would pass for the cost of a
        # draft of that size.
        for size in range(2, 9):
            self._time_step(size, outputs=size)
            changed.append(self._time_step(1, outputs=1))
        settled = min(self._time_step(1, outputs=1) for _ in range(4))
        return settled, max(0, statistics.median(changed) - settled)

    def _time_step(self, size: int, outputs: int) -> float:
        self.add(0, 0, [0] * size, outputs)
        began = time.perf_counter()
        self.step()
        seconds = time.perf_counter() - began
        self.cut(0, 0)
        return seconds

    def states(self) -> NDArray[np.float32]:
        """What a multi-token head takes: a row for each token, or in the head for each output."""
        rows = len(self.outputs) if self._is_head else self._step_size
        return bindings.view(_states(self.handle), (rows, self.model.width), np.float32)

    def logits(self) -> NDArray[np.float32]:
        """A row for each output, good until the next step."""
        shape = (len(self.outputs), self.model.vocabulary.size)
        return bindings.view(_logits(self.handle), shape, np.float32)

    def embedding(self, sequence: int) -> NDArray[np.float32]:
        return bindings.view(_embedding(self.handle, sequence), (self.model.width,), np.float32)

    def copy(self, source: int, target: int) -> None:
        """The two then share the cells; nothing is copied."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def cut(self, sequence: int, length: int) -> bool:
        """Keep only the first tokens. A recurrent state refuses, unless that is none."""
        return not self._memory or llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def shortest_cut(self, sequence: int) -> int:
        """A sliding window forgets old tokens, and a cut must leave the window whole."""
        window = self.model.window
        oldest = window and llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        return oldest + window if oldest > 0 else 0

    def bytes_of(self, sequence: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self.handle, sequence))

    def save(self, sequence: int, size: int) -> NDArray[np.uint8]:
        """A copy of the sequence's memory, whose `size` is `bytes_of` it."""
        state = np.empty(size, np.uint8)
        llama_cpp.llama_state_seq_get_data(self.handle, _address(state), size, sequence)
        return state

    def restore(self, sequence: int, state: NDArray[np.uint8]) -> bool:
        """False if the cache had no room."""
        at = _address(state)
        return bool(llama_cpp.llama_state_seq_set_data(self.handle, at, len(state), sequence))

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)
        if self._shortlister:
            self._shortlister.close()


def _address(state: NDArray[np.uint8]) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _create(model: Model, layout: Layout, is_head: bool) -> llama_cpp.llama_context_p:
    options, settings = model.options, llama_cpp.llama_context_default_params()
    # One cache for all, so that sequences can share cells and a long one can borrow room.
    settings.kv_unified = True
    # The smaller kind cannot reuse a cell that sequences share, and so may run out unforeseen.
    settings.swa_full = True
    settings.n_ctx = layout.capacity
    settings.n_seq_max = layout.ids
    settings.n_batch = settings.n_ubatch = layout.step_tokens
    settings.n_outputs_max = 0 if model.embeds else layout.step_outputs
    settings.n_threads = settings.n_threads_batch = model.threads
    settings.type_k = settings.type_v = _KV_TYPES[options.kv_type]
    settings.flash_attn_type = _FLASH_ATTENTION[options.flash_attention]
    settings.embeddings, settings.pooling_type = model.embeds, model.pooling
    settings.op_offload = bool(model.gpus)
    settings.no_perf = True
    if is_head:
        settings.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    handle: llama_cpp.llama_context_p = llama_cpp.llama_init_from_model(model.handle, settings)
    if not handle:
        raise StartupError(
            f"cannot set up a {options.kv_type} KV cache of {layout.capacity} tokens: "
            f"{bindings.failure_reason()}"
        )
    return handle
