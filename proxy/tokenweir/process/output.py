"""A stdout and a stderr that never make their writer wait, whether or not anyone reads them."""

import atexit
import io
import logging
import os
import queue
import select
import stat
import sys
import threading
import time
from typing import Any

#: A pipe takes this much in one piece, so the lines of several processes do not mix.
ATOMIC_WRITE = 4096
_MOST_WAITING = 4 * 2**20
# What Python needs to hold a piece, beyond its bytes.
_OVERHEAD = 64
_FLUSH_PATIENCE = 0.5


class _Spool(io.RawIOBase):
    """A thread does the writing. What does not fit in the queue before it is dropped."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = self._dropped = 0
        threading.Thread(target=self._run, name="output", daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A forked process does not have the thread.
            write_all(self._descriptor, bytes(data))
        elif self.backlog + len(data) > _MOST_WAITING:
            self._dropped += len(data)
        else:
            self._queued += len(data) + _OVERHEAD
            self._waiting.put(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _run(self) -> None:
        while True:
            write_all(self._descriptor, data := self._waiting.get())
            self._written += len(data) + _OVERHEAD
            if self._dropped and not self.backlog:
                dropped, self._dropped = self._dropped, 0
                logging.getLogger("tokenweir").warning(
                    "Output was not read in time, so %d bytes of it are lost", dropped
                )


_spools: list[_Spool] = []


def set_up() -> None:
    """Replace `sys.stdout` and `sys.stderr`, and log to the latter."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        # A file has no reader to wait for, and writing it directly loses nothing in a crash.
        if stream is not None and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            _spools.append(spool := _Spool(stream.fileno(), stream.name))
            text = io.TextIOWrapper(spool, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO, force=True
    )
    atexit.register(flush)


def flush() -> None:
    """Before the process exits, give a reader a moment to take the rest."""
    deadline = time.monotonic() + _FLUSH_PATIENCE
    while any(spool.backlog for spool in _spools) and time.monotonic() < deadline:
        time.sleep(0.005)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another program that shares the pipe made it non-blocking.
            select.select([], [descriptor], [])
        except OSError:
            return  # The reader has gone.
