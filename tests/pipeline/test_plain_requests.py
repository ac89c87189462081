"""The proxy reads usual requests by itself. No client can tell that from aiohttp's reading."""

import asyncio
import gc
import json
import re
import socket
from unittest.mock import Mock

import pytest
from aiohttp.http import HttpRequestParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from yarl import URL

from harness import CHAT, DONE, FINISH, REQUEST, eventually, text
from tokenweir.config.load import config_from
from tokenweir.server.plain_connection import PlainConnection
from tokenweir.server.plain_request import LARGEST_BODY, HeadReader
from tokenweir.server.server import running

OPENINGS = ["POST /v1/chat/completions HTTP/1.1", "GET /a.b?c=d&e HTTP/1.1", "GET //a/../ HTTP/1.1"]
FIELDS = [
    *("content-length: 2", "Content-Length: 002", "Connection: Keep-Alive", "x-API-key: a: b"),
    *("ACCEPT: */*", "Transfer-Encoding: chunked", "Connection: close", "Upgrade: websocket"),
    *("Content-Length: +2", "Content-Length: 2, 2", "Proxy-Connection: close", "host: b"),
]
#: The head that came before on the same connection.
EARLIER = [
    lambda data: b"",
    lambda data: data.replace(b"2\r", b"71\r"),
    lambda data: data.replace(b"Host: a", b"Host: b").replace(b"a: b", b"a: c"),
]
DAMAGE = st.tuples(st.integers(0, 120), st.sampled_from([*"\r\n\t :#%?\0\x7f\x85\xb2", "\r\n"]))


@settings(max_examples=2000)
@given(
    st.sampled_from(OPENINGS),
    st.lists(st.sampled_from(FIELDS), max_size=3),
    st.lists(DAMAGE, max_size=2),
    st.sampled_from(EARLIER),
)
@example(OPENINGS[0], ["X: a\nContent-Length: 2"], [], bytes)
@example(OPENINGS[0], ["X: a", " Content-Length: 2"], [], bytes)
@example(OPENINGS[0], ["Content-Length : 2"], [], bytes)
def test_a_head_that_is_taken_as_plain_means_the_same_to_aiohttp(opening, fields, damage, earlier):
    head = "\r\n".join([opening, "Host: a", *fields, "", ""])
    for at, mark in damage:
        head = head[:at] + mark + head[at:]
    data = head.encode("latin-1")
    heads = HeadReader(Mock(peername=None))
    heads.read(earlier(data))
    if (found := heads.read(data)) is None:
        assert damage or not set(fields) <= set(FIELDS[2:5]) or len(set(fields)) < len(fields)
        return
    ours, start = found
    body = b"x" * ours.content_length
    parser = HttpRequestParser(Mock(), Mock(), 2**16)
    [(theirs, content)], is_upgraded, _ = parser.feed_data(data[:start] + body)
    assert (ours.method, ours.raw_path, ours.rel_url) == (theirs.method, theirs.path, theirs.url)
    assert list(ours.headers.items()) == list(theirs.headers.items())
    assert content.is_eof() and content.read_nowait() == body
    assert not (is_upgraded or theirs.should_close or theirs.chunked)


def post(word, *lines, padding=0, **fields):
    body = json.dumps(REQUEST | {"user": word, **fields}).encode() + b" " * padding
    head = [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *lines]
    return "\r\n".join([*head, f"X-Request-Id: {word}", "", ""]).encode() + body


async def next_reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return head + await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))


@pytest.fixture
def connect(stack):
    async def to(client):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", int(client.url.rpartition(":")[2])
        )
        stack.callback(writer.close)
        return reader, writer

    return to


@pytest.mark.parametrize("piece", [7, 150, 2**30])
@pytest.mark.usefixtures("each_client")
async def test_requests_in_a_row_are_answered_in_order_and_inherit_nothing(
    proxy, plugin, connect, piece
):
    noting = plugin("""
        import contextvars
        last = contextvars.ContextVar("last", default=None)

        @hookimpl
        def on_request(exchange):
            seen.append((exchange.body["user"], last.get()))
            last.set(exchange.id)
    """)
    reader, writer = await connect(await proxy([str(noting)]))
    data = post("a") + post("b") + post("c", "X-Twice: 1", "X-Twice: 2") + post("d")
    for at in range(0, len(data), piece):
        writer.write(data[at : at + piece])
        await asyncio.sleep(0.001)
    for word in "abcd":
        assert f"X-Request-Id: {word}\r\n".encode() in await next_reply(reader)
    assert noting.seen == [(word, None) for word in "abcd"]


async def test_a_reply_is_the_same_whichever_reads_its_request(proxy, connect):
    reader, writer = await connect(await proxy())
    writer.write(post("a") + post("a", "X-Empty:"))
    ours, theirs = [re.sub(rb"\d\d:\d\d:\d\d", b"", await next_reply(reader)) for _ in "12"]
    assert ours == theirs


async def test_more_requests_than_are_buffered_all_get_their_turn(proxy, connect):
    reader, writer = await connect(await proxy())
    writer.write(b"".join(post(word, padding=LARGEST_BODY // 2) for word in "abcdefgh"))
    for word in "abcdefgh":
        assert f"X-Request-Id: {word}\r\n".encode() in await next_reply(reader)


@pytest.mark.usefixtures("each_client")
async def test_the_body_of_a_refused_request_is_not_taken_for_the_next(proxy, upstream, connect):
    reader, writer = await connect(await proxy(keys={"a": "secret"}))
    inner = post("inner", "api-key: secret")
    writer.write(post("outer", padding=len(inner))[: -len(inner)])
    assert (await next_reply(reader)).startswith(b"HTTP/1.1 401")
    writer.write(inner + post("next", "api-key: secret"))
    assert b"X-Request-Id: next" in await next_reply(reader)


@pytest.mark.parametrize("last", [b"", post("b")[:20], post("b", "X-Empty:")])
async def test_only_a_connection_that_waits_for_its_client_is_timed_out(
    proxy, plugin, connect, last
):
    slow = plugin("""
        @hookimpl
        async def on_request(exchange):
            await asyncio.sleep(0.3)
    """)
    reader, writer = await connect(await proxy([str(slow)], timeouts={"request": 0.2}))
    writer.write(post("a") + last)
    replies = await asyncio.wait_for(reader.read(), 5)
    assert replies.count(b"HTTP/1.1 200") == 1 + last.endswith(b"}")


@pytest.mark.usefixtures("each_client")
async def test_a_hang_up_in_the_body_ends_the_request(proxy, recorder, connect):
    _, writer = await connect(await proxy([str(recorder)]))
    writer.write(post("a")[:-1])
    await asyncio.sleep(0.05)
    writer.close()
    await eventually(lambda: recorder.seen)
    assert recorder.seen[0].outcome == "cancelled"


def test_a_connection_has_its_socket_options_on_any_event_loop():
    """uvloop sets TCP_NODELAY by itself, but asyncio's loop does not."""

    async def options():
        async with running(
            config_from(b"{listen: {port: 0}, backends: {a: {mock: true}}}")
        ) as server:
            _, writer = await asyncio.open_connection("127.0.0.1", URL(server.url).port)
            await eventually(lambda: server._http.connections)
            accepted = server._http.connections[0].transport.get_extra_info("socket")
            no_delay = accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            keep_alive = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            writer.close()
            return no_delay, keep_alive

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        assert all(runner.run(options()))


async def test_half_a_body_is_freed_at_the_hang_up_without_the_collector(proxy, connect, stack):
    def count():
        return sum(type(each) is PlainConnection for each in gc.get_objects())

    client = await proxy()
    gc.collect()
    gc.disable()
    stack.callback(gc.enable)
    before = count()
    _, writer = await connect(client)
    writer.write(post("a")[:-1])
    await asyncio.sleep(0.05)
    assert count() == before + 1
    writer.close()
    await eventually(lambda: count() == before)


@pytest.mark.parametrize("line", ["Connection: keep-alive", "Connection: close"])
async def test_a_streams_head_does_not_wait_for_its_first_event(proxy, upstream, connect, line):
    upstream.streams(go_on := asyncio.Event(), text("hi"), FINISH, DONE)
    reader, writer = await connect(await proxy())
    writer.write(post("a", line, stream=True))
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 5)
    assert b"Transfer-Encoding: chunked" in head
    go_on.set()
    assert b"hi" in await reader.readuntil(DONE + b"\r\n0\r\n\r\n")
    if "close" in line:
        assert line.encode() in head and await reader.read() == b""
    else:
        writer.write(post("b", stream=True))
        assert b"X-Request-Id: b" in await reader.readuntil(DONE)
