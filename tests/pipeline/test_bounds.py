"""Memory for bodies, the size of replies, and clients that do not read."""

import asyncio
import contextlib
import gzip
import json
import socket
import tracemalloc

import brotli
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from harness import CHAT, DONE, FINISH, REQUEST, client_for, completion, eventually, text
from tokenweir.config.load import config_from
from tokenweir.net.body_budget import BodyBudget, Hold
from tokenweir.server.server import running

MIB = 2**20
GZIP = {"Content-Encoding": "gzip"}
KEYS = {"a": "a", "b": "b"}
LOGPROB = {"token": " x", "logprob": -1.5, "bytes": [32, 120]}
FILLERS = {
    "text": "a" * 3 * MIB,
    "wide text": "\N{GRINNING FACE}" + "a" * 3 * MIB,
    "values": [{}] * 200_000,
}


def packed(filler):
    return gzip.compress(json.dumps(REQUEST | {"x": filler}).encode())


def send(client, key, body):
    return asyncio.create_task(client.post(CHAT, body, headers=GZIP | {"api-key": key}))


def hold_large_requests(upstream):
    """The upstream keeps no body, and answers large requests only when the event is set."""
    upstream.reads_bodies, release = False, asyncio.Event()

    async def handler(request):
        while await request.content.readany():
            pass
        if request.content_length > 10_000:
            await release.wait()
        return web.json_response(completion())

    upstream.handler = handler
    return release


@pytest.mark.parametrize("filler", FILLERS)
async def test_many_large_bodies_wait_within_the_budget_while_another_key_is_served(
    proxy, upstream, filler
):
    release, body = hold_large_requests(upstream), packed(FILLERS[filler])
    client = await proxy([], keys=KEYS, max_body_mib=4, body_memory_mib=64)
    tracemalloc.start()
    try:
        flood = [send(client, "a", body) for _ in range(24)]
        await eventually(lambda: upstream.requests)
        await asyncio.sleep(0.5)
        assert len(upstream.requests) < 5
        assert (await send(client, "b", packed(""))).status == 200
        assert (await send(client, "a", packed(""))).status == 200
        assert tracemalloc.get_traced_memory()[0] < 64 * MIB
    finally:
        tracemalloc.stop()
    release.set()
    assert {result.status for result in await asyncio.gather(*flood)} == {200}


async def test_a_body_that_gets_no_room_in_time_is_a_503(proxy, upstream):
    release, body = hold_large_requests(upstream), packed(FILLERS["text"])
    client = await proxy(max_body_mib=4, body_memory_mib=20, timeouts={"queue": 0.1})
    first = send(client, "", body)
    await eventually(lambda: upstream.requests)
    refused = await send(client, "", body)
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert "body_memory_mib" in refused.error["message"]
    release.set()
    assert [(await first).status, (await send(client, "", body)).status] == [200, 200]


async def test_a_keys_limits_apply_before_its_body_is_read(proxy, upstream):
    client = await proxy(keys={"a": {"key": "a", "max_concurrent": 1}})
    client.session.headers["api-key"] = "a"
    upstream.streams(asyncio.Event())
    async with client.open_stream():
        assert (await send(client, "a", b"not even gzip")).status == 429


async def test_every_ending_gives_its_memory_back(upstream):
    source = json.dumps({"listen": {"port": 0}, "access_log": "off", "max_reply_mib": 2}).encode()
    async with running(config_from(source, upstream=upstream.url)) as server:
        budget = server.services.body_budget
        async with client_for(server.url) as client:
            for size in (10, MIB, 3 * MIB):
                upstream.replies(completion("a" * size))
                await send(client, "", packed(FILLERS["text"]))
            await send(client, "", packed(FILLERS["text"])[:-9])
            upstream.streams(text("a" * MIB), asyncio.Event())
            async with client.open_stream() as response:
                await response.content.readany()
                assert budget.used > MIB
        await eventually(lambda: budget.used == 0)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2000 * MIB)), max_size=60))
def test_the_budget_is_never_overdrawn_and_no_client_can_fill_it(steps):
    budget, config = BodyBudget(), CONFIG
    holds = [
        Hold(budget, "ab"[n % 2], config.body_memory, config.timeouts.queue, is_reply=n > 3)
        for n in range(6)
    ]
    for place, size in steps:
        holds[place].shrink(size) if size % 3 == 0 else holds[place].try_to_grow(size)
        assert 0 <= budget.used == sum(hold.size for hold in holds) < config.body_memory
        newcomer = Hold(budget, "c", config.body_memory, config.timeouts.queue)
        assert newcomer.try_to_grow(MIB)
        newcomer.shrink()


CONFIG = config_from(b"", upstream="localhost:1")


@pytest.mark.usefixtures("each_client")
@pytest.mark.parametrize("headers", [{}, GZIP])
@pytest.mark.parametrize(("size", "status"), [(MIB - 1000, 200), (MIB + 1, 502), (40 * MIB, 502)])
async def test_the_size_of_a_whole_reply(proxy, upstream, headers, size, status):
    body = json.dumps(completion("a" * size)).encode()
    upstream.replies(gzip.compress(body, 1) if headers else body, headers=headers)
    result = await (await proxy(max_reply_mib=1)).chat()
    assert result.status == status
    assert result.body == body if status == 200 else "max_reply_mib" in result.error["message"]


async def test_a_huge_error_is_limited_too_where_another_replica_could_be_tried(proxy, upstream):
    upstream.replies(gzip.compress(b" " * 40 * MIB, 1), 503, GZIP)
    client = await proxy(backend={"url": [upstream.url] * 2}, max_reply_mib=1)
    assert (await client.chat()).error["code"] == "backend_reply_too_large"


@contextlib.asynccontextmanager
async def raw_request(client, method, path, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
    connection.connect(("127.0.0.1", int(client.url.rpartition(":")[2])))
    reader, writer = await asyncio.open_connection(sock=connection)
    with contextlib.closing(writer):
        data = json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\napi-key: a\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield reader


@pytest.mark.parametrize("is_stream", [False, True])
async def test_replies_of_many_values_count_for_what_they_take_once_parsed(
    proxy, upstream, plugin, is_stream
):
    """Each is 1.6 MB as text, and eight times that as objects."""
    waiting = plugin("""
        seen += [asyncio.Event()]

        async def hold(payload):
            if "x" in payload.json:
                seen.append("parsed")
                await seen[0].wait()

        @hookimpl
        async def on_response(reply):
            await hold(reply)

        @hookimpl
        async def on_stream(events):
            async for event in events:
                await hold(event)
                yield event
    """)
    if is_stream:
        upstream.streams(text("a", x=[LOGPROB] * 30_000), FINISH, DONE)
    else:
        upstream.replies(completion(x=[LOGPROB] * 30_000))
    client = await proxy([str(waiting)], body_memory_mib=48)
    calls = [asyncio.create_task(client.chat(stream=is_stream)) for _ in range(8)]
    await eventually(lambda: "parsed" in waiting.seen)
    await asyncio.sleep(0.5)
    assert waiting.seen.count("parsed") <= 3
    waiting.seen[0].set()
    assert {result.status for result in await asyncio.gather(*calls)} == {200}
    assert waiting.seen.count("parsed") == 8


async def test_a_reply_that_nothing_parsed_counts_for_twice_its_size(upstream):
    upstream.replies(body := json.dumps(completion(x=[LOGPROB] * 800_000)).encode())
    source = json.dumps({"listen": {"port": 0}, "access_log": "off"}).encode()
    async with (
        running(config_from(source, upstream=upstream.url)) as server,
        raw_request(server, "POST", CHAT, REQUEST) as reader,
    ):
        await reader.read(1)
        assert server.services.body_budget.used // len(body) == 2


@pytest.mark.parametrize("kind", ["stream", "whole", "download"])
async def test_a_client_that_stops_reading_loses_its_place(proxy, upstream, kind, caplog):
    if kind == "whole":
        upstream.replies(completion("a" * 30 * MIB))
    else:
        content_type = "text/event-stream" if kind == "stream" else "audio/wav"
        upstream.streams(*[text("a" * 100_000)] * 300, FINISH, DONE, content_type=content_type)
    keys = {"a": {"key": "a", "max_concurrent": 1}}
    client = await proxy(keys=keys, timeouts={"send": 0.4, "keepalive": 0.05})
    client.session.headers["api-key"] = "a"
    path = "/v1/audio/speech" if kind == "download" else CHAT
    async with raw_request(client, "POST", path, REQUEST | {"stream": kind == "stream"}) as reader:
        await reader.read(1)
        upstream.replies(completion())
        assert (await client.chat()).status == 429
        await eventually(lambda: "timeouts.send" in caplog.text)
        assert (await client.chat()).status == 200
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_a_client_that_reads_slowly_gets_it_all(proxy, upstream):
    upstream.streams(*[text("a" * 100_000)] * 100, FINISH, DONE)
    client = await proxy(timeouts={"send": 0.6})
    async with raw_request(client, "POST", CHAT, REQUEST | {"stream": True}) as reader:
        for _ in range(40):
            await reader.readexactly(30_000)
            await asyncio.sleep(0.04)
        assert DONE in (await reader.read())[-50:]


async def test_a_decompressors_window_counts_in_the_budget(proxy, upstream):
    release = hold_large_requests(upstream)
    client = await proxy(body_memory_mib=64, timeouts={"queue": 0.1})
    large = send(client, "", packed("a" * 7 * MIB))
    await eventually(lambda: upstream.requests)
    tiny = brotli.compress(json.dumps(REQUEST).encode())
    assert (await client.post(CHAT, tiny, headers={"Content-Encoding": "br"})).status == 503
    release.set()
    await large
    assert (await client.post(CHAT, tiny, headers={"Content-Encoding": "br"})).status == 200


async def test_a_key_that_fills_its_share_leaves_room_for_bodies_of_unknown_length(proxy, upstream):
    client = await proxy([], keys=KEYS, max_body_mib=16, body_memory_mib=64, timeouts={"queue": 1})
    upstream.streams(asyncio.Event())
    flood = [send(client, "a", packed("a" * 10_000)) for _ in range(780)]
    await eventually(lambda: len(upstream.requests) > 700)
    upstream.replies(gzip.compress(json.dumps(completion("a" * 300_000)).encode()), headers=GZIP)
    assert (await send(client, "b", packed("a" * 300_000))).status == 200
    for each in flood:
        each.cancel()
    await asyncio.wait(flood)
