"""A server's process and all that it starts."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import psutil

from tokenweir.process.child import PR_SET_PDEATHSIG
from tokenweir.process.keeper import KILL_PATIENCE, ServerCommand

T = TypeVar("T")
_PR_SET_CHILD_SUBREAPER = 36
# These ask a daemon to run the server, so its port is held by a process that is not theirs.
_LAUNCHERS = ("docker", "podman", "nerdctl", "container", "systemd-run", "flatpak-spawn")


class ProcessTree:
    def __init__(self) -> None:
        #: Set once the command's own process has ended, with `status` as `subprocess` gives it.
        self.has_ended = threading.Event()
        self.status = 0
        self._is_empty = threading.Event()
        self._is_empty.set()
        self._changing = threading.Lock()

    def start(self, command: ServerCommand) -> IO[bytes]:
        """Returns what it writes to stdout and stderr."""
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
        # Orphans become our children, so even one that leaves the process group can be found.
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        with self._changing:
            self._process = subprocess.Popen(
                command.arguments,
                cwd=command.folder,
                env={"PYTHONUNBUFFERED": "1", **os.environ, "PWD": command.folder, **command.env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # For when the proxy and the keeper are killed together.
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )
            self._is_empty.clear()
        threading.Thread(target=self._reap, name="reap", daemon=True).start()
        assert self._process.stdout is not None
        return self._process.stdout

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._process.pid:
                    self.status = os.waitstatus_to_exitcode(status)
                    self.has_ended.set()
        self._is_empty.set()

    def stop(self, grace: float) -> None:
        """For good: another thread that then tries to start or stop it waits for ever."""
        self._changing.acquire()
        # A frozen process has to run again to act on SIGTERM.
        for number in (signal.SIGTERM, signal.SIGCONT) if grace else ():
            _signal_all(number)
        self._is_empty.wait(grace)
        deadline = time.monotonic() + KILL_PATIENCE
        while not self._is_empty.is_set() and time.monotonic() < deadline:
            _signal_all(signal.SIGKILL)
            self._is_empty.wait(0.1)


def _of_each(ask: Callable[[psutil.Process], T]) -> Iterator[T]:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield ask(process)


def _signal_all(number: int) -> None:
    list(_of_each(lambda process: process.send_signal(number)))


def cpu_seconds() -> float:
    return sum(_of_each(lambda process: sum(process.cpu_times()[:2])))


def listening_ports() -> set[int]:
    sockets = (each for found in _of_each(lambda p: p.net_connections("tcp")) for each in found)
    return {each.laddr[1] for each in sockets if each.laddr and each.status == psutil.CONN_LISTEN}


def is_out_of_sight() -> bool:
    """Whether the server may be a process that we cannot look at: in a container, or under sudo."""

    def hides_it(process: psutil.Process) -> bool:
        return process.name().startswith(_LAUNCHERS) or process.uids().effective != os.geteuid()

    return any(_of_each(hides_it))
