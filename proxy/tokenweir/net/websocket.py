"""Relay a WebSocket's frames as they arrive, so that no message is ever held whole.

The handshake passes from end to end, and so do pings and closes.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from aiohttp.http import StreamWriter

from tokenweir.net.headers import Headers

UPGRADE = {hdrs.CONNECTION: "Upgrade", hdrs.UPGRADE: "websocket"}
_PIECE = 64 * 1024
_WAIT_FOR_CLOSE = 10.0
# These two lengths in a frame's head say that the true one follows, in so many bytes.
_LONG_LENGTHS = {126: 2, 127: 8}


def is_handshake(request: web.BaseRequest) -> bool:
    return (
        request.method == "GET"
        and request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"
        and "upgrade" in request.headers.get(hdrs.CONNECTION, "").lower()
    )


def ask_to_upgrade(sent: Headers) -> None:
    sent.update(UPGRADE)
    # The size of a compressed message cannot be told.
    sent.popall(hdrs.SEC_WEBSOCKET_EXTENSIONS, None)


class Side:
    """One of the two connections. aiohttp takes it for the parser of what follows a handshake."""

    #: Whether a part of a frame has been written to it, so that nothing else can follow.
    is_in_frame = False

    def __init__(self, protocol: Any, patience: float | None = None) -> None:
        """`patience` is how long it may leave a piece unread."""
        self._patience = patience
        loop = asyncio.get_running_loop()
        self.reader = aiohttp.StreamReader(protocol, _PIECE, loop=loop)
        self._writer = StreamWriter(protocol, loop)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()

    async def write(self, data: bytes) -> None:
        # If it has gone, the task that reads from it reports that.
        with contextlib.suppress(ConnectionError):
            async with asyncio.timeout(self._patience):
                await self._writer.write(data)

    async def send_close(self, code: int) -> None:
        """Only for the client, since a frame to a server would need a mask."""
        if not self.is_in_frame:
            await self.write(bytes([0x80 | WSMsgType.CLOSE, 2]) + code.to_bytes(2))


async def relay(client: Side, backend: Side, max_message: int, broke: Callable[[], None]) -> None:
    """`broke` is called at once if the backend fails, since a client's hang-up cancels this."""
    going = asyncio.create_task(_carry(client, backend, max_message))
    coming = asyncio.create_task(_carry(backend, client, max_message))
    try:
        await asyncio.wait((going, coming), return_when=asyncio.FIRST_COMPLETED)
        if code := (coming if coming.done() else going).result():
            if coming.done() or code == WSCloseCode.BAD_GATEWAY:
                broke()
            coming.cancel()
            await client.send_close(code)
        await asyncio.wait((going, coming), timeout=_WAIT_FOR_CLOSE)
    finally:
        going.cancel()
        coming.cancel()


async def _carry(source: Side, target: Side, max_message: int) -> int | None:
    """Up to and with a closing frame. If it ends in another way, a code that says how."""
    read, size = source.reader.readexactly, 0
    try:
        while True:
            head = await read(2)
            kind, is_masked, left = head[0] & 0x0F, head[1] >> 7, head[1] & 0x7F
            width = _LONG_LENGTHS.get(left, 0)
            head += await read(width + 4 * is_masked)
            left = int.from_bytes(head[2 : 2 + width]) if width else left
            if kind < WSMsgType.CLOSE:  # Pings may come between the frames of a message.
                size = left + (size if kind == WSMsgType.CONTINUATION else 0)
            if max(size, left) > max_message:
                return WSCloseCode.MESSAGE_TOO_BIG
            while head or left:
                piece = await read(min(left, _PIECE))
                left -= len(piece)
                target.is_in_frame = left > 0
                await target.write(head + piece)
                head = b""
            if kind == WSMsgType.CLOSE:
                return None
    except TimeoutError:
        return WSCloseCode.BAD_GATEWAY
    except (asyncio.IncompleteReadError, aiohttp.ClientError, OSError):
        return WSCloseCode.INTERNAL_ERROR
