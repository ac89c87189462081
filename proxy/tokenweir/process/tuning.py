"""Settings for a process that serves requests."""

import contextlib
import gc
import sys
import typing

import prometheus_client


def set_up() -> None:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    # glibc gives freed memory back to the system above a threshold, which it raises to twice the
    # largest block freed so far. Without this one, large bodies cause page faults time and again.
    bytes(8 * 2**20)
    if sys.platform != "win32":
        import resource

        # Each stream takes two sockets, and the usual soft limit is 1024.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def note_started() -> None:
    # Most of what start-up made lives for good, so spare the collector from walking it.
    gc.freeze()
    gc.set_threshold(20_000)


def free_old_plugins() -> None:
    """Modules and classes are reference cycles, which only a full collection frees."""
    # typing caches a class that was named in `Optional[...]`, and with it its module's globals.
    for clear_cache in typing._cleanups:  # type: ignore[attr-defined]
        clear_cache()
    gc.unfreeze()
    gc.collect()
