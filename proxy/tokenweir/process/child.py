"""Child processes that cannot outlive their parent, and that are killed if they hang.

A child's stdin is a socket. The child exits when that closes, and writes a beat to it for as long
as it is well.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from asyncio.subprocess import Process
from collections.abc import Callable
from typing import Any, Self

_BEAT_EVERY = 0.5
_LOOK_EVERY = 1.0
# In looks that found no beat.
_FALTERING, _HUNG = 5, 12
PR_SET_PDEATHSIG = 1


class Pulse:
    """Tells when another process hangs.

    It counts looks and not seconds, so a pause of this process or of the whole machine is no hang.
    """

    def __init__(self, take_beat: Callable[[], bool]) -> None:
        """`take_beat` says whether there has been a sign of life since it was last called."""
        self._take_beat = take_beat
        self._missed = 0

    @property
    def is_faltering(self) -> bool:
        return self._missed >= _FALTERING

    async def stopped(self) -> None:
        while self._missed < _HUNG:
            await asyncio.sleep(_LOOK_EVERY)
            self._missed = 0 if self._take_beat() else self._missed + 1


class Child:
    def __init__(self, process: Process, line: socket.socket) -> None:
        self.pid, self.stdout = process.pid, process.stdout
        self._process = process
        self._line = line
        self._killed_because: str | None = None
        self.pulse = Pulse(self._take_beat)
        #: How it ended, in words.
        self.ending = asyncio.create_task(self._watch())

    @classmethod
    async def spawn(cls, module: str, *arguments: str, **options: Any) -> Self:
        """The module must call `tie_to_parent` before its slow imports."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        command = (sys.executable, "-P", "-m", module, *arguments)
        try:
            with theirs:
                # A session of its own keeps Ctrl-C from reaching it while requests drain.
                process = await asyncio.create_subprocess_exec(
                    *command, stdin=theirs.fileno(), start_new_session=True, **options
                )
        except BaseException:
            ours.close()
            raise
        return cls(process, ours)

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    def kill(self, because: str | None = None) -> None:
        self._killed_because = self._killed_because or because
        self.send_signal(signal.SIGKILL)

    async def end(self) -> None:
        self.kill()
        await asyncio.wait([self.ending])

    def _take_beat(self) -> bool:
        try:
            return bool(self._line.recv(65536))
        except OSError:
            return False

    async def _watch(self) -> str:
        killing = asyncio.create_task(self._kill_if_hung())
        try:
            status = await self._process.wait()
        finally:
            killing.cancel()
            self._line.close()
        return self._killed_because or ending_in_words(status)

    async def _kill_if_hung(self) -> None:
        await self.pulse.stopped()
        self.kill("stopped answering, and was killed")


def ending_in_words(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def tie_to_parent(
    is_well: Callable[[], bool], clean_up: Callable[[], object] | None = None
) -> None:
    """Exit when stdin closes, which it does however the parent ends, and on no signal."""

    def wait() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        if clean_up is not None:
            clean_up()
        os._exit(0)

    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                if is_well():
                    os.write(0, b".")
            time.sleep(_BEAT_EVERY)

    # A service manager signals every process at once, and the parent decides what happens.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # A frozen process cannot see its stdin close. One that has to clean up is woken for that.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT if clean_up else signal.SIGKILL)
    threading.Thread(target=wait, name="parent", daemon=True).start()
    threading.Thread(target=beat, name="pulse", daemon=True).start()
