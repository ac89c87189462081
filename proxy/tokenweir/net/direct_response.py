"""A reply over HTTP/1.1 that is written straight to the transport, as aiohttp would write it."""

import asyncio
import functools
import time
from email.utils import formatdate

from aiohttp import hdrs, web
from aiohttp.http import RESPONSES, SERVER_SOFTWARE

from tokenweir.net import headers

LAST_CHUNK = b"0\r\n\r\n"
_WORTH_JOINING = 16 * 1024


def write_message(transport: asyncio.WriteTransport, head: bytes, body: bytes) -> None:
    """In one system call, and without a copy of a large body."""
    if len(body) < _WORTH_JOINING:
        transport.write(head + body)
    else:
        transport.writelines((head, body))


def may_be_direct(request: web.BaseRequest, status: int) -> bool:
    return request.version == (1, 1) and request.method != "HEAD" and status not in (204, 304)


class DirectResponse:
    """It stands in for a `web.StreamResponse`. Whoever makes one writes `head` and all the rest."""

    __slots__ = ("body", "head", "headers", "keep_alive", "reason", "status")
    prepared = True

    def __init__(
        self, status: int, sent: headers.Headers, body: bytes | None, keep_alive: bool
    ) -> None:
        """Without `body`, the reply comes in chunks."""
        self.status, self.body, self.keep_alive = status, body, keep_alive
        self.headers = sent = sent.copy()
        opening, self.reason, date = _usual(status, int(time.time()))
        if body is None:
            sent[hdrs.TRANSFER_ENCODING] = "chunked"
        else:
            sent[hdrs.CONTENT_LENGTH] = str(len(body))
        if body != b"":
            sent.setdefault(hdrs.CONTENT_TYPE, "application/octet-stream")
        sent.setdefault(hdrs.DATE, date)
        sent.setdefault(hdrs.SERVER, SERVER_SOFTWARE)
        if not keep_alive:
            sent.setdefault(hdrs.CONNECTION, "close")
        self.head = headers.head(opening, sent)

    def force_close(self) -> None:
        self.keep_alive = False

    async def prepare(self, request: web.BaseRequest) -> None:
        """aiohttp calls this and `write_eof` on whatever a handler returns."""

    async def write_eof(self, data: bytes = b"") -> None:
        pass


@functools.lru_cache(maxsize=16)
def _usual(status: int, since_epoch: int) -> tuple[str, str, str]:
    reason = RESPONSES.get(status, ("",))[0]
    return f"HTTP/1.1 {status:d} {reason}", reason, formatdate(since_epoch, usegmt=True)
