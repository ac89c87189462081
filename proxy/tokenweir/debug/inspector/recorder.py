"""The recent exchanges, in memory and within limits."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.router import Router
from tokenweir.config.model import Config
from tokenweir.debug.inspector.curl import LARGEST_BODY, curl_command
from tokenweir.debug.tracing.display import Display, Limits
from tokenweir.debug.tracing.handler import TracedPassage
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.trace import Summary
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.services import Services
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
        self._running: dict[str, TracedPassage] = {}
        self._ended: dict[str, _Ended] = {}
        self._bytes = 0
        # A router lives as long as its config serves.
        self._maskers: weakref.WeakKeyDictionary[Router, Masker] = weakref.WeakKeyDictionary()
        #: The exchanges that went unrecorded, since too many were running.
        self.skipped = 0
        #: For the send box: connections, each with who is told the id of its exchange.
        self.awaited: dict[object, Callable[[str], None]] = {}

    def new_handler(
        self,
        config: Config,
        router: Router,
        services: Services,
        request: web.BaseRequest,
        target: Target,
    ) -> RequestHandler:
        tell = self.awaited.get(request.transport)
        if len(self._running) >= MOST_RUNNING and tell is None:
            self.skipped += 1
            return RequestHandler(config, router, services, request, target)
        if router not in self._maskers:
            self._maskers[router] = Masker.of(config)
        display = Display(self._maskers[router].copy(), _LIMITS)
        handler = TracedPassage(config, router, services, request, target, display, self._keep)
        self._running[id := handler.tracer.trace.summary.id] = handler
        if tell is not None:
            tell(id)
        return handler

    def summaries(self) -> list[Summary]:
        """Newest first."""
        running = [handler.tracer.summary() for handler in self._running.values()]
        found = [*running, *(each.summary for each in self._ended.values())]
        return sorted(found, key=lambda summary: summary.id, reverse=True)

    def detail(self, id: str) -> bytes | None:
        if id in self._running:
            return self._encode(self._running[id])
        return self._ended[id].detail if id in self._ended else None

    def clear(self) -> None:
        self._ended.clear()
        self._bytes = self.skipped = 0

    def _keep(self, handler: TracedPassage) -> None:
        del self._running[id := handler.tracer.trace.summary.id]
        self._ended[id] = ended = _Ended(handler.tracer.summary(), self._encode(handler))
        self._bytes += len(ended.detail)
        while len(self._ended) > MOST_KEPT or self._bytes > MOST_BYTES:
            self._bytes -= len(self._ended.pop(next(iter(self._ended))).detail)

    def _encode(self, handler: TracedPassage) -> bytes:
        replay = {
            "curl": curl_command(handler, self._url),
            "curl_lacks_body": handler.has_other_body or len(handler.sent.body) > LARGEST_BODY,
            "is_request_whole": handler.is_shown_whole,
        }
        return as_json(vars(handler.view()) | replay)


def as_json(value: Any) -> bytes:
    return jsonio.dumps(msgspec.to_builtins(value))
