"""Several worker processes on one port, each started anew if it dies."""

import asyncio
import contextlib
import logging
import socket
import time
from asyncio.subprocess import Process
from dataclasses import dataclass
from typing import Any

from tokenweir import child, listener
from tokenweir.config import Config
from tokenweir.errors import Failure, StartupError
from tokenweir.recipe import Recipe
from tokenweir.shared.hub import Hub
from tokenweir.shared.link import Link
from tokenweir.tally import Tally

log = logging.getLogger("tokenweir")
_MAX_BACKOFF = 30.0
# A worker that dies takes with it what it has counted since it was last asked.
_COUNT_EVERY = 2.0
_METRICS_PATIENCE = 2.0
# Beyond the grace period, for `on_finish` and `on_shutdown`.
_STOP_PATIENCE = 25.0


@dataclass(eq=False)
class _Worker:
    process: Process
    #: The methods of `worker.Worker`.
    does: Any
    linked: asyncio.Task[None]


class Workers:
    def __init__(self, recipe: Recipe, config: Config) -> None:
        self._recipe = recipe
        self._grace = config.timeouts.shutdown
        sockets = listener.bind(config.listen)
        self.url = listener.url_of(config.listen, sockets)
        # Kept open here, so that connections wait for a worker that is being replaced.
        self._shares = listener.spread(sockets, config.workers)
        self._hub = Hub(self._all_metrics)
        self._tally = Tally()
        self._workers: list[_Worker] = []
        self._tasks: list[asyncio.Task[None]] = []
        #: So that no worker starts with a config that the others are leaving.
        self._changing = asyncio.Lock()

    async def start(self) -> dict[str, str | None]:
        workers = [await self._spawn(share) for share in self._shares]
        results = await _all(workers, "start", self._recipe)
        self._tasks = [asyncio.create_task(self._keep_counting())] + [
            asyncio.create_task(self._supervise(*each))
            for each in zip(workers, self._shares, strict=True)
        ]
        devices: dict[str, str | None] = results[0]
        return devices

    async def reload(self, recipe: Recipe, config: Config) -> None:
        """All take the new config, or none does."""
        async with self._changing:
            workers, is_accepted = self._workers.copy(), False
            try:
                await _all(workers, "prepare", recipe)
                self._recipe, self._grace, is_accepted = recipe, config.timeouts.shutdown, True
            finally:
                settling = (worker.does.settle(is_accepted) for worker in workers)
                await asyncio.gather(*settling, return_exceptions=True)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for each in (each for share in self._shares for each in share):
            each.close()
        try:
            with contextlib.suppress(TimeoutError, StartupError):
                async with asyncio.timeout(self._grace + _STOP_PATIENCE):
                    await _all(self._workers, "stop")
        finally:
            await asyncio.gather(*map(self._end, self._workers.copy()))
            await self._hub.close()

    async def _spawn(self, share: list[socket.socket]) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            inherited = [each.fileno() for each in (theirs, *share)]
            process = await child.spawn(
                "tokenweir.worker", *map(str, inherited), pass_fds=inherited
            )
        link = await Link.over(ours)
        worker = _Worker(process, link.other_side, asyncio.create_task(link.serve(self._hub)))
        self._workers.append(worker)
        return worker

    async def _end(self, worker: _Worker) -> None:
        """With its link go its places in queues, quotas and engines."""
        worker.linked.cancel()
        await asyncio.wait([worker.linked])
        # It exits once it has no link, having flushed what its plugins printed.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.process.wait(), 1)
        await child.kill(worker.process)
        self._tally.bury(worker)
        if worker in self._workers:
            self._workers.remove(worker)

    async def _supervise(self, worker: _Worker, share: list[socket.socket]) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            ending = await child.ending(worker.process)
            await self._end(worker)
            if time.monotonic() - started > _MAX_BACKOFF:
                backoff = 0.0
            # Connections can wait for a replacement, but not for one that is long in coming.
            if backoff or self._changing.locked():
                listener.stop_dealing(share)
            log.error("Worker %d %s; replacing it in %g s", worker.process.pid, ending, backoff)
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, 0.5), _MAX_BACKOFF)
            async with self._changing:
                worker = await self._spawn(share)
                try:
                    await _all([worker], "start", self._recipe)
                except StartupError as error:
                    log.error("A worker did not start: %s", error)
                    await self._end(worker)

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(_COUNT_EVERY)
            await asyncio.gather(*map(self._count, self._workers))

    async def _count(self, worker: _Worker) -> None:
        with contextlib.suppress(TimeoutError, Failure):
            async with asyncio.timeout(_METRICS_PATIENCE):
                self._tally.reports[worker] = await worker.does.metrics()

    async def _all_metrics(self) -> bytes:
        await asyncio.gather(*map(self._count, self._workers))
        return self._tally.render()


async def _all(workers: list[_Worker], method: str, *arguments: object) -> list[Any]:
    """Wait for every one, even after a failure."""
    calls = (getattr(worker.does, method)(*arguments) for worker in workers)
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise StartupError(str(result)) from result
    return results
