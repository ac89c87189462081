"""A plugin that goes wrong in an unusual way costs its own request, and its client hears of it."""

import asyncio

import pytest

from harness import CHAT, DONE, FINISH, REQUEST, completion, eventually, text
from tokenweir.util.errors import StartupError

ENDINGS = ["sys.exit()", "raise KeyboardInterrupt", "raise Odd", "raise GeneratorExit"]
PREAMBLE = "import sys\nclass Odd(BaseException): pass\n@hookimpl\n"
FOREVER = "await asyncio.Event().wait()"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("hook", ["on_request", "on_pick", "on_forward", "on_response"])
async def test_any_exception_in_a_hook_is_a_500(proxy, upstream, plugin, hook, kind, ending):
    broken = plugin(f"{PREAMBLE}{kind} {hook}(): {ending}")
    client = await proxy([str(broken)], backend={"url": [upstream.url] * 2})
    for _ in range(2):
        result = await client.chat()
        assert (result.status, result.error["code"]) == (500, "plugin_error")
        assert f"plugin0.py failed in {hook}" in result.error["message"]


@pytest.mark.parametrize("ending", ENDINGS)
async def test_any_exception_in_a_stream_is_an_error_event(proxy, upstream, plugin, ending):
    body = (
        f"async def on_stream(events):\n  async for event in events:\n    yield event\n    {ending}"
    )
    upstream.streams(text("a"), text("b"), FINISH, DONE)
    result = await (await proxy([str(plugin(PREAMBLE + body))])).stream()
    assert (result.text, result.events[-1]["error"]["code"]) == ("a", "plugin_error")


@pytest.mark.parametrize("ending", [*ENDINGS, "raise asyncio.CancelledError"])
async def test_any_exception_in_the_other_hooks(proxy, plugin, recorder, ending):
    broken = plugin(f"{PREAMBLE}async def on_finish(): {ending}")
    client = await proxy([str(broken), str(recorder)])
    assert [(await client.chat()).status for _ in range(2)] == [200, 200]
    await eventually(lambda: len(recorder.seen) == 2)
    with pytest.raises(StartupError, match="failed in on_startup"):
        await proxy([str(plugin(f"{PREAMBLE}def on_startup(): {ending}"))])


@pytest.mark.parametrize("hook", ["on_request", "on_forward", "on_response"])
async def test_a_hook_that_waits_for_ever_is_a_504(proxy, plugin, hook):
    stuck = plugin(f"@hookimpl\nasync def {hook}(): {FOREVER}")
    result = await (await proxy([str(stuck)], timeouts={"hook": 0.1})).chat()
    assert (result.status, result.error["code"]) == (504, "plugin_timeout")
    assert "timeouts.hook" in result.error["message"]


async def test_a_stream_hook_may_wait_for_the_backend_but_not_for_ever_by_itself(
    proxy, upstream, plugin
):
    stuck = plugin(f"""
        @hookimpl
        async def on_stream(events):
            yield await anext(events)
            yield await anext(events)
            {FOREVER}
    """)
    upstream.streams(text("a"), 0.6, text("b"), 60)
    result = await (await proxy([str(stuck)], timeouts={"hook": 0.2})).stream()
    assert (result.text, result.events[-1]["error"]["code"]) == ("ab", "plugin_timeout")
    await eventually(upstream.hung_up.is_set)


@pytest.mark.parametrize("hook", ["on_request", "on_response"])
@pytest.mark.parametrize("kind", ["text/html", "text/event-stream", "audio/wav"])
@pytest.mark.parametrize(("method", "path"), [("GET", "/page"), ("POST", CHAT), ("POST", "/tts")])
async def test_a_reply_arrives_whatever_its_content_type(proxy, plugin, hook, kind, method, path):
    source = (
        f'@hookimpl\ndef {hook}(): return Reply({{"a": 1}}, headers={{"Content-Type": "{kind}"}})'
    )
    client = await proxy([str(plugin(source))])
    assert (await client.send("HEAD", "/page")).body == b""
    result = await client.send(method, path, json=REQUEST if method == "POST" else None)
    assert (result.json, result.headers["Content-Type"]) == ({"a": 1}, kind)


@pytest.mark.parametrize("header", [("Content-Length", "9999"), ("Transfer-Encoding", "chunked")])
async def test_a_plugin_cannot_misstate_a_replys_length(proxy, upstream, plugin, header):
    source = f"@hookimpl\ndef on_request(exchange): exchange.response_headers.add{header}"
    client = await proxy([str(plugin(source))])
    assert (await client.chat()).json == completion()
    upstream.streams(text("a"), FINISH, DONE)
    assert (await client.stream()).text == "a"


@pytest.mark.parametrize(
    "hook",
    [
        *(f"on_request(exchange): exchange.{n} = 'x'" for n in ("path", "method", "endpoint")),
        "on_forward(exchange): exchange.query = 'a=b'",
        "on_request(): return Reply({}, status=102)",
        "on_response(reply): reply.status = '200'",
    ],
)
async def test_what_would_have_no_effect_or_hang_the_client_is_an_error(proxy, plugin, hook):
    result = await (await proxy([str(plugin(f"@hookimpl\ndef {hook}"))])).chat()
    assert (result.status, result.error["code"]) == (500, "plugin_error")


async def test_a_start_that_is_given_up_shuts_down_the_plugins_that_had_started(proxy, plugin):
    started = plugin("@hookimpl\ndef on_shutdown(): seen.append('closed')")
    stuck = plugin(f"@hookimpl\nasync def on_startup(): {FOREVER}")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(proxy([str(started), str(stuck)]), 0.2)
    assert started.seen == ["closed"]
