"""Client keys, their quotas, and who else may reach the proxy."""

import asyncio
import io
import logging
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from harness import CHAT, DONE, FINISH, REQUEST, USAGE, completion, eventually, text
from tokenweir.config.describe import describe_config
from tokenweir.config.load import config_from
from tokenweir.hub import rate_limits
from tokenweir.hub.rate_limits import Debt
from tokenweir.util.errors import StartupError

SECRET = "sk-secret-of-a"


@pytest.fixture
def keyed(proxy):
    """A proxy with the keys a, which has these settings, and b. The client uses a."""

    async def start(plugins=None, config=None, **settings):
        keys = {"a": {"key": SECRET, **settings}, "b": "sk-b"}
        client = await proxy(plugins, keys=keys, **config or {})
        client.session.headers["Authorization"] = f"Bearer {SECRET}"
        return client

    return start


async def as_b(client):
    return (await client.post(CHAT, REQUEST, headers={"Authorization": "Bearer sk-b"})).status


@pytest.mark.parametrize(
    "sent",
    [
        {"Authorization": f"bearer  {SECRET}"},
        {"api-key": SECRET},
        {"x-api-key": SECRET, "Authorization": "Bearer placeholder"},
        {"api-key": "sk-next"},
    ],
)
async def test_a_key_is_taken_from_any_header_and_goes_no_further(proxy, upstream, recorder, sent):
    client = await proxy([str(recorder)], keys={"a": {"key": [SECRET, "sk-next"]}})
    assert (await client.post(CHAT, REQUEST | {"stream": True}, headers=sent)).status == 200
    await client.get("/metrics", headers=sent)
    assert recorder.seen[0].key_name == "a"
    assert "sk-" not in str([seen.headers for seen in upstream.requests + upstream.page_requests])


@pytest.mark.parametrize(
    "sent", [{}, {"api-key": SECRET[:-1]}, {"Authorization": SECRET}, {"api-key": "é"}]
)
async def test_everything_but_health_needs_a_key(proxy, upstream, sent):
    client = await proxy([], keys={"a": SECRET}, passthrough="*")
    calls = [("POST", CHAT), ("OPTIONS", CHAT), ("POST", "/health"), ("GET", "/health/../props")]
    for method, path in [*calls, ("GET", "/v1/models"), ("GET", "/metrics"), ("GET", "/")]:
        result = await client.send(method, path, headers=sent, json=REQUEST)
        assert (result.status, result.error["code"]) == (401, "invalid_api_key")
    assert not upstream.requests + upstream.page_requests
    assert (await client.get("/health")).status == 200


async def test_other_paths_do_not_pass_with_keys_unless_listed(keyed):
    client = await keyed(config={"passthrough": "/props"}, models="m")
    assert [(await client.get(path)).status for path in ("/slots", "/props")] == [403, 200]


async def test_a_key_reaches_and_sees_only_its_models(keyed, upstream):
    upstream.lists("llama-8b", "private")
    client = await keyed([], models=["llama-*"])
    assert (await client.chat(model="llama-8b")).status == 200
    form = aiohttp.FormData({"model": "llama-8b", "file": io.BytesIO(b"RIFF")})
    form.add_field("model", "private")
    refused = [
        await client.chat(model="private"),
        await client.chat(model=None),
        await client.chat(model=["private"]),
        await client.chat(model="llama-8b", MODEL="private"),
        await client.post(f"{CHAT}?model=private", REQUEST | {"model": "llama-8b"}),
        await client.send("POST", "/v1/audio/transcriptions", data=form),
    ]
    assert [result.status for result in refused] == [403] * 5 + [400]
    assert not any(b"private" in seen.body for seen in upstream.requests)
    assert [each["id"] for each in (await client.get("/v1/models")).json["data"]] == ["llama-8b"]
    assert "are: llama-8b." in (await client.get("/v1/models/private")).error["message"]
    assert await as_b(client) == 200


async def test_a_body_that_is_not_read_cannot_hide_a_model(keyed, upstream):
    client = await keyed(config={"passthrough": "/api/*"}, models="m")
    hidden, as_json = b'{"model": "private"}', {"Content-Type": "application/json"}
    refused = [
        await client.post("/api/chat", hidden),
        await client.post("/api/chat?model=m", hidden),
        await client.post("/api/chat", hidden + b" x", headers=as_json),
    ]
    assert ([result.status for result in refused], upstream.requests) == ([403] * 3, [])
    assert (await client.post("/api/chat", {"model": "m"})).status == 200
    assert (await client.post("/api/chat", hidden, headers={"Authorization": "Bearer sk-b"})).json


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "A" * 2000 + " word" * 8000}),
        ("/infill", {"input_prefix": "word " * 4000, "input_suffix": "word " * 4000}),
        ("/v1/rerank", {"query": "word " * 4000, "texts": ["word " * 4000]}),
    ],
)
async def test_the_estimate_covers_the_whole_prompt(keyed, upstream, path, body):
    client = await keyed([])
    upstream.replies({})
    await client.post(path, body)
    assert await client.series("key_input_tokens_total") >= 10_000


async def test_a_reroute_checks_the_keys_rights_again(keyed, plugin):
    mover = plugin("""
        @hookimpl
        def on_request(exchange):
            exchange.reroute("private")
    """)
    client = await keyed([str(mover)], models="m")
    assert ((await client.chat()).status, await as_b(client)) == (403, 200)


async def test_requests_a_minute(keyed):
    client = await keyed(requests_per_minute=3)
    results = await asyncio.gather(*(client.chat() for _ in range(8)))
    assert sorted(result.status for result in results) == [200] * 3 + [429] * 5
    refused = await client.chat()
    assert "3 requests a minute" in refused.error["message"]
    assert 30 < int(refused.headers["Retry-After"]) <= 60
    assert await as_b(client) == 200


async def test_each_request_stops_counting_a_minute_after_it_was_let_in(keyed, monkeypatch):
    client = await keyed(requests_per_minute=2)

    async def wait_at(seconds):
        clock = SimpleNamespace(monotonic=lambda: seconds, time=lambda: seconds)
        monkeypatch.setattr(rate_limits, "time", clock)
        return (await client.chat()).headers.get("Retry-After")

    waits = [await wait_at(seconds) for seconds in (0, 40, 50, 59, 60, 61, 100)]
    assert waits == [None, None, "10", "1", None, "39", None]


async def test_tokens_a_minute_are_charged_as_the_server_counts_them(keyed, upstream):
    client = await keyed(tokens_per_minute=100)
    upstream.replies(completion(usage={"prompt_tokens": 30, "completion_tokens": 40}))
    results = [await client.chat() for _ in range(3)]
    assert [result.status for result in results] == [200, 200, 429]
    assert 1 < int(results[-1].headers["Retry-After"]) <= 120
    assert await client.series("key_input_tokens_total", key="a") == 60
    assert await client.series("key_output_tokens_total", key="a", model="m") == 80
    assert await client.series("key_requests_total", key="a", status=429) == 1


async def test_prompts_under_way_count_against_the_tokens(keyed, upstream):
    client = await keyed(tokens_per_minute=1000)
    upstream.streams(asyncio.Event())
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**5}}
    async with client.open_stream(messages=[{"role": "user", "content": [image]}]):
        assert (await client.chat()).status == 429
    await eventually(upstream.hung_up.is_set)
    assert 1000 <= await client.series("key_input_tokens_total") < 1020


async def test_a_client_that_hangs_up_is_charged_and_its_place_is_freed(keyed, upstream):
    client = await keyed(max_concurrent=1)
    upstream.streams(*[text("a")] * 7, asyncio.Event())
    async with client.open_stream(messages=[{"role": "user", "content": "word" * 50}]) as response:
        await response.content.readany()
        assert "1 requests at once" in (await client.chat()).error["message"]
    await eventually(upstream.hung_up.is_set)
    assert await client.series("key_input_tokens_total") == 51
    assert await client.series("key_output_tokens_total") == 7
    upstream.streams(text("a", usage=USAGE), FINISH, DONE)
    assert {(await client.stream()).status for _ in range(30)} == {200}


async def test_a_failed_request_costs_no_tokens(keyed, upstream):
    client = await keyed(tokens_per_minute=1)
    upstream.replies({"error": "no"}, 500)
    assert [(await client.chat()).status for _ in range(3)] == [500] * 3


async def test_no_secret_is_shown(keyed, upstream, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    config = {"backend": {"api_key": "sk-held"}, "access_log": "json"}
    client = await keyed(config=config)
    await upstream.stop()
    results = [await client.post(f"{CHAT}?key=sk-query", REQUEST), await client.get("/metrics")]
    results.append(await client.post(CHAT, REQUEST, headers={"Authorization": "Bearer sk-wrong"}))
    await asyncio.sleep(0.2)
    logged = capfd.readouterr().out
    assert '"status":401' in logged
    assert "sk-" not in logged + caplog.text + str([result.body for result in results])


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("keys: sk-oops", "give each key a name"),
        ("keys: [sk-oops]", "give each key a name"),
        ("keys: {a: sk-oops, b: {key: sk-oops}}", "keys.b: has the same key as a"),
        ("keys: {a: 'sk-oops '' x'}", "keys.a: is empty, or holds spaces"),
        ("keys: {a: {key: ''}}", "keys.a.key: is empty"),
        ("keys: {a: }", "keys.a: is empty"),
        ("keys: {a: {key: sk-oops, max_concurrent: 0}}", "at least 1"),
        ("keys: {a: $TEAM_A_KEY}", "is not filled in"),
        ("keys: {a: {key: '${TEAM_A_KEY:?}'}}", "is not filled in"),
        ("keys: {a: os.environ/TEAM_A_KEY}", "is not filled in"),
        ("keys: {a: {key:sk-oops}}", "keys.a.key: put a space after the colon"),
        ("keys: {a: {sk-oops}}", "keys.a: needs `key: SECRET`"),
        ("keys:\n  # a: sk-oops", "keys: lists no key"),
        ("keys: {}", "keys: lists no key"),
        ("redis: sk-oops@host", "must be a URL"),
        ("redis: redis://:sk-oops/x@host", "must be a URL"),
        ("redis: redis://host?db=sk-oops", "must be a URL"),
        ("backends: {a: {url: 'http://a/v1, http://b/v1'}}", "write a list"),
        ("cors: [example.com]", "not an origin"),
        ("listen: {cert_file: absent.pem}", "cannot read"),
    ],
)
def test_a_mistake_is_named_without_quoting_a_secret(settings, problem, tmp_path):
    with pytest.raises(StartupError, match=problem) as raised:
        upstream = None if "backends" in settings else "localhost:1"
        config_from(settings.encode(), tmp_path / "config.yaml", upstream=upstream)
    assert "sk-oops" not in str(raised.value)


def test_check_names_the_keys_and_nothing_secret():
    source = b"keys: {team-a: sk-a}\nredis: redis://:sk-b@localhost"
    described = describe_config(config_from(source, upstream="localhost:1"))
    assert "keys: team-a (limits shared" in described and "sk-" not in described


@pytest.mark.parametrize(
    ("settings", "is_allowed"),
    [
        ("listen: {host: 0.0.0.0}", False),
        ("listen: {host: '::'}", False),
        ("listen: {host: gpu-1}", False),
        ("listen: {host: localhost}", True),
        ("listen: {host: 0.0.0.0, allow_anonymous: true}", True),
        ("listen: {host: 0.0.0.0}\nkeys: {a: b}", True),
    ],
)
def test_a_held_key_is_not_offered_to_the_network_by_accident(settings, is_allowed):
    config = config_from(settings.encode(), upstream="http://me:password@localhost:1")
    if not is_allowed:
        with pytest.raises(StartupError, match="allow_anonymous"):
            config.check_exposure()
        config = config_from(settings.encode(), upstream="localhost:1")
    config.check_exposure()


async def test_a_listed_origin_may_use_a_held_key_and_read_every_answer(proxy, upstream):
    client = await proxy(
        backend={"api_key": "held"}, cors="https://*.Example.com/", keys={"a": "k"}
    )
    page = {"Origin": "https://app.example.com"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "api-key"}
    allowed = await client.send("OPTIONS", CHAT, headers=page | asking)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (204, "api-key")
    upstream.streams(text("a"), FINISH, DONE)
    for key, status in (("k", 200), ("wrong", 401)):
        result = await client.post(CHAT, REQUEST, headers=page | {"api-key": key})
        assert result.status == status
        assert result.headers.getall("Access-Control-Allow-Origin") == [page["Origin"]]
    other = {"Origin": "https://app.example.com.evil.test", "api-key": "k"}
    assert (await client.post(CHAT, REQUEST, headers=other)).status == 403
    assert (await client.send("OPTIONS", CHAT, headers=other | asking)).status == 403


async def test_a_page_cannot_pass_for_ours_by_pointing_its_name_here(proxy):
    client = await proxy(backend={"api_key": "held"})
    for host, status in (("evil.test:8000", 403), ("localhost:8000", 200), ("[::1]:8000", 200)):
        page = {"Origin": f"http://{host}", "Host": host}
        assert (await client.post(CHAT, REQUEST, headers=page)).status == status


async def test_the_listener_speaks_tls(proxy, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.configure_trust(trusting)
    client = await proxy(listen={"port": 0, "cert_file": "cert.pem", "key_file": "key.pem"})
    assert client.url.startswith("https://")
    assert (await client.post(CHAT, REQUEST, ssl=trusting)).json == completion()


async def test_a_form_cannot_hide_another_model_before_the_one_that_is_checked(keyed, upstream):
    client = await keyed([], models="m")
    hidden = b'--x\r\nContent-Disposition: form-data; a=b; name="model"\r\n\r\nprivate\r\n'
    plain = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--x--\r\n'
    form = {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}
    for body, status in ((hidden + plain, 400), (plain, 200)):
        assert (await client.post("/v1/audio/transcriptions", body, **form)).status == status
    assert [seen.body for seen in upstream.requests] == [plain]


async def test_an_overrun_is_paid_off_at_the_keys_rate(keyed, upstream):
    client, started = await keyed(tokens_per_minute=1000), asyncio.Event()
    usage = {"prompt_tokens": 10, "completion_tokens": 4000}
    upstream.streams(started, text("a", usage=usage), FINISH, DONE)
    calls = [asyncio.create_task(client.stream(max_tokens=100_000)) for _ in range(20)]
    await eventually(lambda: len(upstream.requests) == 20)
    started.set()
    await asyncio.gather(*calls)
    assert 79 * 60 < int((await client.chat()).headers["Retry-After"]) <= 80 * 60


@given(st.lists(st.tuples(st.floats(0, 200), st.integers(1, 5000)), min_size=1, max_size=200))
def test_over_time_a_key_gets_its_rate_and_no_more(calls):
    debt, now, used = Debt(), 0, 0
    for pause, tokens in calls:
        if (debt := debt.at(now := now + pause, 1000)).tokens < 1000:
            assert used <= 1000 * (now / 60 + 1)
            debt, used = Debt(debt.tokens + tokens, debt.since), used + tokens
    assert debt.at(now + 60 * (debt.tokens // 1000) + 0.001, 1000).tokens < 1000


async def test_running_requests_count_for_what_the_keys_replies_usually_take(keyed, upstream):
    client = await keyed(tokens_per_minute=1000)
    upstream.replies(completion(usage={"prompt_tokens": 1, "completion_tokens": 600}))
    await client.chat()
    upstream.streams(asyncio.Event())
    async with client.open_stream(max_tokens=5) as short, client.open_stream() as long:
        assert [short.status, long.status, (await client.chat()).status] == [200, 200, 429]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_is_given_up_costs_what_was_generated_unseen(keyed, upstream, stream):
    client = await keyed()
    upstream.replies(completion(usage={"prompt_tokens": 1, "completion_tokens": 10**6}))
    await client.chat()
    upstream.handler = lambda request: asyncio.Event().wait()
    call = asyncio.create_task(client.chat(max_tokens=700, n=2, stream=stream))
    await eventually(lambda: len(upstream.requests) == 2)
    await asyncio.sleep(0.1)
    call.cancel()
    await eventually(upstream.hung_up.is_set)
    assert await client.series("key_output_tokens_total") == 10**6 + 1400


async def test_a_cache_hit_costs_no_tokens(keyed, upstream):
    client = await keyed([{"cache": {"when": "always"}}], tokens_per_minute=100)
    upstream.replies(completion(usage={"prompt_tokens": 30, "completion_tokens": 40}))
    assert {(await client.chat()).status for _ in range(5)} == {200}
    assert await client.series("key_output_tokens_total") == 40
