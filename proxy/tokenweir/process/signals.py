"""The signals of `tokenweir serve`, which take effect whatever the main thread is stuck in."""

import atexit
import contextlib
import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

_STOPPING = (signal.SIGINT, signal.SIGTERM)
_SIGHUP = getattr(signal, "SIGHUP", None)
# After a second signal: enough for streams to get their error events.
_HURRIED = 0.5


class Signals:
    def __init__(self) -> None:
        #: Both are called from any thread. Until they are set, there is nothing to put in order.
        self.on_stop: Callable[[], object] = lambda: os._exit(0)
        self.on_reload: Callable[[], object] = tuple
        self.was_told_to_reload = False
        #: Seconds from the first signal to stop until the process exits, finished or not.
        self.stop_patience = 5.0
        self._stops = self._stops_in_handler = 0
        self._deadline = math.inf
        self._failure: str | None = None
        self._loop_wakeup = -1

    @property
    def is_stopping(self) -> bool:
        return self._stops > 0

    def install(self) -> None:
        self._numbers, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._numbers.settimeout(0.25)
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self.listen()
        for number in self._handled():
            signal.signal(number, self._handle)
        threading.Thread(target=self._run, name="signals", daemon=True).start()
        atexit.register(self._ignore)
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._uninstall)

    def listen(self) -> None:
        """Have each signal's number sent to our thread. An event loop undoes this as it starts."""
        ours = self._wakeup.fileno()
        if (previous := signal.set_wakeup_fd(ours)) != ours:
            self._loop_wakeup = previous

    def reload(self) -> None:
        self.was_told_to_reload = True
        self.on_reload()

    def exit_within(self, seconds: float, failure: str | None = None) -> None:
        self._failure = self._failure or failure
        if time.monotonic() + seconds < self._deadline:
            self._deadline = time.monotonic() + seconds
            # This timer needs no GIL, which native code may hold for good.
            faulthandler.dump_traceback_later(seconds + 1.5, exit=True, file=self._nowhere)

    def _handled(self) -> list[int]:
        return [*_STOPPING, *filter(None, [_SIGHUP])]

    def _uninstall(self) -> None:
        """Or a signal to a process that a plugin forked would be taken for one to the proxy."""
        signal.set_wakeup_fd(-1)
        for number in self._handled():
            signal.signal(number, signal.SIG_DFL)

    def _ignore(self) -> None:
        """As Python exits, it resets its handlers to the default, which is to die of the signal."""
        for number in self._handled():
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, _: object) -> None:
        """A regular expression that runs away lets this handler run, but not our thread."""
        if number in _STOPPING:
            self._stops_in_handler += 1
            self.exit_within(self.stop_patience if self._stops_in_handler == 1 else _HURRIED)

    def _run(self) -> None:
        """Native code that waits lets this thread run, but not the handler."""
        while time.monotonic() < self._deadline:
            # RuntimeError is from an event loop that has just been closed.
            with contextlib.suppress(OSError, RuntimeError):
                self._take(self._numbers.recv(1)[0])
        from tokenweir.process import output

        why = self._failure or "exiting without waiting for what is still running"
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            print(f"tokenweir: {why}", file=sys.stderr, flush=True)
        output.flush()
        os._exit(1 if self._failure else 0)

    def _take(self, number: int) -> None:
        if number in _STOPPING:
            self._stops += 1
            self.exit_within(self.stop_patience if self._stops == 1 else _HURRIED)
            self.on_stop()
        elif number == _SIGHUP:
            self.reload()
        else:  # For the handlers that plugins have added to the event loop.
            os.write(self._loop_wakeup, bytes([number]))


signals = Signals()
