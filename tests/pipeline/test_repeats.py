"""Which requests may be sent again, and after which answers."""

import asyncio

import pytest
from aiohttp import web

from harness import DONE, FINISH, REQUEST, ROLE, completion, frame, text

pytestmark = pytest.mark.usefixtures("each_client")
FUNCTION = {"type": "function", "name": "f"}
MCP = {"type": "mcp", "server_url": "https://tools.example"}
HARMLESS = [
    {"type": "namespace", "name": "n", "tools": [FUNCTION]},
    *({"type": kind} for kind in ("web_search", "file_search", "tool_search", "local_shell")),
    *({"type": kind} for kind in ("apply_patch", "bash_20250124", "web_search_20250305")),
    {"type": "shell", "environment": {"type": "local"}},
    {"name": "anthropics_own_kind", "input_schema": {}},
]
ACTING = [
    {"tools": [FUNCTION, MCP]},
    {"tools": [{"type": "namespace", "tools": [MCP]}]},
    {"input": [{"type": "additional_tools", "tools": [MCP]}]},
    *({"tools": [{"type": kind}]} for kind in ("code_interpreter", "a_kind_of_next_year")),
    {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
    {"background": True},
    {"container": "c"},
    {"prompt": {"id": "pmpt_1"}},
]
OVERLOADED = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
MESSAGE = frame({"type": "message_start", "message": {}}) + frame({"type": "message_stop"})


@pytest.fixture
async def spare(new_upstream):
    return await new_upstream()


@pytest.fixture
async def two_backends(proxy, upstream, spare):
    backends = {"x": {"url": upstream.url}, "y": {"url": spare.url}}
    return await proxy(
        [], backends=backends, routes={"model": "*", "backend": "x", "fallback": "y"}
    )


async def test_only_a_request_that_changes_nothing_moves_on(two_backends, upstream):
    upstream.replies({}, 500)
    for fields, status in [*(({"tools": [t]}, 200) for t in HARMLESS), *((f, 500) for f in ACTING)]:
        assert (
            await two_backends.post("/v1/responses", {"model": "m"} | fields)
        ).status == status, fields


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("POST", "/v1/responses", ACTING[0]), ("POST", "/api/pull", {}), ("DELETE", "/a", None)],
)
async def test_a_request_that_acts_runs_once_though_a_kept_connection_is_dropped(
    proxy, upstream, method, path, body
):
    client = await proxy([])
    await client.chat()
    await client.get("/props")

    async def work_and_drop(request):
        await asyncio.sleep(0.05)
        request.transport.close()
        return web.Response()

    upstream.handler = work_and_drop
    assert (await client.send(method, path, json=body)).status == 502
    assert len(upstream.requests) == 3


@pytest.mark.parametrize("status", [408, 520, 524, 529])
async def test_other_words_for_overload_and_outage_move_on(two_backends, upstream, status):
    upstream.replies({}, status)
    assert (await two_backends.chat()).json == completion()


async def test_an_overload_as_the_first_event_moves_on(two_backends, upstream, spare):
    upstream.streams(b":\n\n", 0.01, OVERLOADED)
    spare.streams(MESSAGE)
    result = await two_backends.post("/v1/messages", REQUEST | {"stream": True})
    assert result.body == b":\n\n" + MESSAGE


@pytest.mark.parametrize(("code", "moves_on"), [(503, True), ("server_error", True), (400, False)])
async def test_a_first_error_moves_on_unless_it_is_about_the_request(
    two_backends, upstream, spare, code, moves_on
):
    upstream.streams(error := frame({"error": {"message": "no", "code": code}}), DONE)
    spare.streams(good := ROLE + text("a") + FINISH + DONE)
    assert (await two_backends.stream()).body == (good if moves_on else error + DONE)


async def test_an_overload_reaches_the_client_if_nothing_else_answers_or_it_has_had_output(
    two_backends, upstream, spare
):
    upstream.streams(OVERLOADED)
    spare.replies({}, 500)
    assert (await two_backends.post("/v1/messages", REQUEST | {"stream": True})).body == OVERLOADED
    upstream.streams(text("a"), OVERLOADED)
    assert (await two_backends.stream()).body == text("a") + OVERLOADED
    assert len(spare.requests) == 1


async def test_one_clients_rate_limit_events_eject_no_replica(two_backends, upstream, spare):
    upstream.streams(frame({"error": {"type": "rate_limit_error"}}))
    spare.streams(ROLE, text("a"), FINISH, DONE)
    assert {(await two_backends.stream()).text for _ in range(5)} == {"a"}
    assert len(upstream.requests) == 5
