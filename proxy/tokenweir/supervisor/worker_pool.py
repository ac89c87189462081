"""Several worker processes on one port, each started anew if it dies or hangs."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from dataclasses import dataclass
from typing import Any

from tokenweir.config.model import Config
from tokenweir.config.source import ConfigSource
from tokenweir.hub.hub import Hub
from tokenweir.hub.rpc import Rpc
from tokenweir.process.child import Child
from tokenweir.process.watchdog import watchdog
from tokenweir.server import listener
from tokenweir.telemetry.aggregate import Aggregate
from tokenweir.util.errors import Failure, StartupError

log = logging.getLogger("tokenweir")
_MAX_BACKOFF = 30.0
# A worker that dies takes with it what it has counted since it was last asked. Being asked also
# tells a worker that the main process is not frozen.
_COUNT_EVERY = 2.0
_METRICS_PATIENCE = 2.0
# Beyond the grace period, for `on_finish` and `on_shutdown`.
STOP_PATIENCE = 5.0
# How long connections wait for a replacement, before the other workers take its share.
_HOLD_CONNECTIONS = 10.0


@dataclass(eq=False)
class _Worker:
    child: Child
    #: The methods of `worker_calls.WorkerCalls`.
    does: Any
    linked: asyncio.Task[None]
    has_started: bool = False


class Workers:
    def __init__(self, source: ConfigSource, config: Config) -> None:
        self._source = source
        self._grace = config.timeouts.shutdown
        sockets = listener.bind(config.listen)
        self.url = listener.url_of(config.listen, sockets)
        # Kept open here, so that connections wait for a worker that is being replaced.
        self._shares = listener.spread(sockets, config.workers)
        self._hub = Hub(self._all_metrics)
        self._aggregate = Aggregate()
        self._workers: list[_Worker] = []
        self._is_inspected = False
        self._tasks: list[asyncio.Task[None]] = []
        #: Calls that must reach the workers even if the reload that made them is superseded.
        self._settling: set[asyncio.Future[Any]] = set()

    async def start(self) -> dict[str, str | None]:
        self._tasks = [asyncio.create_task(self._keep_counting())]
        workers = [await self._spawn(share) for share in self._shares]
        starts = [asyncio.create_task(self._start(worker)) for worker in workers]
        try:
            devices, *_ = await asyncio.gather(*starts)
        finally:
            for each in starts:
                each.cancel()
        self._tasks += [
            asyncio.create_task(self._supervise(*each))
            for each in zip(workers, self._shares, strict=True)
        ]
        return devices

    def inspecting(self, config: Config, port: int) -> contextlib.AbstractAsyncContextManager[Any]:
        """Call this before `start`."""
        from tokenweir.debug.inspector.site import inspecting_workers

        def recorders() -> list[Any]:
            return [worker.does for worker in self._workers if worker.has_started]

        self._is_inspected = True
        return inspecting_workers(config, self.url, recorders, port)

    async def reload(self, source: ConfigSource, config: Config) -> None:
        """All take the new config, or none does. A worker that dies or hangs has no say."""
        asked: dict[_Worker, asyncio.Task[bool]] = {}
        try:
            while True:
                # Each time round, since a replacement may have started with the old config.
                for worker in self._workers:
                    if worker.has_started and worker not in asked:
                        asked[worker] = asyncio.create_task(_prepare(worker, source))
                for answered in filter(asyncio.Task.done, asked.values()):
                    answered.result()
                if not (waiting := [each for each in asked.values() if not each.done()]):
                    break
                await asyncio.wait(waiting, timeout=0.25)
        finally:
            for worker, preparing in asked.items():
                if not preparing.done():
                    preparing.cancel()
                    # A worker whose event loop is blocked would not see the cancellation.
                    worker.child.send_signal(signal.SIGHUP)
                elif not preparing.cancelled():
                    preparing.exception()  # Only the first failure is reported.
        if asked and not any(each.result() for each in asked.values()):
            raise StartupError("every worker died or hung while it prepared the new config")
        self._source, self._grace = source, config.timeouts.shutdown
        for worker in self._workers:
            if not worker.has_started:
                worker.child.kill("was still starting with the old config")
        await asyncio.shield(self._settle(is_accepted=True))

    def drop_prepared(self) -> None:
        self._settle(is_accepted=False)

    def _settle(self, is_accepted: bool) -> asyncio.Future[Any]:
        calls = (each.does.settle(is_accepted) for each in self._workers if each.has_started)
        self._settling.add(settling := asyncio.gather(*calls, return_exceptions=True))
        settling.add_done_callback(self._settling.discard)
        return settling

    async def stop(self) -> None:
        for supervising in self._tasks[1:]:
            supervising.cancel()
        for each in (each for share in self._shares for each in share):
            each.close()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._grace + STOP_PATIENCE - 1):
                    calls = (worker.does.stop() for worker in self._workers)
                    await asyncio.gather(*calls, return_exceptions=True)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*map(self._end, self._workers.copy()))
            await self._hub.close()

    async def _spawn(self, share: list[socket.socket]) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_spawned:
            unless_spawned.enter_context(ours)
            inherited = [each.fileno() for each in (theirs, *share)]
            child = await Child.spawn(
                "tokenweir.supervisor.worker", *map(str, inherited), pass_fds=inherited
            )
            unless_spawned.pop_all()
        rpc = await Rpc.over(ours)
        worker = _Worker(child, rpc.other_side, asyncio.create_task(rpc.serve(self._hub)))
        self._workers.append(worker)
        # A process that a plugin forked may hold the link open after the worker has gone.
        child.ending.add_done_callback(lambda _: worker.linked.cancel())
        return worker

    async def _start(self, worker: _Worker) -> dict[str, str | None]:
        try:
            devices: dict[str, str | None] = await worker.does.start(
                self._source, self._is_inspected
            )
        except Exception as error:
            raise StartupError(str(error)) from error
        worker.has_started = True
        return devices

    async def _end(self, worker: _Worker) -> None:
        """With its link go its places in queues, quotas and engines."""
        worker.linked.cancel()
        await asyncio.wait([worker.linked])
        # It exits once it has no link, having flushed what its plugins printed.
        await asyncio.wait([worker.child.ending], timeout=1)
        await worker.child.end()
        self._aggregate.bury(worker)
        if worker in self._workers:
            self._workers.remove(worker)

    async def _supervise(self, worker: _Worker, share: list[socket.socket]) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            ending = await asyncio.shield(worker.child.ending)
            await self._end(worker)
            if worker.has_started and time.monotonic() - started > _MAX_BACKOFF:
                backoff = 0.0
            log.error("Worker %d %s; replacing it in %g s", worker.child.pid, ending, backoff)
            source, due = self._source, time.monotonic() + backoff
            try:
                # Connections can wait for a replacement, but not for one that is long in coming.
                if backoff:
                    listener.stop_dealing(share)
                # A reload may have mended what kept it from starting.
                while time.monotonic() < due and source is self._source:
                    await asyncio.sleep(0.1)
                patience = watchdog.patience if backoff else _HOLD_CONNECTIONS
                worker = await self._spawn(share)
                await asyncio.wait_for(self._start(worker), patience)
            except TimeoutError:
                worker.child.kill(f"did not start within {patience:.0f} s")
            except (StartupError, OSError) as error:
                log.error("A worker did not start: %s", error)
                await self._end(worker)
            backoff = min(max(2 * backoff, 0.5), _MAX_BACKOFF)

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(_COUNT_EVERY)
            await asyncio.gather(*map(self._count, self._workers))

    async def _count(self, worker: _Worker) -> None:
        with contextlib.suppress(TimeoutError, Failure):
            async with asyncio.timeout(_METRICS_PATIENCE):
                self._aggregate.reports[worker] = await worker.does.metrics()

    async def _all_metrics(self) -> bytes:
        await asyncio.gather(*map(self._count, self._workers))
        return self._aggregate.render()


async def _prepare(worker: _Worker, source: ConfigSource) -> bool:
    """False if the worker has gone."""
    try:
        await worker.does.prepare(source)
    except Exception as error:
        if worker.linked.done():
            return False
        raise StartupError(str(error)) from error
    return True
