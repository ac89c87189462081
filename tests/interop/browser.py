"""Headless Chromium and Firefox, driven through the few WebDriver calls that the tests need."""

import asyncio
import base64
import contextlib
import json
import os
import shutil
import urllib.error
import urllib.request

import pytest

from servers import TOOLS, free_port, started

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    # Chromium does not start as root with its sandbox.
    *["--no-sandbox"] * (os.geteuid() == 0),
]
_PREFERENCES = {
    "dom.events.testing.asyncClipboard": True,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
KEYS = {"down": "\ue015", "up": "\ue013", "right": "\ue014", "tab": "\ue004", "enter": "\ue007"}


def _call(url, method="POST", /, **arguments):
    """It blocks, so that one browser can outlive the event loop of each test."""
    data = json.dumps(arguments).encode() if method == "POST" else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    try:
        with _DIRECT.open(request, timeout=120) as response:
            return json.load(response)["value"]
    except urllib.error.HTTPError as error:
        with error:
            raise AssertionError(json.load(error)["value"]["message"]) from None


class Browser:
    def __init__(self, name, url):
        self.name, self._url = name, url

    async def call(self, path, method="POST", **arguments):
        return await asyncio.to_thread(_call, self._url + path, method, **arguments)

    async def open(self, url):
        await self.call("/url", url=url)

    async def run(self, script, *arguments):
        return await self.call("/execute/sync", script=script, args=arguments)

    async def devtools(self, command, **parameters):
        """Chromium only."""
        return await self.call("/goog/cdp/execute", cmd=command, params=parameters)

    async def resize(self, width, height=1000):
        await self.call("/window/rect", width=width, height=height)

    async def texts(self, selector):
        """Of the elements that can be seen, as they are laid out."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => (node.closest("select") ?? node).checkVisibility())
            .map((node) => (node.matches("input, textarea") ? node.value : node.innerText))"""
        return await self.run(script, selector)

    async def until(self, selector, holds):
        for _ in range(200):
            if holds(found := await self.texts(selector)):
                return found
            await asyncio.sleep(0.1)
        return pytest.fail(f"waited in vain for {selector}, which shows {found}")

    async def shows(self, selector, text=""):
        return await self.until(selector, lambda found: any(text in each for each in found))

    async def _element(self, selector):
        await self.shows(selector)
        return await self.call("/element", using="css selector", value=selector)

    async def click(self, selector):
        (found,) = (await self._element(selector)).values()
        await self.call(f"/element/{found}/click")

    async def point(self, selector, clicks=0):
        steps = [{"type": "pointerMove", "origin": await self._element(selector), "x": 0, "y": 0}]
        steps += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")] * clicks
        await self.call("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])

    async def press(self, *names):
        steps = [{"type": t, "value": KEYS[name]} for name in names for t in ("keyDown", "keyUp")]
        await self.call("/actions", actions=[{"type": "key", "id": "keys", "actions": steps}])

    async def type(self, selector, text):
        (found,) = (await self._element(selector)).values()
        # Select all, and then delete. WebDriver's own `clear` sends no input event.
        for keys in ("\ue009a", f"\ue003{text}"):
            await self.call(f"/element/{found}/value", text=keys)

    async def clipboard(self):
        if self.name == "chromium":
            rights = ["clipboardReadWrite", "clipboardSanitizedWrite"]
            await self.devtools("Browser.grantPermissions", permissions=rights)
        return await self.run("return navigator.clipboard.readText()")

    async def screenshot(self):
        return base64.b64decode(await self.call("/screenshot", "GET"))


def _on_path(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.fail(f"{names[0]} is missing; `make test-interop` installs it")


@contextlib.contextmanager
def opened(name):
    """`name` is chromium or firefox."""
    if name == "chromium":
        driver = _on_path("chromedriver")
        binary = _on_path("chromium", "chromium-browser", "google-chrome")
        wanted = {"goog:chromeOptions": {"binary": binary, "args": _FLAGS}}
    else:
        driver = _on_path(TOOLS / "geckodriver" / "bin" / "geckodriver", "geckodriver")
        options = {"binary": _on_path("firefox-esr", "firefox"), "args": ["-headless"]}
        wanted = {"moz:firefoxOptions": options | {"prefs": _PREFERENCES}}
    port = free_port()
    with started(driver, f"--port={port}", port=port, ready_path="/status") as running:
        session = _call(f"{running.url}/session", capabilities={"alwaysMatch": wanted})
        url = f"{running.url}/session/{session['sessionId']}"
        try:
            yield Browser(name, url)
        finally:
            _call(url, "DELETE")
