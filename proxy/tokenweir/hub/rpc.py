"""Calls between the main process and a worker, either way, over a socket that only they hold."""

import asyncio
import functools
import itertools
import pickle
import socket
import struct
from typing import Any, Self

from tokenweir.hub.lease import Lease
from tokenweir.process.child import Pulse
from tokenweir.util.errors import Failure

_SIZE = struct.Struct("I")


class Rpc:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[tuple[str, Any]]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._lent: dict[int, Lease] = {}
        self._has_heard = self._is_silent = False
        #: The async methods of what the other side serves.
        self.other_side: Any = _StandIn(self)

    @classmethod
    async def over(cls, connected: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connected))

    async def serve(self, served: object) -> None:
        """Until the other side is gone. Whatever it had on lease is then released."""
        try:
            while True:
                (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
                self._receive(served, *pickle.loads(await self._reader.readexactly(size)))
                self._has_heard, self._is_silent = True, False
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.close()
            for number in [*self._answering, *reversed(self._lent)]:
                self._take_back(number, ())
            for number in list(self._asked):
                self._receive(served, "raised", number, _gone())

    async def fail_calls_in_silence(self) -> None:
        """For when the other side sends something every few seconds, unless it is frozen."""

        def take_beat() -> bool:
            has_heard, self._has_heard = self._has_heard, False
            return has_heard

        while True:
            await Pulse(take_beat).stopped()
            self._is_silent = True
            for number in list(self._asked):
                self._send("release", number, ())
                self._receive(None, "raised", number, _silent())

    async def ask(self, method: str, *arguments: object) -> Any:
        if self._writer.is_closing():
            raise _gone()
        if self._is_silent:
            raise _silent()
        number = next(self._numbers)
        self._asked[number] = answer = asyncio.get_running_loop().create_future()
        self._send("call", number, (method, arguments))
        try:
            kind, value = await answer
        except asyncio.CancelledError:
            self._send("release", number, ())
            raise
        finally:
            del self._asked[number]
        if kind == "raised":
            raise value
        if kind == "lent":
            return Lease(lambda *used: self._send("release", number, used), value)
        return value

    def _receive(self, served: object, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            self._answering[number] = task = asyncio.create_task(
                self._answer(served, number, *content)
            )
            task.add_done_callback(lambda _: self._answering.pop(number))
        elif kind == "release":
            self._take_back(number, content)
        elif (answer := self._asked.get(number)) and not answer.done():
            answer.set_result((kind, content))

    async def _answer(
        self, served: object, number: int, method: str, arguments: tuple[object, ...]
    ) -> None:
        try:
            result = await getattr(served, method)(*arguments)
        except Exception as error:
            return self._send("raised", number, error)
        if not isinstance(result, Lease):
            return self._send("returned", number, result)
        self._lent[number] = result
        return self._send("lent", number, result.value)

    def _take_back(self, number: int, used: tuple[object, ...]) -> None:
        if number in self._lent:
            self._lent.pop(number).release(*used)
        elif number in self._answering:
            self._answering[number].cancel()

    def _send(self, kind: str, number: int, content: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((kind, number, content))
            self._writer.write(_SIZE.pack(len(data)) + data)


class _StandIn:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._rpc.ask, method)


def _gone() -> Failure:
    return Failure("One of the proxy's processes has ended.", 503, code="internal_error")


def _silent() -> Failure:
    return Failure("The proxy's main process is not answering.", 503, code="internal_error")
