"""Have the device pick out the best tokens of every row of logits, as part of the model's step.

llama.cpp's own top-k sampler runs once for each sequence, and for only one of its rows. This one
belongs to no sequence, and adds a single operation on all rows to each graph that is built.
"""

import ctypes
from typing import Any

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings

#: How many tokens are picked out of a row.
SHORTLIST = 128
_NO_SEQUENCE = -1
_ADDRESS = ctypes.c_void_p
_top_k = bindings.bind("ggml_top_k", _ADDRESS, _ADDRESS, _ADDRESS, ctypes.c_int)
_keep = bindings.bind("ggml_set_output", None, _ADDRESS)
_add_to_graph = bindings.bind("ggml_build_forward_expand", None, _ADDRESS, _ADDRESS)
_rows = bindings.bind("ggml_nrows", ctypes.c_int64, _ADDRESS)
_read = bindings.bind("ggml_backend_tensor_get", None, _ADDRESS, _ADDRESS, *[ctypes.c_size_t] * 2)


class _Tensor(ctypes.Structure):
    """The start of struct ggml_tensor."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", _ADDRESS),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", _ADDRESS * 10),
        ("view_src", _ADDRESS),
    )


class Shortlister:
    def __init__(self, context: llama_cpp.llama_context_p) -> None:
        """It must live as long as the context."""
        self._best: int | None = None
        self._interface = llama_cpp.llama_sampler_i(
            backend_init=llama_cpp.llama_sampler_i_backend_init(lambda *_: True),
            backend_apply=llama_cpp.llama_sampler_i_backend_apply(self._extend_graph),
        )
        sampler = llama_cpp.llama_sampler_init(ctypes.pointer(self._interface), None)
        settings = llama_cpp.llama_sampler_chain_default_params()
        self._chain = llama_cpp.llama_sampler_chain_init(settings)
        llama_cpp.llama_sampler_chain_add(self._chain, sampler)
        llama_cpp.llama_set_sampler(context, _NO_SEQUENCE, self._chain)

    def _extend_graph(self, _: object, tensors: int, graph: int, data: Any) -> None:
        logits = data[0].logits
        # A sampler is shown one row of a padded copy, except in a trial that counts its tensors.
        if padded := _Tensor.from_address(logits).view_src:
            logits = _Tensor.from_address(padded).src[0]
        self._best = _top_k(tensors, logits, SHORTLIST)
        _keep(self._best)
        _add_to_graph(graph, self._best)
        data[0].logits = None  # So that the padded copy is never made.

    def read(self, rows: int) -> NDArray[np.int32] | None:
        """After a step with that many rows. None if llama.cpp computed them in several parts."""
        if not rows or _rows(self._best) != rows:
            return None
        best = np.empty((rows, SHORTLIST), np.int32)
        _read(self._best, best.ctypes.data, 0, best.nbytes)
        return best

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)
