"""The main process: serve until told to stop, and reload when told to or when files change."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterable
from pathlib import Path

from tokenweir import listener, plugin_code, process
from tokenweir.config import Config
from tokenweir.errors import StartupError
from tokenweir.recipe import Recipe
from tokenweir.report import describe_config, describe_running
from tokenweir.server import Server
from tokenweir.services import Services
from tokenweir.workers import Workers

log = logging.getLogger("tokenweir")
_LOOK_EVERY = 0.25


class _Alone:
    """Serves in the main process itself. `Workers` has the same methods."""

    def __init__(self, recipe: Recipe, config: Config) -> None:
        self.server = Server(config, listener.bind(config.listen), Services())
        self.url, self.stop = self.server.url, self.server.stop

    async def start(self) -> dict[str, str | None]:
        await self.server.start()
        return await self.server.proxy.router.devices()

    async def reload(self, recipe: Recipe, config: Config) -> None:
        await self.server.prepare(config)
        await self.server.settle(is_accepted=True)


async def serve(recipe: Recipe, watch: bool, inspector_port: int | None = None) -> None:
    """Until SIGINT or SIGTERM. A second signal does not wait for running requests."""
    loop, task, is_stale = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
    assert task is not None
    if os.name == "posix":
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        loop.add_signal_handler(signal.SIGHUP, is_stale.set)
    config = (recipe := recipe.read()).make()
    if inspector_port is not None and config.workers > 1:
        raise StartupError(
            f"--inspect shows the exchanges of one process, and this config has {config.workers} "
            "workers; set `workers: 1` while you inspect"
        )
    fixed = _fixed_at_start(config)
    files = {recipe.file, config.listen.cert_file, config.listen.key_file}
    host = (Workers if config.workers > 1 else _Alone)(recipe, config)
    with contextlib.suppress(asyncio.CancelledError):
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(host.stop)
            if watch:
                watching = _watch(lambda: filter(None, files | plugin_code.files), is_stale)
                stack.callback(asyncio.create_task(watching).cancel)
            notices = []
            if inspector_port is not None and isinstance(host, _Alone):
                from tokenweir.inspector.site import inspecting

                site = await stack.enter_async_context(inspecting(host.server, inspector_port))
                notices.append(stack.enter_context(site.announced()))
            devices = await host.start()
            process.note_started()
            print(describe_running(config, devices, host.url), *notices, sep="\n", flush=True)
            del config  # Or its plugins would stay in memory after a reload.
            while await is_stale.wait():
                is_stale.clear()
                await _reload(host, recipe, fixed)


async def _reload(host: _Alone | Workers, recipe: Recipe, fixed: dict[str, object]) -> None:
    try:
        config = (recipe := recipe.read()).make()
        for name, value in _fixed_at_start(config).items():
            if value != fixed[name]:
                raise StartupError(f"a change of {name} needs a restart")
        await host.reload(recipe, config)
    except (Exception, SystemExit) as error:
        cause = None if isinstance(error, StartupError) else error
        log.error("Not reloaded, and the old config still serves: %s", error, exc_info=cause)
    else:
        log.info("Reloaded\n%s", describe_config(config))


def _fixed_at_start(config: Config) -> dict[str, object]:
    listen = config.listen
    address = {"listen.host": listen.host, "listen.port": listen.port}
    return {**address, "whether there is TLS": bool(listen.cert_file), "workers": config.workers}


async def _watch(files: Callable[[], Iterable[Path]], is_stale: asyncio.Event) -> None:
    """By polling, which also follows the symbolic links that Kubernetes swaps."""
    known: dict[Path, object] = {}
    has_changed = False
    while True:
        now = {file: _version(file) for file in files()}
        is_changing = any(known.get(file, version) != version for file, version in now.items())
        # Only once they are at rest, since an editor may be half-way through writing.
        if has_changed and not is_changing:
            is_stale.set()
        known, has_changed = now, is_changing
        await asyncio.sleep(_LOOK_EVERY)


def _version(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
