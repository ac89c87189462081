import contextlib
import itertools
import sys
import textwrap

import pytest
import uvloop
import yaml
from hypothesis import settings

from harness import SMALL_MODEL, TOOL_MODEL, Upstream, client_for
from inspected import inspected  # noqa: F401 (a fixture)
from running_command import serve  # noqa: F401 (a fixture)
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.config.load import load_config
from tokenweir.server.plain_connection import PlainConnection
from tokenweir.server.server import running

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_PLUGIN_PREAMBLE = """\
import asyncio
from dataclasses import dataclass, field
from tokenweir import *
seen = []
"""


def pytest_asyncio_loop_factories():
    """The loop that the product runs on."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["httptools", "aiohttp"])
def each_client(request, monkeypatch):
    """The proxy has its own HTTP for usual requests and aiohttp's, which must behave alike."""
    if request.param == "aiohttp":
        monkeypatch.setattr(HttpClient, "_is_usual", lambda *_: False)
        monkeypatch.setattr(PlainConnection, "is_plain", False)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as opened:
        yield opened


@pytest.fixture
def new_upstream(stack):
    async def start(tls=None):
        upstream = await Upstream().start(tls)
        stack.push_async_callback(upstream.stop)
        return upstream

    return start


@pytest.fixture
async def upstream(new_upstream):
    return await new_upstream()


@pytest.fixture
def proxy(stack, upstream, tmp_path):
    """Start a proxy with these config keys, in front of `upstream` unless they name backends."""

    async def start(plugins=None, backend=None, **keys):
        backends = {"up": {"url": upstream.url, **(backend or {})}}
        path = tmp_path / "config.yaml"
        keys = {"listen": {"port": 0}, "backends": backends, "plugins": plugins, **keys}
        keys.setdefault("access_log", "off")
        path.write_text(yaml.safe_dump(keys, sort_keys=False))
        served = await stack.enter_async_context(running(load_config(path)))
        return await stack.enter_async_context(client_for(served.url))

    return start


class PluginFile(str):
    @property
    def seen(self):
        """The list `seen` of the loaded file, in which its hooks leave notes."""
        modules = list(sys.modules.values())
        return next(each for each in modules if vars(each).get("__file__") == self).seen


@pytest.fixture
def plugin(tmp_path):
    """Write a plugin file, and return its path."""
    numbers = itertools.count()

    def write(source):
        path = tmp_path.resolve() / f"plugin{next(numbers)}.py"
        path.write_text(_PLUGIN_PREAMBLE + textwrap.dedent(source))
        return PluginFile(path)

    return write


@pytest.fixture
def recorder(plugin):
    """A plugin that keeps each finished exchange in `.seen`."""
    recording = plugin("""
        @hookimpl
        def on_finish(exchange):
            seen.append(exchange)
    """)
    yield recording
    # Another test counts the exchanges that are alive.
    with contextlib.suppress(StopIteration):  # It was never loaded.
        recording.seen.clear()


@pytest.fixture
def engine(proxy, random_gguf):
    """Start a proxy before a tiny random model, with these backend options."""

    async def start(plugins=None, **options):
        return await proxy(plugins, backends={"local": {"model": str(random_gguf), **options}})

    return start


@pytest.fixture(scope="session")
def small_gguf():
    from tokenweir.engine.weights.download import gguf_for

    return gguf_for(SMALL_MODEL)


@pytest.fixture(scope="session")
def granite_gguf():
    from tokenweir.engine.weights.download import gguf_for

    return gguf_for(TOOL_MODEL)


@pytest.fixture(scope="session")
def random_gguf(tmp_path_factory):
    from random_model import write_random_model

    return write_random_model("tiny", tmp_path_factory.mktemp("model") / "tiny.gguf")
