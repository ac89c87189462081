"""What this machine, and this build of llama.cpp, can compute on."""

import contextlib
import math
import os
import re
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

from tokenweir.engine.llama.bindings import bind

_GPU_DEVICE_TYPES = (1, 2)  # Discrete and integrated, in ggml_backend_dev_type.
_CPU_TIMES = re.compile(r"^cpu(\d+) \d+ \d+ \d+ (\d+) (\d+)", re.MULTILINE)

# llama-cpp-python binds none of ggml.
_device_count = bind("ggml_backend_dev_count", c_size_t)
_device_at = bind("ggml_backend_dev_get", c_void_p, c_size_t)
_device_type = bind("ggml_backend_dev_type", c_int, c_void_p)
_device_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
_device_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
_device_memory = bind("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)


@dataclass(frozen=True)
class Gpu:
    handle: int

    def __str__(self) -> str:
        """As in 'CUDA0 NVIDIA L4'."""
        return f"{_device_name(self.handle).decode()} {_device_description(self.handle).decode()}"

    @property
    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        _device_memory(self.handle, free, total)
        return free.value


def gpus() -> list[Gpu]:
    """The GPUs that this build can use; integrated ones only for want of others."""
    devices = [_device_at(index) for index in range(_device_count())]
    discrete, integrated = (
        [Gpu(each) for each in devices if _device_type(each) == kind] for kind in _GPU_DEVICE_TYPES
    )
    return discrete or integrated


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


def idle_seconds() -> float | None:
    """How long the CPUs that we may use have been idle, in all. Only Linux tells."""
    if sys.platform != "linux":
        return None
    ours = os.sched_getaffinity(0)
    rows = [row for row in _CPU_TIMES.findall(_read("/proc/stat")) if int(row[0]) in ours]
    ticks = sum(int(idle) + int(awaiting_disk) for _, idle, awaiting_disk in rows)
    # Sandboxes such as gVisor show only zeros.
    return ticks / os.sysconf("SC_CLK_TCK") if ticks else None


def free_memory() -> int:
    """Bytes of RAM to be had without swapping. Mapped files, such as weights, count as free."""
    available = re.search(r"MemAvailable: +(\d+) kB", _read("/proc/meminfo"))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = int(available[1]) * 1024 if available else installed // 2
    limit = _read("/sys/fs/cgroup/memory.max")
    taken = re.search(r"^anon (\d+)", _read("/sys/fs/cgroup/memory.stat"), re.M)
    return min(free, int(limit) - int(taken[1])) if limit.isdigit() and taken else free


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def give_way(thread: int | None = None) -> None:
    """Lower a thread's priority, by default the caller's.

    llama.cpp's threads wait for each other many times in a step, so all stall if one loses its
    core. Only Linux has a priority for each thread.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It has ended, or its priority is lower already.
            os.setpriority(os.PRIO_PROCESS, thread or 0, 10)
