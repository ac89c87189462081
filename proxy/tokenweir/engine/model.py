"""A loaded model and its llama.cpp context."""

import collections
import ctypes
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine import hardware
from tokenweir.engine.options import EngineOptions
from tokenweir.engine.vocabulary import Vocabulary
from tokenweir.errors import StartupError

log = logging.getLogger("tokenweir")
_DEFAULT_CONTEXT = 8192
_LOG_LEVEL_ERROR = 4
_recent_errors: collections.deque[str] = collections.deque(maxlen=8)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(text.decode(errors="replace").strip())


def _reason() -> str:
    """Why llama.cpp just failed. Its first error is the cause, and the others follow from it."""
    reason = _recent_errors[0] if _recent_errors else "llama.cpp gave no reason"
    _recent_errors.clear()
    return reason


class Model:
    """Once loaded, one thread alone may use the context."""

    def __init__(self, path: Path, options: EngineOptions) -> None:
        llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        gpus = hardware.gpus() if options.gpu_layers != 0 else []
        if not gpus and options.gpu_layers not in ("auto", 0):
            raise StartupError(
                f"gpu_layers is {options.gpu_layers}, but there is no GPU that this build of "
                "llama-cpp-python can use; build it for your GPU, or set gpu_layers: auto"
            )
        layers = -1 if options.gpu_layers == "auto" else options.gpu_layers
        self._model = self._load(path, layers if gpus else 0)
        self.vocabulary = Vocabulary(self._model)

        trained = llama_cpp.llama_model_n_ctx_train(self._model)
        self.context_length = options.context or min(trained, _DEFAULT_CONTEXT)
        if self.context_length > trained:
            log.warning("The model was trained on %d tokens; expect nonsense past that", trained)
        self.slots = options.slots or (32 if gpus else 8)
        # Running streams get one token a step, so a step should not take long.
        self.step_tokens = max(1024 if gpus else 128, 2 * self.slots)
        threads = options.threads or hardware.cpu_cores()
        self.context = self._new_context(threads, on_gpu=bool(gpus))
        #: The tokens that the KV cache holds, for all requests together.
        self.capacity = llama_cpp.llama_n_ctx(self.context)
        self._memory: Any = llama_cpp.llama_get_memory(self.context)
        if not self._memory or self._is_not_for_text_generation():
            raise StartupError(f"{path.name} is not a model that generates text token by token")
        self._batch = llama_cpp.llama_batch_init(self.step_tokens, 0, 1)

        offloaded = "all" if layers < 0 else layers
        device = f"GPU {', '.join(gpus)}, {offloaded} layers" if gpus else f"CPU, {threads} threads"
        self.description = f"on {device}; context {self.context_length}, {self.slots} slots"

    @staticmethod
    def _load(path: Path, gpu_layers: int) -> llama_cpp.llama_model_p:
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        _recent_errors.clear()
        model: llama_cpp.llama_model_p = llama_cpp.llama_model_load_from_file(
            os.fsencode(path), settings
        )
        if not model:
            hint = "; if it does not fit the GPU, lower gpu_layers" if gpu_layers else ""
            raise StartupError(f"cannot load {path}: {_reason()}{hint}")
        return model

    def _new_context(self, threads: int, on_gpu: bool) -> llama_cpp.llama_context_p:
        settings = llama_cpp.llama_context_default_params()
        # One cache for all sequences, since few requests come near the whole context.
        settings.kv_unified = True
        settings.n_ctx = self.context_length * min(self.slots, 2)
        settings.n_seq_max = settings.n_outputs_max = self.slots
        settings.n_batch = settings.n_ubatch = self.step_tokens
        settings.n_threads = settings.n_threads_batch = threads
        settings.op_offload = on_gpu
        settings.no_perf = True
        context: llama_cpp.llama_context_p = llama_cpp.llama_init_from_model(self._model, settings)
        if not context:
            raise StartupError(f"cannot make room for the context; try a lower one: {_reason()}")
        return context

    def _is_not_for_text_generation(self) -> bool:
        return bool(
            llama_cpp.llama_model_has_encoder(self._model)
            or llama_cpp.llama_model_is_diffusion(self._model)
            or llama_cpp.llama_pooling_type(self.context) > llama_cpp.LLAMA_POOLING_TYPE_NONE
        )

    def warm_up(self) -> None:
        """The first steps page the weights in and load GPU kernels; no request should pay that."""
        for position, tokens in ((0, [0] * 8), (8, [0])):
            self.add(0, position, tokens, wants_logits=True)
            self.decode()
        self.forget(0)

    def metadata(self, key: str) -> str | None:
        size = llama_cpp.llama_model_meta_val_str(self._model, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self._model, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def add(self, slot: int, position: int, tokens: Sequence[int], wants_logits: bool) -> int:
        """Put a sequence's next tokens in the coming step. Returns the row of the last one."""
        batch: Any = self._batch
        first = batch.n_tokens
        for row, token in enumerate(tokens, first):
            batch.token[row] = token
            batch.pos[row] = position + row - first
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = slot
            batch.logits[row] = False
        last: int = first + len(tokens) - 1
        batch.logits[last] = wants_logits
        batch.n_tokens = last + 1
        return last

    def decode(self) -> None:
        status = llama_cpp.llama_decode(self.context, self._batch)
        self._batch.n_tokens = 0
        if status:
            raise RuntimeError(f"llama.cpp failed to decode (status {status}): {_reason()}")
        # A GPU works on after the call returns. Wait here, where the GIL is free.
        llama_cpp.llama_synchronize(self.context)

    def logits(self, row: int) -> NDArray[np.float32]:
        """A view of llama.cpp's own memory, good until the next `decode`."""
        first = llama_cpp.llama_get_logits_ith(self.context, row).contents
        floats = (ctypes.c_float * self.vocabulary.size).from_address(ctypes.addressof(first))
        return np.frombuffer(floats, np.float32)

    def forget(self, slot: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
