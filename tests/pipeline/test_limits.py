"""The stated limits, odd HTTP, and state that must not pile up."""

import asyncio
import contextlib
import gc
import gzip
import json
import random
import sys
import zlib

import aiohttp
import brotli
import pytest

from harness import CHAT, CUT, DONE, FINISH, REQUEST, eventually, text
from tokenweir import Exchange
from tokenweir.pipeline.request_body import MAX_DEPTH, MAX_VALUES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY = json.dumps(REQUEST).encode()


async def exchange_bytes(client, sent):
    """Send raw bytes, and return what comes back first: b"" if the proxy hangs up."""
    reader, writer = await asyncio.open_connection(*client.url.removeprefix("http://").split(":"))
    with contextlib.closing(writer):
        writer.write(sent)
        return await asyncio.wait_for(reader.read(4096), 20)


def head(*lines):
    return b"\r\n".join(
        [b"POST /v1/chat/completions HTTP/1.1", b"Host: localhost", *lines, b"", b""]
    )


@pytest.mark.parametrize(("depth", "status"), [(MAX_DEPTH, 200), (MAX_DEPTH + 1, 400)])
async def test_nesting_depth(proxy, depth, status):
    nested = b"[" * (depth - 1) + b"NaN" + b"]" * (depth - 1)
    assert (await (await proxy()).post(CHAT, BODY[:-1] + b',"x":%s}' % nested)).status == status


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(("tokens", "status"), [(MAX_VALUES - 9, 200), (MAX_VALUES + 1, 413)])
async def test_number_of_values(proxy, tokens, status):
    assert (
        await (await proxy()).post("/v1/completions", {"prompt": [7] * tokens})
    ).status == status


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_mistake_at_the_end_of_a_huge_request_is_found(proxy):
    client = await proxy()
    tokens = await client.post("/v1/completions", {"prompt": [[7] * 1_000_000 + [-1]]})
    assert tokens.error["param"] == "prompt[0][1000000]"
    biases = dict.fromkeys(map(str, range(200_000)), 1) | {"last": 101}
    assert (await client.chat(logit_bias=biases)).error["param"] == "logit_bias.last"


async def test_event_size(proxy, upstream):
    upstream.streams(text("a"), text("x" * 2**21), FINISH, DONE)
    result = await (await proxy(max_body_mib=1)).stream()
    assert result.text == "a"
    assert "event of over 1048576 bytes" in result.events[-1]["error"]["message"]


async def test_time_to_send_a_request(proxy):
    client = await proxy(timeouts={"request": 0.3})
    answer = await exchange_bytes(client, head(b"Content-Length: 99") + b"{")
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"Connection: close" in answer
    assert await exchange_bytes(client, head()[:-2]) == b""


PACKERS = {
    "gzip": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    "deflate": zlib.compress,
    "zstd": zstd.compress,
    "br": lambda data: brotli.compress(data, quality=1),
}


@pytest.mark.parametrize(("encoding", "pack"), PACKERS.items())
async def test_each_encoding_is_read_both_ways(proxy, upstream, encoding, pack):
    packed = {"Content-Encoding": encoding}
    long = REQUEST | {"a": "a" * 3 * 2**20, "b": random.Random(0).randbytes(300_000).hex()}
    upstream.replies(pack(json.dumps(long).encode()), headers=packed)
    result = await (await proxy()).post(CHAT, pack(json.dumps(long).encode()), headers=packed)
    assert upstream.last.json == result.json == long


@pytest.mark.parametrize(("encoding", "pack"), PACKERS.items())
async def test_a_file_whose_compressed_form_is_cut_fails_both_ways(proxy, upstream, encoding, pack):
    client, cut = await proxy(), pack(random.Random(0).randbytes(300_000))[:200_000]
    headers = {"Content-Encoding": encoding, "Content-Type": "audio/wav"}
    assert (await client.post("/v1/files", cut, headers=headers)).status == 400
    assert not upstream.requests
    upstream.replies(cut, headers=headers)
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.get("/v1/files/a/content")


async def test_malformed_http_is_refused_and_its_text_is_not_logged(proxy, caplog):
    answer = await exchange_bytes(await proxy(), head(b"Authorization: Bearer secret\x00"))
    assert b" 400 " in answer.partition(b"\r\n")[0]
    assert "secret" not in caplog.text


async def test_a_header_that_is_not_utf_8_keeps_its_sense(proxy, upstream):
    lines = (b"X-Title: caf\xe9", b"Connection: close", b"Content-Length: %d" % len(BODY))
    assert (await exchange_bytes(await proxy(), head(*lines) + BODY)).startswith(b"HTTP/1.1 200")
    assert upstream.last.headers["X-Title"] == "café"


async def test_a_clients_text_stays_out_of_series_and_logs(proxy, upstream, caplog):
    caplog.set_level("DEBUG", "tokenweir")
    client = await proxy()
    upstream.streams(FINISH, DONE)
    for model in ('a"} 1\ntokenweir_forged 1', "cut \ud83e", "\x1b[2J"):
        assert (await client.stream(model=model)).status == 200
    assert "forged" not in (await client.get("/metrics")).body.decode() + caplog.text
    assert await client.series("requests_total", model="other") == 3


async def test_nothing_is_left_of_requests_however_they_ended(proxy, upstream, plugin):
    counting = plugin("@hookimpl\ndef on_finish(exchange): seen.append(exchange.outcome)")
    client = await proxy(["defaults", str(counting)], backend={"dialect": "vllm"})
    scripts = {}
    for name, ending in (
        ("ok", [FINISH, DONE]),
        ("failed", [CUT]),
        ("cancelled", [asyncio.Event()]),
    ):
        upstream.streams(text("a"), *ending)
        scripts[name] = upstream.handler
    upstream.handler = lambda request: scripts[request.query["end"]](request)

    async def call(name):
        async with client.open(
            "POST", f"{CHAT}?end={name}", json=REQUEST | {"stream": True}
        ) as reply:
            await (reply.content.readany() if name == "cancelled" else reply.read())

    tasks_before = len(asyncio.all_tasks())
    for _ in range(50):
        await asyncio.gather(*map(call, list(scripts) * 10))
    await eventually(lambda: len(counting.seen) == 1500)
    assert [counting.seen.count(name) for name in scripts] == [500] * 3
    assert await client.series("requests_in_flight") == 0
    await eventually(lambda: len(asyncio.all_tasks()) < tasks_before + 100)
    gc.collect()
    assert sum(type(each) is Exchange for each in gc.get_objects()) < 100


async def test_a_cut_download_is_a_reset_to_an_http_1_0_client(proxy, upstream):
    upstream.streams(b"abc", CUT, content_type="audio/wav")
    client = await proxy()
    reader, writer = await asyncio.open_connection(*client.url.removeprefix("http://").split(":"))
    with contextlib.closing(writer), pytest.raises(ConnectionResetError):
        writer.write(b"GET /sound HTTP/1.0\r\n\r\n")
        await reader.read()
