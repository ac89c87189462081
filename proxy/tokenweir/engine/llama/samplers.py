"""Call llama.cpp's samplers, by their addresses, on candidates in a NumPy array."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_ADDRESS = ctypes.c_void_p
_apply = bindings.bind("llama_sampler_apply", None, _ADDRESS, _ADDRESS)
_accept = bindings.bind("llama_sampler_accept", None, _ADDRESS, ctypes.c_int32)
add_to_chain = bindings.bind("llama_sampler_chain_add", None, _ADDRESS, _ADDRESS)
clone = bindings.bind("llama_sampler_clone", _ADDRESS, _ADDRESS)
free = bindings.bind("llama_sampler_free", None, _ADDRESS)


class _Candidates(ctypes.Structure):
    """llama_token_data_array, with a plain address that is quick to set."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def address_of(sampler: Any) -> int:
    return ctypes.cast(sampler, _ADDRESS).value or 0


def candidates(tokens: NDArray[Any], logits: NDArray[np.float32]) -> NDArray[Any]:
    made = np.zeros(tokens.shape, _CANDIDATE)
    made["id"], made["logit"] = tokens, logits
    return made


def apply(sampler: Any, among: NDArray[Any]) -> int:
    """Change and reorder the candidates. Returns the place of the one that is drawn, if any."""
    return apply_at(sampler, among.ctypes.data, len(among))


def apply_at(sampler: Any, address: int, count: int) -> int:
    array = _Candidates(address, count)
    _apply(sampler, ctypes.addressof(array))
    # XTC drops the best candidates by moving the start past them.
    return int((array.data - address) // _CANDIDATE.itemsize + array.selected)


def accept(sampler: Any, tokens: Iterable[int]) -> None:
    for token in tokens:
        _accept(sampler, token)
