"""The embedded engine as a replica: a child process on a private socket, restarted if it dies."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process

from tokenweir.backends.address import Address
from tokenweir.backends.answer import Answer
from tokenweir.backends.connection import Connection
from tokenweir.backends.replica import Replica
from tokenweir.config import Config
from tokenweir.engine.options import EngineOptions
from tokenweir.errors import StartupError, Unreachable
from tokenweir.headers import Headers
from tokenweir.upload import Upload

log = logging.getLogger("tokenweir")
_WAIT_FOR_ENGINE = 30.0
_MAX_BACKOFF = 30.0
_STABLE_AFTER = 60.0


class Engine(Replica):
    def __init__(self, name: str, options: EngineOptions, config: Config) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tokenweir-")
        self._socket_path = os.path.join(self._folder.name, "engine")
        connection = Connection(name, config, socket_path=self._socket_path)
        super().__init__(name, Address.parse("http://engine"), connection, dialect="tokenweir")
        self.url = None
        #: Where and how the model runs, in words.
        self.device: str | None = None
        self._options = options
        self._process: Process | None = None
        self._ready = asyncio.Event()
        self._supervising: asyncio.Task[None] | None = None

    async def start(self) -> None:
        log.info("Backend %s is loading %s", self.backend_name, self._options.model)
        try:
            process = await self._launch()
        finally:
            # If it failed, the requests that wait for it must not hold up the exit.
            self._ready.set()
        self._supervising = asyncio.create_task(self._supervise(process))

    async def is_ready(self) -> bool:
        return self._ready.is_set() and self.device is not None

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> Answer:
        if not self._ready.is_set():
            try:
                await asyncio.wait_for(self._ready.wait(), _WAIT_FOR_ENGINE)
            except TimeoutError:
                message = f"Backend {self.backend_name} is still loading its model."
                retry = {"Retry-After": "5"}
                raise Unreachable(message, 503, code="model_loading", headers=retry) from None
        return await super()._request(method, path, query, sent, body, patience)

    async def _launch(self) -> Process:
        options = json.dumps(dataclasses.asdict(self._options))
        # The engine exits when its stdin closes, so it cannot outlive us. Its own session keeps
        # Ctrl-C from reaching it while requests drain.
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tokenweir.engine", self._socket_path, options),
            stdin=PIPE,
            stdout=PIPE,
            start_new_session=True,
        )
        assert process.stdout is not None
        report = json.loads(await process.stdout.readline() or "{}")
        if "device" not in report:
            ending = _ending(await process.wait())
            problem = report.get("error") or f"the engine {ending} while loading the model"
            raise StartupError(f"backend {self.backend_name}: {problem}")
        self.device = report["device"]
        self._ready.set()
        return process

    async def _supervise(self, process: Process) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            ending = _ending(await process.wait())
            self._ready.clear()
            if time.monotonic() - started > _STABLE_AFTER:
                backoff = 0.0
            log.error("The engine of backend %s %s; restarting it", self.backend_name, ending)
            while not self._ready.is_set():
                await asyncio.sleep(backoff)
                backoff = min(max(2 * backoff, 0.5), _MAX_BACKOFF)
                try:
                    process = await self._launch()
                except (StartupError, OSError) as error:
                    log.error("%s; trying again in %g s", error, backoff)

    async def close(self) -> None:
        if self._supervising is not None:
            self._supervising.cancel()
        await super().close()
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
        self._folder.cleanup()


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
