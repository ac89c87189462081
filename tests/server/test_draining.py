"""Stopping and reloading treat a request alike whichever of the two HTTP readers has it."""

import asyncio
import dataclasses
import json

import pytest

from harness import CHAT, REQUEST, eventually
from tokenweir.config.load import load_config
from tokenweir.server.server import running

pytestmark = pytest.mark.usefixtures("each_client")
BODY = json.dumps(REQUEST).encode()
HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(BODY)}\r\n\r\n".encode()


def port_of(server):
    return int(server.url.rpartition(":")[2])


@pytest.fixture
def begun(stack, upstream, tmp_path):
    """Start a proxy and send it the start of a request."""

    async def begin(data, *plugins):
        config = {"listen": {"port": 0}, "backends": {"up": {"url": upstream.url}}}
        config |= {"plugins": plugins, "access_log": "off", "timeouts": {"shutdown": 3}}
        (path := tmp_path / "config.yaml").write_text(json.dumps(config))
        server = await stack.enter_async_context(running(load_config(path)))
        reader, writer = await asyncio.open_connection("127.0.0.1", port_of(server))
        stack.callback(writer.close)
        writer.write(data)
        await eventually(lambda: server.services.metrics.in_flight)
        return server, reader, writer

    return begin


async def test_a_body_that_is_still_arriving_gets_a_reply_that_says_it_is_the_last(begun):
    server, reader, writer = await begun(HEAD + BODY[:5])
    stopping = asyncio.create_task(server.stop())
    await asyncio.sleep(0.05)
    writer.write(BODY[5:] + HEAD + BODY)
    replies = await asyncio.wait_for(reader.read(), 2)
    assert replies.startswith(b"HTTP/1.1 200") and replies.count(b"HTTP/1.1") == 1
    assert b"\r\nConnection: close\r\n" in replies
    await asyncio.wait_for(stopping, 2)


async def test_a_request_whose_client_has_just_left_ends_before_the_plugins_do(begun, plugin):
    tidy = plugin("""
        @hookimpl
        async def on_request(exchange):
            try:
                await asyncio.Event().wait()
            finally:
                seen.append("left")
                await asyncio.sleep(0.2)

        @hookimpl
        def on_finish(exchange):
            seen.append(exchange.outcome)

        @hookimpl
        def on_shutdown():
            seen.append("shutdown")
    """)
    server, _, writer = await begun(HEAD + BODY, tidy)
    writer.close()
    await eventually(lambda: tidy.seen)
    await asyncio.sleep(0.02)
    await server.stop()
    assert tidy.seen == ["left", "cancelled", "shutdown"]


async def test_a_reload_changes_how_long_a_new_connection_may_take_over_its_head(begun, stack):
    server, _, _ = await begun(HEAD)
    old = server.app.config
    timeouts = dataclasses.replace(old.timeouts, request=0.1, shutdown=0.1)
    await server.prepare(dataclasses.replace(old, timeouts=timeouts))
    server.settle(is_accepted=True)
    reader, writer = await asyncio.open_connection("127.0.0.1", port_of(server))
    stack.callback(writer.close)
    writer.write(HEAD[:20])
    assert await asyncio.wait_for(reader.read(), 2) == b""
