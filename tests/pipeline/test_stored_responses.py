"""A stored response belongs to the key that made it, at the replica that made it."""

import asyncio
import itertools
import tracemalloc

import pytest
from aiohttp import web

from harness import eventually, frame
from tokenweir.hub import stored_ids
from tokenweir.pipeline import unseen_output

PATH = "/v1/responses"
KEYS = {"a": "a", "b": "b"}
A, B = ({"headers": {"api-key": name}} for name in "ab")
NUMBERS = itertools.count()


class Store:
    """Keeps its responses in one process and for anyone, as vLLM and SGLang do."""

    def __init__(self, upstream):
        self.upstream, self.responses = upstream, {}
        upstream.handler = self.handle

    async def handle(self, request):
        sent = self.upstream.last.json if self.upstream.last.body else {}
        id = request.path.partition("/responses/")[2].partition("/")[0]
        if id in ("", "compact", "input_tokens"):
            earlier = sent.get("previous_response_id")
            is_known = earlier is None or earlier in self.responses
            return await self.create(request, sent) if is_known else web.Response(status=410)
        return web.json_response(self.responses[id]) if id in self.responses else web.HTTPGone()

    async def create(self, request, sent):
        number = next(NUMBERS)
        output = [{"type": "reasoning", "id": f"rs_{number}"}, {"id": f"msg_{number}"}]
        made = {"id": sent.get("request_id", f"resp_A{number}"), "object": "response"}
        made |= {"status": "queued" if sent.get("background") else "completed", "output": output}
        self.responses[made["id"]] = made
        if not sent.get("stream"):
            return web.json_response(made)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(frame({"type": "response.created", "response": made | {"output": []}}))
        if sent.get("background"):
            await asyncio.Event().wait()
        await response.write(frame({"type": "response.completed", "response": made}))
        return response

    def finish(self, id, **usage):
        self.responses[id] |= {"status": "completed", "usage": usage}


@pytest.fixture
async def stores(new_upstream):
    return [Store(await new_upstream()) for _ in range(2)]


@pytest.fixture
def before_stores(proxy, stores):
    async def start(plugins=None, **config):
        urls = [store.upstream.url for store in stores]
        backend = {"url": urls, "api_key": "held", "balance": "round_robin"}
        return await proxy(plugins, backend=backend, **config)

    return start


async def create(client, who, **fields):
    result = await client.post(PATH, {"model": "m", "input": "hi", **fields}, **who)
    assert result.status == 200
    return result.events[-1]["response"] if fields.get("stream") else result.json


async def use(client, made, who):
    id, (reasoning, message) = made["id"], made["output"]
    following = {"model": "m", "input": "go on", "previous_response_id": id}
    results = [
        *[await client.post(PATH + end, following, **who) for end in ("", "/compact")],
        await client.post(f"{PATH}/input_tokens", following, **who),
        await client.post(PATH, {"model": "m", "input": [message]}, **who),
        await client.post(PATH, {"input": [{"type": "item_reference", **message}]}, **who),
        await client.post(PATH, {"model": "m", "input": [reasoning]}, **who),
        await client.post(PATH, {"model": "m", "Previous_Response_ID": id}, **who),
        await client.get(f"{PATH}/{id}", **who),
        await client.get(f"/responses//{id.replace('A', '%41')}/input_items/", **who),
        await client.send("POST", f"{PATH}/{id}/cancel", **who),
        await client.send("DELETE", f"{PATH}/{id}", **who),
    ]
    return {result.status for result in results}


@pytest.mark.parametrize("stream", [False, True])
async def test_an_id_works_for_its_key_on_every_path_and_is_a_404_for_others(
    before_stores, stores, stream
):
    client = await before_stores([], keys=KEYS)
    for _ in range(3):
        made = await create(client, A, stream=stream)
        assert await use(client, made, A) == {200}
    sent = sum(len(store.upstream.requests) for store in stores)
    assert await use(client, made, B) == {404}
    assert sum(len(store.upstream.requests) for store in stores) == sent


async def test_anothers_id_looks_like_one_that_never_was(before_stores):
    client = await before_stores(keys=KEYS)
    id = (await create(client, A))["id"]
    theirs, unknown = [(await client.get(f"{PATH}/{each}", **B)).body for each in (id, "resp_x")]
    assert theirs.replace(id.encode(), b"resp_x") == unknown


async def test_without_keys_an_id_still_goes_to_its_replica(before_stores):
    client = await before_stores([])
    for _ in range(3):
        assert await use(client, await create(client, {}), {}) == {200}


async def test_a_replica_that_is_down_is_not_stood_in_for(before_stores, stores):
    client = await before_stores()
    id = (await create(client, {}))["id"]
    await next(store for store in stores if id in store.responses).upstream.stop()
    assert (await client.post(PATH, {"input": "a", "previous_response_id": id})).status == 502


async def test_a_path_with_no_model_finds_its_backend_and_its_routes_chain(proxy, stores, recorder):
    backends = {name: {"url": store.upstream.url} for name, store in zip("xy", stores, strict=True)}
    own = {"model": "m", "backend": "y", "upstream_model": "real", "plugins": [str(recorder)]}
    client = await proxy(backends=backends, routes=[own, {"model": "*", "backend": "x"}], keys=KEYS)
    made = await create(client, A)
    assert (await client.get(f"{PATH}/{made['id']}", **A)).json == made
    await eventually(lambda: [each.method for each in recorder.seen] == ["POST", "GET"])


@pytest.mark.parametrize(
    "named", [{"conversation": "conv_1"}, {"conversation": {"id": "conv_1"}}, {"request_id": "r"}]
)
async def test_an_id_that_the_client_chooses_is_its_first_users(before_stores, named):
    client = await before_stores(keys=KEYS, passthrough="*")
    await create(client, A, **named)
    await create(client, A, **named)
    assert (await client.post(PATH, {"input": "hi", **named}, **B)).status == 404
    if "conversation" in named:
        assert (await client.get("/v1/conversations/conv_1/items", **B)).status == 404


async def test_a_key_that_a_plugin_names_owns_its_responses(before_stores, plugin):
    naming = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.key_name = exchange.headers["api-key"]
    """)
    client = await before_stores([str(naming)])
    made = await create(client, A)
    assert (await use(client, made, A), await use(client, made, B)) == ({200}, {404})


async def test_one_key_cannot_push_out_anothers_ids(before_stores, monkeypatch):
    monkeypatch.setattr(stored_ids, "_MOST_A_KEY", 6)
    client = await before_stores(keys=KEYS)
    mine, theirs = await create(client, A), [await create(client, B) for _ in range(3)]
    fetched = [(mine, A), (theirs[0], B), (theirs[-1], B)]
    statuses = [(await client.get(f"{PATH}/{made['id']}", **who)).status for made, who in fetched]
    assert statuses == [200, 404, 200]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_background_response_is_charged_though_nobody_fetches_it(
    proxy, upstream, monkeypatch, stream
):
    monkeypatch.setattr(unseen_output, "_FIRST_POLL", 0.02)
    store = Store(upstream)
    client = await proxy(keys={"a": {"key": "a", "tokens_per_minute": 1000}})
    client.session.headers["api-key"] = "a"
    body = {"input": "hi", "background": True, "stream": stream}
    async with client.open("POST", PATH, json=body) as response:
        await response.content.readany()
    await eventually(lambda: upstream.last.method == "GET")
    store.finish(*store.responses, input_tokens=7, output_tokens=5000)
    while not await client.series("key_output_tokens_total"):
        await asyncio.sleep(0.02)
    assert await client.series("key_output_tokens_total") == 5000
    assert await client.series("key_input_tokens_total") == 7
    assert (await client.chat()).status == 429


async def test_a_background_response_keeps_its_place_and_is_charged_once(proxy, upstream):
    store, client = Store(upstream), await proxy(keys={"a": {"key": "a", "max_concurrent": 1}})
    client.session.headers["api-key"] = "a"
    id = (await create(client, A, background=True))["id"]
    assert (await client.post(PATH, {"input": "hi"})).status == 429
    assert (await client.get(f"{PATH}/{id}")).json["status"] == "queued"
    store.finish(id, input_tokens=7, output_tokens=50)
    assert [(await client.get(f"{PATH}/{id}")).status for _ in range(3)] == [200] * 3
    assert await client.series("key_output_tokens_total") == 50
    await create(client, A)


async def test_naming_an_id_in_another_role_does_not_make_it_ones_own(proxy, upstream):
    client = await proxy([], keys=KEYS)
    named = [{"type": "reasoning", "id": "resp_old"}, {"role": "user", "id": "msg_old"}]
    upstream.replies({"id": "resp_b", "object": "response", "output": named})
    await create(client, B, input=named, conversation="resp_old")
    await create(client, A, input=named)
    upstream.replies({"object": "list", "data": named})
    assert (await client.get(f"{PATH}/resp_b/input_items", **B)).status == 200
    assert (await client.get(f"{PATH}/resp_old", **B)).status == 404
    assert (await client.post(PATH, {"input": [{"id": "msg_old"}]}, **B)).status == 404


async def test_a_fetched_response_meets_the_plugins_that_it_was_made_under(proxy, upstream):
    hiding = [{"filter_fields": {"drop": {"responses": ["output"]}}}]
    routes = [{"model": "m", "backend": "up", "plugins": hiding}, {"model": "*", "backend": "up"}]
    client, _ = await proxy([], routes=routes, keys=KEYS), Store(upstream)
    made = await create(client, A)
    assert "output" not in made
    assert (await client.get(f"{PATH}/{made['id']}?model=open", **A)).json == made


async def test_the_ids_in_a_large_reply_are_noted_without_parsing_the_rest(proxy, upstream):
    logprobs = b",".join([b'{"token":"a","logprob":-Infinity,"bytes":[97]}'] * 100_000)
    upstream.replies(
        b'{"id":"resp_1","object":"response","status":"completed","output":[{"type":"message",'
        b'"id":"msg_1","content":[{"type":"output_text","text":"a","logprobs":[%b]}]}]}' % logprobs
    )
    client = await proxy(keys=KEYS)
    tracemalloc.start()
    try:
        assert (await client.post(PATH, {"model": "m", "input": "hi"}, **A)).status == 200
        assert tracemalloc.get_traced_memory()[1] < 8 * len(logprobs)
    finally:
        tracemalloc.stop()
    upstream.replies({})
    for more in ({"previous_response_id": "resp_1"}, {"input": [{"id": "msg_1"}]}):
        body = {"model": "m", "input": "hi"} | more
        assert [(await client.post(PATH, body, **key)).status for key in (A, B)] == [200, 404]
