"""Hand the proxy a request from within its own process."""

import re
from typing import Any
from urllib.parse import quote

from tokenweir.config.model import Config
from tokenweir.net import headers
from tokenweir.pipeline.client_connection import http_server
from tokenweir.server.app import App
from tokenweir.server.memory_transport import MemoryTransport
from tokenweir.util.errors import suggest

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Injection(MemoryTransport):
    """One request's connection. What comes back is dropped, since the trace has it."""

    def __init__(
        self, app: App, method: str, path: str, sent: headers.Headers, host: str = ""
    ) -> None:
        """Raises ValueError for a request that the chain would never see."""
        if not re.fullmatch(r"[A-Z]+", method):
            raise ValueError(f"{method!r} is not an HTTP method")
        if not path.startswith("/"):
            raise ValueError("the path must start with a slash, as /v1/chat/completions does")
        super().__init__(http_server(app.handle, app.config))
        sent = headers.without_framing(sent)
        if host:
            sent["Host"] = host
        self._start = method, quote(path, safe="/?&=%:;@+,$!*'()[]"), headers.sendable(sent)

    async def send(self, body: bytes) -> None:
        """Until the exchange has ended. Cancelling this hangs up."""
        await self.exchange(*self._start, body)

    def write(self, data: Any) -> None:
        pass


def parse_headers(lines: list[str]) -> headers.Headers:
    parsed = headers.Headers()
    for line in filter(str.strip, lines):
        name, colon, value = line.partition(":")
        if not (colon and _TOKEN.fullmatch(name.strip())):
            # Without quoting it, as it may be a key.
            raise ValueError("write each header as `Name: value`")
        parsed.add(name.strip(), value.strip())
    return parsed


def use_key(sent: headers.Headers, config: Config, name: str) -> None:
    """Make the request that of the client with this name."""
    if name not in config.keys.by_name:
        raise ValueError(f"there is no key {name}; {suggest(name, config.keys.by_name)}")
    for credential in headers.CREDENTIALS:
        sent.popall(credential, None)
    sent["Authorization"] = f"Bearer {config.keys.by_name[name].key[0]}"
