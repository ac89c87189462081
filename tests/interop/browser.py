"""Headless Chromium, driven through the few WebDriver calls that the tests need."""

import asyncio
import base64
import contextlib
import os
import shutil

import aiohttp
import pytest

from servers import free_port

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    # Chromium does not start as root with its sandbox.
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Browser:
    def __init__(self, session, url):
        self._session, self._url = session, url

    async def call(self, path, method="POST", **arguments):
        sent = arguments if method == "POST" else None
        async with self._session.request(method, self._url + path, json=sent) as response:
            value = (await response.json())["value"]
        assert response.status == 200, value["message"]
        return value

    async def open(self, url):
        await self.call("/url", url=url)

    async def run(self, script, *arguments):
        return await self.call("/execute/sync", script=script, args=arguments)

    async def devtools(self, command, **parameters):
        return await self.call("/goog/cdp/execute", cmd=command, params=parameters)

    async def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return await self.run(script, selector)

    async def shows(self, selector, text):
        """Wait for it."""
        for _ in range(400):
            if any(text in each for each in await self.texts(selector)):
                return
            await asyncio.sleep(0.05)
        pytest.fail(f"no {selector} shows {text!r}; there are {await self.texts(selector)}")

    async def _element(self, selector):
        (found,) = (await self.call("/element", using="css selector", value=selector)).values()
        return f"/element/{found}"

    async def click(self, selector):
        await self.call(f"{await self._element(selector)}/click")

    async def type(self, selector, text):
        element = await self._element(selector)
        await self.call(f"{element}/clear")
        await self.call(f"{element}/value", text=text)

    async def complaints(self):
        """What the console has had since the last call: errors, and breaches of the policy."""
        return [entry["message"] for entry in await self.call("/se/log", type="browser")]

    async def screenshot(self):
        return base64.b64decode(await self.call("/screenshot", "GET"))


def _on_path(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.fail(f"{names[0]} is not on PATH; `make test-interop` installs it")


@contextlib.asynccontextmanager
async def chromium():
    binary = _on_path("chromium", "chromium-browser", "google-chrome")
    port = free_port()
    driver = await asyncio.create_subprocess_exec(
        _on_path("chromedriver"), f"--port={port}", stdout=asyncio.subprocess.PIPE
    )
    options = {"binary": binary, "args": [*_FLAGS, "--window-size=1400,1000"]}
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}
    try:
        await driver.stdout.readuntil(b"started successfully")
        async with aiohttp.ClientSession() as session:
            url = f"http://127.0.0.1:{port}/session"
            opened = await Browser(session, url).call("", capabilities={"alwaysMatch": wanted})
            browser = Browser(session, f"{url}/{opened['sessionId']}")
            try:
                yield browser
            finally:
                await browser.call("", "DELETE")
    finally:
        driver.terminate()
        await driver.wait()
