"""Relay a WebSocket, message by message, until either side closes it."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSMsgType, web

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_GOING_AWAY, _BACKEND_FAILED = 1001, 1011
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)


def is_handshake(request: web.BaseRequest) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket"


def accept(backend: aiohttp.ClientWebSocketResponse, max_message: int) -> web.WebSocketResponse:
    return web.WebSocketResponse(
        protocols=[backend.protocol] if backend.protocol else (),
        # Pings and closes are for the other side to answer, so that they tell of the whole path.
        autoping=False,
        autoclose=False,
        compress=False,
        max_msg_size=max_message,
    )


async def relay(client: web.WebSocketResponse, backend: aiohttp.ClientWebSocketResponse) -> bool:
    """Returns whether the backend's side broke off."""
    going = asyncio.create_task(_carry(client, backend))
    coming = asyncio.create_task(_carry(backend, client))
    try:
        await asyncio.wait((going, coming), return_when=asyncio.FIRST_COMPLETED)
    finally:
        going.cancel()
        coming.cancel()
    by_backend = coming.done()
    closing = (coming if by_backend else going).result()
    await asyncio.wait((going, coming))
    code, reason = closing or (_BACKEND_FAILED if by_backend else _GOING_AWAY, "")
    # The side that closed is answered last: a client then hangs up, which cancels us.
    for side in (client, backend) if by_backend else (backend, client):
        await side.close(code=code, message=reason.encode())
    return by_backend and closing is None


async def _carry(source: Socket, target: Socket) -> tuple[int, str] | None:
    """Returns the code and reason with which `source` closed, or None if it broke off."""
    while True:
        message = await source.receive()
        if message.type is WSMsgType.CLOSE:
            return message.data or 1000, message.extra or ""
        if message.type not in (*_DATA, WSMsgType.PING, WSMsgType.PONG):
            return None
        data = message.data.encode() if message.type is WSMsgType.TEXT else bytes(message.data)
        # If the target has gone, the task that reads from it reports that.
        with contextlib.suppress(ConnectionError):
            await target.send_frame(data, message.type)
