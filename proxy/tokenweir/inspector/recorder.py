"""The recent exchanges, in memory and within limits."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from tokenweir import jsonio
from tokenweir.backends.routing import Router
from tokenweir.config import Config
from tokenweir.endpoints import Target
from tokenweir.inspector.curl import LARGEST_BODY, curl_command
from tokenweir.passage import Passage
from tokenweir.services import Services
from tokenweir.tracing.display import Display, Limits
from tokenweir.tracing.masking import Masker
from tokenweir.tracing.passage import TracedPassage
from tokenweir.tracing.trace import Summary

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
        self._running: dict[str, TracedPassage] = {}
        self._ended: dict[str, _Ended] = {}
        self._bytes = 0
        # A router lives as long as its config serves.
        self._maskers: weakref.WeakKeyDictionary[Router, Masker] = weakref.WeakKeyDictionary()
        #: The exchanges that went unrecorded, since too many were running.
        self.skipped = 0
        #: For the send box: connections, each with who is told the id of its exchange.
        self.awaited: dict[object, Callable[[str], None]] = {}

    def new_passage(
        self,
        config: Config,
        router: Router,
        services: Services,
        request: web.BaseRequest,
        target: Target,
    ) -> Passage:
        tell = self.awaited.get(request.transport)
        if len(self._running) >= MOST_RUNNING and tell is None:
            self.skipped += 1
            return Passage(config, router, services, request, target)
        if router not in self._maskers:
            self._maskers[router] = Masker.of(config)
        display = Display(self._maskers[router].copy(), _LIMITS)
        passage = TracedPassage(config, router, services, request, target, display, self._keep)
        self._running[id := passage.tracer.trace.summary.id] = passage
        if tell is not None:
            tell(id)
        return passage

    def summaries(self) -> list[Summary]:
        """Newest first."""
        running = [passage.tracer.summary() for passage in self._running.values()]
        found = [*running, *(each.summary for each in self._ended.values())]
        return sorted(found, key=lambda summary: summary.id, reverse=True)

    def detail(self, id: str) -> bytes | None:
        if id in self._running:
            return self._encode(self._running[id])
        return self._ended[id].detail if id in self._ended else None

    def clear(self) -> None:
        self._ended.clear()
        self._bytes = self.skipped = 0

    def _keep(self, passage: TracedPassage) -> None:
        del self._running[id := passage.tracer.trace.summary.id]
        self._ended[id] = ended = _Ended(passage.tracer.summary(), self._encode(passage))
        self._bytes += len(ended.detail)
        while len(self._ended) > MOST_KEPT or self._bytes > MOST_BYTES:
            self._bytes -= len(self._ended.pop(next(iter(self._ended))).detail)

    def _encode(self, passage: TracedPassage) -> bytes:
        replay = {
            "curl": curl_command(passage, self._url),
            "curl_lacks_body": passage.has_other_body or len(passage.sent.body) > LARGEST_BODY,
            "is_request_whole": passage.is_shown_whole,
        }
        return as_json(vars(passage.view()) | replay)


def as_json(value: Any) -> bytes:
    return jsonio.dumps(msgspec.to_builtins(value))
