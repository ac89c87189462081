"""What the main process can ask of a worker."""

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING

from prometheus_client import Metric

from tokenweir.config.source import ConfigSource
from tokenweir.hub.lease import Lease
from tokenweir.hub.rpc import Rpc
from tokenweir.pipeline.services import Services
from tokenweir.process import tuning
from tokenweir.process.watchdog import watchdog
from tokenweir.server.server import Server

if TYPE_CHECKING:
    from tokenweir.debug.inspector.recorder import Outgoing, Recorder, Report


class WorkerCalls:
    _server: Server
    _recorder: "Recorder"

    def __init__(self, rpc: Rpc, sockets: list[socket.socket]) -> None:
        self._services = Services(rpc.other_side)
        self._sockets = sockets
        self._stack = contextlib.ExitStack()

    async def start(self, source: ConfigSource, is_inspected: bool) -> dict[str, str | None]:
        # The main process decides how long this may take.
        with watchdog.excused():
            self._server = Server(source.make(), self._sockets, self._services)
            if is_inspected:
                from tokenweir.debug.inspector.recorder import recording

                workers = self._server.app.config.workers
                self._recorder = self._stack.enter_context(recording(self._server, workers))
            await self._server.start()
        watchdog.note_started()
        tuning.note_started()
        return await self._server.app.router.devices()

    async def prepare(self, source: ConfigSource) -> None:
        with watchdog.interruptible():
            config = source.make()
        await self._server.prepare(config)

    async def settle(self, is_accepted: bool) -> None:
        self._server.settle(is_accepted)

    async def metrics(self) -> list[Metric]:
        return self._services.metrics.collect()

    # The next three are the inspector's.

    async def collect(self, known: set[str]) -> "Report":
        return await self._recorder.collect(known)

    async def send(self, outgoing: "Outgoing") -> Lease:
        return await self._recorder.send(outgoing)

    async def sent(self, id: str) -> None:
        await self._recorder.sent(id)

    async def stop(self) -> None:
        with self._stack:
            if hasattr(self, "_server"):
                await self._server.stop()


async def answer(to_main: socket.socket, *sockets: socket.socket) -> None:
    """Until the main process closes the link."""
    watchdog.start()
    rpc = await Rpc.over(to_main)
    listening = asyncio.create_task(rpc.fail_calls_in_silence())
    await rpc.serve(WorkerCalls(rpc, list(sockets)))
    listening.cancel()
