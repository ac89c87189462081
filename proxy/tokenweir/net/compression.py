"""Unpack a compressed body piece by piece. aiohttp can too, but takes a cut one for complete."""

import asyncio
import sys
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE = 256 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(_GZIP_OR_ZLIB),
    "deflate": lambda: zlib.decompressobj(_GZIP_OR_ZLIB),
    # HTTP allows a window of 8 MiB (RFC 9659), where the library would take 128.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23}),
    "br": brotli.Decompressor,
}
Read = Callable[[], Awaitable[bytes]]


class BadCoding(Exception):
    """The body is damaged, or ends before its compressed form does."""


def unpacking(content_encoding: str, read: Read) -> Read:
    """A `read` that gives the unpacked body. Raises KeyError for an encoding that is not known."""
    name = content_encoding.lower()
    return read if name in ("", "identity") else _Unpacker(name, read).read


def window_size(content_encoding: str) -> int:
    """The memory that a decompressor may fill, however little it has given yet."""
    return {"br": 16 * 2**20, "zstd": 8 * 2**20}.get(content_encoding.lower(), 0)


class _Unpacker:
    def __init__(self, name: str, read: Read) -> None:
        self._name = name
        self._new = _DECOMPRESSORS[name]
        self._read = read
        #: None between the members of a body, which may have several.
        self._member: Any = None
        self._packed = b""

    async def read(self) -> bytes:
        while True:
            if self._member or self._packed:
                try:
                    piece = self._step()
                except (zlib.error, zstd.ZstdError, brotli.error):
                    raise BadCoding from None
                # A little input can give many pieces, and no read would let other requests run.
                if self._packed or len(piece) >= _PIECE:
                    await asyncio.sleep(0)
                if piece:
                    return piece
            if not self._packed:
                self._packed = await self._read()
                if not self._packed:
                    if self._member:
                        raise BadCoding
                    return b""

    def _step(self) -> bytes:
        """A bounded piece, however much the input unpacks to."""
        self._member = member = self._member or self._new()
        if self._name == "br":
            piece = member.process(self._packed, output_buffer_limit=_PIECE)
            ended, self._packed = member.is_finished(), b""
        else:
            piece = member.decompress(self._packed, _PIECE)
            ended = member.eof
            self._packed = member.unused_data if ended else getattr(member, "unconsumed_tail", b"")
        if ended:
            self._member = None
        return bytes(piece)
