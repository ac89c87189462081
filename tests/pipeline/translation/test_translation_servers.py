"""Finding out which APIs a server speaks, and keeping a conversation on one replica."""

import asyncio

import pytest
from aiohttp import web

from harness import CHAT, completion, eventually
from tokenweir.backends import spoken_apis
from translated_traffic import ASKED, MESSAGES, RESPONSES, ask, each_api, said, says


@pytest.fixture
def server(stack):
    """Start a chat server that gives `otherwise(request)` on every other path."""

    async def start(otherwise, key=None):
        async def handle(request):
            if key and request.headers.get("Authorization") != f"Bearer {key}":
                return web.json_response({"error": "Unauthorized"}, status=401)
            if request.path == "/v1/models":
                return web.json_response({"data": [{"id": "m"}]})
            return web.json_response(completion()) if request.path == CHAT else otherwise(request)

        runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return {"url": f"http://127.0.0.1:{runner.addresses[0][1]}"}

    return start


def missing(_):
    return web.Response(status=404)


@each_api
@pytest.mark.parametrize(
    ("status", "body", "is_translated"),
    [
        (404, '{"detail": "Not Found"}', True),
        (404, '{"error": "Try /v1/chat/completions or /v1/models"}', True),
        (405, "", True),
        (501, "Unsupported method", True),
        (200, "<html>A chat page</html>", True),
        (200, '{"error": "Unexpected endpoint or method."}', True),
        (404, '{"error": "No such model"}', False),
        (422, '{"detail": "messages is missing"}', False),
        (500, '{"error": "KeyError"}', False),
        (302, "", False),
        (429, "{}", False),
        (503, "{}", False),
    ],
)
async def test_what_a_servers_answer_shows(proxy, server, path, status, body, is_translated):
    backend = await server(lambda _: web.Response(status=status, text=body))
    result = await ask(await proxy(None, backend), path)
    if is_translated:
        assert said(result) == "Hello"
    else:
        assert (result.status, result.body.decode()) == (status, body)


@each_api
@pytest.mark.parametrize("is_held", [False, True])
async def test_a_server_that_needs_a_key(proxy, server, path, is_held):
    backend = await server(missing, key="right")
    client = await proxy(None, backend | ({"api_key": "right"} if is_held else {}))
    assert (await ask(client, path, {"x-api-key": "wrong"})).status == (200 if is_held else 401)
    anthropic = {"x-api-key": "right", "anthropic-version": "2023-06-01"}
    assert said(await ask(client, path, anthropic)) == "Hello"
    assert (await client.get("/v1/models", headers=anthropic)).json["first_id"] == "m"


async def test_a_gateway_with_openais_dialect_keeps_its_own_messages(proxy, upstream):
    await ask(await proxy(None, {"dialect": "openai"}), MESSAGES)
    assert upstream.last.path == MESSAGES


async def test_a_chat_server_with_openais_dialect_is_translated_for(proxy, chat_only):
    assert said(await ask(await proxy(None, {"dialect": "openai"}), RESPONSES)) == "Hello"


async def test_one_clients_headers_do_not_change_what_is_known(proxy, server, monkeypatch):
    def gateway(request):
        return web.Response(status=400 if "X-Odd" in request.headers else 404, text="<html>")

    client = await proxy(None, await server(gateway))
    assert said(await ask(client, MESSAGES)) == "Hello"
    with monkeypatch.context() as patch:
        patch.setattr(spoken_apis, "_TRUST_ANSWER", 0)
        await ask(client, MESSAGES, {"X-Odd": "1"})
    assert said(await ask(client, MESSAGES)) == "Hello"


@each_api
async def test_a_server_that_is_down_at_first_and_later_replaced(proxy, chat_only, path):
    await chat_only.stop()
    client = await proxy()
    assert (await ask(client, path)).status == 502
    await chat_only.start()
    assert said(await ask(client, path)) == "Hello"
    await chat_only.stop()
    assert (await ask(client, path)).status == 502
    chat_only.speaks = {"messages", "responses"}
    await chat_only.start()
    await ask(client, path)
    assert chat_only.last.path == path


@each_api
@pytest.mark.parametrize("is_replica", [False, True])
async def test_an_outage_is_no_way_round_a_guard_for_chat(
    proxy, chat_only, new_upstream, recorder, path, is_replica
):
    await (down := await new_upstream()).stop()
    backends = {"a": {"url": down.url}, "b": {"url": chat_only.url}}
    routes = [{"model": "*", "backend": "a", "fallback": "b"}]
    if is_replica:
        backends, routes = {"a": {"url": [down.url, chat_only.url]}}, None
    client = await proxy([str(recorder)], backends=backends, routes=routes)
    assert said(await ask(client, path)) == "Hello"
    assert recorder.seen[0].endpoint == "chat"


async def test_replicas_may_differ(proxy, chat_only, new_upstream):
    (native := await new_upstream()).replies({"content": [{"type": "text", "text": "Own"}]})
    client = await proxy(None, {"url": [native.url, chat_only.url], "balance": "round_robin"})
    assert {said(await ask(client, MESSAGES)) for _ in range(2)} == {"Own", "Hello"}


async def test_a_path_under_another_prefix_is_relayed(proxy, chat_only):
    result = await (await proxy()).post("/anthropic/v1/messages", ASKED[MESSAGES])
    assert (result.status, chat_only.last.path) == (200, "/anthropic/v1/messages")


async def test_the_config_can_force_translation(proxy, upstream):
    says(upstream, "Hello")
    assert said(await ask(await proxy(None, {"apis": ["chat"]}), MESSAGES)) == "Hello"
    assert all(seen.method == "GET" for seen in upstream.page_requests)


def agent_turn(path, task, turn):
    history = [{"role": "user", "content": task}]
    for _ in range(turn):
        history += [{"role": "assistant", "content": "Ok"}, {"role": "user", "content": "Go on"}]
    if path == RESPONSES:
        return {"input": [{"role": "developer", "content": "Be brief."}, *history]}
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}
    return {"system": [billing, {"type": "text", "text": "Be brief."}], "messages": history}


@each_api
@pytest.mark.parametrize("apis", [["chat"], ["chat", "messages", "responses"]])
@pytest.mark.parametrize("header", [None, "X-Claude-Code-Session-Id", "session-id"])
async def test_a_conversation_stays_on_one_replica(
    proxy, new_upstream, recorder, path, apis, header
):
    urls = [(await new_upstream()).url for _ in range(4)]
    client = await proxy([str(recorder)], {"url": urls, "balance": "prefix", "apis": apis})
    homes = set()
    for session in range(12):
        recorder.seen.clear()
        for turn in range(3):
            # With a header, even a compaction that replaces the first message does not move it.
            task = f"Summary {turn}" if header else f"Task {session}"
            sent = header and {header: str(session)}
            await ask(client, path, sent, **agent_turn(path, task, turn))
        (home,) = {exchange.backend.url for exchange in recorder.seen}
        homes.add(home)
    assert len(homes) > 1


async def test_a_server_that_refuses_probes_gets_one_a_request_side_by_side(proxy, upstream):
    probes, handle = [], upstream._handle

    async def refuse_probes(request):
        if request.content_length != 2:
            return await handle(request)
        probes.append(request.path)
        if len(probes) > 1:
            await eventually(lambda: len(probes) >= 5)
        return web.json_response({"error": "This key may not use that model."}, status=403)

    await upstream.stop()
    upstream._handle = refuse_probes
    await upstream.start()
    client = await proxy([])
    async with asyncio.timeout(5):
        await ask(client, MESSAGES)
        await asyncio.gather(*(ask(client, MESSAGES) for _ in range(4)))
    assert len(probes) == len(upstream.requests) == 5
