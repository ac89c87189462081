"""HTTP to one server."""

import ssl

from yarl import URL

from tokenweir.backends.answer import Answer, Unpacked
from tokenweir.backends.client import Client
from tokenweir.backends.lean_client import LeanClient
from tokenweir.backends.transport import Path
from tokenweir.config import Config
from tokenweir.errors import Failure
from tokenweir.headers import Headers
from tokenweir.upload import Upload


class Connection:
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
        self._path = Path(f"Backend {name}", socket_path, tls, proxy, pinned)
        self._client = Client(self._path, config)
        self._lean = LeanClient(self._path, config)
        self.open_answers = 0
        self.connect_timeout = config.timeouts.connect

    @property
    def breaks(self) -> int:
        """While this stays the same, so does the server, as far as connections can show."""
        return self._lean.breaks

    async def request(
        self,
        method: str,
        url: URL,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> Answer:
        """`patience` is a shorter limit on the server's silence, once it is connected."""
        sent["Accept-Encoding"] = "identity"
        if type(body) is bytes and self._is_usual(method, url, sent):
            answer, encoding = await self._lean.post(url, sent, body)
        else:
            answer, encoding = await self._client.request(method, url, sent, body, patience)
        try:
            answer = Unpacked(answer, encoding) if encoding else answer
        except KeyError:
            answer.close()
            message = f"{self._path.name} used a Content-Encoding that it was not offered."
            raise Failure(message, 502, code="backend_error") from None
        self.open_answers += 1
        answer.on_close = (self._note_closed,)
        return answer

    def _is_usual(self, method: str, url: URL, sent: Headers) -> bool:
        is_direct = url.scheme == "http" and self._path.proxy is None
        return method == "POST" and is_direct and "Upgrade" not in sent

    def _note_closed(self) -> None:
        self.open_answers -= 1

    async def close(self) -> None:
        self._lean.close()
        await self._client.close()
