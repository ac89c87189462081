"""HTTP to one server."""

import logging
import ssl

from aiohttp import hdrs
from yarl import URL

from tokenweir.backends.client.aiohttp_client import AiohttpClient
from tokenweir.backends.client.common import Crossed, Peer, is_sent_once
from tokenweir.backends.client.httptools_client import HttptoolsClient
from tokenweir.backends.client.response import DecompressedResponse, UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.util.errors import Failure

log = logging.getLogger("tokenweir")


class HttpClient:
    """A pool of connections to one server."""

    def __init__(
        self,
        name: str,
        config: Config,
        *,
        socket_path: str | None = None,
        tls: ssl.SSLContext | None = None,
        proxy: URL | None = None,
        pinned: str = "",
    ) -> None:
        self._peer = Peer(f"Backend {name}", socket_path, tls, proxy, pinned)
        self._client = AiohttpClient(self._peer, config)
        self._httptools = HttptoolsClient(self._peer, config)
        self.open_answers = 0
        self.connect_timeout = config.timeouts.connect

    @property
    def breaks(self) -> int:
        """While this stays the same, so does the server, as far as connections can show."""
        return self._httptools.breaks

    async def request(
        self,
        method: str,
        url: URL,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        """`patience` is a shorter limit on the server's silence, once it is connected."""
        sent[hdrs.ACCEPT_ENCODING] = "identity"
        # An upload can be read only once, so it cannot risk a connection that is closing either.
        may_reuse = type(body) is bytes and not is_sent_once(sent)
        while True:
            try:
                if type(body) is bytes and self._is_usual(method, sent):
                    asking = self._httptools.post(url, sent, body, may_reuse)
                else:
                    asking = self._client.request(method, url, sent, body, may_reuse, patience)
                answer, encoding = await asking
                break
            except Crossed:
                log.debug("A close by %s crossed a request; sending it again", self._peer.name)
                may_reuse = False
        try:
            answer = DecompressedResponse(answer, encoding) if encoding else answer
        except KeyError:
            answer.close()
            message = f"{self._peer.name} used a Content-Encoding that it was not offered."
            raise Failure(message, 502, code="backend_error") from None
        self.open_answers += 1
        answer.on_close = (self._note_closed,)
        return answer

    def _is_usual(self, method: str, sent: Headers) -> bool:
        return method == "POST" and self._peer.proxy is None and hdrs.UPGRADE not in sent

    def _note_closed(self) -> None:
        self.open_answers -= 1

    async def close(self) -> None:
        self._httptools.close()
        await self._client.close()
