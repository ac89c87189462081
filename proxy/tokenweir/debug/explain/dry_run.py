"""Run one request through a proxy that listens nowhere."""

import functools
import json
import secrets
from collections.abc import Callable
from typing import NoReturn

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.command_server import CommandServer
from tokenweir.backends.replica import Replica
from tokenweir.config.keys import Keys
from tokenweir.config.model import Config, UpstreamOptions
from tokenweir.config.typed_yaml import Node
from tokenweir.core.exchange import Exchange, Identify
from tokenweir.debug.explain.saved_request import SavedRequest
from tokenweir.debug.tracing.display import Display
from tokenweir.debug.tracing.inject import Injection, use_key
from tokenweir.debug.tracing.observer import TracingObserver
from tokenweir.debug.tracing.recording import Recording
from tokenweir.debug.tracing.render import render
from tokenweir.debug.tracing.trace import CORE, Trace
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.pipeline.failover import SkipBackend
from tokenweir.server.app import App
from tokenweir.util.errors import Reject, Unreachable

#: The name of the key that is made up for a request that has none. It has no limits.
STAND_IN = "explain"
#: The outcome of a request that got as far as a backend, and was held back there.
NOT_SENT = "not sent"
_PROBE_PATIENCE = 3.0


class _DryObserver(TracingObserver):
    """Sends nothing. Each backend seems to be down, so that the fallbacks are shown too."""

    def attempting(self, replica: Replica) -> None:
        super().attempting(replica)
        backend = self.tracer.exchange.backend
        assert backend is not None
        backend.identify = functools.partial(self._identify, backend.identify)
        exchange = self.tracer.exchange
        endpoint = exchange._prompt_api.endpoint
        if (
            exchange._target.api.translator
            and not replica.health.is_up
            and replica.apis.known(endpoint) is None
        ):
            note = f"It is down, so may lack {endpoint} and need chat. The config's `apis` can say."
            self.tracer.add(CORE, "probes", note)

    async def _identify(self, identify: Identify, insist: bool = True) -> str | None:
        """A config should be explained while its servers are down, too."""
        try:
            return await identify(insist)
        except Unreachable as failure:
            note = f"{failure.message} Its dialect is unknown, unless the config sets `dialect`."
            if not any(step.note == note for step in self.tracer.notes):
                self.tracer.add(CORE, "probes", note)
            return None

    def send(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> NoReturn:
        self._note_request(replica, target, query, sent, body).what = "would get"
        raise SkipBackend("explain sent nothing.", 503)

    def attempt_failed(self, replica: Replica, error: Reject) -> None:
        if not isinstance(error, SkipBackend):
            super().attempt_failed(replica, error)


def _held_back(trace: Trace) -> Trace:
    steps = [step for section in trace.sections for step in section.steps]
    held = [step.who for step in steps if step.what == "would get"]
    if held or any(each.summary.outcome == NOT_SENT for each in trace.further):
        # What followed came of the made-up failure.
        trace.sections = [s for s in trace.sections if s.title not in ("Reply", "Afterwards")]
        summary = trace.summary
        summary.outcome, summary.status, summary.backend = NOT_SENT, None, next(iter(held), None)
    return trace


async def dry_run(
    config: Config,
    request: SavedRequest,
    key: str | None,
    send: bool,
    display: Display,
    on_begin: Callable[[Recording], None],
) -> Trace:
    """Changes `config`. Raises ValueError for a request that cannot be made."""
    assert request.path is not None
    _authenticate(config, request.headers, key)
    # It must not count against the limits that running proxies share.
    config.redis, config.access_log = None, "off"
    for options in config.backends.values():
        if isinstance(options, UpstreamOptions):
            options.health_interval = 0
    if not send:
        config.timeouts.connect = min(config.timeouts.connect, _PROBE_PATIENCE)
    observers: list[TracingObserver] = []

    def observe(_: Config, sent: web.BaseRequest, exchange: Exchange) -> TracingObserver:
        kind = TracingObserver if send else _DryObserver
        if not send:
            exchange.state["dry_run"] = True
        if exchange.parent is None:
            observer = kind(sent, exchange, display.masker, lambda _: None)
            on_begin(observer.tracer.recording)
        else:
            masker = observers[0].tracer.recording.learnt_masker()
            observer = kind(sent, exchange, masker, lambda _: None)
        observers.append(observer)
        return observer

    app = App(config)
    for replica in app.router.replicas:
        if isinstance(replica, CommandServer):
            replica.may_start = send
    try:
        app.services.new_observer = observe
        injection = Injection(app, request.method, request.path, request.headers)
        # Without `preload`: a model is loaded only if the request is sent to it.
        await app.start()
        await injection.send(request.body)
        await app.finished()
    finally:
        await app.close()
    if not observers:
        raise ValueError(f"the proxy answers {request.method} {request.path} without the chain")
    first, *further = (render(each.recording(), display.limits) for each in observers)
    return _with_further(first, further)


def _with_further(trace: Trace, others: list[Trace]) -> Trace:
    own = [each for each in others if each.summary.parent == trace.summary.id]
    trace.further = [_with_further(each, others) for each in own]
    return _held_back(trace)


def _authenticate(config: Config, sent: Headers, key: str | None) -> None:
    if key is None and config.keys:
        try:
            config.keys.authenticate(sent.copy())
        except Reject:
            made_up = json.dumps({STAND_IN: secrets.token_hex()})
            config.keys, key = Keys(Node.parse(made_up.encode())), STAND_IN
    if key is not None:
        use_key(sent, config, key)
