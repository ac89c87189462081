"""The embedded engine as a replica: loaded when it is wanted, and unloaded when it is not."""

import asyncio
import math
import os
import tempfile
import time

from tokenweir import jsonio
from tokenweir.backends.address import Address
from tokenweir.backends.answer import Answer, StoredAnswer
from tokenweir.backends.connection import Connection
from tokenweir.backends.engine_process import EngineProcess
from tokenweir.backends.replica import Replica
from tokenweir.backends.residency import Residency
from tokenweir.config import Config
from tokenweir.engine.options import ENDPOINTS, EngineOptions
from tokenweir.errors import Reject, StartupError, Unreachable
from tokenweir.headers import Headers
from tokenweir.upload import Upload

# A dead engine's socket refuses connections a moment before we hear of the death.
_NOTICE_DEATH = 0.1


class Engine(Replica):
    def __init__(
        self, name: str, options: EngineOptions, config: Config, residency: Residency
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tokenweir-")
        socket_path = os.path.join(self._folder.name, "engine")
        connection = Connection(name, config, socket_path=socket_path)
        connection.answers.on_close = self._leave
        super().__init__(name, Address.parse("http://engine"), connection, dialect="tokenweir")
        self.url = None
        self.process = EngineProcess(name, options, socket_path, residency)
        self._options = options
        self._residency = residency
        self._patience = config.timeouts.first_byte
        self._created = int(time.time())
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_starting = bool(options.preload)

    async def start(self) -> None:
        if not self._options.preload:
            return
        await self._residency.enter(self.process)
        await self.process.settled()
        if self.process.problem:
            raise StartupError(f"backend {self.backend_name}: {self.process.problem}")
        self._is_starting = False
        self._leave()

    async def is_ready(self) -> bool:
        """A model that is merely not loaded is ready to be."""
        is_expected = self._options.preload and self._residency.holds(self.process)
        if self._is_starting or is_expected:
            return self.process.is_serving
        return not self.process.seconds_to_retry

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> Answer:
        if method != "POST" or path not in ENDPOINTS:
            return self._answer_unloaded(method, path)
        try:
            async with asyncio.timeout(self._patience):
                await self._enter()
        except TimeoutError:
            message = f"Backend {self.backend_name} is still waiting to load its model."
            raise Unreachable(message, 503, code="model_loading") from None
        try:
            try:
                return await super()._request(method, path, query, sent, body, patience)
            except Unreachable:
                await asyncio.sleep(_NOTICE_DEATH)
                await self._wait_until_serving()
                return await super()._request(method, path, query, sent, body, patience)
        except BaseException:
            self._leave()
            raise

    async def _enter(self) -> None:
        # First, so that a model that cannot load does not push out one that can.
        if self.process.seconds_to_retry:
            raise self._load_failure()
        await self._residency.enter(self.process)
        try:
            await self._wait_until_serving()
        except BaseException:
            self._leave()
            raise

    async def _wait_until_serving(self) -> None:
        await self.process.settled()
        if self.process.problem:
            raise self._load_failure()

    def _load_failure(self) -> Unreachable:
        message = f"Backend {self.backend_name} could not load its model: {self.process.problem}"
        retry = {"Retry-After": str(math.ceil(self.process.seconds_to_retry))}
        return Unreachable(message, 503, code="model_load_failed", headers=retry)

    def _leave(self) -> None:
        residency, process = self._residency, self.process
        residency.leave(process)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if process.problem and not self._options.preload:
            residency.unload_if_unused(process)
        elif idle := self._options.idle_unload:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(idle, residency.unload_if_unused, process)

    def _answer_unloaded(self, method: str, path: str) -> Answer:
        """What needs no model must neither load one nor keep one loaded."""
        status, json = 200, {"object": "list", "data": [self._listing()]}
        if (method, path) != ("GET", "/v1/models"):
            served = ", ".join(each for each in ENDPOINTS if each.startswith("/v1/"))
            message = f"The embedded engine has no {method} {path[:200]}; it answers POST {served}."
            status, json = 404, Reject(message, 404, code="unknown_url").json
            if path in ("/v1/responses", "/v1/messages"):
                status, json = 400, Reject(message, 400, "model", "unsupported_parameter").json
        headers = Headers({"Content-Type": "application/json"})
        return StoredAnswer(status, headers, jsonio.dumps(json))

    def _listing(self) -> dict[str, object]:
        context = {"max_model_len": self.process.context} if self.process.context else {}
        named = {"id": self._options.model_id, "object": "model", "created": self._created}
        return {**named, "owned_by": "tokenweir", **context}

    async def close(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        await self.process.close()
        await super().close()
        self._folder.cleanup()
