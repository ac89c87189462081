"""Carry an event stream from its source, through the meter and the chain, to the client."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from aiohttp import web

from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.core import caller
from tokenweir.core.exchange import Exchange
from tokenweir.net import sse
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.event import Event
from tokenweir.pipeline.failover import Failover, ServerError
from tokenweir.pipeline.pipe import Pipe
from tokenweir.pipeline.read_ahead import ReadAhead
from tokenweir.pipeline.response import Responder
from tokenweir.pipeline.stream_reader import StreamReader
from tokenweir.pipeline.stream_writer import StreamWriter, TranslatingWriter
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.plugin_host.chain import Chain, pass_on_cancellation
from tokenweir.plugin_host.stream_stages import StreamStages
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, StreamCut


class Stream:
    #: Why the stream ends in an error event of ours, if it does.
    _error: Reject | None = None
    _client_gone = _read_was_cancelled = False
    _source: AsyncGenerator[Event, None] | None = None
    _reader: StreamReader | None = None

    def __init__(
        self,
        config: Config,
        exchange: Exchange,
        meter: TokenMeter,
        upstream: UpstreamResponse,
        failover: Failover | None,
        on_event: Callable[[Event], Awaitable[None]] | None,
    ) -> None:
        """`on_event` is shown each event that is more than a token, before the plugins are."""
        self._config = config
        self._exchange = exchange
        self._api = exchange._target.api
        self._meter = meter
        self._upstream = upstream
        self._framer = upstream.framer
        self._failover = failover
        self._on_event = on_event
        # A plugin may end the stream before its source does, and then the terminator is ours.
        self._terminator = self._api.terminator

    async def relay(self, chain: Chain, responder: Responder) -> web.StreamResponse:
        request, keepalive = responder.connection, self._config.timeouts.keepalive
        if translation := responder.translation:
            writer: StreamWriter = TranslatingWriter(request, keepalive, self._api, translation)
        else:
            writer = StreamWriter(request, keepalive, self._api)
        stages = StreamStages(chain)
        self._source = source = self._events(writer, stages)
        try:
            events = await stages.connect(self._exchange, source)
            status, sent = self._upstream.status, self._upstream.headers
            sent["X-Accel-Buffering"] = "no"
            writer.open(response := await responder.begin_events(status, sent))
            try:
                pumping: Awaitable[None] = writer.writing_at_each_pause(self._pump(events, writer))
                if stages.may_hang:
                    pumping = stages.in_time(pumping, lambda: _plugins_wait(writer, source))
                await pumping
            except BaseException as error:
                pass_on_cancellation(error)
                if self._client_gone:
                    raise ConnectionResetError from error
                if error is not self._error:
                    self._error = stages.blame(error)
            if self._read_was_cancelled and self._error is None:
                # A timeout around anext() ends the source, which then looks complete.
                message = f"Plugin {chain.suspects('on_stream')} cancelled a read of the stream."
                self._error = Failure(message, 500, code="plugin_error")
            # Before the last write, which a slow client may hold up: generation stops now.
            self._upstream.close()
            last = await writer.finish(self._error, self._terminator)
            # Clients hang up as soon as they have read the end, which is no cancellation.
            self._error = self._error or (translation.error if translation else None)
            responder.end(self._error or (502 if self._meter.saw_error else status))
            await writer.end(response, last)
            return response
        finally:
            if self._error is not None and responder.error is None:
                responder.end(self._error)
            self._source = self._reader = None  # They refer back to this.
            writer.close()
            self._upstream.close()
            await stages.close()
            if not getattr(source, "ag_running", False):
                await source.aclose()

    def read_ahead(self) -> None:
        """Go on reading the backend, if the stream is now waiting for something else."""
        is_idle = self._source and not getattr(self._source, "ag_running", False)
        if is_idle and self._failover and not isinstance(self._upstream, Pipe):
            hold = self._failover.forwarder.body.hold
            self._upstream = ReadAhead(self._upstream, hold, self._config.max_reply)
            if self._reader:
                self._reader.upstream = self._upstream

    def interrupt(self, reason: StreamCut) -> None:
        self._upstream.interrupt(reason)

    async def _pump(self, events: AsyncIterator[Event], writer: StreamWriter) -> None:
        put = writer.put
        async for event in events:
            if put(event):
                await self._flush(writer)

    async def _flush(self, writer: StreamWriter) -> None:
        try:
            await writer.flush()
        except ConnectionError:
            self._client_gone = True
            raise

    async def _events(
        self, writer: StreamWriter, stages: StreamStages
    ) -> AsyncGenerator[Event, None]:
        meter, failover, stats = self._meter, self._failover, self._exchange.stats
        while True:
            framer = self._framer or sse.Framer(self._config.max_body)
            extra_usage = failover.forwarder.extra_usage if failover else None
            reader = StreamReader(self._upstream, framer, extra_usage, meter, stages, writer)
            self._reader = reader
            try:
                while True:
                    goes_on = await reader.read()
                    if len(framer.partial) > UNCOUNTED:
                        await self._hold_event(framer.partial)
                    while event := reader.next_event(stages.are_bypassed()):
                        if event._continues is None:
                            if sse.is_keepalive(event):
                                writer.put(event)
                                continue
                            if sse.is_done(event):
                                meter.see_done()
                                self._terminator = event._encode()
                                self._upstream.expect_end()
                                return
                            if not stats.has_output and self._api.is_server_error(event):
                                self._leave_if_possible(event, writer)
                            meter.see_event(event, reader.read_at)
                            if self._on_event is not None:
                                await self._on_event(event)
                            if extra_usage is not None and not extra_usage.hide(event):
                                continue
                        yield event
                    if not goes_on:
                        break
                    if not self._upstream.at_end and writer.note_read(reader.read_at):
                        await self._flush(writer)
                self._terminator = b""
                if meter.is_complete(self._upstream.end_is_marked):
                    return
                raise StreamCut("The backend's stream ended before the reply was finished.")
            except asyncio.CancelledError:
                self._read_was_cancelled = True
                raise
            except StreamCut as cut:
                self._terminator = b""
                # After an error event of the backend's own, a second one would only hide it.
                if meter.saw_error:
                    return
                if await self._resume(cut, self._is_unseen(writer)):
                    continue
                if isinstance(cut, ServerError):
                    meter.see_event(cut.event, time.monotonic())
                    yield cut.event
                    return
                # Kept here, so that the client hears of it even if a plugin catches it.
                self._error = cut
                raise
            except Reject as refusal:  # From a plugin's own stream.
                self._error = refusal
                raise

    async def _hold_event(self, start: bytearray) -> None:
        try:
            if self._failover:
                await self._failover.forwarder.body.hold.grow_reply(
                    len(start), None, self._config.max_body, jsonio.size_of_objects(start)
                )
        except Reject as refusal:
            raise StreamCut(refusal.message, 503) from None

    def _is_unseen(self, writer: StreamWriter) -> bool:
        return self._meter.has_said_nothing and not writer.has_events

    def _leave_if_possible(self, error: Event, writer: StreamWriter) -> None:
        if self._is_unseen(writer) and self._failover and self._failover.can_move_on():
            raise ServerError(error)

    async def _resume(self, cut: StreamCut, is_unseen: bool) -> bool:
        reader = caller.current.get()
        try:
            other = self._failover and await self._failover.resume(cut, is_unseen)
        except asyncio.CancelledError:
            self._read_was_cancelled = True
            raise
        finally:
            caller.current.set(reader)  # Other plugins' `on_forward` may have run.
        if other:
            self._upstream.close()
            self._upstream, self._terminator = other, self._api.terminator
            self._framer = other.framer
        return bool(other)


def _plugins_wait(writer: StreamWriter, source: AsyncGenerator[Event, None]) -> object:
    """What the stream is waiting for, unless that is the backend or the client."""
    return None if getattr(source, "ag_running", False) or writer.is_held_up else writer.awaited
