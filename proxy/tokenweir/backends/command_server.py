"""A `url` backend with a `command`, as a replica.

While its server is not running, the port may be another backend's or a stranger's. So nothing is
sent there until the hub has said that the server is up.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import hdrs

from tokenweir.apis.endpoints import classify
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.dialects import models_in
from tokenweir.backends.on_demand import HAS_FALLBACK, OnDemand
from tokenweir.core.reply import Reply
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.util.errors import Failure, Unreachable

# How long a server that was started to be recognised is held for the request that asked.
_HAND_OVER = 1.0


class CommandServer(OnDemand):
    _pauses = (0.1, 0.4, 1.0)
    #: False for `explain`, which sends nothing.
    may_start = True
    _last_dialect: str | None = None

    def __init__(self, names: list[str], *arguments: Any) -> None:
        """`names` are the models that it is listed under, whether or not it runs."""
        super().__init__(*arguments)
        self._entries: dict[str, dict[str, Any]] = {name: {} for name in names}
        self._held: list[tuple[Lease, asyncio.TimerHandle]] = []

    async def wake(self, has_fallback: bool = False) -> Lease:
        if self._held:
            awake, timer = self._held.pop()
            timer.cancel()
            return awake
        try:
            if not self.may_start:
                raise self._asleep()
            return await super().wake(has_fallback)
        except Unreachable as failure:
            if failure.code in ("model_load_failed", "backend_asleep"):
                self.health.note_gone(failure.message)
            raise

    @contextlib.asynccontextmanager
    async def _awake_for_request(self) -> AsyncIterator[None]:
        """Keeps the lease for the request, or the server could be swapped out before that."""
        if self._held:
            yield
            return
        awake = await self.wake()
        try:
            yield
        finally:
            timer = asyncio.get_running_loop().call_later(_HAND_OVER, self._let_go)
            self._held.append((awake, timer))

    def _let_go(self) -> None:
        awake, timer = self._held.pop(0)
        timer.cancel()
        awake.release()

    async def identify(self, client: Headers, insist: bool = True) -> str | None:
        """Only a request that is on its way here asks, and what was learnt holds during sleep."""
        if self._dialect_is_set:
            return self._dialect
        known = self._last_dialect
        # Waiting for a restart here would keep the request from its fallback.
        if known and not (insist and (await self.state()).is_ready):
            return known
        # The program may have been upgraded since it last ran, so a constraint asks again.
        async with self._awake_for_request():
            found = await super().identify(client, insist)
        self._last_dialect = self._dialect or known
        return found

    async def _post_nothing(self, path: str, client: Headers) -> Reply:
        if self.apis.known(classify("POST", path).api.endpoint) is not None:
            return await super()._post_nothing(path, client)
        async with self._awake_for_request():
            return await super()._post_nothing(path, client)

    async def listing(self, client: Headers) -> Reply:
        """The same names at all times, each with what the server last said of its model."""
        try:
            listed = {entry["id"]: entry for entry in models_in(await super().listing(client))}
        except Failure:
            listed = {}
        sole = next(iter(listed.values())) if len(listed) == 1 else None
        self._entries = {name: listed.get(name, sole) or had for name, had in self._entries.items()}
        return Reply({"data": [entry | {"id": name} for name, entry in self._entries.items()]})

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        only_looks = method in ("GET", "HEAD", "OPTIONS") and hdrs.UPGRADE not in sent
        if patience is None and not only_looks:
            return await self._wake_and_send(method, path, query, sent, body)
        # A look neither starts the server, nor keeps it running, nor counts against its health.
        if not (await self.state()).is_serving:
            raise self._asleep()
        sent.popall(HAS_FALLBACK, None)
        url = self._address_request(path, query, sent)
        return await self._connection.request(method, url, sent, body, patience)

    def _asleep(self) -> Unreachable:
        message = f"The server of backend {self.backend_name} is not running; a POST starts it."
        return Unreachable(message, 503, code="backend_asleep")

    async def close(self) -> None:
        while self._held:
            self._let_go()
        await super().close()
