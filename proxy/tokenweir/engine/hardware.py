"""What this machine, and this build of llama.cpp, can compute on."""

import ctypes
import math
import os
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp

_GPU_DEVICE_TYPES = (1, 2)  # Discrete and integrated, in ggml_backend_dev_type.


def gpus() -> list[str]:
    """Each GPU that this build can use, as in 'CUDA0 NVIDIA L4'."""
    count = _ggml("dev_count", ctypes.c_size_t)
    device_at = _ggml("dev_get", ctypes.c_void_p, ctypes.c_size_t)
    kind = _ggml("dev_type", ctypes.c_int, ctypes.c_void_p)
    name = _ggml("dev_name", ctypes.c_char_p, ctypes.c_void_p)
    description = _ggml("dev_description", ctypes.c_char_p, ctypes.c_void_p)
    devices = [device_at(index) for index in range(count())]
    return [
        f"{name(device).decode()} {description(device).decode()}"
        for device in devices
        if kind(device) in _GPU_DEVICE_TYPES
    ]


def _ggml(name: str, returns: Any, *arguments: Any) -> Any:
    # llama-cpp-python binds none of ggml. Going through libllama finds the copy that it uses.
    return ctypes.CFUNCTYPE(returns, *arguments)((f"ggml_backend_{name}", llama_cpp._lib))


def cpu_cores() -> int:
    """The physical cores that we may use. llama.cpp's threads spin, so more of them is slower."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 2) // 2)
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    allowed = math.ceil(int(quota) / int(period)) if quota.isdigit() else len(cores)
    return min(len(cores), allowed)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
