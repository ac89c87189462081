"""Each client's share of the engine's memory, and of the threads that work beside the model."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tokenweir.engine.llama.hardware import give_way
from tokenweir.util.errors import Reject

_T = TypeVar("_T")
_MOST_BYTES = 2**30
_THREADS, _THREADS_A_CLIENT = 32, 4
# Work that takes longer than this gives way to the model's threads.
_BRIEF_SECONDS = 0.25


class Client:
    def __init__(self, name: str, all_threads: asyncio.Semaphore) -> None:
        self.name = name
        self.bytes = 0
        self._threads = (asyncio.Semaphore(_THREADS_A_CLIENT), all_threads)
        self._working = 0

    @property
    def is_idle(self) -> bool:
        return not (self.bytes or self._working)

    async def run(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Call `work` on a thread. If this is cancelled, so is that."""
        with contextlib.ExitStack() as places:
            for threads in self._threads:
                await threads.acquire()
                places.callback(threads.release)
            task = _Task(lambda: work(*arguments))
            task.start()
            self._working += 1
            # Native code cannot be interrupted, and holds its place until it returns.
            held = places.pop_all()
            task.ended.add_done_callback(lambda _: self._end_work(held))
        try:
            await asyncio.shield(task.ended)
        except asyncio.CancelledError:
            task.interrupt()
            raise
        return task.result()  # type: ignore[no-any-return]

    def _end_work(self, places: contextlib.ExitStack) -> None:
        places.close()
        self._working -= 1


class Clients:
    def __init__(self) -> None:
        self._clients: dict[str, Client] = {}
        self._threads = asyncio.Semaphore(_THREADS)
        #: Clients that have hung up on work that is still running.
        self._lingering: set[str] = set()
        self._free = _MOST_BYTES

    @contextlib.contextmanager
    def admit(self, name: str, size: int) -> Iterator[Client]:
        """Hold memory for a request. No client gets more than it leaves free for the others."""
        client = self._clients.get(name) or Client(name, self._threads)
        size = min(size, _MOST_BYTES // 4)
        if client.bytes + size > self._free - size:
            message = "Too many requests are waiting for this model; try again shortly."
            raise Reject(message, 429, code="queue_full", headers={"Retry-After": "1"})
        self._clients[name] = client
        client.bytes += size
        self._free -= size
        try:
            yield client
        finally:
            client.bytes -= size
            self._free += size
            self._forget_idle(name)

    def _forget_idle(self, leaving: str) -> None:
        names, self._lingering = {leaving, *self._lingering}, set()
        for name in names:
            if self._clients[name].is_idle:
                del self._clients[name]
            elif not self._clients[name].bytes:
                self._lingering.add(name)


class _Interrupted(BaseException):
    """Nobody waits for the work any more."""


class _Task(threading.Thread):
    """One piece of work on a thread of its own, so that stopping it can harm no other."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="prepare", daemon=True)
        self._work = work
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._lock = threading.Lock()
        self._is_wanted, self._is_working = True, False
        self._value: Any = None
        self._errors: list[BaseException] = []
        timer = self._loop.call_later(_BRIEF_SECONDS, lambda: give_way(self.native_id))
        self.ended.add_done_callback(lambda _: timer.cancel())

    def run(self) -> None:
        try:
            try:
                with self._lock:
                    self._is_working = self._is_wanted
                if self._is_working:
                    self._value = self._work()
            finally:
                with self._lock:
                    self._is_working = False
        except _Interrupted:
            pass
        except BaseException as error:
            self._errors.append(error)
        self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def interrupt(self) -> None:
        """Raises in the thread, wherever it is: a chat template has no place to check a flag."""
        with self._lock:
            self._is_wanted = False
            if self._is_working:
                thread = ctypes.c_ulong(self.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupted))

    def result(self) -> Any:
        if self._errors:
            # Taken out, since its traceback refers back to this task and the whole request.
            raise self._errors.pop()
        return self._value
