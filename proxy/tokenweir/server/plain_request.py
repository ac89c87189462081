"""The usual request, read without aiohttp's parser, whose objects cost a tenth of a small one.

Only heads that can be read in just one way are recognised. Nothing is refused here: all that is
unusual, ambiguous or wrong is left to aiohttp.
"""

import asyncio
import functools
import re
from typing import Any

from aiohttp import StreamReader, hdrs, web
from aiohttp.http import HttpVersion11, RawRequestMessage, StreamWriter
from multidict import CIMultiDictProxy, istr
from yarl import URL

from tokenweir.net.headers import Headers

#: The method, the target as it was sent, and its URL.
Opening = tuple[str, str, URL]
#: aiohttp, too, takes in this much of a body before anyone has asked for it.
LARGEST_BODY = 512 * 1024
_LONGEST_HEAD = 16 * 1024
_MOST_FIELDS = 100
_OPENING = re.compile(r"(POST|GET) (/[\w./-]*)(?:\?([\w.=&-]+))? HTTP/1\.1", re.ASCII)
_FIELD = re.compile(r"\r\n([^:\r]++): ([!-~][ -~]*+)(?<! )(?=\r\n)")
_LENGTH = re.compile(rb"\r\n[Cc]ontent-[Ll]ength: (\d{1,9})\r\n")
_NAME = re.compile(r"[\w-]+", re.ASCII)
_UNUSUAL = {"transfer-encoding", "upgrade", "expect", "proxy-connection", "sec-websocket-key1"}
_SPELLINGS = {name.lower(): name for name in vars(hdrs).values() if isinstance(name, istr)}


class Arrived:
    """A body that came with its head. It has the members of a `StreamReader` that read it."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def is_eof(self) -> bool:
        return True

    async def readany(self) -> bytes:
        data, self._data = self._data, b""
        return data


class PlainRequest:
    """It stands in for a `web.BaseRequest`, and makes one only when more is asked of it."""

    version, keep_alive = HttpVersion11, True
    content: Arrived | StreamReader
    _whole: web.BaseRequest | None = None

    def __init__(
        self,
        protocol: web.RequestHandler,
        remote: str | None,
        opening: Opening,
        headers: Headers,
        length: int,
    ) -> None:
        self.protocol = protocol
        self.remote = remote
        self.method, self.raw_path, self.rel_url = opening
        self.headers = CIMultiDictProxy(headers)
        self.content_length = length
        self.body_exists = length > 0

    def __getattr__(self, name: str) -> Any:
        if self._whole is None:
            loop = asyncio.get_running_loop()
            raw = tuple([(key.encode(), value.encode()) for key, value in self.headers.items()])
            line = self.method, self.raw_path, HttpVersion11
            message = RawRequestMessage(
                *line, self.headers, raw, False, None, False, False, self.rel_url
            )
            writer = StreamWriter(self.protocol, loop)
            # It is given no task, which would refer back to it.
            self._whole = web.BaseRequest(message, self.content, self.protocol, writer, None, loop)  # type: ignore[arg-type]
        return getattr(self._whole, name)


class HeadReader:
    """One for each connection. Its heads mostly differ in their length alone, so it keeps one."""

    def __init__(self, protocol: web.RequestHandler) -> None:
        self._protocol = protocol
        self._remote = str(protocol.peername[0]) if protocol.peername else None
        self._around_length: tuple[bytes, bytes] | None = None
        self._last: tuple[Opening, Headers] | None = None

    def read(self, data: bytes) -> tuple[PlainRequest, int] | None:
        """The request that `data` begins with, and where its body starts. None if not plain."""
        if (end := data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)) < 0:
            return None
        found = _LENGTH.search(data, 0, end + 2)
        around = (data[: found.start(1)], data[found.end(1) : end]) if found else None
        if around is None or around != self._around_length:
            self._around_length, self._last = around, _parse(data[: end + 2].decode("latin-1"))
        if self._last is None:
            return None
        opening, headers = self._last
        length = 0
        if found:
            headers = headers.copy()
            headers[hdrs.CONTENT_LENGTH] = digits = found[1].decode()
            length = int(digits)
        elif hdrs.CONTENT_LENGTH in headers:
            return None
        request = PlainRequest(self._protocol, self._remote, opening, headers, length)
        return (request, end + 4) if length <= LARGEST_BODY else None


def _parse(head: str) -> tuple[Opening, Headers] | None:
    fields = _FIELD.findall(head)
    # A field is matched from one line end to the next, so this shows that every line was one.
    if not fields or len(fields) != head.count("\n") - 1:
        return None
    spelt, values = zip(*fields, strict=True)
    opening, names = _opening(head[: head.index("\r\n")]), _names(spelt)
    if opening is None or names is None:
        return None
    headers = Headers(zip(names, values, strict=True))
    is_kept = headers.get(hdrs.CONNECTION, "keep-alive").lower() == "keep-alive"
    return (opening, headers) if is_kept else None


@functools.lru_cache(maxsize=64)
def _opening(line: str) -> Opening | None:
    if not (found := _OPENING.fullmatch(line)):
        return None
    method, path, query = found.groups("")
    return method, line.split()[1], URL.build(path=path, query_string=query, encoded=True)


@functools.lru_cache(maxsize=64)
def _names(spelt: tuple[str, ...]) -> tuple[istr, ...] | None:
    """With the well-known ones spelt as aiohttp has them, so that plugins see no difference."""
    lower = {name.lower() for name in spelt}
    if len(lower) != len(spelt) or len(lower) > _MOST_FIELDS or "host" not in lower:
        return None
    if lower & _UNUSUAL or not all(map(_NAME.fullmatch, spelt)):
        return None
    return tuple(_SPELLINGS.get(name.lower()) or istr(name) for name in spelt)
