"""What the main process can ask of a worker."""

import asyncio
import socket

from prometheus_client import Metric

from tokenweir.config.source import ConfigSource
from tokenweir.hub.rpc import Rpc
from tokenweir.pipeline.services import Services
from tokenweir.process import tuning
from tokenweir.process.watchdog import watchdog
from tokenweir.server.server import Server


class WorkerCalls:
    _server: Server

    def __init__(self, rpc: Rpc, sockets: list[socket.socket]) -> None:
        self._services = Services(rpc.other_side)
        self._sockets = sockets

    async def start(self, source: ConfigSource) -> dict[str, str | None]:
        # The main process decides how long this may take.
        with watchdog.excused():
            self._server = Server(source.make(), self._sockets, self._services)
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

    async def stop(self) -> None:
        if hasattr(self, "_server"):
            await self._server.stop()


async def answer(to_main: socket.socket, *sockets: socket.socket) -> None:
    """Until the main process closes the link."""
    watchdog.start()
    rpc = await Rpc.over(to_main)
    listening = asyncio.create_task(rpc.fail_calls_in_silence())
    await rpc.serve(WorkerCalls(rpc, list(sockets)))
    listening.cancel()
