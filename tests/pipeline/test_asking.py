"""`exchange.ask` and `ask_stream`."""

import asyncio
import gc
import json
from pathlib import Path

import openai
import pytest
from aiohttp import web

from harness import CHAT, DONE, REQUEST, chunk, completion, eventually, text
from tokenweir import Exchange, Reject, Reply, hookimpl
from tokenweir.pipeline import family
from tokenweir.testing import CUT, HANG_UP, STALL, Rig, run

HI = {"messages": [{"role": "user", "content": "Hi"}]}
#: It asks at the point that a header names, and puts the status in `seen`.
ASKING = """
    async def ask(exchange, point):
        if exchange.headers.get("X-At") == point:
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            reply = await exchange.ask(body | {"model": exchange.headers.get("X-Model")})
            seen.append(reply.status)

    @hookimpl
    async def on_request(exchange):
        exchange.state["task"] = asyncio.create_task(ask(exchange, "task"))
        await ask(exchange, "on_request")

    @hookimpl
    async def on_forward(exchange):
        await ask(exchange, "on_forward")

    @hookimpl
    async def on_stream(exchange, events):
        await exchange.state["task"]
        await ask(exchange, "start")
        yield await anext(events)
        await ask(exchange, "middle")
        async for event in events:
            yield event
        await ask(exchange, "end")
"""
POINTS = ("on_request", "task", "on_forward", "start", "middle", "end")


def hook(function, name="on_request"):
    """A plugin of one hook, which takes the exchange."""
    return type(function.__name__, (), {name: hookimpl(lambda self, exchange: function(exchange))})


async def passes_on(exchange):
    return await exchange.ask(exchange.body, endpoint=exchange.endpoint)


def relays(exchange):
    return Reply.stream(exchange.ask_stream(exchange.body, endpoint=exchange.endpoint))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(family, "_READ_AHEAD_AFTER", 0.01)


@pytest.mark.parametrize("asking", [passes_on, relays])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("apis", [None, ["chat"]])
@pytest.mark.parametrize("endpoint", ["chat", "responses", "messages"])
def test_each_token_is_counted_once_and_for_the_same_key(asking, stream, apis, endpoint):
    finished = []
    plugins = [hook(asking), "defaults", hook(finished.append, "on_finish")]
    with Rig(plugins, apis=apis, keys={"a": "secret"}) as rig:
        key = {"api-key": "secret"}
        result = rig.send("a b c", stream=stream, endpoint=endpoint, headers=key)
        metrics = rig.get("/metrics", headers=key).body.decode()
    child, parent = finished
    assert (result.text, result.is_stream, result.error) == ("a b c", stream, None)
    assert (child.parent, child.key_name, parent.parent) == (parent, "a", None)
    assert [(each.outcome, each.stats.output_tokens) for each in finished] == [
        ("ok", 3),
        ("answered", 0),
    ]
    assert 'key_output_tokens_total{key="a",model="mock"} 3.0' in metrics
    assert result.headers["X-Request-Id"] == parent.id


def test_a_further_request_meets_other_plugins_but_not_those_that_led_to_it():
    def asker():
        return hook(passes_on)

    assert [len(run([asker() for _ in range(n)]).asked) for n in (1, 4)] == [1, 4]
    assert run([asker() for _ in range(5)]).error["code"] == "ask_too_deep"
    redact = {"redact": {"patterns": ["secret"]}}
    assert "secret" not in str(run([hook(passes_on), redact], "a secret").asked[0].sent)


def test_it_is_routed_by_its_model_or_its_parents_and_fails_over():
    async def asks(exchange):
        bodies = (HI, exchange.body, HI | {"model": "other"})
        return Reply([(await exchange.ask(body)).output_text for body in bodies])

    backends = {name: {"mock": True, "reply": name} for name in "ab"}
    backends["dead"] = {"url": "http://127.0.0.1:1"}
    routes = [
        {"model": "mock", "backend": "a", "upstream_model": "theirs"},
        {"model": "other", "backend": "dead", "fallback": ["b"]},
    ]
    keys = {"k": {"key": "k", "models": ["mock"]}}
    with Rig(hook(asks, "on_response"), backends=backends, routes=routes, keys=keys) as rig:
        assert rig.send(headers={"api-key": "k"}).json == ["a", "a", "b"]


def test_it_has_the_clients_headers_but_not_its_key_or_ids():
    async def asks(exchange):
        del exchange.headers["X-Team"]
        await exchange.ask({"input": "a"}, endpoint="embeddings", headers={"X-Own": "1"})

    sent = {"api-key": "k", "X-Team": "t", "Idempotency-Key": "i", "X-Request-Id": "r"}
    with Rig(hook(asks), keys={"k": "k"}) as rig:
        (asked,) = rig.send(headers=sent).asked
    assert [name for name in [*sent, "X-Own"] if name in asked.sent_headers] == ["X-Team", "X-Own"]
    assert (asked.sent_path, asked.exchange.outcome) == ("/v1/embeddings", "ok")


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (Reply({"error": {"message": "Busy."}}, 429, {"Retry-After": "7"}), 429, "Busy."),
        (["a", CUT], 200, "broke off"),
        ([chunk({"content": "a"}), b'data: {"error": {"message": "Oops."}}\n\n'], 200, "Oops."),
    ],
)
def test_a_stream_that_fails_raises_and_the_client_sees_it(script, status, words):
    async def texts(exchange):
        async for event in exchange.ask_stream(HI):
            yield event.json["choices"][0]["delta"].get("content", "")

    result = run(hook(lambda e: Reply.stream(texts(e))), asked=[script], stream=True)
    assert result.status == status and words in result.error["message"]
    assert result.headers.get("Retry-After") == ("7" if status == 429 else None)
    assert (result.exchange.outcome, result.asked[0].exchange.outcome) in (
        ("failed", "failed"),
        ("rejected", "failed"),
    )


@pytest.mark.parametrize("asking", [passes_on, relays])
def test_a_hang_up_ends_it(asking):
    result = run([hook(asking), hook(asking)], asked=["", ["a", HANG_UP]], stream=True)
    outcomes = [each.exchange.outcome for each in (result, *result.asked)]
    assert outcomes == ["cancelled"] * 3


def test_it_ends_with_its_parent_or_its_loop_and_cannot_begin_later():
    late = []

    async def asks(exchange):
        exchange.state["task"] = asyncio.create_task(exchange.ask(HI))
        async for _ in exchange.ask_stream(HI):
            break

    def too_late(exchange):
        with pytest.raises(RuntimeError, match="not in on_finish"):
            exchange.ask(HI)
        late.append(exchange)

    result = run([hook(asks), hook(too_late, "on_finish")], backend="ok", asked=[["a", STALL]] * 2)
    assert (result.text, len(late)) == ("ok", 3)
    assert [each.exchange.outcome for each in result.asked] == ["cancelled"] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda exchange: exchange.ask("Hi"),
        lambda exchange: exchange.ask({"a": object()}),
        lambda exchange: exchange.ask(HI, endpoint="chats"),
        lambda exchange: exchange.ask_stream(HI, endpoint="embeddings"),
    ],
)
def test_a_wrong_call_is_the_plugins_error(call):
    assert run(hook(call)).error["code"] == "plugin_error"


async def test_with_one_place_for_the_key_and_one_at_the_backend_nothing_waits_for_itself(
    proxy, plugin, upstream
):
    asking = plugin(ASKING)
    upstream.streams(text("a"), chunk({}, "stop"), DONE)
    client = await proxy(
        [str(asking)],
        {"max_concurrent": 1},
        keys={"a": {"key": "a", "max_concurrent": 1, "requests_per_minute": len(POINTS)}},
        timeouts={"queue": 1},
    )
    for point in POINTS:
        sent = {"api-key": "a", "X-At": point}
        assert (await client.post(CHAT, REQUEST | {"stream": True}, headers=sent)).status == 200
    assert asking.seen == [200] * len(POINTS)


async def test_requests_that_wait_for_a_place_share_it_with_their_further_ones(
    proxy, plugin, upstream
):
    asking = plugin(ASKING)
    upstream.streams(text("a"), 0.01, chunk({}, "stop"), DONE)
    client = await proxy([str(asking)], {"max_concurrent": 1}, timeouts={"queue": 5})
    body, sent = REQUEST | {"stream": True}, {"X-At": "task"}
    results = await asyncio.gather(*(client.post(CHAT, body, headers=sent) for _ in range(5)))
    assert [each.status for each in results] == asking.seen == [200] * 5


@pytest.mark.parametrize("point", ["on_forward", "start", "middle"])
async def test_two_requests_that_each_ask_the_others_backend_both_go_on(
    proxy, plugin, upstream, point
):
    asking = plugin(ASKING)
    pause = plugin("""
        @hookimpl
        async def on_forward(exchange):
            await asyncio.sleep(0.05)  # Until both have their places.
    """)
    upstream.streams(text("a"), 0.05, chunk({}, "stop"), DONE)
    backends = {name: {"url": upstream.url, "max_concurrent": 1} for name in "ab"}
    client = await proxy([str(pause), str(asking)], backends=backends, timeouts={"queue": 2})
    results = await asyncio.gather(
        *(
            client.post(
                CHAT,
                REQUEST | {"model": own, "stream": True},
                headers={"X-At": point, "X-Model": other},
            )
            for own, other in ("ab", "ba")
        )
    )
    assert [each.status for each in results] == asking.seen == [200, 200]


#: As many at once as a header says. It answers with their statuses.
SEVERAL = """
    @hookimpl
    async def on_request(exchange):
        asking = [exchange.ask(exchange.body) for _ in range(int(exchange.headers["X-N"]))]
        return Reply([each.status for each in await asyncio.gather(*asking)])
"""


def count_at_once(upstream, pause):
    """For each request, how many the server had when it came."""
    running, counts = set(), []

    async def handler(_):
        running.add(task := asyncio.current_task())
        counts.append(len(running))
        try:
            await asyncio.sleep(pause)
        finally:
            running.remove(task)
        return web.json_response(completion())

    upstream.handler = handler
    return counts


@pytest.mark.parametrize(("limit", "clients"), [(1, 1), (3, 1), (3, 3)])
async def test_several_at_once_fill_a_backend_and_no_more(proxy, plugin, upstream, limit, clients):
    counts = count_at_once(upstream, 0.05)
    # Their turns take longer than a request may queue, and they are more than the queue holds.
    options = {"max_concurrent": limit, "max_queue": 1}
    client = await proxy([str(plugin(SEVERAL))], options, timeouts={"queue": 0.1})
    sending = [client.post(CHAT, REQUEST, headers={"X-N": "6"}) for _ in range(clients)]
    found = [each.json for each in await asyncio.gather(*sending)]
    assert max(counts) == limit and [200] * 6 in found
    assert all(statuses in ([200] * 6, [429] * 6) for statuses in found)


def count_streams_at_once(upstream, pause=0.03):
    """As `count_at_once`, for a server that is still at work after its first chunk."""
    running, counts = set(), []

    async def handler(request):
        running.add(task := asyncio.current_task())
        counts.append(len(running))
        is_stream = upstream.last.json.get("stream")
        kind = "audio/wav" if "audio" in request.path else "text/event-stream"
        response = web.StreamResponse(headers={"Content-Type": kind})
        try:
            if not is_stream and "audio" not in kind:
                await asyncio.sleep(pause)
                return web.json_response(completion("safe"))
            await response.prepare(request)
            await response.write(text("a"))
            await asyncio.sleep(pause)
        finally:
            running.remove(task)
        await response.write(text("b") + chunk({}, "stop") + DONE)
        return response

    upstream.handler = handler
    return counts


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize(("limit", "clients"), [(1, 1), (2, 1), (2, 5)])
async def test_a_request_and_its_further_one_never_share_a_place_at_once(
    proxy, plugin, upstream, point, limit, clients
):
    asking, counts = plugin(ASKING), count_streams_at_once(upstream)
    # One client must get by with no queue at all.
    client = await proxy([str(asking)], {"max_concurrent": limit, "max_queue": 4 * (clients - 1)})
    body, sent = REQUEST | {"stream": True}, {"X-At": point}
    results = await asyncio.gather(*(client.post(CHAT, body, headers=sent) for _ in range(clients)))
    assert [each.text for each in results] == ["ab"] * clients and asking.seen == [200] * clients
    is_beside = point in ("task", "start", "middle")
    assert max(counts) == (limit if is_beside or clients > 1 else 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_guard_goes_before_its_parent_where_there_is_one_place(proxy, upstream, stream):
    counts = count_streams_at_once(upstream)
    guard = {str(Path(__file__).parents[2] / "examples/guard.py"): {"model": "guard"}}
    client = await proxy([guard], {"max_concurrent": 1})
    results = await asyncio.gather(*(client.chat(stream=stream) for _ in range(3)))
    assert [each.status for each in results] == [200] * 3 and counts == [1] * 6
    assert [each.json["model"] for each in upstream.requests] == ["guard", "m"] * 3


@pytest.mark.parametrize("path", [CHAT, "/v1/audio/speech"])
async def test_one_from_on_response_gets_its_parents_place(proxy, plugin, upstream, path):
    asking = plugin("""
        @hookimpl
        async def on_response(exchange):
            seen.append((await exchange.ask({"messages": []})).status)
    """)
    counts = count_streams_at_once(upstream)
    client = await proxy([str(asking)], {"max_concurrent": 1, "max_queue": 0}, timeouts={"hook": 5})
    result = await client.post(path, REQUEST)
    assert (result.status, asking.seen, counts) == (200, [200], [1, 1])
    assert path == CHAT or result.text == "ab"


async def test_waiting_for_a_second_place_pushes_no_one_out_of_the_queue(proxy, plugin, upstream):
    asking, counts = plugin(ASKING), count_streams_at_once(upstream, 0.2)
    client = await proxy([str(asking)], {"max_concurrent": 1, "max_queue": 1})
    first = asyncio.create_task(
        client.post(CHAT, REQUEST | {"stream": True}, headers={"X-At": "start"})
    )
    await eventually(lambda: counts)
    await asyncio.sleep(0.03)
    assert [(await each).status for each in (client.chat(), first)] == [200, 200]


async def test_a_parent_waits_for_a_stream_that_its_plugin_has_left_unread(proxy, plugin, upstream):
    asking = plugin("""
        @hookimpl
        async def on_forward(exchange):
            exchange.state["events"] = events = exchange.ask_stream(exchange.body)
            await anext(events)
    """)
    upstream.streams(text("a"), 0.02, *[text("x" * 1000)] * 600, chunk({}, "stop"), DONE)
    client = await proxy([str(asking)], {"max_concurrent": 1})
    assert len((await asyncio.wait_for(client.stream(), 10)).text) == 600_001


async def test_hang_ups_among_several_at_once_leave_no_place_taken(proxy, plugin, upstream):
    counts = count_at_once(upstream, 0.01)
    client = await proxy([str(plugin(SEVERAL))], {"max_concurrent": 2, "max_queue": 50})
    sending = [
        asyncio.wait_for(client.post(CHAT, REQUEST, headers={"X-N": "4"}), 0.01 * n)
        for n in range(1, 16)
    ]
    await asyncio.gather(*sending, return_exceptions=True)
    await asyncio.sleep(0.1)
    counts = count_at_once(upstream, 0.1)
    assert (await client.post(CHAT, REQUEST, headers={"X-N": "3"})).json == [200] * 3
    assert counts[:2] == [1, 2] and max(counts) == 2


async def test_a_request_that_gave_up_its_place_queues_again(proxy, plugin, upstream, new_upstream):
    counts, other = count_at_once(upstream, 0.3), await new_upstream()
    count_at_once(other, 0.1)
    urls = {"m": upstream.url, "other": other.url}
    backends = {name: {"url": url, "max_concurrent": 1} for name, url in urls.items()}
    client = await proxy([str(plugin(ASKING))], backends=backends)
    blocking = asyncio.create_task(client.chat(model="other"))
    await eventually(lambda: other.requests)
    asking = client.post(CHAT, REQUEST, headers={"X-At": "on_forward", "X-Model": "other"})
    results = await asyncio.gather(asking, client.chat(), blocking)
    assert ([each.status for each in results], counts) == ([200] * 3, [1, 1])


async def test_one_that_is_asked_in_the_middle_of_another_gets_its_turn(proxy, plugin, upstream):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            async for _ in exchange.ask_stream(exchange.body):
                return Reply((await exchange.ask(exchange.body)).json)
    """)
    upstream.streams(text("a"), 0.02, *[text("x" * 1000)] * 600, chunk({}, "stop"), DONE)
    client = await proxy([str(asking)], {"max_concurrent": 1}, timeouts={"hook": 10})
    assert len((await client.chat()).json["choices"][0]["message"]["content"]) == 600_001


def test_a_reroute_of_the_clients_model_is_held_to_the_keys_rights():
    def asks(exchange):
        return exchange.ask(HI | {"model": exchange.headers["X-Ask"]})

    plugins = [hook(asks), hook(lambda exchange: exchange.reroute("big"))]
    with Rig(plugins, keys={"k": {"key": "k", "models": ["mock"]}}) as rig:
        sent = [{"api-key": "k", "X-Ask": name} for name in ("mock", "guard")]
        assert [rig.send(headers=each).status for each in sent] == [403, 200]


def test_turns_that_only_the_server_has_are_not_dropped_in_silence():
    asks = hook(lambda exchange: exchange.ask(exchange.as_chat()))
    result = run(asks, endpoint="responses", previous_response_id="resp_1")
    assert (result.status, result.error["param"]) == (400, "previous_response_id")
    assert run(hook(passes_on), endpoint="responses", previous_response_id="resp_1").status == 200


def test_a_body_that_continues_one_of_our_own_responses_can_be_asked():
    def asks(exchange):
        is_first = exchange.body["input"] == "first"
        return exchange.ask(exchange.as_chat()) if is_first else passes_on(exchange)

    with Rig(hook(asks)) as rig:
        first = rig.send(endpoint="responses", input="first").json["id"]
        second = rig.send("second", endpoint="responses", previous_response_id=first)
    assert second.text == "second" and "first" in str(second.asked[0].sent["input"])


def test_an_answer_has_a_count_of_a_prompt_that_the_server_did_not_count():
    usage = run(hook(relays), "a b c", asked=[["a", " b"]]).json["usage"]
    assert usage["prompt_tokens"] > 0 and usage["completion_tokens"] == 2


async def test_rounds_keep_their_place_in_the_queue(proxy, plugin, upstream):
    rounds = plugin("""
        @hookimpl
        async def on_request(exchange):
            for _ in range(2):
                reply = await exchange.ask(exchange.body)
                await asyncio.sleep(0.02)
            return reply
    """)
    client = await proxy([str(rounds)], {"max_concurrent": 1})
    await asyncio.gather(*(client.chat(user=name) for name in "abc"))
    order = [each.json["user"] for each in upstream.requests]
    assert order[::2] == order[1::2] and sorted(order[::2]) == ["a", "b", "c"]


async def test_a_model_makes_way_for_the_one_that_its_stream_waits_for(proxy, plugin, random_gguf):
    asking = plugin(ASKING)
    backends = {name: {"model": str(random_gguf), "threads": 1} for name in "ab"}
    backends["b"]["context"] = 256
    client = await proxy([str(asking)], backends=backends, max_loaded_models=1)
    body = REQUEST | {"model": "a", "stream": True, "max_tokens": 20, "ignore_eos": True}
    result = await client.post(CHAT, body, headers={"X-At": "middle", "X-Model": "b"})
    assert asking.seen == [200] and result.body.endswith(DONE) and b'"length"' in result.body


async def test_a_stream_that_was_read_ahead_arrives_whole_or_shows_its_cut(
    proxy, plugin, new_upstream, upstream
):
    slow, asking = await new_upstream(), plugin(ASKING)
    slow.streams(0.1, json.dumps(completion()).encode(), content_type="application/json")
    backends = {"m": {"url": upstream.url}, "slow": {"url": slow.url}}
    client = await proxy([str(asking)], backends=backends)
    sent, words = {"X-At": "middle", "X-Model": "slow"}, [text("x" * 1000)] * 600
    upstream.streams(text("a"), 0.02, *words, chunk({}, "stop"), DONE)
    assert len((await client.post(CHAT, REQUEST | {"stream": True}, headers=sent)).text) == 600_001
    upstream.streams(text("a"), 0.02, text("b"))
    cut = await client.post(CHAT, REQUEST | {"stream": True}, headers=sent)
    assert b'"b"' in cut.body and b"backend_reply_cut" in cut.body


async def test_large_requests_that_fill_the_memory_can_still_ask(proxy, plugin):
    asking = plugin("""
        @hookimpl
        async def on_request(exchange):
            return await exchange.ask(exchange.body)
    """)
    client = await proxy([str(asking)], body_memory_mib=4, timeouts={"queue": 5})
    body = REQUEST | {"padding": "x" * 300_000}
    results = await asyncio.gather(*(client.post(CHAT, body) for _ in range(6)))
    assert [each.status for each in results] == [200] * 6


@pytest.mark.parametrize("path", [CHAT, "/own"])
async def test_its_tokens_count_against_the_keys_limit(proxy, plugin, upstream, path):
    asking = plugin("""
        async def answer(exchange):
            return await exchange.ask(exchange.body)

        @hookimpl
        def on_request(exchange):
            return answer(exchange) if exchange.generates and not exchange.parent else None

        @hookimpl
        def register_routes():
            return {"POST /own": answer}
    """)
    upstream.replies(completion(usage={"prompt_tokens": 50, "completion_tokens": 10}))
    client = await proxy([str(asking)], keys={"a": {"key": "a", "tokens_per_minute": 100}})
    results = [await client.post(path, REQUEST, headers={"api-key": "a"}) for _ in range(3)]
    assert [each.status for each in results] == [200, 200, 429]


def test_a_body_is_copied_value_for_value():
    body = HI | {"logit_bias": {"1": float("-inf")}, "user": "\ud800", "seed": 2**70}
    for name in body:
        sent = HI | {name: body[name]}
        assert run(hook(passes_on), sent).asked[0].sent == sent


def test_keys_stay_apart():
    async def asks(exchange):
        return await exchange.ask(exchange.body.pop("own"), endpoint="responses")

    with Rig(hook(asks), apis=["chat"], keys={"a": "a", "b": "b"}) as rig:

        def send(key, **own):
            return rig.send(headers={"api-key": key}, own={"input": "Hi", **own})

        id = send("a").json["id"]
        assert [send(key, previous_response_id=id).status for key in "ab"] == [200, 404]


async def test_it_has_the_cache_salt_of_its_key(proxy, plugin, upstream):
    client = await proxy([str(plugin(ASKING))], {"dialect": "vllm"}, keys={"a": "a", "b": "b"})
    for key in "ab":
        await client.post(CHAT, REQUEST, headers={"api-key": key, "X-At": "on_request"})
    a_further, a, b_further, b = (each.json["cache_salt"] for each in upstream.requests)
    assert a_further == a != b == b_further


async def test_nothing_of_it_waits_for_the_garbage_collector(proxy, plugin):
    client = await proxy([str(plugin(ASKING))], backends={"m": {"mock": True}})
    gc.collect()
    before = {id(each) for each in gc.get_objects() if type(each) is Exchange}
    gc.disable()
    try:
        for point in POINTS:
            await client.post(CHAT, REQUEST | {"stream": True}, headers={"X-At": point})
        await client.get("/health")
        alive = [e for e in gc.get_objects() if type(e) is Exchange and id(e) not in before]
    finally:
        gc.enable()
    assert not alive


# Reply.stream


def streams(*items, name="on_request"):
    async def play():
        for item in items:
            if isinstance(item, Exception):
                raise item
            await asyncio.sleep(item if isinstance(item, float) else 0)
            yield "" if isinstance(item, float) else item

    return hook(lambda exchange: Reply.stream(play()), name)


@pytest.mark.parametrize("endpoint", ["chat", "completions", "responses", "messages", "native"])
@pytest.mark.parametrize("stream", [False, True])
def test_text_and_chats_events_suit_every_api_and_pass_the_chain(endpoint, stream):
    said = {"choices": [{"index": 0, "delta": {"content": 'ret"\n'}}]}
    plugins = [{"redact": {"patterns": ["secret"]}}, "defaults", streams("a sec", said, "é")]
    result = run(plugins, endpoint=endpoint, stream=stream)
    assert (result.text, result.error) == ('a [REDACTED]"\né', None)
    assert (result.is_stream, result.exchange.outcome) == (stream, "answered")
    empty = run(streams(), endpoint=endpoint, stream=stream)
    assert (empty.status, empty.text, empty.error) == (200, "", None)


@pytest.mark.parametrize("name", ["on_request", "on_forward"])
@pytest.mark.parametrize(
    ("last", "status"), [(Reject("No.", 403), 403), (KeyError(), 500), (1, 500), (60.0, 504)]
)
def test_a_plugins_stream_that_fails_looks_broken(name, last, status):
    config = {
        "timeouts": {"hook": 0.05},
        "backends": {"a": {"mock": True}, "b": {"mock": True}},
        "routes": [{"model": "*", "backend": "a", "fallback": ["b"]}],
    }
    with Rig(streams(last, name=name), **config) as rig:
        assert rig.send(stream=True).status == status
    with Rig(streams("a", last, name=name), **config) as rig:
        assert rig.send().status == status
        late = rig.send(stream=True)
        assert (late.text, late.exchange.status, bool(late.error)) == ("a", status, True)


@pytest.mark.parametrize("opening", ["", "First: "])
async def test_several_streams_are_one_message_to_openais_client(proxy, plugin, opening):
    rounds = plugin(f"""
        async def answer(exchange):
            if {opening!r}:
                yield {opening!r}
            for _ in range(2):
                async for event in exchange.ask_stream(exchange.body):
                    if not event.json["choices"][0]["finish_reason"]:
                        yield event

        @hookimpl
        def on_request(exchange):
            return Reply.stream(answer(exchange))
    """)
    client = await proxy([str(rounds)], backends={"m": {"mock": True, "reply": "a b."}})
    async with (
        openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as real,
        real.chat.completions.stream(model="m", **HI) as stream,
    ):
        ids = {event.chunk.id async for event in stream if event.type == "chunk"}
        message = (await stream.get_final_completion()).choices[0].message
    assert (message.role, message.content, len(ids)) == ("assistant", f"{opening}a b.a b.", 1)


def test_a_stream_cannot_replace_a_whole_reply():
    assert run(streams("a", name="on_response")).error["code"] == "plugin_error"


async def test_it_is_live_and_stops_when_the_client_leaves(proxy, plugin):
    endless = plugin("""
        async def words():
            try:
                while True:
                    seen.append("more")
                    yield "x" * 10_000
            finally:
                seen.append("closed")

        @hookimpl
        def on_request(exchange):
            return Reply.stream(words())
    """)
    client = await proxy([str(endless)], max_reply_mib=1)
    async with client.open_stream() as response:
        await response.content.readexactly(50_000)
    await eventually(lambda: endless.seen[-1] == "closed")
    assert (await client.chat()).error["code"] == "backend_reply_too_large"
