import asyncio
import json

import pytest

from harness import DONE, eventually
from tokenweir import Reject, Reply, Rewrite, TextPlugin, hookimpl
from tokenweir.testing import CUT, HANG_UP, STALL, Rig, chunk, reply
from tokenweir_plugins.cache import Cache

ALWAYS = {"cache": {"when": "always"}}
FINISH = chunk(finish_reason="stop")


def verdict(result):
    assert (result.sent is None) == (result.headers["X-Cache"] == "hit")
    return result.headers["X-Cache"]


@pytest.mark.parametrize("first_streams", [False, True])
@pytest.mark.parametrize("endpoint", ["chat", "responses", "messages", "completions"])
def test_one_entry_serves_whole_and_streamed_requests(endpoint, first_streams):
    extras = {"reasoning": "Let me see", "tool_calls": {"f": {"a": "b c"}, "g": {}}}
    said = reply("It is so", endpoint=endpoint, **({} if endpoint == "completions" else extras))
    counted = {"stream_options": {"include_usage": True}} if first_streams else {}
    with Rig(["defaults", ALWAYS]) as rig:
        first = rig.send(backend=said, endpoint=endpoint, stream=first_streams, **counted)
        whole, streamed = (rig.send(endpoint=endpoint, stream=each) for each in (False, True))
    assert [verdict(each) for each in (first, whole, streamed)] == ["miss", "hit", "hit"]
    assert whole.json == said
    assert streamed.is_stream and streamed.text == "It is so"
    assert (streamed.reasoning, streamed.tool_calls) == (first.reasoning, first.tool_calls)


def test_a_stream_without_usage_still_gives_a_whole_reply_some():
    with Rig(ALWAYS) as rig:
        rig.send(backend=["a", "b"], stream=True)
        assert rig.send().json["usage"]["completion_tokens"] == 2


def test_embeddings_are_cached():
    with Rig(ALWAYS) as rig:
        first, second = (rig.send(endpoint="embeddings") for _ in range(2))
    assert (verdict(second), second.json) == ("hit", first.json)


def test_a_request_opts_in_and_out_with_cache_control():
    def send(wish, text):
        result = rig.send(backend=text, headers={"Cache-Control": wish})
        return verdict(result), result.text

    with Rig("cache") as rig:
        assert send("", "a") == ("bypass", "a")
        assert send("max-age=60", "b") == ("miss", "b")
        assert send("", "c") == ("bypass", "c")
        assert send("max-age=60, no-store", "d") == ("bypass", "d")
        assert send("max-age=60", "e") == ("hit", "b")
        assert send("max-age=60, no-cache", "f") == ("miss", "f")
        assert send("max-age=60", "g") == ("hit", "f")
        assert send("max-age=0", "h") == ("miss", "h")


def test_the_match_is_exact():
    schema = {"a": 1, "b": 2}
    with Rig(ALWAYS) as rig:
        rig.send({"prompt": "a", "seed": 1, "guided_json": schema})
        rig.send({"prompt": "a", "seed": 1, "guided_json": schema}, backend="a")
        assert verdict(rig.send({"guided_json": schema, "seed": 1, "prompt": "a"})) == "hit"
        for change in ({"seed": True}, {"prompt": "A"}, {"guided_json": {"b": 2, "a": 1}}):
            assert (
                verdict(rig.send({"prompt": "a", "seed": 1, "guided_json": schema} | change))
                == "miss"
            )
        assert verdict(rig.send(conversation="c1")) == "bypass"


async def test_values_that_only_some_encoders_take_are_matched_exactly(proxy, upstream):
    values = ["null", "NaN", "Infinity", "-Infinity", "1", "1.0", r'"\ud800"', r'"\ud801"', '"?"']
    values += [str(10**30), str(10**30 + 1)]
    client, as_json = await proxy([ALWAYS]), {"Content-Type": "application/json"}
    for expected in ("miss", "hit"):
        for value in values:
            body = f'{{"messages":[],"x":{value}}}'
            result = await client.send("POST", "/v1/chat/completions", data=body, headers=as_json)
            assert result.headers["X-Cache"] == expected, value


class DropsCredentials:
    @hookimpl
    def on_request(self, exchange):
        exchange.headers.clear()


@pytest.mark.parametrize("before", [[], [DropsCredentials]])
@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "Cookie", "X-Gateway-Token"])
def test_clients_are_kept_apart_by_any_header_that_may_be_a_credential(header, before):
    with Rig([*before, ALWAYS]) as rig:
        senders = [{header: "a"}, {header: "b"}, {}, {header: "a", "X-Request-Id": "7"}]
        assert [verdict(rig.send(headers=each)) for each in senders] == ["miss"] * 3 + ["hit"]


def test_clients_are_kept_apart_by_their_keys():
    keys = {name: {"key": name * 20} for name in "ab"}
    with Rig(ALWAYS, keys=keys) as rig:
        results = [rig.send(headers={"Authorization": f"Bearer {name * 20}"}) for name in "aba"]
    assert list(map(verdict, results)) == ["miss", "miss", "hit"]


async def test_clients_are_kept_apart_when_the_proxy_holds_the_key(proxy, upstream):
    client = await proxy([ALWAYS], backend={"api_key": "held"})
    for name in "aba":
        await client.post("/v1/chat/completions", {}, headers={"Authorization": name})
    assert len(upstream.requests) == 2


def test_more_headers_can_be_ignored():
    with Rig({"cache": {"when": "always", "ignore_headers": ["X-Trace-*"]}}) as rig:
        assert [verdict(rig.send(headers={"x-trace-id": n})) for n in "12"] == ["miss", "hit"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "failure",
    [
        ["a", CUT],
        ["a", STALL],
        ["a", HANG_UP],
        [chunk("a")],
        [chunk("a", finish_reason="abort")],
        [chunk("a"), chunk("b", index=1), FINISH],
        [chunk(""), FINISH],
        Reply(reply("a"), 500),
        Reply({"error": {"message": "no"}}),
    ],
)
def test_what_failed_or_was_cut_is_not_stored(failure, stream):
    with Rig(ALWAYS, timeouts={"idle": 0.01}) as rig:
        rig.send(backend=failure, stream=stream)
        assert verdict(rig.send()) == "miss"


def test_nor_is_a_stream_that_failed_after_its_finish_or_that_a_plugin_ended():
    class StopsEarly:
        @hookimpl
        async def on_stream(self, events):
            yield await anext(events)

    with Rig(ALWAYS) as rig:
        rig.send(backend=[chunk("a"), FINISH, {"error": {"message": "late"}}], stream=True)
        assert verdict(rig.send()) == "miss"
    with Rig([StopsEarly, ALWAYS]) as rig:
        rig.send(backend=["a", "b"], stream=True)
        assert verdict(rig.send()) == "miss"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hit_skips_no_plugin_wherever_the_cache_is_listed(stream):
    class Doubles(TextPlugin):
        is_closed = False

        @hookimpl
        def on_forward(self):
            if self.is_closed:
                raise Reject("Closed.")

        def rewrite(self, exchange):
            return Rewrite("a", "aa")

    last = Doubles()
    with Rig([Doubles(), ALWAYS, last]) as rig:
        assert rig.send(backend="a", stream=stream).text == "aaaa"
        hit = rig.send(stream=stream)
        assert (verdict(hit), hit.text, hit.exchange.outcome) == ("hit", "aaaa", "answered")
        last.is_closed = True
        assert rig.send(stream=stream).status == 400


def test_the_least_recently_used_entry_makes_room():
    with Rig(Cache(when="always", max_mib=0.025)) as rig:
        for prompt in "abac":
            rig.send(prompt, backend="x" * 10_000)
        rig.send("d", backend="x" * 30_000)
        assert [verdict(rig.send(prompt)) for prompt in "acbd"] == ["hit", "hit", "miss", "miss"]


def test_entries_expire():
    with Rig(Cache(when="always", ttl=1e-9)) as rig:
        assert [verdict(rig.send()) for _ in range(2)] == ["miss", "miss"]


@pytest.mark.parametrize(
    "fields", [{"tools": [{"type": "mcp"}]}, {"background": True}, {"prompt": {"id": "p"}}]
)
def test_a_request_that_acts_at_the_server_always_gets_there(fields):
    with Rig(ALWAYS) as rig:
        assert [verdict(rig.send(endpoint="responses", **fields)) for _ in "12"] == ["bypass"] * 2


KEYS = {name: {"key": name * 20} for name in "ab"}
A, B = ({"Authorization": f"Bearer {name * 20}"} for name in "ab")


@pytest.mark.parametrize("stored_by_b", [1, 20])
def test_what_one_key_stores_makes_no_difference_to_another(stored_by_b):
    with Rig(Cache(when="always", max_mib=0.05), keys=KEYS) as rig:
        for prompt in "1234":
            rig.send(prompt, backend="x" * 10_000, headers=A)
        for number in range(stored_by_b):
            rig.send(str(number), backend="x" * 10_000, headers=B)
        assert [verdict(rig.send(each, headers=A)) for each in "432"] == ["hit", "hit", "miss"]
        assert verdict(rig.send(str(stored_by_b - 1), headers=B)) == "hit"


async def test_a_keys_streams_are_recorded_only_while_their_sum_fits(proxy, upstream):
    client = await proxy([{"cache": {"when": "always", "max_mib": 0.025}}])

    def frame(each):
        return f"data: {json.dumps(each)}\n\n".encode()

    long = frame(chunk("x" * 15_000))

    async def is_stored(seed):
        upstream.streams(long, frame(FINISH), DONE)
        await client.stream(seed=seed)
        return (await client.stream(seed=seed)).headers["X-Cache"] == "hit"

    upstream.streams(long, asyncio.Event())
    async with client.open_stream() as unfinished:
        await unfinished.content.readany()
        assert not await is_stored(1)
    await eventually(upstream.hung_up.is_set)
    assert await is_stored(2)
