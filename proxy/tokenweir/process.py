"""Settings for a process that serves requests."""

import contextlib
import gc
import logging
import sys

import prometheus_client


def set_up() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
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
