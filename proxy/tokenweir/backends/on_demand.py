"""A replica whose process the hub starts when a request needs it."""

import asyncio

from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.hub.hosted_engine import EngineState
from tokenweir.hub.hub import Hub
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.util.errors import Failure, Unreachable

#: With this header, a request does not wait for a process that is restarting.
HAS_FALLBACK = "X-Tokenweir-Has-Fallback"


class OnDemand(Replica):
    #: A dead process refuses connections a moment before the hub hears of the death, so a refused
    #: request is tried again after each of these pauses.
    _pauses: tuple[float, ...] = (0.1,)
    _kept: Lease | None = None

    def attach(self, hub: Hub, kept: Lease, patience: float, preloads: bool) -> None:
        """`kept` is from `hub.keep_engine`. A request waits `patience` seconds for the process."""
        self._hub, self._kept, self._patience = hub, kept, patience
        self._preloads = preloads
        self._identity: str = kept.value[0]

    async def preload(self) -> None:
        if self._preloads:
            await self._hub.preload_engine(self._identity)

    async def state(self) -> EngineState:
        return await self._hub.engine_state(self._identity)

    async def is_ready(self) -> bool:
        try:
            return (await self.state()).is_ready
        except Failure:  # The main process is frozen or gone.
            return False

    async def wake(self, has_fallback: bool = False) -> Lease:
        """Wait until it is serving. It then stays so until the lease is released."""
        try:
            async with asyncio.timeout(self._patience):
                return await self._hub.use_engine(self._identity, has_fallback)
        except TimeoutError:
            message = f"Backend {self.backend_name} is still waiting to load its model."
            raise Unreachable(message, 503, code="model_loading") from None

    async def _wake_and_send(
        self, method: str, path: str, query: str, sent: Headers, body: bytes | Upload
    ) -> UpstreamResponse:
        has_fallback, pauses = bool(sent.popall(HAS_FALLBACK, None)), iter(self._pauses)
        while True:
            awake = await self.wake(has_fallback)
            try:
                answer = await super()._request(method, path, query, sent, body)
            except BaseException as error:
                awake.release()
                is_refused = isinstance(error, Unreachable) and error.code == "backend_unreachable"
                if not is_refused or (pause := next(pauses, None)) is None:
                    raise
            else:
                answer.on_close += (awake.release,)
                return answer
            await asyncio.sleep(pause)

    async def close(self) -> None:
        await super().close()
        if self._kept is not None:
            self._kept.release()
