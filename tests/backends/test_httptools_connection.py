"""What servers put on the wire, byte by byte, through both HTTP clients."""

import asyncio
import logging
import re

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from harness import CHAT, DONE, FINISH, REQUEST, eventually, text
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.config.load import load_config
from tokenweir.net.headers import Headers
from tokenweir.util.errors import Failure

pytestmark = pytest.mark.usefixtures("each_client")
OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\n{}"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CLOSE = None


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@pytest.fixture
def raw(proxy, stack):
    """A proxy before a server that answers each request with these writes. Also its connections."""

    async def start(*script, **config):
        connections = []

        async def serve(reader, writer):
            connections.append(writer)
            try:
                while head := await reader.readuntil(b"\r\n\r\n"):
                    await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))
                    for step in script:
                        if step is CLOSE:
                            return
                        writer.write(step)
                        await writer.drain()
                        await asyncio.sleep(0.002)
            except (asyncio.IncompleteReadError, ConnectionError):
                pass
            finally:
                writer.close()

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        stack.callback(server.close)
        url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return await proxy([], backend={"url": url, "dialect": "generic"}, **config), connections

    return start


@pytest.mark.parametrize(
    ("script", "connections"),
    [
        ([WHOLE], 1),
        ([bytes([byte]) for byte in WHOLE], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early\r\nLink: x\r\n\r\n" + WHOLE], 1),
        ([CHUNKED + b"1;a=b\r\n{\r\n", b"1\r\n}\r\n0\r\nTrailer: x\r\n\r\n"], 1),
        ([OK + b"Connection: close\r\nContent-Length: 2\r\n\r\n{}"], 3),
        ([b"HTTP/1.0 200 OK\r\n\r\n{", b"}", CLOSE], 3),
        ([b"HTTP/1.1 200\r\ncontent-length:2 \r\n\r\n{}"], 1),
        ([b"HTTP/1.1 200 OK\nContent-Length: 2\n\n{}"], 1),
    ],
)
async def test_each_way_of_framing_an_answer(raw, script, connections):
    client, opened = await raw(*script)
    results = [await client.chat() for _ in range(3)]
    assert {(result.status, result.body) for result in results} == {(200, b"{}")}
    assert not {"Link", "Trailer"} & set(results[0].headers)
    assert len(opened) == connections


@pytest.mark.parametrize(
    "script",
    [
        [CLOSE],
        [b"SSH-2.0\r\n\r\n"],
        [OK, CLOSE],
        [OK + b"Content-Length: 3\r\n\r\n{}", CLOSE],
        [CHUNKED + chunked(b"{}"), CLOSE],
        [CHUNKED + chunked(b"{}"), b"zz\r\n"],
        [OK + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{} "],
        [OK + b"X: " + b"x" * 2**21],
    ],
)
async def test_what_is_no_whole_answer_is_a_502(raw, script):
    client, _ = await raw(*script, timeouts={"idle": 1})
    assert (await client.chat()).status in (502, 504)


async def test_an_answer_to_no_request_reaches_no_one(raw):
    client, _ = await raw(WHOLE, OK + b'Content-Length: 7\r\n\r\n"stray"')
    for _ in range(3):
        assert (await client.chat()).body == b"{}"
        await asyncio.sleep(0.05)


async def test_a_connection_is_kept_when_the_end_comes_just_after_done(raw):
    client, opened = await raw(STREAM + chunked(text("a") + FINISH + DONE), b"0\r\n\r\n")
    for _ in range(3):
        assert (await client.stream()).text == "a"
        await asyncio.sleep(0.05)
    assert len(opened) == 1


async def test_a_slow_client_is_not_taken_for_a_silent_server(raw):
    many = [chunked(text("a" * 50_000))] * 400
    client, opened = await raw(STREAM, *many, chunked(DONE), timeouts={"idle": 0.3})
    async with client.open("POST", CHAT, json=REQUEST) as response:
        await eventually(lambda: opened[0].transport.get_write_buffer_size())
        await asyncio.sleep(0.6)
        assert (await response.read()).endswith(DONE)
    await eventually(opened[0].is_closing)


@pytest.fixture
async def send_pooled(upstream, stack, tmp_path):
    """Send a request to `upstream` over one pool of connections."""
    path = tmp_path / "config.yaml"
    path.write_text(f"backends: {{up: {{url: '{upstream.url}'}}}}")
    connection = HttpClient("up", load_config(path))
    stack.push_async_callback(connection.close)

    async def request(method="POST", **sent):
        answer = await connection.request(method, URL(upstream.url + CHAT), Headers(sent), b"{}")
        await answer.read_all()
        answer.close()

    return request


async def hang_up(request):
    request.transport.close()
    return web.Response()


async def test_a_request_that_says_close_has_a_connection_to_itself(upstream, send_pooled):
    async def promise_to_keep(request):
        response = web.Response(headers={"Connection": "keep-alive"})
        response._keep_alive = True
        return response

    upstream.handler = promise_to_keep
    await send_pooled()
    await send_pooled(Connection="close")
    await send_pooled()
    before, once, after = (seen.peer for seen in upstream.requests)
    assert before == after != once


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
@pytest.mark.parametrize(("sent", "times"), [({"Connection": "close"}, 1), ({}, 2)])
async def test_only_a_request_on_a_kept_connection_is_sent_again(
    upstream, send_pooled, caplog, method, sent, times
):
    caplog.set_level(logging.DEBUG, "tokenweir")
    await send_pooled(method)
    upstream.handler = hang_up
    with pytest.raises(Failure, match="no HTTP answer"):
        await send_pooled(method, **sent)
    assert len(upstream.requests) == 1 + times
    assert caplog.text.count("sending it again") == times - 1


async def test_the_private_parts_of_aiohttp_that_are_written_to_still_exist():
    """Assigning to a name that had been renamed would raise nothing."""
    async with aiohttp.ClientSession() as session:
        assert session._retry_connection is True
        assert session.connector._keepalive_timeout == 15
