"""What the engine needs of llama.cpp beyond llama-cpp-python's own bindings."""

import collections
import ctypes
from typing import Any

import numpy as np
from llama_cpp import llama_cpp
from numpy.typing import DTypeLike, NDArray

_LOG_LEVEL_ERROR = 4
_recent_errors: collections.deque[str] = collections.deque(maxlen=8)


def bind(name: str, returns: Any, *arguments: Any) -> Any:
    """A function that takes microseconds. It keeps the GIL, which takes longer to get back.

    Going through libllama also finds the copy of ggml that it uses.
    """
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, llama_cpp._lib))


def view(address: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """llama.cpp's own memory as an array."""
    return np.ndarray(shape, dtype, memoryview(_UNBOUNDED.from_address(address)))


# One type for every size, since ctypes keeps each array type that it makes.
_UNBOUNDED = ctypes.c_char * 2**46


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(text.decode(errors="replace").strip())


def start() -> None:
    llama_cpp.llama_log_set(keep_errors, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def failure_reason() -> str:
    """Why llama.cpp just failed. Its first error is the cause, and the others follow from it."""
    reason = _recent_errors[0] if _recent_errors else "llama.cpp gave no reason"
    _recent_errors.clear()
    return reason
