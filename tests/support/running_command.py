"""`tokenweir serve` as a process of its own, with a config and a plugin that tests can change."""

import asyncio
import signal
import subprocess
import sys
import textwrap

import pytest
import yaml

from harness import CHAT, REQUEST, children_of, client_for, eventually
from servers import TOKENWEIR, started

alone_and_with_workers = pytest.mark.parametrize("workers", [1, 2])
TAGGING = """
import os
from tokenweir import counter, hookimpl
from tags import TAG

@hookimpl
def on_request(exchange):
    counter("tagged_total", "Requests.").inc()
    exchange.response_headers.update({"X-Tag": TAG, "X-Pid": str(os.getpid())})

@hookimpl
def on_shutdown():
    print("closed", TAG, flush=True)
"""


class Running:
    def __init__(self, folder, keys):
        self.folder, self.keys = folder, keys
        (folder / "tagging.py").write_text(TAGGING)
        self.write("tags.py", 'TAG = "old"')
        self.configure()

    def write(self, name, content):
        (self.folder / name).write_text(content)

    def configure(self, **changes):
        self.write("config.yaml", yaml.safe_dump(self.keys | changes))

    async def reload(self):
        before = self.server.output.lower().count("reloaded")
        self.server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: self.server.output.lower().count("reloaded") > before)

    async def fresh(self, count, **options):
        """Each on a connection of its own, so that they spread over the workers."""
        sent = {"Connection": "close", **options.pop("headers", {})}
        return [await self.client.post(CHAT, REQUEST | options, headers=sent) for _ in range(count)]

    def descendants(self):
        return children_of(self.server.process.pid)


@pytest.fixture
def serve(stack, upstream, tmp_path):
    async def start(*flags, command=TOKENWEIR, **keys):
        usual = {"backends": {"up": {"url": upstream.url}}, "plugins": ["defaults", "./tagging.py"]}
        run = Running(tmp_path, usual | keys)
        starting = started(*command, "serve", tmp_path / "config.yaml", *flags)
        run.server = await asyncio.to_thread(starting.__enter__)
        stack.push_async_callback(asyncio.to_thread, starting.__exit__, None, None, None)
        await eventually(lambda: "is serving" in run.server.output)
        run.client = await stack.enter_async_context(client_for(run.server.url))
        return run

    return start


def patched(*statements):
    """The command, with shorter waits in its main process."""
    imports = (
        "from tokenweir import cli; from tokenweir.process import child, watchdog; "
        "from tokenweir.server import server; from tokenweir.supervisor import worker_pool"
    )
    return [sys.executable, "-c", "; ".join([imports, *statements, "cli.main()"])]


QUICK = patched("child._LOOK_EVERY = 0.25")


def source(code):
    preamble = "import asyncio, os, re, signal, sys, time\nfrom tokenweir import hookimpl\n"
    return preamble + textwrap.dedent(code)


async def statuses(run, key):
    return {result.status for result in await run.fresh(6, headers={"api-key": key})}


async def says(run, words, times=1):
    await eventually(lambda: run.server.output.count(words) >= times)


def engine_of(run):
    found = ["pgrep", "-P", str(run.server.process.pid), "-f", "tokenweir.engine"]
    return int(subprocess.run(found, capture_output=True, check=False).stdout or 0)
