"""Uploads, downloads and WebSockets, which are relayed as they come."""

import asyncio
import base64
import contextlib
import hashlib
import random
import tracemalloc

import aiohttp
import pytest
from aiohttp import WSMsgType, web

from harness import eventually

TRANSCRIBE = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=x"}
MODEL = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nears\r\n'
FILE = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
END = b"--x--\r\n"
MIB = random.Random(0).randbytes(2**20)
RENAMING = [{"model": "ears", "backend": "up", "upstream_model": "whisper"}]


async def pieces_of(*pieces):
    for piece in pieces:
        if isinstance(piece, asyncio.Event):
            await piece.wait()
        else:
            yield piece


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("routes", [None, RENAMING])
@pytest.mark.parametrize("model_first", [True, False])
async def test_a_large_upload_arrives_intact_without_being_held(
    proxy, upstream, routes, model_first, peak_memory
):
    async def digest(request):
        received = hashlib.sha256()
        async for piece in request.content.iter_any():
            received.update(piece)
        return web.Response(text=received.hexdigest())

    def form(model):
        file = [FILE, *[MIB] * 100, b"\r\n"]
        return [model, *file, END] if model_first else [*file, model[:30], model[30:], END]

    upstream.reads_bodies, upstream.handler = False, digest
    sized = FORM | {"Content-Length": str(sum(map(len, form(MODEL))))}
    client = await proxy(routes=routes)
    result = await client.send("POST", TRANSCRIBE, data=pieces_of(*form(MODEL)), headers=sized)
    expected = hashlib.sha256()
    for piece in form(MODEL.replace(b"ears", b"whisper") if routes else MODEL):
        expected.update(piece)
    assert result.body.decode() == expected.hexdigest()
    assert peak_memory() < 20 * 2**20


async def test_an_upload_starts_to_arrive_before_it_ends(proxy, upstream):
    begun = asyncio.Event()

    async def handler(request):
        first = await request.content.readany()
        begun.set()
        return web.Response(body=first + await request.content.read())

    upstream.reads_bodies, upstream.handler = False, handler
    result = await (await proxy()).send("PUT", "/files/a", data=pieces_of(b"one", begun, b"two"))
    assert result.body == b"onetwo"


async def test_an_upload_that_stalls_does_not_look_complete_to_the_backend(proxy, upstream):
    client = await proxy(timeouts={"request": 0.3})
    stalled = pieces_of(MODEL, FILE, asyncio.Event())
    assert (await client.send("POST", TRANSCRIBE, data=stalled, headers=FORM)).status == 408
    assert not upstream.requests


async def test_an_upload_goes_whole_to_the_next_replica(proxy, upstream, new_upstream):
    down = await new_upstream()
    await down.stop()
    client = await proxy(backend={"url": [upstream.url, down.url]}, routes=RENAMING)
    for _ in range(2):
        await client.send("POST", TRANSCRIBE, data=MODEL + FILE + END, headers=FORM)
        assert upstream.last.body == MODEL.replace(b"ears", b"whisper") + FILE + END
    assert len(upstream.requests) == 2


@pytest.mark.parametrize("content_type", ["application/octet-stream", "application/json"])
async def test_a_large_download_is_not_held(proxy, upstream, content_type, peak_memory):
    upstream.streams(*[MIB] * 100, content_type=content_type)
    async with (await proxy()).open("GET", "/v1/files/a/content") as response:
        assert sum([len(piece) async for piece in response.content.iter_any()]) == 100 * 2**20
    assert peak_memory() < 30 * 2**20


@pytest.fixture
def echo(upstream):
    """Makes the upstream echo WebSocket messages. Returns the close codes that it has seen."""
    closes = []

    async def handler(request):
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0, autoclose=False)
        await socket.prepare(request)
        while (message := await socket.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if message.data == "close":
                await socket.close(code=4001, message=b"bye")
            elif message.data == "crash":
                request.transport.abort()
            elif message.type is WSMsgType.TEXT:
                await socket.send_str(message.data)
            else:
                await socket.send_bytes(message.data)
        closes.append(message.data)
        await socket.close()
        return socket

    upstream.handler = handler
    return closes


async def test_a_websocket_carries_messages_pings_and_the_clients_close(
    proxy, upstream, echo, recorder
):
    client = await proxy([str(recorder)], backend={"api_key": "k"}, passthrough=["/v1/realtime"])
    options = {"protocols": ["other", "realtime"], "max_msg_size": 0, "autoping": False}
    async with client.session.ws_connect(f"{client.url}/v1/realtime?model=m", **options) as socket:
        assert socket.protocol == "realtime"
        await socket.send_str("héllo")
        assert await socket.receive_str() == "héllo"
        await socket.send_bytes(MIB * 6)
        assert await socket.receive_bytes() == MIB * 6
        await socket.ping(b"there?")
        assert (await socket.receive()).data == b"there?"
        await socket.close(code=4002)
    await eventually(lambda: echo and recorder.seen)
    assert (echo, recorder.seen[0].outcome) == ([4002], "ok")
    assert upstream.last.path == "/v1/realtime?model=m"
    assert upstream.last.headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize(("ending", "close"), [("close", (4001, "bye")), ("crash", (1011, ""))])
async def test_a_websocket_shows_how_the_backend_ended_it(proxy, echo, ending, close):
    client = await proxy()
    async with client.session.ws_connect(f"{client.url}/v1/realtime") as socket:
        await socket.send_str(ending)
        message = await socket.receive()
    assert (message.data, message.extra) == close


def frame_head(kind, length, is_last=True):
    """A client's, with a mask that changes nothing."""
    return bytes([0x80 * is_last | kind, 0x80 | 127]) + length.to_bytes(8) + bytes(4)


@contextlib.asynccontextmanager
async def raw_socket(client):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(client.url.rpartition(":")[2]))
    with contextlib.closing(writer):
        writer.write(
            b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: %b\r\n\r\n" % base64.b64encode(bytes(16))
        )
        assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
        yield reader, writer


@pytest.mark.parametrize("sender", ["client", "backend"])
async def test_a_websocket_message_is_not_held_for_a_side_that_does_not_read(
    proxy, upstream, recorder, peak_memory, sender
):
    async def send(write, drain):
        write(frame_head(WSMsgType.BINARY, 60 * len(MIB)))
        for _ in range(60):
            write(MIB)
            await drain()

    async def handler(request):
        await web.WebSocketResponse().prepare(request)
        request.transport.pause_reading()
        if sender == "backend":
            await send(request.transport.write, request.writer.drain)
        await asyncio.Event().wait()

    upstream.handler = handler
    options = {"passthrough": ["/v1/realtime"], "timeouts": {"idle": 0.3, "send": 0.3}}
    async with raw_socket(await proxy([str(recorder)], **options)) as (_, writer):
        sending = (
            asyncio.create_task(send(writer.write, writer.drain)) if sender == "client" else None
        )
        await eventually(lambda: recorder.seen)
        assert peak_memory() < 15 * len(MIB)
        assert (recorder.seen[0].outcome == "failed") == (sender == "client")
        writer.transport.abort()
        await asyncio.gather(*filter(None, [sending]), return_exceptions=True)


async def test_a_websocket_message_has_a_limit_over_all_its_frames(proxy, echo):
    async with raw_socket(await proxy(max_body_mib=1)) as (reader, writer):
        piece, ping = bytes(600_000), b"\x89\x80" + bytes(4)
        for _ in range(2):
            writer.write(frame_head(WSMsgType.BINARY, len(piece)) + piece)
            assert (await reader.readexactly(10 + len(piece)))[10:] == piece
        writer.write(frame_head(WSMsgType.BINARY, len(piece), is_last=False) + piece + ping)
        assert await reader.readexactly(2) == b"\x8a\x00"
        writer.write(frame_head(WSMsgType.CONTINUATION, len(piece)))
        assert await reader.read() == b"\x88\x02" + (1009).to_bytes(2)


async def test_a_websocket_may_speak_and_end_with_its_handshake(proxy, upstream, recorder):
    async def handler(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str("hello")
        request.transport.close()
        return socket

    upstream.handler = handler
    client = await proxy([str(recorder)], passthrough=["/v1/realtime"])
    async with client.session.ws_connect(f"{client.url}/v1/realtime") as socket:
        assert [(await socket.receive()).data for _ in range(2)] == ["hello", 1011]
    await eventually(lambda: recorder.seen)
    assert recorder.seen[0].outcome == "failed"


async def test_a_websocket_can_be_refused_by_either(proxy, upstream, recorder):
    upstream.replies({"error": "who are you?"}, 401)
    for plugins, status in ((None, 401), ([str(recorder)], 403)):
        client = await proxy(plugins)
        with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
            await client.session.ws_connect(f"{client.url}/v1/realtime")
        assert raised.value.status == status


async def test_a_websocket_handshake_follows_no_redirect(proxy, upstream, new_upstream):
    elsewhere = await new_upstream()
    upstream.replies(b"", 307, {"Location": elsewhere.url})
    client = await proxy()
    with pytest.raises(aiohttp.WSServerHandshakeError):
        await client.session.ws_connect(f"{client.url}/v1/realtime")
    assert not elsewhere.requests


async def test_a_model_named_in_the_query_is_renamed_there(proxy, upstream):
    await (await proxy(routes=RENAMING)).get("/props?my_model=ears&model=ears&a=%2F")
    assert upstream.last.path == "/props?my_model=ears&model=whisper&a=%2F"


@pytest.mark.parametrize(
    ("headers", "pieces"),
    [(FORM, [b"\r\n", b"preamble\r\n" + MODEL + END]), ({"Content-Type": "audio/wav"}, [b"RIFF"])],
)
async def test_other_forms_of_audio_upload(proxy, upstream, headers, pieces):
    await (await proxy()).send("POST", TRANSCRIBE, data=pieces_of(*pieces), headers=headers)
    assert upstream.last.body == b"".join(pieces)


async def test_an_upload_that_is_moving_does_not_use_up_the_wait_for_an_answer(proxy):
    async def slowly():
        for _ in range(15):
            await asyncio.sleep(0.1)
            yield b"a"

    client = await proxy(timeouts={"first_byte": 1})
    assert (await client.send("PUT", "/files/a", data=slowly())).status == 200
