"""The main process: serve until told to stop, and reload when told to or when files change."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenweir.config.describe import describe_config
from tokenweir.config.model import Config
from tokenweir.config.source import ConfigSource
from tokenweir.pipeline.services import Services
from tokenweir.plugin_host import plugin_code
from tokenweir.process import tuning
from tokenweir.process.signals import signals
from tokenweir.process.watchdog import watchdog
from tokenweir.server import listener
from tokenweir.server.server import Server
from tokenweir.supervisor import trial_load
from tokenweir.supervisor.worker_pool import STOP_PATIENCE, Workers
from tokenweir.util.errors import StartupError

log = logging.getLogger("tokenweir")
_LOOK_EVERY = 0.25


class _Alone:
    """Serves in the main process itself. `Workers` has the same methods."""

    def __init__(self, source: ConfigSource, config: Config) -> None:
        self.server = Server(config, listener.bind(config.listen), Services())
        self.url, self.stop = self.server.url, self.server.stop

    async def start(self) -> dict[str, str | None]:
        await self.server.start()
        return await self.server.app.router.devices()

    def inspecting(self, config: Config, port: int) -> contextlib.AbstractAsyncContextManager[Any]:
        from tokenweir.debug.inspector.site import inspecting

        return inspecting(self.server, port)

    async def reload(self, source: ConfigSource, config: Config) -> None:
        await self.server.prepare(config)
        self.server.settle(is_accepted=True)

    def drop_prepared(self) -> None:
        self.server.settle(is_accepted=False)


async def serve(source: ConfigSource, watch: bool, inspector_port: int | None = None) -> None:
    """Until SIGINT or SIGTERM. A second signal does not wait for running requests."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None

    def stop() -> None:
        watchdog.give_up()
        loop.call_soon_threadsafe(task.cancel)

    watchdog.start()
    signals.on_stop = stop
    try:
        await _serve(source, watch, inspector_port)
    except asyncio.CancelledError:
        pass
    except StartupError as error:
        if not signals.is_stopping:
            signals.exit_within(STOP_PATIENCE, failure=str(error))
            raise
    finally:
        signals.on_stop = signals.on_reload = tuple
    # Python would wait for ever for a thread or a task that a plugin left stuck.
    signals.exit_within(STOP_PATIENCE)


async def _serve(source: ConfigSource, watch: bool, inspector_port: int | None) -> None:
    with watchdog.interruptible(math.inf):
        config = (source := source.read()).make()
    fixed = _fixed_at_start(config)
    files = {source.file, config.listen.cert_file, config.listen.key_file}
    _note_grace(config)
    host = (Workers if config.workers > 1 else _Alone)(source, config)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(host.stop)
        if watch:
            watched = (lambda: filter(None, files | plugin_code.files),)
            threading.Thread(target=_watch, args=watched, name="watch", daemon=True).start()
        notices = []
        if inspector_port is not None:
            site = await stack.enter_async_context(host.inspecting(config, inspector_port))
            notices.append(stack.enter_context(site.announced()))
        with watchdog.interruptible(math.inf):
            devices = await host.start()
        serving = f"tokenweir is serving on {host.url}/v1"
        print(serving, describe_config(config, devices), *notices, sep="\n", flush=True)
        del config  # Or its plugins would stay in memory after a reload.
        watchdog.note_started()
        tuning.note_started()
        await _keep_reloading(host, source, fixed)


async def _keep_reloading(
    host: _Alone | Workers, source: ConfigSource, fixed: dict[str, object]
) -> None:
    loop, is_stale = asyncio.get_running_loop(), asyncio.Event()

    def note_stale() -> None:
        watchdog.give_up()
        loop.call_soon_threadsafe(is_stale.set)

    signals.on_reload = note_stale
    if signals.was_told_to_reload:
        is_stale.set()
    await is_stale.wait()
    while True:
        is_stale.clear()
        reloading = asyncio.create_task(_reload(host, source, fixed))
        try:
            await is_stale.wait()
        finally:
            was_running = reloading.cancel()
            await asyncio.wait([reloading])
        if was_running:
            log.warning("A reload had not finished, and a newer one supersedes it")


async def _reload(host: _Alone | Workers, source: ConfigSource, fixed: dict[str, object]) -> None:
    try:
        await trial_load.run(source := source.read(), watchdog.patience)
        with watchdog.interruptible():
            config = source.make()
        for name, value in _fixed_at_start(config).items():
            if value != fixed[name]:
                raise StartupError(f"a change of {name} needs a restart")
        await host.reload(source, config)
    except Exception as error:
        host.drop_prepared()
        cause = None if isinstance(error, StartupError) else error
        message = "Not reloaded, and the old config still serves: %s"
        # The inspector tells the reloads from the rest of the log by `extra`.
        log.error(message, error, exc_info=cause, extra={"reload": "refused"})
    else:
        _note_grace(config)
        log.info("Reloaded\n%s", describe_config(config), extra={"reload": "accepted"})
    finally:
        # For a config that was refused, or that only the workers use.
        asyncio.get_running_loop().call_later(0.1, tuning.free_old_plugins)


def _note_grace(config: Config) -> None:
    # A second more than the workers get, in which to end those that overran.
    signals.stop_patience = config.timeouts.shutdown + STOP_PATIENCE + 1


def _fixed_at_start(config: Config) -> dict[str, object]:
    listen = config.listen
    address = {"listen.host": listen.host, "listen.port": listen.port}
    return {**address, "whether there is TLS": bool(listen.cert_file), "workers": config.workers}


def _watch(files: Callable[[], Iterable[Path]]) -> None:
    """By polling, which also follows the symbolic links that Kubernetes swaps."""
    known: dict[Path, object] = {}
    has_changed = False
    while True:
        now = {file: _version(file) for file in files()}
        is_changing = any(known.get(file, version) != version for file, version in now.items())
        # Only once they are at rest, since an editor may be half-way through writing.
        if has_changed and not is_changing:
            signals.reload()
        known, has_changed = now, is_changing
        time.sleep(_LOOK_EVERY)


def _version(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
