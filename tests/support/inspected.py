"""A proxy with its inspector, and a way to call the inspector as its page does."""

import json
import re
from pathlib import Path

import pytest
import yaml
from yarl import URL

from harness import CHAT, REQUEST, client_for
from tokenweir.config.load import load_config
from tokenweir.debug.inspector.site import inspecting
from tokenweir.server.server import running


class Page:
    def __init__(self, client, link):
        self.client, self.link = client, link
        self.headers = {"Authorization": f"Bearer {link.partition('#')[2]}"}

    @classmethod
    async def at(cls, link, stack):
        link = link.strip()
        return cls(await stack.enter_async_context(client_for(link.partition("/#")[0])), link)

    @classmethod
    async def of(cls, run, stack):
        """For the command, started with --inspect."""
        file = Path(re.search(r"\S+inspector-link", run.server.output)[0])
        return await cls.at(file.read_text(), stack)

    async def overview(self, search=""):
        path = str(URL("/api/exchanges").with_query(q=search))
        while (found := (await self.client.get(path, headers=self.headers)).json)["unread"]:
            pass
        return found

    async def rows(self):
        return (await self.overview())["exchanges"]

    async def matches(self, search):
        return [row["match"] for row in (await self.overview(search))["exchanges"] if row["match"]]

    async def trace(self, id=None, view=""):
        id = id or (await self.rows())[0]["id"]
        path = f"/api/exchanges/{id}/{view}".rstrip("/")
        return (await self.client.get(path, headers=self.headers)).json

    async def steps(self):
        sections = (await self.trace())["sections"]
        return {(Path(s["who"]).name, s["what"]): s for part in sections for s in part["steps"]}

    def send(self, **draft):
        draft = {"path": CHAT, "body": json.dumps(REQUEST), **draft}
        return self.client.open("POST", "/api/send", json=draft, headers=self.headers)

    async def replay(self, id=None, **edits):
        """The row of the new exchange, or why it was not sent."""
        async with self.send(**await self.trace(id, "draft") | edits) as response:
            body = await response.read()
        if response.status != 200:
            return json.loads(body)["error"]
        return (await self.trace(response.headers["Exchange-Id"]))["summary"]


@pytest.fixture
def inspected(stack, upstream, tmp_path):
    """A client of a proxy with these config keys, and its inspector."""

    async def start(plugins=None, backend=None, **keys):
        backends = {"up": {"url": upstream.url, **(backend or {})}}
        keys = {"listen": {"port": 0}, "backends": backends, "plugins": plugins, **keys}
        keys["access_log"] = "off"
        (path := tmp_path / "inspected.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
        server = await stack.enter_async_context(running(load_config(path)))
        site = await stack.enter_async_context(inspecting(server, 0))
        client = await stack.enter_async_context(client_for(server.url))
        return client, await Page.at(site.link, stack)

    return start
