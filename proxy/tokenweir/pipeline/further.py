"""`exchange.ask`: a further request takes a client's path, and its answer goes into a pipe."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, NamedTuple, cast

from aiohttp import hdrs, web

from tokenweir.apis.endpoints import APIS, Target, classify, usual_path
from tokenweir.apis.messages import for_chat_server
from tokenweir.apis.stored import HISTORY_FIELDS
from tokenweir.apis.translate.responses.own_items import HISTORY
from tokenweir.core import caller
from tokenweir.core.caller import Caller
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers, sse
from tokenweir.net.event import Event
from tokenweir.pipeline.charge import Charge
from tokenweir.pipeline.failover import Failover
from tokenweir.pipeline.family import Family
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.pipe import Pipe
from tokenweir.pipeline.plugin_answers import EVENT_STREAM, assemble, check_size
from tokenweir.pipeline.read_ahead import ReadAhead
from tokenweir.pipeline.request_body import RequestBody, hold_copy
from tokenweir.pipeline.response import Responder
from tokenweir.plugin_host.chain import Chain
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, StreamCut, error_in, suggest

MAX_DEPTH = 4
_WAIT_FOR_CANCELLED = 1.0
_ENDPOINTS = {name: usual_path(name) for name, api in APIS.items() if api.paths}
# These describe the client's own request. A server may refuse an id that it is already serving.
_NOT_INHERITED = ("content-", "accept", "if-", "range", "idempotency-", "x-request-id")


class _Question(NamedTuple):
    plugin: Caller
    target: Target
    #: Copied at once, so that the plugin may go on editing its own.
    body: dict[str, Any]
    size: int
    headers: Mapping[str, str]


class Asker:
    """The further requests of one request."""

    def __init__(self, parent: RequestHandler) -> None:
        self._parent = parent
        self.family = parent.family if isinstance(parent, FurtherHandler) else Family(parent)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._read_ahead: ReadAhead | None = None
        #: The input and output of those that have ended, and of all below them.
        self.tokens = 0, 0

    def ask(
        self, body: Mapping[str, Any], endpoint: str, sent: Mapping[str, str]
    ) -> Coroutine[Any, Any, Reply]:
        return self._whole(self._question(body, endpoint, sent, is_stream=False))

    def ask_stream(
        self, body: Mapping[str, Any], endpoint: str, sent: Mapping[str, str]
    ) -> AsyncGenerator[Event, None]:
        return self._events(self._question(body, endpoint, sent, is_stream=True))

    async def let_start(self, failover: Failover) -> None:
        """So that one which a plugin has left to a task comes to a queue before its parent does."""
        failover.places = self.family.places
        await asyncio.sleep(0)  # The plugin's task starts the request's own,
        await asyncio.sleep(0)  # which then takes its first step.

    def make_way(self) -> None:
        """A further request is waiting for the parent's place, so let the backend finish."""
        parent = self._parent
        if parent._stream:
            parent._stream.read_ahead()
        elif parent._download and parent._hold and not self._read_ahead:
            limit = parent._config.max_reply
            parent._download = self._read_ahead = ReadAhead(parent._download, parent._hold, limit)
        if parent._failover:
            parent._failover.leave_idle_place(keep=True)

    async def close(self) -> None:
        """Wait for them too, so that each is counted and traced before its parent is."""
        self._is_closed = True
        if self._tasks:
            for task in self._tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(self._tasks, timeout=_WAIT_FOR_CANCELLED)

    def release(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()
        if self.family.root is self._parent:
            self.family.leave_kept_place()

    def _question(
        self, body: Mapping[str, Any], endpoint: str, sent: Mapping[str, str], is_stream: bool
    ) -> _Question:
        if endpoint not in _ENDPOINTS:
            raise ValueError(f"there is no endpoint {endpoint}; {suggest(endpoint, _ENDPOINTS)}")
        if not isinstance(body, Mapping):
            raise TypeError(f"a request's body must be a dict, not {type(body).__name__}")
        if len(self._parent._asked_by) >= MAX_DEPTH:
            names = " > ".join(each.name for each in self._parent._asked_by)
            message = f"Further requests may go {MAX_DEPTH} deep, and went further: {names}."
            raise Failure(message, 508, code="ask_too_deep")
        target, json = classify("POST", _ENDPOINTS[endpoint]), dict(body)
        if is_stream and not target.api.generates:
            raise ValueError(f"{endpoint} does not stream; use ask()")
        json.pop(HISTORY, None)  # Our note on the parent's body, which no request may bring along.
        if is_stream:
            json["stream"] = True
        else:
            json.pop("stream", None)
            json.pop("stream_options", None)
        if (model := self._model(json.get("model"))) is not None:
            json["model"] = model
        plugin, size = caller.of("exchange.ask"), jsonio.rough_size(json)
        return _Question(plugin, target, jsonio.copied(json), size, dict(sent))

    def _model(self, named: Any) -> Any:
        """A copy of a body that has been sent has the server's name for the model, not ours."""
        parent = self._parent
        if named is None or (parent._failover and parent._failover.has_renamed_to(named)):
            return parent._exchange.model
        return named

    def _start(self, question: _Question) -> "_Outlet":
        if self._is_closed:
            raise asyncio.CancelledError
        outlet = _Outlet(200, headers.Headers())
        outlet.task = task = asyncio.create_task(self._run(question, outlet))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(outlet.note_end)
        return outlet

    async def _run(self, question: _Question, outlet: "_Outlet") -> None:
        handler = FurtherHandler(self._parent, self.family, question, outlet)
        self.family.add(handler)
        try:
            response = await handler.run()
            outlet.finish(response, handler._responder.error, handler._exchange.id)
        finally:
            self.family.remove(handler)
            stats, below = handler._exchange.stats, handler.further_tokens
            # A stream may come without a count of its prompt, and then the charge has an estimate.
            read = stats.input_tokens or Charge.of(handler._exchange).input_tokens
            self.tokens = (
                self.tokens[0] + below[0] + read,
                self.tokens[1] + below[1] + stats.output_tokens,
            )

    async def _whole(self, question: _Question) -> Reply:
        outlet, config = self._start(question), self._parent._config
        try:
            body = await outlet.read()
            if outlet.is_event_stream:
                outlet.unread(body)
                return await assemble(outlet, config)
            if not outlet.at_end:
                body += await outlet.read_all(config.max_reply)
                check_size(len(body), config)
            return Reply._from_wire(body, outlet.status, outlet.headers)
        except Reject as error:
            return Reply(error.json, error.status, error.headers)
        finally:
            outlet.close()

    async def _events(self, question: _Question) -> AsyncGenerator[Event, None]:
        framer = sse.Framer(self._parent._config.max_body)
        with contextlib.closing(self._start(question)) as outlet:
            data = await outlet.read()
            if not outlet.is_event_stream:
                reply = Reply._from_wire(data, outlet.status, outlet.headers)
                if reply.is_error or not reply._peek():
                    raise error_in(reply._peek(), reply.status, reply.headers)
                data = question.target.api.as_stream(question.body, reply.json)
            while data:
                # One search is far quicker than parsing each token.
                is_plain = not framer.partial and b"error" not in data
                for frame in framer.split(data):
                    if is_plain and type(frame) is bytes and frame != b"[DONE]":
                        yield Event._from_line(frame)
                        continue
                    event = Event._from_line(frame) if isinstance(frame, bytes) else frame
                    if not is_plain and event.is_error:
                        await outlet.read_all()  # If the error is our own, this raises it.
                        raise error_in(event._peek(), 502)
                    if not (sse.is_done(event) or sse.is_keepalive(event)):
                        yield event
                data = await outlet.read()


class _Outlet(Pipe):
    """It stands in for a client's connection, with the few members that a `StreamWriter` uses."""

    _is_cancelled = False

    @property
    def protocol(self) -> "_Outlet":
        return self

    transport = writer = protocol

    def is_closing(self) -> bool:
        return self._has_ended

    def begin(self, response: web.StreamResponse) -> None:
        self.status, self.headers = response.status, response.headers.copy()
        kind = headers.media_type(self.headers)
        self.is_event_stream = kind == EVENT_STREAM and self.status < 300

    def finish(self, response: web.StreamResponse, error: Reject | None, id: str) -> None:
        if error is None or not (self.headers or self._has_ended):
            if isinstance(response, web.Response):
                self.begin(response)
                self.write(cast(bytes, response.body or b""))
            error = None
        # The reply may become the parent's, whose client must get its own id.
        if self.headers.get("X-Request-Id") == id:
            del self.headers["X-Request-Id"]
        self.end(error)

    def note_end(self, task: asyncio.Task[None]) -> None:
        self.task = None
        self._is_cancelled = task.cancelled()
        if not self._has_ended:
            if not self._is_cancelled:
                task.get_loop().call_exception_handler(
                    {"message": "A further request failed", "exception": task.exception()}
                )
            self.end(StreamCut("The further request ended before its reply."))

    async def _wait_for_more(self) -> None:
        await super()._wait_for_more()
        if self._is_cancelled:  # Its parent is over, and so is whatever waits for it.
            raise asyncio.CancelledError


class _PipedResponse(web.StreamResponse):
    def __init__(self, outlet: _Outlet, status: int, sent: headers.Headers) -> None:
        super().__init__(status=status, headers=sent)
        self._outlet = outlet

    async def write(self, data: Any) -> None:
        self._outlet.write(data)
        await self._outlet.drain()

    async def write_eof(self, data: bytes = b"") -> None:
        self._outlet.write(data)


class _PipeResponder(Responder):
    outlet: _Outlet

    async def begin(
        self, status: int, sent: headers.Headers, length: int | None = None
    ) -> web.StreamResponse:
        self.outlet.begin(response := _PipedResponse(self.outlet, status, self._with_added(sent)))
        return response

    async def _send_now(self, response: web.Response) -> None:
        """The plugin gets it when the request has ended."""


class FurtherHandler(RequestHandler):
    def __init__(
        self, parent: RequestHandler, family: Family, question: _Question, outlet: _Outlet
    ) -> None:
        self.family, self._places = family, family.places
        self._question, self._outlet = question, outlet
        self._asked_by = (*parent._asked_by, question.plugin)
        self._config, self._router = parent._config, parent._router
        self._services, self._request = parent._services, parent._request
        self._target = target = question.target
        self._exchange = exchange = Exchange(
            "POST",
            target,
            self._inherited_headers(),
            question.body,
            key_name=parent._exchange.key_name,
            _parent=parent._exchange,
            _handler=self,
        )
        self._responder = responder = _PipeResponder(self._request, exchange, target.api)
        responder.outlet = outlet
        responder.connection = cast(web.BaseRequest, outlet)
        self._observer = None
        if parent._observer and (observe := self._services.new_observer):
            parent._observer.asks(exchange, question.plugin.name)
            self._observer = observe(self._config, self._request, exchange)
        self._use_chain(self._config.chain)

    def _inherited_headers(self) -> headers.Headers:
        """As the client sent them, since the plugins that took some away will run again."""
        sent = headers.without_prefixes(self._request.headers.copy(), _NOT_INHERITED)
        for name in headers.CREDENTIALS if self._config.keys else ():
            sent.popall(name, None)
        if self.family.root._target.endpoint == "messages" != self._target.endpoint:
            sent, _ = for_chat_server(sent, "")
        sent[hdrs.CONTENT_TYPE] = "application/json"
        sent.update(self._question.headers)
        return sent

    async def _read(self) -> RequestBody:
        exchange, account = self._exchange, self.family.root._account
        if account:
            self._account = await account.for_further(self._services.hub, exchange)
        # From the replies' reserve: its parent holds memory that only its end will free.
        hold = self._new_hold(is_reply=True)
        self._body = body = await hold_copy(exchange.body, self._question.size, hold)
        exchange._model, self._client_streams = body.model, exchange.body.get("stream") is True
        if self._observer:
            self._observer.read(body)
        self._refuse_lost_history()
        return body

    def _refuse_lost_history(self) -> None:
        """A chat server would answer as if the conversation had no earlier turns."""
        exchange = self._exchange
        if exchange.endpoint == "chat" and self.family.root._target.endpoint == "responses":
            for name in filter(exchange.body.get, HISTORY_FIELDS):
                message = (
                    f"The plugin {self._question.plugin.name} cannot follow `{name}`, since only "
                    "the server has those turns. Send the whole conversation in `input`."
                )
                raise Reject(message, param=name, code="unsupported_parameter")

    def buffer_more(self) -> None:
        """If its plugin has stopped reading it, so that it can finish and make way."""
        outlet, hold = self._outlet, self._hold
        if hold and outlet.writing_paused:
            room = min(4 * outlet.size, self._config.max_reply)
            if room > outlet.room and hold.try_to_grow(hold.size + room - outlet.room):
                outlet.widen(room)

    def _use_chain(self, chain: Chain) -> None:
        super()._use_chain(chain.without(self._asked_by))

    def _finish(self, response: web.StreamResponse | None) -> None:
        if self._failover and self._failover.place:
            self.family.keep_place(self._failover.place)
        super()._finish(response)
