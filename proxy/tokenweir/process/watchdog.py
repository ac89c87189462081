"""A thread that notices when code blocks the event loop.

It logs where. If the code is that of plugins being loaded, started or shut down, it can also
interrupt it, by a signal whose handler raises an exception.
"""

import asyncio
import contextlib
import contextvars
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenweir.util.errors import StartupError

log = logging.getLogger("tokenweir")
_LOOK_EVERY = 0.5
# In looks for which the loop has not run.
_BLOCKED, _WORTH_LOGGING = 2, 10
_LEAST_PATIENCE, _MOST_PATIENCE = 60.0, 600.0


class Interrupted(BaseException):
    """Not an Exception, which a plugin's loop of retries would catch."""


@dataclass(eq=False)
class _Section:
    deadline: float
    is_dispensable: bool
    given_up: bool
    task: "asyncio.Task[object] | None" = field(default_factory=asyncio.current_task)

    @property
    def is_wanted(self) -> bool:
        return not (self.given_up and self.is_dispensable) and time.monotonic() < self.deadline


_section: contextvars.ContextVar[_Section | None] = contextvars.ContextVar("section", default=None)


class Watchdog:
    def __init__(self) -> None:
        #: How long plugins may take to load, and again to start, once the process is serving.
        self.patience = _LEAST_PATIENCE
        self._created = time.monotonic()
        self._missed = 0
        self._is_excused = self._is_loading = False
        self._sections: set[_Section] = set()
        self._giving_up: set[object] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> None:
        """Watch the running loop, which is the main thread's."""
        if os.name == "posix":
            signal.signal(signal.SIGURG, self._interrupt)
        self._loop = loop = asyncio.get_running_loop()
        threading.Thread(target=self._run, args=(loop,), name="watchdog", daemon=True).start()

    def note_started(self) -> None:
        """Plugins that were slow at start-up will be as slow in a reload."""
        took = time.monotonic() - self._created
        self.patience = min(_LEAST_PATIENCE + 2 * took, _MOST_PATIENCE)

    def is_well(self) -> bool:
        """The loop runs, or else what blocks it is plugins that still have time to load."""
        return self._missed <= _BLOCKED or self._is_excused or self._is_loading

    def give_up(self) -> None:
        """Interrupt the sections that are under way, if they block. Any thread may call this."""
        # So too for those that begin before the loop has had time to cancel their task.
        if (loop := self._loop) is not None and not loop.is_closed():
            self._giving_up.add(mark := object())
            loop.call_soon_threadsafe(loop.call_later, 0.1, self._giving_up.remove, mark)
        for section in self._sections.copy():
            section.given_up = True

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """Blocking in here is no sign of a hang."""
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused = False

    @contextlib.contextmanager
    def interruptible(
        self, patience: float | None = None, is_dispensable: bool = True
    ) -> Iterator[None]:
        """Code that blocks in here is interrupted after `patience` seconds.

        If it is dispensable, `give_up` interrupts it too.
        """
        deadline = time.monotonic() + (patience or self.patience)
        self._sections.add(section := _Section(deadline, is_dispensable, bool(self._giving_up)))
        token = _section.set(section)
        try:
            yield
        except Interrupted as error:
            raise StartupError(f"a plugin was interrupted: {error}") from None
        finally:
            self._sections.remove(section)
            section.task = None  # Timers and connections made in here keep a copy of the context.
            # The collector may close an abandoned coroutine from another context.
            with contextlib.suppress(ValueError):
                _section.reset(token)

    def _interrupt(self, *_: object) -> None:
        """A handler runs in the context of the code that it interrupts."""
        section = _section.get()
        if (
            section
            and section in self._sections
            and self._missed >= _BLOCKED
            and not section.is_wanted
        ):
            why = "it was no longer wanted" if section.given_up else "its time had run out"
            raise Interrupted(f"it blocked the event loop, and {why}")

    def _note_running(self) -> None:
        self._missed = 0

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        main = threading.main_thread().ident or 0
        while True:
            self._missed += 1
            if self._missed == 1:
                try:
                    loop.call_soon_threadsafe(self._note_running)
                except RuntimeError:  # The loop is closed.
                    return
            time.sleep(_LOOK_EVERY)
            if self._missed == _WORTH_LOGGING and (frame := sys._current_frames().get(main)):
                stack = "".join(traceback.format_stack(frame, limit=12)).rstrip()
                del frame
                seconds = _WORTH_LOGGING * _LOOK_EVERY
                log.warning("The event loop has been blocked for %g s, at:\n%s", seconds, stack)
            # Only the task that is running can be what blocks.
            running, sections = asyncio.current_task(loop), self._sections.copy()
            self._is_loading = any(each.task is running and each.is_wanted for each in sections)
            is_unwanted = not all(each.is_wanted for each in sections)
            del running, sections  # They would keep old plugins in memory.
            if self._missed >= _BLOCKED and is_unwanted and os.name == "posix":
                signal.pthread_kill(main, signal.SIGURG)


watchdog = Watchdog()
