"""The inspector's page, in headless Chromium and Firefox. Each is started once."""

import asyncio
import json
import signal

import pytest

from agent_traffic import PATHS, STEPS, TASK, agent_request, chat_stream
from browser import opened
from harness import CHAT, DONE, FINISH, REQUEST, completion, eventually, text
from inspected import Page
from servers import free_port
from tokenweir.debug.inspector.entry import Entry
from translated_traffic import MESSAGES, RESPONSES

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"
KEYS = {"team-a": "sk-team-a-123", "team-b": {"key": "sk-team-b-123", "models": ["small"]}}
AS_A, AS_B = ({"Authorization": f"Bearer sk-team-{name}-123"} for name in "ab")
SELECTED = '.exchange[aria-selected="true"]'
STAMPS = """
import itertools
from tokenweir import hookimpl
turns = itertools.count(1)
@hookimpl
def on_request(exchange):
    exchange.system_prompt = f"This is turn {next(turns)}. " + exchange.system_prompt
"""
#: Each visible text whose contrast with what is behind it is under 4.5:1.
FAINT = """
const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
const linear = (c) => ((c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
const behind = (node) => {
  const colour = channels(getComputedStyle(node).backgroundColor);
  return colour[3] === 0 ? behind(node.parentElement) : colour;
};
const hasText = (node) => [...node.childNodes].some((each) => each.data?.trim());
return [...document.querySelectorAll("body *:not(:disabled, option)")]
  .filter((node) => node.checkVisibility() && hasText(node))
  .filter((node) => {
    const ratio = light(channels(getComputedStyle(node).color)) / light(behind(node));
    return Math.max(ratio, 1 / ratio) < 4.5;
  })
  .map((node) => node.outerHTML.slice(0, 80));
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def started_browser(request):
    with opened(request.param) as browser:
        yield browser


@pytest.fixture
async def browser(started_browser):
    await started_browser.resize(1400)
    yield started_browser
    await started_browser.open("about:blank")


def row(number):
    return f"#list .exchange:nth-child({number})"


async def running_stream(client, upstream, stack, *more, **sent):
    """It goes on once the event that this returns is set."""
    upstream.streams(text("So far"), go_on := asyncio.Event(), *more, FINISH, DONE)
    count = len(upstream.requests)
    call = asyncio.create_task(client.post(CHAT, REQUEST | {"stream": True}, **sent))
    stack.push_async_callback(asyncio.gather, call, return_exceptions=True)
    stack.callback(go_on.set)
    await eventually(lambda: len(upstream.requests) > count)
    return go_on


@pytest.mark.model
async def test_an_agent_on_a_real_model(browser, serve, stack, small_gguf, tmp_path):
    (tmp_path / "stamps.py").write_text(STAMPS)
    backends = {"local": {"model": str(small_gguf), "threads": 1}}
    run = await serve("--inspect", backends=backends, plugins=["./stamps.py"], workers=2)
    await browser.open((await Page.of(run, stack)).link)
    turns, limits = [], {"model": "local", "temperature": 0, "stream": True}
    for path, question in zip(
        PATHS, ("Name a fruit.", "Name a tree.", "Name a fish."), strict=True
    ):
        turns.append({"role": "user", "content": question})
        asked = {"input": turns, "max_output_tokens": 16}
        asked = asked if path == RESPONSES else {"messages": turns, "max_tokens": 8}
        assert (await run.client.post(path, asked | limits)).status == 200
        await browser.shows(".title h2", path)
        await browser.shows(".title .badge", "200")
        (reply,) = await browser.shows('.turn[data-role="reply"] .text')
        turns.append({"role": "assistant", "content": reply})
    await browser.shows(".miss h3", "stamps.py")
    assert await browser.texts(".miss mark") == ["2", "3"]
    await browser.shows(".miss p", "tokens were computed again")
    assert await browser.texts(".turn:has(.new) .text") == [each["content"] for each in turns[3:5]]
    await browser.shows(".tokens-used", " in, ")


async def test_a_conversation_in_each_api(browser, inspected, upstream):
    client, page = await inspected(backend={"apis": ["chat"]})
    upstream.streams(*chat_stream("Fixed.\n", "All pass.", cached=1000))
    await browser.open(page.link)
    for path in PATHS:
        await client.post(path, agent_request(path, 15, task=TASK + path, has_image=True))
        await client.post(path, agent_request(path, 16, task=TASK + path, has_image=True))
        await browser.shows(".title h2", path)
        await browser.shows(".earlier summary", "as in the last request")
        assert await browser.texts('[data-role="reply"] .text') == ["Fixed.\nAll pass."]
        assert await browser.texts(".reasoning .text") == [STEPS[0][0]]
        assert await browser.texts(".call h5") == ["bash"]
        assert await browser.texts(".result .text") == [STEPS[0][3]]
        assert await browser.run("return document.querySelector('article').offsetHeight") < 900
    call, result = await browser.run(
        "return ['.call', '.result'].map(s => document.querySelector(s).getBoundingClientRect())"
    )
    assert call["top"] == result["top"] and call["right"] <= result["left"]

    await browser.click(".earlier summary")
    await browser.shows('[data-role="user"] .text', TASK)
    assert await browser.run("return document.querySelector('figure img').naturalWidth") == 160
    await browser.click("#side-both")
    await browser.shows(".side-title", "Backend's side (chat)")
    await browser.shows(".side-title", "Client's side (Messages)")
    await browser.click("#tab-json")
    await browser.shows(".json pre", '"tool_use_id"')
    await browser.shows(".json pre", '"tool_call_id"')


async def test_text_stays_text_and_nothing_is_fetched(browser, inspected, upstream, stack):
    client, page = await inspected(["defaults", {"redact": {"patterns": [r"\d{4}"]}}], keys=KEYS)
    await browser.open(page.link.partition("#")[0])
    await browser.shows(".notice", "Open the whole link")
    await browser.open(page.link)
    await browser.shows(".notice", "No requests yet")
    assert "#" not in await browser.run("return location.href")

    upstream.streams(text(MARKUP), text(" pin 1234"), FINISH, DONE)
    image = {"type": "image_url", "image_url": {"url": f"{upstream.url}/remote.png"}}
    said = [{"role": "user", "content": [{"type": "text", "text": f"{MARKUP} is 9876"}, image]}]
    body = {"model": MARKUP, "stream": True, "messages": said}
    await client.post(CHAT, body, headers=AS_A | {"X-Note": MARKUP})
    await browser.shows('[data-role="reply"] .text', f"{MARKUP} pin [REDACTED]")
    await browser.shows(".address", "remote.png")
    await browser.click("#tab-steps")
    assert await browser.shows(".tokens") == [f"{MARKUP} pin [REDACTED]"]
    assert await browser.texts("del mark") == ["9876", "1234"]
    await browser.click("#tab-json")
    await browser.shows(".headers", MARKUP)
    assert (
        await browser.run("return document.querySelector(':is(main, aside) :is(img, script)')")
        is None
    )
    assert "sk-team" not in await browser.run("return document.body.textContent")
    assert [each.path for each in upstream.requests] == [CHAT]
    with pytest.raises(AssertionError, match=r"Trusted|CSP"):
        await browser.run("document.body.innerHTML = arguments[0]", MARKUP)


async def test_finding_a_request_among_many(browser, inspected, upstream, new_upstream):
    (busy := await new_upstream()).replies({"error": {"message": "out of memory"}}, 503)
    backends = {"up": {"url": upstream.url}, "busy": {"url": busy.url}}
    routes = [
        {"model": "small", "backend": "busy", "fallback": "up"},
        {"model": "*", "backend": "up"},
    ]
    client, page = await inspected(keys=KEYS, backends=backends, routes=routes)
    await client.post(CHAT, agent_request(CHAT, 9) | {"stream": False}, headers=AS_A)
    await client.post(CHAT, REQUEST | {"model": "small"}, headers=AS_B)
    await client.post(CHAT, REQUEST | {"temperature": 9}, headers=AS_A)
    for _ in range(147):
        await client.post(CHAT, REQUEST, headers=AS_A)
    await browser.open(page.link)
    await browser.shows("#count", "150 requests")

    await browser.type("#search", "quartermaster")
    await browser.shows("#count", "1 of 150 requests")
    await browser.shows("#list mark", "quartermaster")
    await browser.shows('[data-role="system"] mark', "quartermaster")
    for control, shown in (
        ('[name="failed"]', "temperature must be"),
        ('[name="retried"]', "2 attempts"),
        ('[name="key"] [value="team-b"]', "team-b"),
        ('[name="model"] [value="qwen3-coder"]', "qwen3-coder"),
        ('[name="backend"] [value="busy"]', "small"),
    ):
        await browser.click("#show-all")
        await browser.until("#count", lambda found: found == ["150 requests"])
        await browser.click(control)
        await browser.shows("#count", "1 of 150 requests")
        await browser.shows("#list .exchange", shown)
    await browser.shows(".finding", "out of memory")

    await browser.click("#clear")
    await browser.press("enter")
    assert len(await page.rows()) == 150
    await browser.click("#clear")
    await browser.click("#erase")
    await browser.shows(".notice", "No requests yet")


async def test_editing_and_sending(browser, inspected, upstream):
    client, page = await inspected(keys=KEYS, passthrough=["/v1/files/*"])
    await client.send("DELETE", "/v1/files/f", headers=AS_A | {"X-Note": "kept"})
    await client.post(CHAT, REQUEST | {"user": "sk-team-a-123"}, headers=AS_B)
    await browser.open(page.link)
    await browser.click("#copy")
    await browser.shows(".outcome", "Copied. Set API_KEY")
    await browser.shows(".outcome", "The body is not the same")
    assert (await browser.clipboard()).startswith(f"curl -sSN {client.url}{CHAT}")

    await browser.click("#edit")
    await browser.shows("#caveats", "••••")
    await browser.point("#submit", clicks=2)
    await browser.shows("#count", "3 requests")
    await browser.shows(f"{row(1)}{SELECTED} .key", "team-b")
    await browser.shows(".title .badge", "403")
    await browser.click(row(3))
    await browser.shows(".title h2", "DELETE")
    await browser.click("#edit")
    await browser.shows("#method", "DELETE")
    await browser.click("#submit")
    await eventually(lambda: len(upstream.requests) == 2)
    assert (upstream.last.method, upstream.last.headers["X-Note"]) == ("DELETE", "kept")
    await browser.shows("#count", "4 requests")

    await browser.click("#fresh")
    upstream.streams(text("Hello there"), asyncio.Event())
    await browser.point("#submit", clicks=2)
    await browser.shows('[data-role="reply"]', "Hello there")
    assert await browser.texts(".title .badge") == ["live"] and not upstream.hung_up.is_set()
    await browser.click("#stop")
    await browser.shows(".title .badge", "hung up")

    await browser.type("#body", "{oops")
    await browser.click("#submit")
    await browser.shows(".finding", "not valid JSON")
    await browser.shows(".other pre", "{oops")
    await browser.click(row(5))
    await browser.call("/refresh")
    await browser.shows(f"{row(5)}{SELECTED}")
    await browser.shows(".title .badge", "403")
    assert await browser.texts("#body") == ["{oops"]
    await browser.type("#path", "nowhere")
    await browser.click("#submit")
    await browser.shows("#problem", "Not sent: the path must start with a slash")


async def test_keys_and_following(browser, inspected, upstream, stack):
    client, page = await inspected()
    await client.chat(model="first")
    await browser.open(page.link)
    await browser.point("h1")
    await browser.shows(".facts", "first")
    go_on = await running_stream(client, upstream, stack)
    await browser.shows(".ending", "Still coming")
    upstream.replies(completion())
    await client.chat(model="third")
    await browser.shows("#follow", "waiting")
    await browser.shows(".title .badge", "live")

    await browser.click(row(1))
    await browser.press("down")
    await browser.shows(".title .badge", "live")
    await asyncio.sleep(0.5)  # For the running row to be drawn again.
    await browser.press("down")
    await browser.shows(".facts", "first")
    await browser.press("tab")
    assert await browser.run("return document.activeElement.id") == "clear"

    go_on.set()
    await browser.click("#follow")
    await browser.shows(".facts", "third")
    await browser.click(".turn .text")
    await browser.point("h1")
    await client.chat(model="fourth")
    await browser.shows("#count", "4 requests")
    await browser.shows(f"{row(2)}{SELECTED}", "third")


async def test_a_request_that_cannot_be_shown_is_no_dead_proxy(browser, inspected, monkeypatch):
    monkeypatch.setattr(Entry, "detail", lambda self: 1 / 0)
    client, page = await inspected()
    await client.chat()
    await browser.open(page.link)
    await browser.shows("#detail", "cannot be shown")
    assert await browser.texts("#state, #banners p") == ["Live"]


async def test_a_proxy_that_reloads_freezes_and_restarts(browser, serve, stack, upstream):
    flags = "--inspect-port", free_port()
    dead = f"http://127.0.0.1:{free_port()}"
    run = await serve(*flags, backends={"up": {"url": [upstream.url, dead]}})
    await browser.open((await Page.of(run, stack)).link)
    await run.fresh(2)
    await browser.shows("#banners", f"Backend up is down at {dead}")
    for changes, shown in (({"workers": 2}, "Not reloaded"), ({}, "The config was reloaded")):
        run.configure(**changes)
        await run.reload()
        await browser.shows("#banners", shown)
    await browser.click("#show-log")
    await browser.shows("#notices .error", "needs a restart")
    await browser.click("#log button")

    upstream.streams(text("So far"), asyncio.Event())
    await browser.click("#show-send")
    await browser.click("#submit")
    await browser.shows(".ending", "Still coming")
    run.server.process.send_signal(signal.SIGSTOP)
    try:
        await browser.shows("#state", "Not answering")
        assert "live" not in await browser.shows(".badge", "unknown")
        assert await browser.texts(".ending") == []
    finally:
        run.server.process.kill()
    await browser.shows("#problem", "It was sent")

    await asyncio.to_thread(run.server.process.wait)
    again = await serve(*flags)
    await browser.shows("#state", "Locked")
    assert await browser.texts("#list .exchange") == []
    await browser.open((await Page.of(again, stack)).link)
    await browser.shows("#state", "Live")
    assert await browser.texts("#problem, #banners p") == []


async def test_it_is_legible_at_each_width(browser, inspected, upstream, tmp_path):
    (folder := tmp_path / "a_folder_with_a_long_name" / "and_another").mkdir(parents=True)
    (folder / "stamps.py").write_text(STAMPS)
    (asks := tmp_path / "guard.py").write_text(
        "from tokenweir import hookimpl\n@hookimpl\nasync def on_request(exchange):\n"
        f"    await exchange.ask({json.dumps(REQUEST)})"
    )
    client, page = await inspected([str(folder / "stamps.py"), str(asks)], {"apis": ["chat"]})
    await client.post(CHAT, {"model": "m", "messages": "none"})
    upstream.streams(*chat_stream("Fixed."))
    for steps in (1, 2):
        await client.post(MESSAGES, agent_request(MESSAGES, steps))
    await browser.open(page.link)
    await browser.shows(f"{row(2)}.nested", "by guard.py")
    await browser.shows(".further .exchange", "by guard.py")

    cut = """return [...document.querySelectorAll(arguments[0])]
        .filter(e => e.checkVisibility() && e.scrollWidth > e.clientWidth + 1)
        .map(e => e.className)"""
    for width, scheme in ((1400, "dark"), (940, "light"), (600, "dark")):
        await browser.resize(width)
        if browser.name == "chromium":
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            await browser.devtools("Emulation.setEmulatedMedia", features=features)
        if width == 600:
            await browser.click("#back")
            assert await browser.texts("article") == []
        await browser.click(row(1))
        for tab in ("conversation", "steps"):
            await browser.click(f"#tab-{tab}")
            assert await browser.run(FAINT) == []
            assert await browser.run(cut, "html, #detail, .who, .name, .said") == []
        await browser.shows(".step .name", "stamps.py")
        assert await browser.run("return document.querySelector('.said').offsetWidth") > 400
