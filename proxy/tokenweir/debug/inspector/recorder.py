"""Records one serving process's exchanges, and holds them until the inspector collects them.

The inspector's site may be in another process, so what the async methods take and give is pickled.
"""

import asyncio
import collections
import contextlib
import functools
import glob
import io
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiohttp import web

from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.debug.inspector.notices import Notice, Notices
from tokenweir.debug.tracing.inject import Injection, use_key
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.observer import TracingObserver
from tokenweir.debug.tracing.recording import Recording
from tokenweir.debug.tracing.trace import Summary
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers
from tokenweir.plugin_host.chain import Chain
from tokenweir.server.server import Server

MOST_KEPT = 500
MOST_BYTES = 128 * 2**20
MOST_RUNNING = 64
MOST_OF_ONE = 16 * 2**20
#: The memory that an exchange and each of its steps take, apart from their texts.
_AN_EXCHANGE, _A_NOTE = 4096, 1024
_ALWAYS_FITS = 64 * 1024
# Pickling holds up the process's requests, so a long backlog is handed over in parts.
_MOST_AT_ONCE = 8 * 2**20


class Setup(NamedTuple):
    """What the page needs to know of the config that is serving."""

    #: One that a request can name.
    model: str
    keys: list[str]
    #: Each server's backend and masked URL, and whether it is thought to be up.
    replicas: list[tuple[str, str, bool]]
    max_body: int
    masker: Masker


class Report(NamedTuple):
    setup: Setup
    ended: list[Recording]
    has_more: bool
    #: Whether some have made way for others since the last report.
    has_gap: bool
    running: list[Recording | Summary]
    #: The exchanges that went unrecorded since the last report, as too many were running.
    skipped: int
    notices: list[Notice]

    def __reduce__(self) -> tuple[Any, ...]:
        return _report_from, (_pickled(tuple(self)),)


class _PlainPickler(pickle.Pickler):
    """A plugin may use its own enum for a header or a status, which no other process can import."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, str):
            return str, (str.__str__(value),)
        return (int, (int(value),)) if isinstance(value, int) else NotImplemented


def _pickled(value: object) -> bytes:
    _PlainPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _copy(running: Recording) -> Recording:
    """Another thread reads it while the exchange goes on. `copy.deepcopy` is ten times as slow."""
    copied: Recording = pickle.loads(_pickled(running))
    return copied


def _report_from(pickled: bytes) -> Report:
    return Report(*pickle.loads(pickled))


class Outgoing(NamedTuple):
    """A request from the send box."""

    method: str
    path: str
    headers: Headers
    body: bytes
    #: The name of the client whose key is to take the place of any credentials in the headers.
    key: str | None


class Recorder:
    def __init__(self, server: Server, workers: int = 1) -> None:
        self._server = server
        self._workers = workers
        self._running: dict[str, TracingObserver] = {}
        self._ended: collections.deque[Recording] = collections.deque()
        self._bytes = self._skipped = 0
        self._has_gap = False
        # A chain lives as long as its config serves.
        self._maskers: weakref.WeakKeyDictionary[Chain, Masker] = weakref.WeakKeyDictionary()
        #: For the send box: connections, each with who is told the id of its exchange.
        self._awaited: dict[object, Callable[[str], None]] = {}
        self._sending: dict[str, asyncio.Task[None]] = {}
        self.notices = Notices(self._masker_for_log)

    def new_observer(
        self, config: Config, request: web.BaseRequest, exchange: Exchange
    ) -> TracingObserver | None:
        tell = self._awaited.pop(request.transport, None)
        if len(self._running) >= MOST_RUNNING and tell is None:
            self._skipped += 1
            return None
        masker, asked_by = self._masker(config), None
        if parent := self._running.get(exchange.parent.id if exchange.parent else ""):
            # A plugin may copy anything of its parent into a further request.
            masker, asked_by = parent.tracer.recording.learnt_masker(), parent.tracer.notes[-1].who
        self._running[exchange.id] = observer = TracingObserver(
            request, exchange, masker, self._keep, self._has_room
        )
        observer.tracer.recording.summary.asked_by = asked_by
        headers = sum(len(name) + len(value) for name, value in request.raw_headers)
        observer.tracer.recording.size += _AN_EXCHANGE + 2 * (headers + len(request.raw_path))
        if tell is not None:
            tell(exchange.id)
        return observer

    async def collect(self, known: set[str]) -> Report:
        """Hand over what has ended. Of a running exchange in `known`, only the summary is given."""
        ended, size = [], 0
        while self._ended and size < _MOST_AT_ONCE:
            ended.append(self._ended.popleft())
            size += ended[-1].size
        self._bytes -= size
        running = [
            observer.tracer.summary() if id in known else _copy(observer.recording())
            for id, observer in self._running.items()
        ]
        skipped, self._skipped = self._skipped, 0
        has_gap, self._has_gap = self._has_gap, False
        notices = self.notices.take()
        return Report(self._setup(), ended, bool(self._ended), has_gap, running, skipped, notices)

    async def send(self, outgoing: Outgoing) -> Lease:
        """Its value is the exchange's id, and releasing it hangs up. Raises ValueError."""
        app, (method, path, sent, body, key) = self._server.app, outgoing
        if key:
            use_key(sent, app.config, key)
        injection = Injection(app, method, path, sent, sent.get("Host", ""))
        began: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._awaited[injection] = began.set_result
        sending = asyncio.create_task(injection.send(body))
        try:
            either: list[asyncio.Future[Any]] = [began, sending]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            sending.cancel()
            raise
        finally:
            self._awaited.pop(injection, None)
        if not began.done():
            raise ValueError("the proxy answers this itself, without the chain")
        self._sending[id := began.result()] = sending
        return Lease(functools.partial(self._hang_up, id), id)

    async def sent(self, id: str) -> None:
        """Wait for the end of an exchange that `send` began."""
        await asyncio.wait([self._sending[id]])

    def _hang_up(self, id: str) -> None:
        self._sending.pop(id).cancel()

    def _masker(self, config: Config) -> Masker:
        if config.chain not in self._maskers:
            self._maskers[config.chain] = Masker.of(config)
        return self._maskers[config.chain]

    def _masker_for_log(self) -> Masker:
        """A line of the log may quote the credentials of a request that is running."""
        masker = self._masker(self._server.app.config).copy()
        for observer in list(self._running.values()):
            masker.url(observer.tracer.recording.path)
            masker.learn(observer.tracer.recording.request.headers)
        return masker

    def _has_room(self, recording: Recording, size: int) -> bool:
        if recording.size + size > MOST_OF_ONE and size > 0:
            return False
        if size <= _ALWAYS_FITS:
            return True
        held = sum(each.tracer.recording.size for each in self._running.values())
        return held + size <= max(MOST_BYTES // self._workers, MOST_OF_ONE)

    def _keep(self, observer: TracingObserver) -> None:
        recording = observer.tracer.recording
        del self._running[recording.summary.id]
        recording.size += sum(
            _A_NOTE + len(note.note) + len(note.error) for note in recording.notes
        )
        self._ended.append(recording)
        self._bytes += recording.size
        while len(self._ended) > 1 and (
            len(self._ended) > MOST_KEPT or self._bytes > MOST_BYTES // self._workers
        ):
            self._bytes -= self._ended.popleft().size
            self._has_gap = True

    def _setup(self) -> Setup:
        app = self._server.app
        masker = self._masker(app.config)
        models = [name for route in app.config.routes for name in route.models]
        models += [
            name
            for pool in app.router.pools.values()
            for name in (*pool.declared_models, *pool.listed_models, pool.name)
        ]
        usable = (name for name in models if not glob.has_magic(name) and app.router.match(name))
        replicas = [
            (backend, masker.copy().url(url), is_up)
            for backend, url, is_up in app.router.replica_states()
        ]
        keys = list(app.config.keys.by_name)
        return Setup(next(usable, "MODEL"), keys, replicas, app.config.max_body, masker)


@contextlib.contextmanager
def recording(server: Server, workers: int = 1) -> Iterator[Recorder]:
    """`workers` is how many processes share the limit on memory."""
    recorder = Recorder(server, workers)
    server.services.new_observer = recorder.new_observer
    try:
        with recorder.notices.listening():
            yield recorder
    finally:
        server.services.new_observer = None
