"""The inspector's page, in headless Chromium."""

import asyncio
import json

import pytest
import yaml

from browser import chromium
from harness import CHAT, DONE, FINISH, REQUEST, client_for, eventually, text
from tokenweir.config.load import config_from
from tokenweir.debug.inspector.site import inspecting
from tokenweir.server.server import running

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"
KEY = {"Authorization": "Bearer sk-red-12345"}


@pytest.fixture
async def browser():
    async with chromium() as opened:
        yield opened


@pytest.fixture
async def server(stack, upstream):
    keys = {
        "listen": {"port": 0},
        "access_log": "off",
        "backends": {"up": {"url": upstream.url}},
        "keys": {"red": "sk-red-12345"},
        "plugins": ["defaults", {"redact": {"patterns": [r"\d{4}"]}}],
    }
    return await stack.enter_async_context(running(config_from(yaml.safe_dump(keys).encode())))


@pytest.fixture
async def link(stack, server):
    return (await stack.enter_async_context(inspecting(server, 0))).link


async def test_exchanges_appear_live_as_text(browser, server, link, upstream, stack):
    client = await stack.enter_async_context(client_for(server.url))
    await browser.open(link)
    await browser.shows(".notice", "No exchange")
    assert "#" not in await browser.run("return location.href")

    upstream.streams(text(MARKUP), finish := asyncio.Event(), text(" pin 1234"), FINISH, DONE)
    said = [{"role": "user", "content": f"{MARKUP} my pin is 9876 today"}]
    body = {"model": MARKUP, "stream": True, "messages": said}
    call = asyncio.create_task(client.post(CHAT, body, headers=KEY | {"X-Note": MARKUP}))
    await browser.shows(".tokens", "<img src=x")
    await browser.shows(".title .badge", "live")
    finish.set()
    await call
    await browser.shows(".title .badge", "200")
    assert await browser.texts(".tokens") == [f"{MARKUP} pin [REDACTED]"]
    assert (await browser.texts("del mark"))[:2] == ["9876", "1234"]
    assert await browser.texts("body :is(main, nav) :is(img, script)") == []
    assert "sk-red" not in (await browser.texts("body"))[0]

    rights = ["clipboardReadWrite", "clipboardSanitizedWrite"]
    await browser.devtools("Browser.grantPermissions", permissions=rights)
    await browser.click("#copy")
    await browser.shows("#copy", "Copied")
    copied = await browser.run("return navigator.clipboard.readText()")
    assert copied.startswith(f"curl -sSN {server.url}{CHAT}") and '"$API_KEY"' in copied

    await client.post(CHAT, REQUEST | {"temperature": 9}, headers=KEY)
    await browser.shows(".refused .said", "temperature must be between")
    await browser.click(".exchange:last-child")
    await browser.shows(".title .badge", "200")
    await browser.type("#filter", "rejected")
    await browser.shows(".exchange:only-child", "400")
    assert await browser.complaints() == []

    await browser.call("/refresh")
    await browser.shows(".exchange", "my pin is")
    await browser.click("#clear")
    await browser.shows(".notice", "No exchange")


async def test_the_send_box(browser, link, upstream):
    await browser.open(link)
    await browser.shows("#key", "as red")
    upstream.streams(text("Hello there"), asyncio.Event())
    await browser.click("#submit")
    await browser.shows(".tokens", "Hello")
    await browser.shows(".facts", "red")
    await browser.click("#submit")
    await eventually(upstream.hung_up.is_set)
    await browser.shows(".title .badge", "hung up")

    await browser.type("#body", "{")
    await browser.click("#submit")
    await browser.shows(".message", "not valid JSON")
    await browser.click(".exchange:last-child")
    await browser.shows(".title .badge", "hung up")
    await browser.click("#edit")
    edited = await browser.run("return document.getElementById('body').value")
    assert json.loads(edited) == upstream.last.json
    await browser.type("#path", "nowhere")
    await browser.click("#submit")
    await browser.shows("#problem", "must start with a slash")


async def test_without_the_token_it_says_what_to_do(browser, link):
    await browser.open(link.partition("#")[0])
    await browser.shows(".notice", "Open the whole link")
    await browser.open(link)
    await browser.shows(".notice", "No exchange")
    with pytest.raises(AssertionError, match="TrustedHTML"):
        await browser.run("document.body.innerHTML = arguments[0]", MARKUP)
