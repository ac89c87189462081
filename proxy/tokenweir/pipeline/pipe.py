"""Bytes from one task to another, which reads them as it would a backend's answer."""

import asyncio

from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.headers import Headers
from tokenweir.util.errors import Reject


class Pipe(UpstreamResponse):
    length: int | None = None
    #: What writes to it. Closing the pipe cancels that.
    task: asyncio.Task[None] | None = None
    #: The bytes that have not been read.
    size = 0
    #: The writer waits while there are more than these.
    room = UNCOUNTED
    _has_ended = False
    _error: Reject | None = None
    _reader: asyncio.Future[None] | None = None
    _writer: asyncio.Future[None] | None = None

    def __init__(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        if data and not self._has_ended:
            self._pieces.append(data)
            self.size += len(data)
            _wake(self._reader)

    @property
    def writing_paused(self) -> bool:
        return self.size > self.room

    async def drain(self) -> None:
        while self.writing_paused:
            self._writer = asyncio.get_running_loop().create_future()
            await self._writer

    def widen(self, room: int) -> None:
        self.room = room
        _wake(self._writer)

    def end(self, error: Reject | None = None) -> None:
        """The reader gets `error` once it has had all that was written."""
        if not self._has_ended:
            self._has_ended, self._error = True, error
            _wake(self._reader)

    async def read(self) -> bytes:
        while not (self._pieces or self._has_ended):
            await self._wait_for_more()
        if not self._pieces and (error := self._error):
            self._error = None
            raise error
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.size = 0
        _wake(self._writer)
        return data

    async def _wait_for_more(self) -> None:
        self._reader = asyncio.get_running_loop().create_future()
        await self._reader

    @property
    def at_end(self) -> bool:
        return self._has_ended and not (self._pieces or self._error)

    def unread(self, data: bytes) -> None:
        if data:
            self._pieces.insert(0, data)
            self.size += len(data)

    def expect_end(self) -> None:
        pass

    def interrupt(self, reason: Reject) -> None:
        self.end(reason)

    def _let_go(self) -> None:
        self._pieces.clear()
        self.size, self._has_ended, self._error = 0, True, None
        if self.task is not None:
            self.task.cancel()
            self.task = None


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
