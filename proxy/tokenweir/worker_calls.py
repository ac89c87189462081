"""What the main process can ask of a worker."""

import asyncio
import socket

from prometheus_client import Metric

from tokenweir import process
from tokenweir.recipe import Recipe
from tokenweir.server import Server
from tokenweir.services import Services
from tokenweir.shared.link import Link
from tokenweir.watchdog import watchdog


class WorkerCalls:
    _server: Server

    def __init__(self, link: Link, sockets: list[socket.socket]) -> None:
        self._services = Services(link.other_side)
        self._sockets = sockets

    async def start(self, recipe: Recipe) -> dict[str, str | None]:
        # The main process decides how long this may take.
        with watchdog.excused():
            self._server = Server(recipe.make(), self._sockets, self._services)
            await self._server.start()
        watchdog.note_started()
        process.note_started()
        return await self._server.proxy.router.devices()

    async def prepare(self, recipe: Recipe) -> None:
        with watchdog.interruptible():
            config = recipe.make()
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
    link = await Link.over(to_main)
    listening = asyncio.create_task(link.fail_calls_in_silence())
    await link.serve(WorkerCalls(link, list(sockets)))
    listening.cancel()
