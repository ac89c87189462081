"""Replicas: how they share the load, and what happens when they fail."""

import asyncio
import collections
import gc
import socket

import pytest
from aiohttp import web

from harness import CHAT, CUT, DONE, FINISH, REQUEST, ROLE, completion, eventually, text
from tokenweir.backends import health

pytestmark = pytest.mark.usefixtures("each_client")
GOOD = (ROLE, text("a"), FINISH, DONE)


@pytest.fixture
async def three(new_upstream):
    return [await new_upstream() for _ in range(3)]


@pytest.fixture
def replicated(proxy, three):
    async def start(plugins=None, count=3, **options):
        return await proxy(plugins, backend={"url": [r.url for r in three[:count]], **options})

    return start


def counts(replicas):
    return [len(replica.requests) for replica in replicas]


async def hang_up(request):
    request.transport.close()
    return web.Response()


async def cut_body(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await response.write(b'{"id":')
    request.transport.close()
    return response


def turns(number, count):
    opening = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": f"{number}?"}]
    return (
        opening
        + [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}] * count
    )


async def test_round_robin_ignores_the_load(replicated, three):
    client, finish = await replicated(balance="round_robin"), asyncio.Event()
    three[0].streams(finish, *GOOD)
    calls = []
    for sent in range(1, 10):
        calls.append(asyncio.create_task(client.stream()))
        await eventually(lambda sent=sent: sum(counts(three)) == sent)
    assert counts(three) == [3, 3, 3]
    finish.set()
    await asyncio.gather(*calls)


async def test_prefix_keeps_a_conversation_in_place_from_any_copy_of_the_proxy(proxy, three):
    urls, homes = [each.url for each in three], collections.defaultdict(set)
    copies = [await proxy(backend={"url": u, "balance": "prefix"}) for u in (urls, urls[::-1])]
    for count, client in enumerate(copies * 2):
        for number in range(30):
            await client.chat(messages=turns(number, count))
    for replica in three:
        for seen in replica.requests:
            homes[seen.json["messages"][1]["content"]].add(replica)
    assert {len(places) for places in homes.values()} == {1}
    assert all(counts(three))


async def test_prefix_spills_over_from_an_overloaded_replica(replicated, three):
    client, finish = await replicated(balance="prefix"), asyncio.Event()
    for replica in three:
        replica.streams(finish, *GOOD)
    calls = [asyncio.create_task(client.stream()) for _ in range(4)]
    await eventually(lambda: sum(counts(three)) == 4)
    assert max(counts(three)) == 4
    calls += [asyncio.create_task(client.stream()) for _ in range(56)]
    await eventually(lambda: sum(counts(three)) == 60)
    assert min(counts(three)) >= 12
    finish.set()
    await asyncio.gather(*calls)


async def test_a_plugin_picks_among_the_replicas_that_are_left(replicated, three, plugin):
    picker = plugin("""
        @hookimpl
        async def on_pick(exchange, replicas):
            seen.append(len(replicas))
            return exchange.body.get("wrong") or max(replicas, key=lambda each: each.url)
    """)
    client = await replicated([str(picker)])
    _, second, first = sorted(three, key=lambda each: each.url)
    first.replies({}, 503)
    assert (await client.chat()).status == 200
    assert (counts([first, second]), picker.seen) == ([1, 1], [3, 2])
    assert (await client.chat(wrong="x")).error["code"] == "plugin_error"


@pytest.mark.parametrize("fault", ["down", "hang-up", "cut body", 429, 500, 502, 503, 504])
async def test_a_request_that_fails_goes_to_another_replica(replicated, three, fault):
    client = await replicated(count=2, health_interval=0)
    if fault == "down":
        await three[0].stop()
    elif isinstance(fault, int):
        three[0].replies({"error": "no"}, fault)
    else:
        three[0].handler = hang_up if fault == "hang-up" else cut_body
    assert [(await client.chat()).json for _ in range(8)] == [completion()] * 8
    # A server that is merely busy is not ejected.
    assert 1 <= await client.series("retries_total") <= (8 if fault == 429 else 3)
    assert await client.series("replica_up", replica=three[0].url) == (fault == 429)


@pytest.mark.parametrize("opening", [(), (b": ping\n\n",), (ROLE,)])
async def test_a_stream_that_breaks_before_any_output_is_taken_over(replicated, three, opening):
    client = await replicated(count=2)
    three[0].streams(*opening, 0.05, CUT)
    three[1].streams(*GOOD)
    result = await client.stream()
    assert counts(three) == [1, 1, 0]
    assert result.deltas == [{"role": "assistant", "content": "a"}, {}]
    assert result.body.endswith(DONE)


@pytest.mark.parametrize(("plugins", "sent"), [(None, text("a")), ([], ROLE)])
async def test_a_stream_is_never_repeated_once_the_client_has_some(
    replicated, three, plugins, sent
):
    client = await replicated(plugins)
    three[0].streams(sent, CUT)
    assert "error" in (await client.stream()).events[-1]
    assert counts(three) == [1, 0, 0]


async def test_a_takeover_that_is_no_stream_ends_in_an_error(replicated, three):
    client = await replicated(count=2)
    three[0].streams(CUT)
    three[1].replies({"error": "no"}, 400)
    assert (await client.stream()).events[-1]["error"]["code"] == "backend_reply_cut"


async def test_retries_are_bounded_and_the_first_real_answer_stands(proxy, three, upstream):
    backends = {"a": {"url": [r.url for r in three], "retries": 1}, "b": {"url": upstream.url}}
    client = await proxy(
        backends=backends, routes=[{"model": "*", "backend": "a", "fallback": "b"}]
    )
    for number, replica in enumerate([*three, upstream]):
        replica.replies({"error": number}, 503, {"Retry-After": "9"})
    result = await client.chat()
    assert (result.status, result.json, result.headers["Retry-After"]) == (503, {"error": 0}, "9")
    assert (sum(counts(three)), len(upstream.requests)) == (2, 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "a", "background": True}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "mcp"}]}),
        ("/v1/files", {}),
        ("/v1/audio/transcriptions", b"RIFF" * 100),
    ],
)
async def test_what_may_have_had_an_effect_is_sent_once(replicated, three, path, body):
    client = await replicated()
    for replica in three:
        replica.handler = hang_up
    assert (await client.post(path, body)).status == 502
    assert sum(counts(three)) == 1


async def test_a_clients_mistake_is_not_retried_and_ejects_nothing(replicated, three):
    client = await replicated()
    for status, each_request in ((400, 1), (500, 3)):
        for replica in three:
            replica.requests.clear()
            replica.replies({"error": "bad request"}, status)
        assert {(await client.chat()).status for _ in range(9)} == {status}
        assert sum(counts(three)) == 9 * each_request
    assert await client.series("replica_up") == 3


async def test_a_server_that_is_down_at_start_is_picked_up_and_the_fallback_dropped(
    proxy, three, upstream
):
    await upstream.stop()
    backends = {"a": {"url": upstream.url, "health_interval": 0.05}, "b": {"url": three[0].url}}
    client = await proxy(
        backends=backends, routes=[{"model": "*", "backend": "a", "fallback": "b"}]
    )
    assert (await client.chat()).status == 200
    await upstream.start()
    await eventually(lambda: len(upstream.page_requests) > 1)
    await client.chat()
    assert counts([upstream, three[0]]) == [1, 1]


async def test_a_failed_health_check_keeps_requests_away_unless_all_fail(replicated, three):
    for replica in three:
        replica.pages["/ready"] = 503
    three[1].pages["/ready"] = 200
    client = await replicated(health_path="/ready", health_interval=0.02)
    await eventually(lambda: all(len(replica.page_requests) > 1 for replica in three))
    await asyncio.gather(*(client.chat() for _ in range(6)))
    assert counts(three) == [0, 6, 0]
    await three[1].stop()
    assert (await client.chat()).status == 200


def test_ejections_grow_longer_until_a_success(monkeypatch):
    now, lengths, replica = [0], [], health.Health("a")
    monkeypatch.setattr(health.time, "monotonic", lambda: now[0])
    for is_mended in [False] * 7 + [True]:
        if is_mended:
            replica.note_success()
        began = now[0]
        for _ in range(5):
            replica.eject("cut")
        while replica.is_ejected:
            now[0] += 1
        lengths.append(now[0] - began)
    assert lengths == [1, 2, 4, 8, 16, 30, 30, 1]


async def test_a_name_stands_for_its_addresses_as_they_change(proxy, upstream, monkeypatch):
    addresses, finish = ["127.0.0.1"], asyncio.Event()

    def resolve(host, *more, usual=socket.getaddrinfo, **options):
        if host != "pods.test":
            return usual(host, *more, **options)
        if not addresses:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, 0)) for each in addresses]

    async def where(request):
        await finish.wait()
        return web.json_response([request.transport.get_extra_info("sockname")[0], request.host])

    async def served_by(*expected):
        addresses[:] = expected
        await asyncio.sleep(0.2)
        return sorted({tuple((await client.chat()).json) for _ in range(4)})

    upstream.handler = where
    await web.TCPSite(upstream._runner, "127.0.0.2", upstream.port).start()
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    name = f"pods.test:{upstream.port}"
    client = await proxy([], backend={"url": name, "resolve": True, "resolve_interval": 0.02})
    running = asyncio.create_task(client.chat())
    await eventually(lambda: upstream.requests)
    addresses[:] = ["127.0.0.2"]
    await asyncio.sleep(0.2)
    finish.set()
    assert (await running).json == ["127.0.0.1", name]
    assert await served_by("127.0.0.2") == [("127.0.0.2", name)]
    both = [("127.0.0.1", name), ("127.0.0.2", name)]
    assert await served_by("127.0.0.1", "127.0.0.2") == both
    assert await served_by() == both


async def test_the_listing_merges_replicas_and_promises_the_shortest_context(replicated, three):
    three[0].lists("m", max_model_len=8192)
    three[1].lists("m", "adapter", meta={"n_ctx": 4096})
    await three[2].stop()
    client = await replicated()

    async def listed():
        return {m["id"]: m["max_model_len"] for m in (await client.get("/v1/models")).json["data"]}

    assert await listed() == {"m": 4096, "adapter": 4096}
    three[1].lists("m", context_window=32_768)
    assert await listed() == {"m": 8192}


async def test_a_full_backend_queues_in_turn_and_then_refuses(proxy, upstream):
    keys = {"a": "key-a", "b": "key-b"}
    client = await proxy(backend={"max_concurrent": 1, "max_queue": 4}, keys=keys)
    upstream.streams(finish := asyncio.Event(), *GOOD)
    calls = {}
    for name in ("a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1"):
        call = client.post(CHAT, REQUEST | {"user": name}, headers={"api-key": f"key-{name[0]}"})
        calls[name] = asyncio.create_task(call)
        await asyncio.sleep(0.03)
    assert len(upstream.requests) == 1
    assert (await client.get("/v1/models", headers={"api-key": "key-a"})).status == 200
    finish.set()
    results = {name: await call for name, call in calls.items()}
    assert [seen.json["user"] for seen in upstream.requests] == ["a0", "a1", "b0", "a2", "b1"]
    refused = [results[name] for name in ("a3", "a4", "a5")]
    assert {(r.status, r.headers["Retry-After"]) for r in refused} == {(429, "1")}


async def test_a_place_is_freed_however_its_request_ends_and_waiting_is_bounded(proxy, upstream):
    client = await proxy(backend={"max_concurrent": 1}, timeouts={"queue": 0.3})
    upstream.streams(asyncio.Event())
    async with client.open_stream():
        gives_up = asyncio.create_task(client.chat())
        await asyncio.sleep(0.05)
        gives_up.cancel()
        assert (await client.chat()).error["code"] == "backend_busy"
    for upstream.handler in (hang_up, cut_body):
        assert (await client.chat()).status == 502
    upstream.replies(completion())
    assert (await client.chat()).status == 200


async def test_what_a_full_backend_cannot_queue_goes_to_the_fallback(proxy, upstream, three):
    full = {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}
    routes = [{"model": "*", "backend": "a", "fallback": "b"}]
    client = await proxy(backends={"a": full, "b": {"url": three[0].url}}, routes=routes)
    upstream.streams(asyncio.Event())
    async with client.open_stream():
        assert (await client.chat()).status == 200
    assert counts([upstream, three[0]]) == [1, 1]


async def never_answer(request):
    await asyncio.Event().wait()


@pytest.fixture
def freeze(monkeypatch):
    """Have a server's health checks go unanswered."""
    monkeypatch.setattr("tokenweir.backends.replica._PROBE_TIMEOUT", 0.2)

    def start(replica):
        replica.handler = never_answer
        del replica.pages["/v1/models"]

    return start


@pytest.mark.parametrize("has_sent_headers", [False, True])
async def test_a_request_does_not_stay_with_a_replica_that_hangs(
    replicated, three, freeze, has_sent_headers
):
    client = await replicated(count=2, health_interval=0.02)
    three[0].handler = never_answer
    if has_sent_headers:
        three[0].streams(asyncio.Event())
    three[1].streams(*GOOD)
    call = asyncio.create_task(client.stream())
    await eventually(lambda: three[0].requests)
    freeze(three[0])
    await eventually(call.done)
    assert call.result().text == "a"


@pytest.mark.parametrize("reason", ["has output", "not repeatable", "all hang"])
async def test_a_request_that_cannot_move_waits_for_its_replica(replicated, three, freeze, reason):
    client, thaw = await replicated(count=2, health_interval=0.02), asyncio.Event()
    three[0].streams(*[text("b")] * (reason == "has output"), thaw, *GOOD)
    if reason == "all hang":
        freeze(three[1])
        await eventually(lambda: len(three[1].requests) > 2)
    call = asyncio.create_task(client.stream(background=reason == "not repeatable"))
    await eventually(lambda: three[0].requests)
    freeze(three[0])
    await eventually(lambda: len(three[0].requests) > 4)
    thaw.set()
    assert (await call).body.endswith(DONE)
    assert "POST" not in [seen.method for seen in three[1].requests]


@pytest.mark.parametrize("limit", ["first_byte", "idle"])
async def test_a_stream_that_times_out_before_any_output_goes_elsewhere(proxy, three, limit):
    client = await proxy(backend={"url": [r.url for r in three]}, timeouts={limit: 0.3})
    for replica in three:
        replica.streams(*GOOD)
    three[0].streams(asyncio.Event())
    if limit == "first_byte":
        three[0].handler = never_answer
    assert (await client.stream()).text == "a"
    assert (counts(three)[0], await client.series("replica_up")) == (1, 2)


async def test_a_whole_reply_that_takes_too_long_is_not_started_again(proxy, three):
    client = await proxy(backend={"url": [r.url for r in three]}, timeouts={"first_byte": 0.1})
    three[0].handler = never_answer
    assert ((await client.chat()).status, counts(three)) == (504, [1, 0, 0])


async def test_a_stream_is_no_success_until_it_has_ended(proxy, upstream, caplog):
    caplog.set_level("INFO")
    client = await proxy()
    upstream.streams(text("a"), CUT)
    for _ in range(3):
        await client.stream()
    assert (caplog.text.count("is failing"), caplog.text.count("serving again")) == (1, 0)
    upstream.streams(*GOOD)
    await client.stream()
    assert await client.series("replica_up") == 1


async def test_an_embedded_fallback_is_skipped_for_an_endpoint_that_it_lacks(
    proxy, upstream, random_gguf
):
    local = {"model": str(random_gguf), "preload": False, "threads": 1}
    routes = [{"model": "*", "backend": "a", "fallback": "b"}]
    client = await proxy(backends={"a": {"url": upstream.url}, "b": local}, routes=routes)
    upstream.replies({"error": "busy"}, 503)
    assert (await client.post("/v1/moderations", {"model": "m", "input": "a"})).status == 503
    assert (await client.chat(max_tokens=1)).status == 200
    translated = {"model": "m", "input": "a", "max_output_tokens": 16}
    assert (await client.post("/v1/responses", translated)).status == 200


async def test_a_request_follows_a_name_away_from_an_address_that_hangs(
    proxy, upstream, freeze, monkeypatch
):
    addresses = ["127.0.0.1"]

    async def addresses_of(url):
        return addresses.copy()

    async def only_the_new_answers(request):
        if request.transport.get_extra_info("sockname")[0] == "127.0.0.1":
            await never_answer(request)
        return web.json_response(completion())

    monkeypatch.setattr("tokenweir.backends.pool.addresses_of", addresses_of)
    await web.TCPSite(upstream._runner, "127.0.0.2", upstream.port).start()
    often = {"resolve_interval": 0.02, "health_interval": 0.02}
    client = await proxy([], {"url": f"pods.test:{upstream.port}", "resolve": True, **often})
    upstream.handler = only_the_new_answers
    call = asyncio.create_task(client.chat())
    await eventually(lambda: upstream.requests)
    freeze(upstream)
    upstream.handler, addresses[0] = only_the_new_answers, "127.0.0.2"
    await eventually(call.done)
    assert call.result().json == completion()


@pytest.mark.parametrize("script", [[CUT], [ROLE, text("a"), CUT]])
async def test_a_failed_request_is_freed_without_the_garbage_collector(
    replicated, three, plugin, script
):
    watcher = plugin("""
        import weakref

        @hookimpl
        def on_request(exchange):
            exchange.state["held"] = held = set()
            weakref.finalize(held, seen.append, "freed")
    """)
    client = await replicated([str(watcher)])
    for replica in three:
        replica.streams(*script)
    gc.disable()
    try:
        assert b"error" in (await client.stream()).body
        await eventually(lambda: watcher.seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("value", ['[1.0,1,true,"é"]', "1" + "0" * 30, "-Infinity", r'"\ud800"'])
async def test_each_attempt_starts_from_the_same_values(replicated, three, plugin, value):
    marking = plugin("""
        @hookimpl
        def on_forward(exchange):
            exchange.body["marks"].append(1)
    """)
    for replica in three:
        replica.replies({}, 503)
    client = await replicated([str(marking)], retries=2)
    await client.post(CHAT, f'{{"model":"m","marks":[],"odd":{value}}}'.encode())
    expected = f'{{"model":"m","marks":[1],"odd":{value}}}'.encode()
    assert [replica.last.body for replica in three] == [expected] * 3
