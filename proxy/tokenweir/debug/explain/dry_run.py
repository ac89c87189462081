"""Run one request through a proxy that listens nowhere."""

import asyncio
import functools
import json
import secrets

from aiohttp import web

from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.keys import Keys
from tokenweir.config.model import Config, UpstreamOptions
from tokenweir.config.typed_yaml import Node
from tokenweir.core.reply import Reply
from tokenweir.debug.explain.saved_request import SavedRequest
from tokenweir.debug.tracing.display import Display
from tokenweir.debug.tracing.handler import TracedForwarder, TracedPassage
from tokenweir.debug.tracing.inject import Injection, use_key
from tokenweir.debug.tracing.trace import CORE, Trace
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.pipeline.attempt import Forwarder
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.server.app import App
from tokenweir.util.errors import Reject, Unreachable

#: The name of the key that is made up for a request that has none. It has no limits.
STAND_IN = "explain"
#: The outcome of a request that got as far as a backend, and was held back there.
NOT_SENT = "not sent"
_PROBE_PATIENCE = 3.0


class _DryForwarder(TracedForwarder):
    """Sends nothing. Each backend seems to be down, so that the fallbacks are shown too."""

    def __init__(self, plain: Forwarder, tracer: Tracer, router: Router) -> None:
        super().__init__(plain, tracer)
        self._router = router
        self._held_back = Unreachable("explain sent nothing.", 503)

    async def attempt(self, replica: Replica) -> UpstreamResponse | Reply:
        # Its other replicas would get the same.
        self._router.pools[replica.backend_name].replicas = [replica]
        replica.identify = functools.partial(self._identify, replica)  # type: ignore[method-assign]
        try:
            return await super().attempt(replica)
        except Unreachable as error:
            if error is self._held_back:
                self.tracer.trace.sections[-1].steps.pop()
            raise

    async def _identify(self, replica: Replica, client: Headers, insist: bool = True) -> str | None:
        """A config should be explained while its servers are down, too."""
        try:
            return await Replica.identify(replica, client, insist)
        except Unreachable as failure:
            note = f"{failure.message} Its dialect is unknown, unless the config sets `dialect`."
            if not any(step.note == note for step in self.tracer.trace.sections[-1].steps):
                self.tracer.add(CORE, "probes", note)
            return None

    async def send(
        self, replica: Replica, query: str, sent: Headers, body: bytes | Upload
    ) -> UpstreamResponse:
        self.note_request(replica, query, sent, body).what = "would get"
        raise self._held_back


class _DryPassage(TracedPassage):
    async def run(self) -> web.StreamResponse:
        had = {pool: pool.replicas for pool in self._router.pools.values()}
        try:
            return await super().run()
        finally:
            for pool, replicas in had.items():
                pool.replicas = replicas  # So that all get closed.

    def _forwarder(self, request_body: RequestBody) -> Forwarder:
        return _DryForwarder(
            RequestHandler._forwarder(self, request_body), self.tracer, self._router
        )

    def view(self) -> Trace:
        trace = super().view()
        steps = [step for section in trace.sections for step in section.steps]
        if held := [step for step in steps if step.what == "would get"]:
            # What followed came of the made-up failure.
            trace.sections = [each for each in trace.sections if each.title != "Reply"]
            summary = trace.summary
            summary.outcome, summary.status, summary.backend = NOT_SENT, None, held[0].who
        return trace


async def dry_run(
    config: Config, request: SavedRequest, key: str | None, send: bool, display: Display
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
    ended: asyncio.Queue[TracedPassage] = asyncio.Queue()
    app = App(config)
    try:
        passage_type = TracedPassage if send else _DryPassage
        app.services.new_handler = functools.partial(
            passage_type, display=display, on_end=ended.put_nowait
        )
        injection = Injection(app, request.method, request.path, request.headers)
        # Without `preload`: a model is loaded only if the request is sent to it.
        await app.start()
        await injection.send(request.body)
        await app.finished()
    finally:
        await app.close()
    if ended.empty():
        raise ValueError(f"the proxy answers {request.method} {request.path} without the chain")
    return ended.get_nowait().view()


def _authenticate(config: Config, sent: Headers, key: str | None) -> None:
    if key is None and config.keys:
        try:
            config.keys.authenticate(sent.copy())
        except Reject:
            made_up = json.dumps({STAND_IN: secrets.token_hex()})
            config.keys, key = Keys(Node.parse(made_up.encode())), STAND_IN
    if key is not None:
        use_key(sent, config, key)
