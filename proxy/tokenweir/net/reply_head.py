"""Replies over HTTP/1.1 that are written straight to the transport, as aiohttp would write them."""

import functools
import time
from email.utils import formatdate

from aiohttp import hdrs, web
from aiohttp.http import RESPONSES, SERVER_SOFTWARE

from tokenweir.net import headers

WITHOUT_BODY = (204, 304)
LAST_CHUNK = b"0\r\n\r\n"


def reply_head(status: int, sent: headers.Headers) -> bytes:
    opening, usual = _usual(status, int(time.time()))
    for name, value in usual:
        sent.setdefault(name, value)
    return headers.head(opening, sent)


@functools.lru_cache(maxsize=16)
def _usual(status: int, since_epoch: int) -> tuple[str, tuple[tuple[str, str], ...]]:
    return f"HTTP/1.1 {status:d} {RESPONSES.get(status, ('',))[0]}", (
        (hdrs.CONTENT_TYPE, "application/octet-stream"),
        (hdrs.DATE, formatdate(since_epoch, usegmt=True)),
        (hdrs.SERVER, SERVER_SOFTWARE),
    )


class ChunkedResponse(web.StreamResponse):
    """Whoever makes one writes all of it, so that its head can leave with the first chunk."""

    prepared = True

    def __init__(self, status: int, sent: headers.Headers, keep_alive: bool) -> None:
        super().__init__(status=status, headers=sent)
        self._is_kept, sent = keep_alive, self.headers
        sent[hdrs.TRANSFER_ENCODING] = "chunked"
        if not keep_alive:
            sent.setdefault(hdrs.CONNECTION, "close")
        self.head = reply_head(status, sent)

    @property
    def keep_alive(self) -> bool:
        return self._is_kept

    async def prepare(self, request: web.BaseRequest) -> None:
        """aiohttp calls this and `write_eof` on whatever a handler returns."""

    async def write_eof(self, data: bytes = b"") -> None:
        pass
