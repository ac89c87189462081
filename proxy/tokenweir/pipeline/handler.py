"""One request, from its first byte to `on_finish`. `run` is the whole way, from top to bottom."""

from typing import TYPE_CHECKING

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.apis.messages import is_from_its_client
from tokenweir.apis.translate.responses.own_items import with_summaries_as_text
from tokenweir.backends.client.aiohttp_response import UpstreamWebSocket
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.reports import list_models
from tokenweir.backends.router import Router
from tokenweir.config.model import Config, Route
from tokenweir.core.caller import Caller
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.body_budget import Hold
from tokenweir.net.payload import UNPARSED, Payload
from tokenweir.pipeline import access, origins, own_responses
from tokenweir.pipeline.failover import Failover
from tokenweir.pipeline.forwarder import Forwarder
from tokenweir.pipeline.model_lists import in_anthropics_shape
from tokenweir.pipeline.own_store import OwnStore
from tokenweir.pipeline.places import Places
from tokenweir.pipeline.plugin_answers import Answer, as_if_sent, in_own_api, wants_stream
from tokenweir.pipeline.quota import Account
from tokenweir.pipeline.request_body import RequestBody, read_request
from tokenweir.pipeline.response import Responder
from tokenweir.pipeline.services import Services
from tokenweir.pipeline.stored_responses import StoredIds, ids_in
from tokenweir.pipeline.stream import Stream
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.pipeline.translation import (
    Keep,
    Translation,
    check_is_chat,
    describe_server,
    first_speaker,
    in_chat,
)
from tokenweir.pipeline.translation_edits import TranslationEdits
from tokenweir.plugin_host.chain import Chain
from tokenweir.telemetry.access_log import entry_for
from tokenweir.util.errors import Failure, Reject, StreamCut

if TYPE_CHECKING:
    from tokenweir.pipeline.further import Asker

_HUNG_UP = 499  # As nginx logs it.


class RequestHandler:
    # Each is set by the step that makes it, if the request gets so far.
    _account: Account | None = None
    _hold: Hold | None = None
    _body: RequestBody | None = None
    _stored: StoredIds | None = None
    _own: OwnStore | None = None
    _failover: Failover | None = None
    _meter: TokenMeter | None = None
    _stream: Stream | None = None
    #: Audio or a file, while `on_response` has its headers.
    _download: UpstreamResponse | None = None
    _asker: "Asker | None" = None
    #: The plugins that led to a further request.
    _asked_by: tuple[Caller, ...] = ()
    _places: Places | None = None
    _further_tokens = 0, 0
    _is_answered_early = _client_streams = _is_api_unknown = False

    def __init__(
        self,
        config: Config,
        router: Router,
        services: Services,
        request: web.BaseRequest,
        target: Target,
    ) -> None:
        self._config = config
        self._router = router
        self._services = services
        self._request = request
        self._target = target
        query = request.raw_path.partition("?")[2]
        self._exchange = exchange = Exchange(
            request.method, target, request.headers.copy(), _query=query, _handler=self
        )
        self._responder = Responder(request, exchange, target.api)
        observe = services.new_observer
        self._observer = observer = observe(config, request, exchange) if observe else None
        self._chain = observer.watch(config.chain) if observer else config.chain

    async def run(self) -> web.StreamResponse:
        exchange, response = self._exchange, None
        self._services.metrics.in_flight += 1
        try:
            body = await self._read()
            route = await self._route(body)
            reply = await self._chain.inbound("on_request", exchange)
            if self._own:
                await self._own.check()
            if reply is not None:
                self._is_answered_early = True
                answer = await as_if_sent(exchange, reply, self._config, self._keep)
            elif route is None:
                answer = await self._answer_ourselves()
            else:
                answer = await self._send(route, body)
            if isinstance(answer, Reply):
                response = await self._respond(answer)
            else:
                response = await self._relay(answer)
        except Exception as error:
            response = self._responder.send_error(error)
        finally:
            try:
                if self._asker:
                    await self._asker.close()
            finally:
                self._finish(response)
        return response

    @property
    def asker(self) -> "Asker":
        if self._asker is None:
            from tokenweir.pipeline.further import Asker  # It builds on this class.

            self._asker = Asker(self)
        return self._asker

    @property
    def further_tokens(self) -> tuple[int, int]:
        return self._asker.tokens if self._asker else self._further_tokens

    async def _read(self) -> RequestBody:
        """Let the client in, and only then read its body."""
        config, request, exchange = self._config, self._request, self._exchange
        if cors := origins.admit(config, request):
            exchange.response_headers.update(cors)
        is_limited = False
        if config.keys:
            self._account = account = Account(config, exchange)
            is_limited = account.key.models is not None
            await account.open(self._services.hub, self._target)
        hold = self._new_hold()
        needs_model = is_limited or not self._router.is_trivial
        if self._target.api.takes_uploads:  # The form may name it only after the file.
            needs_model = needs_model or not all(each.only_edits for each in config.plugins)
        seen = self._observer.received if self._observer else None
        self._body = body = await read_request(request, exchange, config, hold, needs_model, seen)
        exchange._model, self._client_streams = body.model, wants_stream(exchange)
        if self._observer:
            self._observer.read(body)
        if is_limited:
            access.check_models(account.key, request, exchange, body)
        return body

    def _new_hold(self, is_reply: bool = False) -> Hold:
        config, budget = self._config, self._services.body_budget
        client = self._exchange.key_name or self._request.remote or ""
        self._hold = Hold(budget, client, config.body_memory, config.timeouts.queue, is_reply)
        return self._hold

    async def _route(self, body: RequestBody) -> Route | None:
        """Choose the route, and with it the chain. None if the proxy answers by itself."""
        config, router, account = self._config, self._router, self._account
        target, model = self._target, body.model
        if target.api.lists_models and (
            not router.own_listing or (account and account.key.models is not None)
        ):
            if any(pool.holds_key for pool in router.pools.values()):
                origins.guard_held_key(config, self._request)
            return None
        if target.may_store:
            self._own = own = OwnStore(self._services.hub, config.redis, self._exchange, model)
            if target.stored_id and own_responses.is_own_id(target.stored_id):
                note = await own.look_up(target.stored_id)
                if note and (made_on := router.match(note.model)):
                    self._use_chain(made_on.chain)
                return None
            if target.api.takes_json:
                await own.expand(body)
            model = await self._model_of_stored(model)
        route = await self._find_route(model)
        self._use_chain(route.chain)
        if target.api.translator and not target.passthrough:
            await self._translate_if_needed(route)
        if self._own and not self._exchange._client_target:
            # The model will read them, so the plugins must be able to.
            self._exchange.body = with_summaries_as_text(self._exchange.body)
        if account and account.counts_tokens:
            await account.reserve(self._services.hub)
        return route

    async def _model_of_stored(self, model: str | None) -> str | None:
        """A stored response takes the route that it was made on, and so meets the same plugins."""
        router, target = self._router, self._target
        stored = StoredIds(self._config, router, self._services.hub, target, self._exchange)
        self._stored = stored
        if (model is None or target.stored_id) and stored.matters:
            await stored.check()
            if origin := stored.origin:
                self._exchange._model = origin.model
                return origin.model if router.match(origin.model) else origin.backend
        return model

    async def _find_route(self, model: str | None) -> Route:
        try:
            route = await self._router.route(model, self._exchange)
        except Reject as refusal:
            if self._observer:
                self._observer.routed(model, refusal)
            raise
        if self._observer:
            self._observer.routed(model, route)
        access.check_path(self._config, self._request, self._target, self._router.holds_key(route))
        return route

    def _use_chain(self, chain: Chain) -> None:
        self._chain = self._observer.watch(chain) if self._observer else chain

    async def _translate_if_needed(self, route: Route) -> None:
        """If the route's first backend speaks only chat, so does the chain."""
        exchange, target = self._exchange, self._target
        replica, is_spoken = await first_speaker(self._router, route, exchange)
        self._is_api_unknown = is_spoken is None
        if is_spoken is False and (make := target.api.translator):
            edits = TranslationEdits.of(exchange)
            edits.client_body = exchange.body
            translation = Translation(make(exchange.body, exchange.id), self._keep, edits)
            self._responder.translate(translation)
            server = await describe_server(replica, exchange.headers)
            exchange._show_as(in_chat(target), translation.request(server))
            self._stored = None
            if self._observer:
                self._observer.translated()

    @property
    def _keep(self) -> Keep | None:
        return self._own.keep if self._own else None

    async def _answer_ourselves(self) -> Answer:
        if self._own:
            return await self._own.answer(self._request.query)
        return await list_models(self._router, self._exchange)

    async def _send(self, route: Route, body: RequestBody) -> Answer:
        exchange, home = self._exchange, None
        if (model := exchange._rerouted_to) is not None:
            key = self._account.key if self._account else None
            # If a plugin asked for a model that the key lacks, the key's rights do not apply.
            if key and (not self._asked_by or key.allows(exchange._model or "")):
                key.check(model)
            route = await self._find_route(model)
        if (stored := self._stored) and stored.matters:
            # Now, since a plugin may have named the key or changed the ids.
            await stored.check()
            home = stored.home(route)
        forwarder = Forwarder(
            self._config, self._request, exchange, body, self._chain, self._observer, self._keep
        )
        self._failover = Failover(
            forwarder, self._router, route, self._services.metrics, home, self._is_api_unknown
        )
        if self._asker:
            await self._asker.let_start(self._failover)
        elif self._asked_by:
            self._failover.places = self._places
        return await self._failover.send()

    async def _respond(self, answer: Reply) -> web.StreamResponse:
        exchange, chain, responder = self._exchange, self._chain, self._responder
        lists_models = self._target.api.lists_models
        is_reshaped = lists_models and is_from_its_client(self._request.headers)
        if is_reshaped and answer.status == 404 and not self._is_answered:
            # Few servers have a path for one model.
            answer = await list_models(self._router, exchange)
        if exchange._client_target and exchange.generates and not self._is_answered:
            check_is_chat(answer)
        self._meter = meter = TokenMeter(exchange)
        meter.see_reply(answer)
        if self._stored or lists_models:
            await self._remember(answer)
        status = answer.status
        reply = await chain.outbound(exchange, answer)
        if reply is not answer:
            reply = await in_own_api(exchange, reply, self._keep)
        if is_reshaped:
            reply = in_anthropics_shape(reply)
        # A plugin that put its own reply in place of an error, or asked the backend for a
        # whole one, has not changed what the client is waiting for.
        is_replaced = reply is not answer or reply.status != status
        as_stream = (
            self._client_streams
            and (is_replaced or not wants_stream(exchange) or responder.translation is not None)
            and not reply.is_error
        )
        if self._hold and answer._json is UNPARSED and not as_stream:
            self._hold.note_unparsed_reply(len(answer._bytes or b""))
        return await responder.send_whole(reply, chain, as_stream)

    async def _relay(self, answer: UpstreamResponse) -> web.StreamResponse:
        exchange, chain, responder = self._exchange, self._chain, self._responder
        self._meter = meter = TokenMeter(exchange)
        if answer.is_event_stream:
            on_event = self._remember if self._stored else None
            self._stream = Stream(self._config, exchange, meter, answer, self._failover, on_event)
            return await self._stream.relay(chain, responder)
        if isinstance(answer, UpstreamWebSocket):
            return await responder.relay_socket(answer, self._config.max_body)
        # Plugins see only the status and headers of audio and files.
        self._download = answer
        reply = await chain.outbound(exchange, Reply._from_wire(b"", answer.status, answer.headers))
        answer, self._download = self._download, None
        if reply._current_bytes():
            return await responder.send_whole(reply, chain)
        return await responder.relay_body(reply, answer)

    async def _remember(self, seen: Payload) -> None:
        """What later requests need to know of a backend's reply or event."""
        if self._is_answered or not (self._failover and (replica := self._failover.replica)):
            return
        if not (stored := self._stored):
            pool = self._router.own_listing
            if pool and isinstance(seen, Reply) and self._target.path == "/v1/models":
                pool.remember(seen)
        elif stored.matters and not (
            self._exchange.backend and self._exchange.backend.is_translated
        ):
            await stored.note(json := ids_in(seen), self._exchange._model, replica)
            if self._account:
                self._account.see(json, self._services.unseen_output)

    def _finish(self, response: web.StreamResponse | None) -> None:
        """Let go of everything, and then count, charge, log and run `on_finish`."""
        exchange, services, meter = self._exchange, self._services, self._meter
        metrics, failover, responder = services.metrics, self._failover, self._responder
        metrics.in_flight -= 1
        self._stream = exchange._handler = None  # They refer back to this.
        if self._asker:
            self._asker.release()
            self._further_tokens, self._asker = self._asker.tokens, None
            if self._is_answered:  # Its tokens are those of further requests, which count them.
                stats = exchange.stats
                stats.input_tokens, stats.cached_tokens, stats.output_tokens = None, None, 0
        if failover:
            failover.close()
        if self._body:
            self._body.close()
        if self._hold:
            self._hold.release()
        status = self._note_outcome()
        served = exchange.outcome == "ok" or exchange.stats.has_output
        model = metrics.model_label(exchange._model, self._router.knows, served)
        blank, gaps = (meter.blank, meter.gaps) if meter else (False, None)
        metrics.record(exchange, model, status, blank, gaps)
        if exchange.outcome == "rejected" and responder.error and responder.error.plugin:
            metrics.rejections[responder.error.plugin,] += 1
        if account := self._account:
            metrics.key_requests[account.name, model, status] += 1
            sent_at = failover.sent_at if failover and not self._is_answered else None
            account.close(
                services, model, sent_at, responder.error.code if responder.error else None
            )
        if (form := self._config.access_log) != "off":
            attempts, client = failover.attempts if failover else 0, self._request.remote
            entry = entry_for(exchange, exchange._model, client, responder.request_id, attempts)
            services.access_log.add(form, entry)
        self._chain.finish(exchange)
        if self._observer:
            self._observer.finished(response)

    def _note_outcome(self) -> int:
        exchange, error, status = self._exchange, self._responder.error, self._responder.status
        if error is not None:
            exchange.outcome = "failed" if isinstance(error, Failure) else "rejected"
            status = error.status
        elif status is None:
            exchange.outcome, status = "cancelled", _HUNG_UP
        elif self._is_answered:
            exchange.outcome = "answered"
        else:
            has_failed = status >= 400 or (self._meter and self._meter.saw_error)
            exchange.outcome = "failed" if has_failed else "ok"
        exchange.status = status
        exchange.stats._stop()
        return status

    @property
    def _is_answered(self) -> bool:
        """Whether a plugin answered in a backend's place."""
        failover = self._failover
        return self._is_answered_early or bool(failover and failover.forwarder.is_answered)

    def cut_short(self) -> None:
        for handler in (self, *(self._asker.family.running if self._asker else ())):
            for work in filter(None, (handler._failover, handler._stream)):
                work.interrupt(StreamCut("The proxy is shutting down.", 503))
