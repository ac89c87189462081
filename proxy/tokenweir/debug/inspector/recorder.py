"""The recent exchanges, in memory and within limits."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.debug.inspector.curl import LARGEST_BODY, curl_command
from tokenweir.debug.tracing.display import Limits
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.observer import TracingObserver
from tokenweir.debug.tracing.render import render
from tokenweir.debug.tracing.trace import Summary
from tokenweir.plugin_host.chain import Chain
from tokenweir.util import jsonio

MOST_KEPT = 200
MOST_BYTES = 64 * 2**20
MOST_RUNNING = 64
_LIMITS = Limits(string=20_000, items=400, body=256 * 1024, changes=100, trace=2 * 2**20)


class _Ended(NamedTuple):
    summary: Summary
    #: Encoded, so that its size is known and it holds on to nothing.
    detail: bytes


class Recorder:
    def __init__(self, url: str) -> None:
        """`url` is where the proxy can be called from this machine."""
        self._url = url
        self._running: dict[str, TracingObserver] = {}
        self._ended: dict[str, _Ended] = {}
        self._bytes = 0
        # A chain lives as long as its config serves.
        self._maskers: weakref.WeakKeyDictionary[Chain, Masker] = weakref.WeakKeyDictionary()
        #: The exchanges that went unrecorded, since too many were running.
        self.skipped = 0
        #: For the send box: connections, each with who is told the id of its exchange.
        self.awaited: dict[object, Callable[[str], None]] = {}

    def new_observer(
        self, config: Config, request: web.BaseRequest, exchange: Exchange
    ) -> TracingObserver | None:
        tell = self.awaited.get(request.transport)
        if len(self._running) >= MOST_RUNNING and tell is None:
            self.skipped += 1
            return None
        if config.chain not in self._maskers:
            self._maskers[config.chain] = Masker.of(config)
        display = self._maskers[config.chain]
        self._running[id := exchange.id] = observer = TracingObserver(
            request, exchange, display, self._keep
        )
        if tell is not None:
            tell(id)
        return observer

    def summaries(self) -> list[Summary]:
        """Newest first."""
        running = [
            render(observer.recording(), _LIMITS).summary for observer in self._running.values()
        ]
        found = [*running, *(each.summary for each in self._ended.values())]
        return sorted(found, key=lambda summary: summary.id, reverse=True)

    def detail(self, id: str) -> bytes | None:
        if id in self._running:
            return self._encode(self._running[id])
        return self._ended[id].detail if id in self._ended else None

    def clear(self) -> None:
        self._ended.clear()
        self._bytes = self.skipped = 0

    def _keep(self, observer: TracingObserver) -> None:
        del self._running[id := observer.tracer.exchange.id]
        self._ended[id] = ended = _Ended(
            render(observer.recording(), _LIMITS).summary, self._encode(observer)
        )
        self._bytes += len(ended.detail)
        while len(self._ended) > MOST_KEPT or self._bytes > MOST_BYTES:
            self._bytes -= len(self._ended.pop(next(iter(self._ended))).detail)

    def _encode(self, observer: TracingObserver) -> bytes:
        recording = observer.recording()
        is_whole = recording.body_kind in ("json", "none")
        replay = {
            "curl": curl_command(recording, self._url),
            "curl_lacks_body": not is_whole or len(recording.request.body) > LARGEST_BODY,
            "is_request_whole": is_whole and len(recording.request.body) < _LIMITS.string,
        }
        return as_json(vars(render(recording, _LIMITS)) | replay)


def as_json(value: Any) -> bytes:
    return jsonio.dumps(msgspec.to_builtins(value))
