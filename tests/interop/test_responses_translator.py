"""The translator's replies as the openai SDK reads them, and its store on a real Redis."""

import json

import openai
import pydantic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from openai.types.responses import Response, ResponseStreamEvent

from response_store_cases import Site, StoreCases
from responses_kit import ARGUMENTS, TOOLS, call, events_in, frames_of, split, translator, whole
from test_redis import redis  # noqa: F401
from tokenweir.hub import redis_pool
from tokenweir.hub.hub import Hub
from tokenweir.util.errors import Failure

CALLS = [call(name, arguments) for name, arguments in ARGUMENTS.items()]
FULL = whole(reasoning_content="Hm", content="Hi there", refusal="No", tool_calls=CALLS)
DESCRIBED = [tool | {"description": "d"} if "name" in tool else tool for tool in TOOLS]


@pytest.fixture
async def sdk(stack):
    """A client whose server streams what `sdk.frames` makes of a translator."""

    async def respond(request):
        made = translator(**await request.json())
        return web.Response(body=client.frames(made), content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/responses", respond)
    server = await stack.enter_async_context(TestServer(app))
    client = openai.AsyncOpenAI(base_url=str(server.make_url("/")), api_key="none", max_retries=0)
    return await stack.enter_async_context(client)


@pytest.mark.parametrize("summary", [None, "auto"])
@pytest.mark.parametrize("size", [1, 4, 100])
async def test_the_sdk_accumulates_a_stream(sdk, size, summary):
    def frames(made):
        chunks = (made.feed(each) + made.keepalive() for each in split(FULL, size))
        return b"".join(chunks) + made.end()

    sdk.frames = frames
    fields = {"model": "m", "input": "hi", "tools": TOOLS, "reasoning": {"summary": summary}}
    async with sdk.responses.stream(**fields) as stream:
        snapshots = {e.type: e.snapshot async for e in stream if hasattr(e, "snapshot")}
        final = await stream.get_final_response()
    assert snapshots["response.output_text.delta"] == final.output_text == "Hi there"
    assert snapshots["response.function_call_arguments.delta"] == ARGUMENTS["mcp__notes__find"]
    assert len(final.output) == 3 + len(CALLS) and final.usage.input_tokens == 100


async def test_the_sdk_parses_structured_output(sdk):
    class Answer(pydantic.BaseModel):
        n: int

    sdk.frames = lambda made: frames_of(made, split(whole(content='{"n":1}'), 2))
    async with sdk.responses.stream(model="m", input="hi", text_format=Answer) as stream:
        assert (await stream.get_final_response()).output_parsed == Answer(n=1)


@pytest.mark.parametrize(
    "frames",
    [
        lambda made: frames_of(made, split(whole("length", content="Hi"), 1)),
        lambda made: made.text("Hi") + made.fail(502, "cut"),
    ],
)
async def test_the_sdk_does_not_take_a_cut_stream_for_finished(sdk, frames):
    sdk.frames = frames
    async with sdk.responses.stream(model="m", input="hi") as stream:
        with pytest.raises(RuntimeError, match="completed"):
            await stream.get_final_response()


@pytest.mark.parametrize("summary", [None, "auto"])
@pytest.mark.parametrize("reply", [FULL, whole(), whole("content_filter", content="a")])
def test_everything_fits_the_sdks_types(reply, summary):
    fields = {"tools": DESCRIBED, "reasoning": {"summary": summary}}
    Response.model_validate_json(json.dumps(translator(**fields).reply(reply)), strict=True)
    check = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    for event in events_in(frames_of(translator(**fields), split(reply, 5))):
        assert check(event).type == event["type"]


@pytest.fixture
def new_site(redis, stack):  # noqa: F811
    def make():
        hub = Hub()
        stack.push_async_callback(hub.close)
        return Site(hub, redis.url)

    return make


@pytest.fixture
def site(new_site):
    return new_site()


class TestInRedis(StoreCases):
    pass


async def test_machines_share_responses(new_site):
    here, there = new_site(), new_site()
    first = await here.respond("one")
    await there.respond("two", first["id"])
    assert there.texts == ["one", "ok", "two"]
    await there.ask("DELETE", first["id"])
    assert not await here.has(first)


async def test_an_outage_of_redis(site, redis, monkeypatch):  # noqa: F811
    monkeypatch.setattr(redis_pool, "_RETRY_AFTER", 0)
    before = await site.respond("one")
    redis.stop()
    with pytest.raises(Failure) as raised:
        await site.respond("two", before["id"])
    assert raised.value.status == 503
    during = await site.respond("two", (await site.respond("one"))["id"])
    await redis.start()
    await site.respond("four", (await site.respond("three", during["id"]))["id"])
    assert site.texts[::2] == ["one", "two", "three", "four"]
