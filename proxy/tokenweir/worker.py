"""A worker's process: `python -m tokenweir.worker LINK SOCKET...`, with inherited descriptors."""

import socket
import sys

from prometheus_client import Metric

from tokenweir import child, eventloop, process
from tokenweir.recipe import Recipe
from tokenweir.server import Server
from tokenweir.services import Services
from tokenweir.shared.link import Link


class Worker:
    """What the main process can ask of it."""

    _server: Server

    def __init__(self, link: Link, sockets: list[socket.socket]) -> None:
        self._services = Services(link.other_side)
        self._sockets = sockets

    async def start(self, recipe: Recipe) -> dict[str, str | None]:
        self._server = Server(recipe.make(), self._sockets, self._services)
        await self._server.start()
        process.note_started()
        return await self._server.proxy.router.devices()

    async def prepare(self, recipe: Recipe) -> None:
        await self._server.prepare(recipe.make())

    async def settle(self, is_accepted: bool) -> None:
        await self._server.settle(is_accepted)

    async def metrics(self) -> list[Metric]:
        return self._services.metrics.collect()

    async def stop(self) -> None:
        if hasattr(self, "_server"):
            await self._server.stop()


async def _run(to_main: socket.socket, *sockets: socket.socket) -> None:
    link = await Link.over(to_main)
    await link.serve(Worker(link, list(sockets)))


if __name__ == "__main__":
    child.tie_to_parent()
    process.set_up()
    inherited = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
    for each in inherited:
        each.set_inheritable(False)
    eventloop.run(_run(*inherited))
