"""Requests and whole replies: what no plugin changed arrives as it was sent."""

import asyncio
import gzip
import io
import json

import aiohttp
import pytest
from aiohttp import web

from harness import CHAT, CUT, DONE, FINISH, REQUEST, completion, eventually, text

pytestmark = pytest.mark.usefixtures("each_client")


async def test_a_request_arrives_value_for_value(proxy, upstream):
    sent = (
        rb'{"z":null,"model":"m","messages":[{"role":"user","content":"cut \ud83e"}],'
        rb'"seed":9007199254740995,"new":{"maximum":100000000000000000001,"low":-Infinity},'
        rb'"max_tokens":64.0,"nvext":{"extra_fields":["timing"]}}'
    )
    assert (await (await proxy()).post(CHAT, sent)).status == 200
    assert upstream.last.body == sent


async def test_a_repeated_key_reaches_the_backend_as_the_plugins_saw_it(proxy, upstream):
    await (await proxy()).post(CHAT, b'{"n":999,"n":1,"messages":[{"role":"user","content":""}]}')
    assert b"999" not in upstream.last.body


@pytest.mark.parametrize(
    ("status", "content_type", "body"),
    [
        (200, "application/json", json.dumps(completion("é", nvext={"a": 1.0}), indent=3).encode()),
        (200, "application/json", b'{"choices":[{"text":"a","logprob":-Infinity}]}'),
        (429, "application/json", b'{"error": "slow down"}'),
        (502, "text/html", b"<h1>Bad Gateway</h1>"),
        (307, "text/plain", b""),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_arrives_byte_for_byte(proxy, upstream, status, content_type, body, stream):
    headers = {"Content-Type": content_type, "Retry-After": "9", "Location": "/elsewhere"}
    upstream.replies(body, status, headers)
    result = await (await proxy()).chat(stream=stream)
    assert (result.status, result.body) == (status, body)
    assert {name: result.headers[name] for name in headers} == headers
    assert len(upstream.requests) == 1


async def test_end_to_end_headers_and_the_query_pass_and_hop_headers_do_not(proxy, upstream):
    client = await proxy()
    upstream.replies(completion(), headers={"Set-Cookie": "who=first"})
    sent = {"Authorization": "Bearer mine", "X-Trace": "t", "Connection": "X-Hop", "X-Hop": "1"}
    await client.post(CHAT, REQUEST)
    await client.post(f"{CHAT}?a=%2F&b=+", REQUEST, headers=sent | {"Accept-Encoding": "br, zstd"})
    seen = upstream.last
    assert seen.path == f"{CHAT}?a=%2F&b=+"
    assert (seen.headers["Authorization"], seen.headers["X-Trace"]) == ("Bearer mine", "t")
    assert seen.headers["Accept-Encoding"] == "identity"
    assert "X-Hop" not in seen.headers
    assert "Cookie" not in seen.headers


async def test_compressed_bodies_are_unpacked_and_described_truly(proxy, upstream):
    client = await proxy()
    packed = {"Content-Encoding": "gzip"}
    upstream.replies(gzip.compress(json.dumps(completion()).encode()), headers=packed)
    body = gzip.compress(json.dumps(REQUEST | {"response_fields": ["id"]}).encode())
    result = await client.post(CHAT, body, headers=packed)
    assert result.json == {"id": "c1"}
    assert "Content-Encoding" not in result.headers
    assert "Content-Encoding" not in upstream.last.headers
    assert (await client.post(CHAT, b"x", headers={"Content-Encoding": "lz4"})).status == 415
    assert (await client.post(CHAT, b"not gzip", headers=packed)).status == 400


@pytest.mark.parametrize(
    ("base", "chat", "native"),
    [
        ("", "/v1/chat/completions", "/tokenize"),
        ("/", "/v1/chat/completions", "/tokenize"),
        ("/v1/", "/v1/chat/completions", "/tokenize"),
        ("/api/v3", "/api/v3/chat/completions", "/api/tokenize"),
        ("/v1beta/openai", "/v1beta/openai/chat/completions", "/tokenize"),
        ("/team", "/team/v1/chat/completions", "/team/tokenize"),
        ("/v1/chat/completions", "/v1/chat/completions", "/tokenize"),
    ],
)
async def test_base_urls_of_every_shape(proxy, upstream, base, chat, native):
    client = await proxy(backend={"url": upstream.url + base})
    await client.chat()
    await client.post("/tokenize", {"content": "a"})
    assert [seen.path for seen in upstream.requests] == [chat, native]


@pytest.mark.parametrize(
    "path",
    [
        "/chat/completions",
        "/v1/chat/completions/",
        "//v1//chat/completions",
        "/v1/chat/%63ompletions",
        "/v1/chat%2Fcompletions",
        "/v1/x/../chat/completions",
        "/V1/Chat/Completions",
        "/v1/chat/completions;x",
        "/openai/deployments/m/chat/completions",
    ],
)
@pytest.mark.parametrize("content_type", ["text/plain", "multipart/form-data; boundary=x"])
async def test_no_spelling_or_content_type_gets_round_the_chain(
    proxy, upstream, path, content_type
):
    body = json.dumps(REQUEST | {"temperature": 9}).encode()
    result = await (await proxy()).post(path, body, headers={"Content-Type": content_type})
    assert (result.status, result.error["param"]) == (400, "temperature")
    assert not upstream.requests


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b"", "it is empty"),
        (b'{"model": "m",}', "line 1 column 1"),
        (b"[1]", "must be a JSON object"),
        (b'{"a": "\xff"}', "utf-8"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    ],
    ids=["empty", "comma", "array", "latin-1", "deep"],
)
async def test_bad_json_is_a_400_that_says_why(proxy, body, problem):
    result = await (await proxy([])).post(CHAT, body)
    assert result.status == 400
    assert problem in result.error["message"]


async def test_a_byte_order_mark_is_no_obstacle(proxy, upstream):
    await (await proxy()).post(CHAT, json.dumps(REQUEST).encode("utf-8-sig"))
    assert upstream.last.json == REQUEST


async def test_a_large_image_passes_and_a_body_over_the_limit_is_a_413(proxy, upstream):
    client = await proxy(max_body_mib=21)

    def with_image(mib):
        part = {"type": "image_url", "image_url": {"url": "data:," + "A" * mib * 2**20}}
        return json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()

    assert (
        await client.post(CHAT, None, data=io.BytesIO(with_image(20)), expect100=True)
    ).status == 200
    assert len(upstream.last.body) > 20 * 2**20
    bomb = gzip.compress(with_image(22), 1)
    result = await client.post(CHAT, bomb, headers={"Content-Encoding": "gzip"})
    assert (result.status, result.error["code"]) == (413, "request_too_large")


async def test_other_content_is_relayed_as_it_comes_and_a_cut_shows(proxy, upstream):
    client, more = await proxy(), asyncio.Event()
    upstream.streams(b"first\n", more, CUT, content_type="application/x-ndjson")
    async with client.open("POST", "/api/generate", json={}) as response:
        assert await response.content.readline() == b"first\n"
        more.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_a_whole_reply_that_breaks_off_is_a_502(proxy, upstream):
    upstream.streams(b'{"choices": [', CUT, content_type="application/json")
    assert (await (await proxy()).chat()).status == 502


async def test_more_than_a_hundred_requests_reach_the_backend_at_once(proxy, upstream):
    client, all_there = await proxy(), asyncio.Event()
    upstream.streams(all_there, text("a"), FINISH, DONE)
    calls = asyncio.gather(*(client.stream() for _ in range(150)))
    await eventually(lambda: len(upstream.requests) == 150)
    assert await client.series("requests_in_flight") == 150
    all_there.set()
    assert {result.text for result in await calls} == {"a"}
    assert await client.series("requests_in_flight") == 0


async def test_a_backend_that_never_answers_is_a_504(proxy, upstream):
    upstream.handler = lambda request: asyncio.Event().wait()
    result = await (await proxy(timeouts={"first_byte": 0.2})).chat()
    assert (result.status, result.error["code"]) == (504, "backend_timeout")


async def test_a_held_key_replaces_the_clients_and_shows_nowhere(proxy, upstream, caplog):
    caplog.set_level("DEBUG", "tokenweir")
    client = await proxy(backend={"api_key": "held-secret"})
    theirs = {"Authorization": "Bearer theirs", "api-key": "theirs", "x-api-key": "theirs"}
    await client.post(CHAT, REQUEST | {"stream": True}, headers=theirs)
    for seen in upstream.requests + upstream.page_requests:
        assert seen.headers["Authorization"] == "Bearer held-secret"
        assert "theirs" not in str(seen.headers)
    await upstream.stop()
    down = await client.post(CHAT, REQUEST, headers=theirs)
    shown = down.body.decode() + (await client.get("/metrics")).body.decode() + caplog.text
    assert down.status == 502
    assert "secret" not in shown
    assert "theirs" not in shown


async def test_a_page_on_another_site_cannot_spend_a_held_key(proxy):
    client = await proxy(backend={"api_key": "k"})
    assert (await client.post(CHAT, REQUEST, headers={"Origin": "https://a.example"})).status == 403
    assert (await client.post(CHAT, REQUEST, headers={"Origin": client.url})).status == 200


@pytest.mark.parametrize(
    ("key", "own_plugin", "get", "post"),
    [(None, False, 200, 200), (None, True, 200, 403), ("k", False, 403, 403)],
)
async def test_other_paths_pass_only_where_that_gets_round_nothing(
    proxy, recorder, key, own_plugin, get, post
):
    plugins = ["defaults", str(recorder)] if own_plugin else None
    client = await proxy(plugins, backend={"api_key": key}, passthrough=["/slots/*"])
    assert (await client.get("/props")).status == get
    posted = await client.post("/generate", {"text": "a"})
    assert posted.status == post
    assert post == 200 or "passthrough:" in posted.error["message"]
    assert (await client.post("/slots/1", {})).status == 200
    assert (await client.post("/admin/../slots/1", {})).status == 400
    assert (await client.get("/v1/models/..;/..;/admin")).status == 400
    assert (await client.post("/v1/rerank", {})).status == 200


async def test_a_head_request_keeps_its_length(proxy, upstream):
    async def handler(request):
        return web.Response(body=b"12345")

    upstream.handler = handler
    assert (await (await proxy()).send("HEAD", "/file")).headers["Content-Length"] == "5"


async def test_ollamas_own_embeddings_are_not_taken_for_openais(proxy):
    assert (await (await proxy()).post("/api/embeddings", {"prompt": "a"})).status == 200


@pytest.mark.parametrize("always", [False, True])
async def test_a_request_that_crosses_the_close_of_a_kept_connection_goes_once_more(
    proxy, upstream, always
):
    answer, served = upstream.handler, set()

    async def one_answer_a_connection(request):
        if upstream.last.peer in served or (always and served):
            request.transport.close()
        served.add(upstream.last.peer)
        return await answer(request)

    upstream.handler = one_answer_a_connection
    client = await proxy([])
    assert [(await client.chat()).status for _ in range(2)] == [200, 502 if always else 200]
    assert [seen.json for seen in upstream.requests] == [REQUEST] * 3
    if always:
        # This one has a new connection, so a close is the server's answer to it.
        assert ((await client.chat()).status, len(upstream.requests)) == (502, 4)
