"""HTTP to one server."""

import ssl

from yarl import URL

from tokenweir.backends.client.aiohttp_client import AiohttpClient
from tokenweir.backends.client.common import Peer
from tokenweir.backends.client.httptools_client import HttptoolsClient
from tokenweir.backends.client.response import DecompressedResponse, UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.util.errors import Failure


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
        sent["Accept-Encoding"] = "identity"
        if type(body) is bytes and self._is_usual(method, url, sent):
            answer, encoding = await self._httptools.post(url, sent, body)
        else:
            answer, encoding = await self._client.request(method, url, sent, body, patience)
        try:
            answer = DecompressedResponse(answer, encoding) if encoding else answer
        except KeyError:
            answer.close()
            message = f"{self._peer.name} used a Content-Encoding that it was not offered."
            raise Failure(message, 502, code="backend_error") from None
        self.open_answers += 1
        answer.on_close = (self._note_closed,)
        return answer

    def _is_usual(self, method: str, url: URL, sent: Headers) -> bool:
        is_direct = url.scheme == "http" and self._peer.proxy is None
        return method == "POST" and is_direct and "Upgrade" not in sent

    def _note_closed(self) -> None:
        self.open_answers -= 1

    async def close(self) -> None:
        self._httptools.close()
        await self._client.close()
