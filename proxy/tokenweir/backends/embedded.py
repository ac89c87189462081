"""The embedded engine as a replica. The hub runs it, and this talks to its socket."""

import asyncio
import time

from tokenweir.apis.tokenize import COUNT_CHAT
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.health import Health
from tokenweir.backends.replica import Replica
from tokenweir.config.engine import ENDPOINTS, EngineOptions
from tokenweir.config.model import Config
from tokenweir.hub.hosted_engine import EngineState
from tokenweir.hub.hub import Hub
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.net.url import Address
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, Unreachable

# A dead engine's socket refuses connections a moment before the hub hears of the death.
_NOTICE_DEATH = 0.1
#: With this header, a request does not wait for an engine that is restarting.
HAS_FALLBACK = "X-Tokenweir-Has-Fallback"


class Engine(Replica):
    def __init__(
        self, name: str, options: EngineOptions, config: Config, hub: Hub, kept: Lease
    ) -> None:
        """`kept` is from `hub.keep_engine`."""
        self._identity, socket_path = kept.value
        connection = HttpClient(name, config, socket_path=socket_path)
        super().__init__(name, Address.parse("http://engine"), connection, dialect="tokenweir")
        self.url, self.health = None, Health(f"Backend {name}")
        self.declare_apis(ENDPOINTS.values())
        self._options = options
        self._hub = hub
        self._kept = kept
        self._patience = config.timeouts.first_byte
        self._created = int(time.time())

    async def preload(self) -> None:
        if self._options.preload:
            await self._hub.preload_engine(self._identity)

    async def state(self) -> EngineState:
        return await self._hub.engine_state(self._identity)

    async def is_ready(self) -> bool:
        try:
            return (await self.state()).is_ready
        except Failure:  # The main process is frozen or gone.
            return False

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        if method != "POST" or (path not in ENDPOINTS and path != COUNT_CHAT):
            return await self._answer_unloaded(method, path)
        try:
            return await self._post(path, sent, body)
        except Unreachable as failure:
            if failure.code != "backend_unreachable":
                raise
        await asyncio.sleep(_NOTICE_DEATH)
        return await self._post(path, sent, body)

    async def _post(self, path: str, sent: Headers, body: bytes | Upload) -> UpstreamResponse:
        try:
            async with asyncio.timeout(self._patience):
                loaded = await self._hub.use_engine(self._identity, HAS_FALLBACK in sent)
        except TimeoutError:
            message = f"Backend {self.backend_name} is still waiting to load its model."
            raise Unreachable(message, 503, code="model_loading") from None
        try:
            answer = await super()._request("POST", path, "", sent, body)
        except BaseException:
            loaded.release()
            raise
        answer.on_close += (loaded.release,)
        return answer

    async def _answer_unloaded(self, method: str, path: str) -> UpstreamResponse:
        """What needs no model must neither load one nor keep one loaded."""
        if (method, path) == ("GET", "/v1/models"):
            status, json = 200, {"object": "list", "data": [await self._listing()]}
        else:
            served = ", ".join(each for each in ENDPOINTS if each.startswith("/v1/"))
            message = f"The embedded engine has no {method} {path[:200]}; it answers POST {served}."
            refusal = Reject(message, 404, code="unknown_url")
            status, json = refusal.status, refusal.json
        headers = Headers({"Content-Type": "application/json"})
        return BufferedResponse(status, headers, jsonio.dumps(json))

    async def _listing(self) -> dict[str, object]:
        context = (await self.state()).context
        named = {"id": self._options.model_id, "object": "model", "created": self._created}
        return {**named, "owned_by": "tokenweir", **({"max_model_len": context} if context else {})}

    async def close(self) -> None:
        await super().close()
        self._kept.release()
