"""Choose between llama.cpp's two ways of multiplying matrices on the CPU.

For two tokens or more it works in tiles, which pays on prompts. With only a few tokens, going row
by row, as it does for one, can take a third less time. llama.cpp calls that its reference path.
"""

import ctypes
import functools
from collections.abc import Callable

from llama_cpp import llama_cpp

from tokenweir.engine.llama import bindings

_HANDLE = ctypes.c_void_p
# llama_context::get_sched. The C API has no way to a context's backends, and the version is pinned.
_scheduler = bindings.bind("_ZNK13llama_context9get_schedEv", _HANDLE, _HANDLE)
_backend_count = bindings.bind("ggml_backend_sched_get_n_backends", ctypes.c_int, _HANDLE)
_backend = bindings.bind("ggml_backend_sched_get_backend", _HANDLE, _HANDLE, ctypes.c_int)
_use_reference = bindings.bind("ggml_backend_cpu_set_use_ref", None, _HANDLE, ctypes.c_bool)


def row_kernel_switch(context: llama_cpp.llama_context_p) -> Callable[[bool], None]:
    """A function that turns the row-by-row kernels on or off, for this context's next steps."""
    scheduler = _scheduler(context)
    # The CPU is always the last.
    return functools.partial(_use_reference, _backend(scheduler, _backend_count(scheduler) - 1))
