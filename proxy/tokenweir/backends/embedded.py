"""The embedded engine as a replica. The hub runs it, and this talks to its socket."""

import re
import time
from typing import Any

from tokenweir.backends.client.http_client import HttpClient
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.health import Health
from tokenweir.backends.on_demand import OnDemand
from tokenweir.config.engine import ENDPOINTS, EngineOptions
from tokenweir.config.model import Config
from tokenweir.hub.hub import Hub
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.net.url import Address
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject

# Features of other servers. Asking for one gets the same error as any other missing feature.
_OTHERS_HAVE = re.compile(
    r"(/v\d+)?/(audio|images|videos|moderations|realtime|files|uploads|batches|fine_tuning"
    r"|vector_stores|assistants|threads|conversations|responses|messages|score|classify|pooling"
    r"|embed|tts|slots|props|lora-adapters)(/|$)"
)


class Engine(OnDemand):
    def __init__(
        self, name: str, options: EngineOptions, config: Config, hub: Hub, kept: Lease
    ) -> None:
        """`kept` is from `hub.keep_engine`."""
        _, socket_path = kept.value
        connection = HttpClient(name, config, socket_path=socket_path)
        super().__init__(name, Address.parse("http://engine"), connection, dialect="tokenweir")
        self.url, self.health = None, Health(f"Backend {name}")
        self.declare_apis(ENDPOINTS.values())
        self._options = options
        self.attach(hub, kept, config.timeouts.first_byte, bool(options.preload))
        self._created = int(time.time())

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        if method != "POST" or path not in ENDPOINTS:
            return await self._answer_unloaded(method, path)
        return await self._wake_and_send(method, path, "", sent, body)

    async def figures(self) -> dict[str, Any]:
        """For `/metrics`, which must not load the model. One that is not loaded has none."""
        try:
            asking = super()._request("GET", "/figures", "", Headers(), b"")
            return dict((await self._probe_with(asking)).json)
        except Failure:
            return {}

    async def _answer_unloaded(self, method: str, path: str) -> UpstreamResponse:
        """What needs no model must neither load one nor keep one loaded."""
        if (method, path) == ("GET", "/v1/models"):
            status, json = 200, {"object": "list", "data": await self._listing()}
        else:
            served = ", ".join(each for each in ENDPOINTS if each.startswith("/v1/"))
            message = f"The embedded engine has no {method} {path[:200]}; it answers POST {served}."
            if method == "POST" and _OTHERS_HAVE.match(path):
                refusal = Reject(message, param="model", code="unsupported_parameter")
            else:
                refusal = Reject(message, 404, code="unknown_url")
            status, json = refusal.status, refusal.json
        headers = Headers({"Content-Type": "application/json"})
        return BufferedResponse(status, headers, jsonio.dumps(json))

    async def _listing(self) -> list[dict[str, object]]:
        context = (await self.state()).context
        base = self._options.model_id
        entry = {"id": base, "object": "model", "created": self._created, "owned_by": "tokenweir"}
        entry |= {"max_model_len": context} if context else {}
        return [entry, *({**entry, "id": name, "parent": base} for name in self._options.adapters)]
