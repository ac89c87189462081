"""Carry an event stream from its source, through the meter and the chain, to the client."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Protocol

from aiohttp import web

from tokenweir.apis import replies
from tokenweir.apis.stream_errors import ServerError, is_servers_fault
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.net import headers, sse
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.event import Event
from tokenweir.net.payload import Payload
from tokenweir.pipeline.stream_writer import StreamWriter
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.pipeline.usage_injection import ExtraUsage
from tokenweir.plugin_host.chain import Chain, pass_on_cancellation
from tokenweir.plugin_host.stream_stages import StreamStages
from tokenweir.util.errors import Failure, Reject, StreamCut

Source = tuple[UpstreamResponse, ExtraUsage | None]
Watcher = Callable[[Payload], Awaitable[None]]


class Resumption(Protocol):
    def can_move_on(self) -> bool:
        """Whether the request could be sent somewhere else."""

    async def resume(self, cut: StreamCut, is_unseen: bool) -> Source | None:
        """Another source, if there is one and the client has seen nothing yet."""


class Relay:
    def __init__(
        self,
        exchange: Exchange,
        source: Source,
        meter: TokenMeter,
        config: Config,
        resumption: Resumption,
        watcher: Watcher | None,
        make_room: Callable[[int, int], Awaitable[None]],
    ) -> None:
        self._exchange = exchange
        self._source = source
        self._resumption = resumption
        self._watcher = watcher
        self._make_room = make_room
        self._meter = meter
        self._config = config
        #: Why the stream ended in an error event of ours, if it did.
        self.error: Reject | None = None
        #: Whether the last event has been handed to the client's connection.
        self.ended = False
        # A plugin may end the stream before its source does, and then the terminator is ours.
        self._terminator = replies.DONE if exchange.endpoint in replies.ENDS_WITH_DONE else b""
        self._client_gone = False
        self._read_was_cancelled = False

    async def run(
        self, chain: Chain, request: web.BaseRequest, response: web.StreamResponse
    ) -> None:
        writer = StreamWriter(request, self._config.timeouts.keepalive)
        source = self._events(writer)
        stages = StreamStages(chain)
        try:
            events = await stages.connect(self._exchange, source)
            if added := self._exchange.response_headers:
                response.headers.update(headers.sendable(headers.for_client(added)))
            await response.prepare(request)
            writer.open(response)
            try:
                pumping: Awaitable[None] = writer.writing_at_each_pause(self._pump(events, writer))
                if stages.may_hang:
                    pumping = stages.in_time(pumping, lambda: self._plugins_wait(writer, source))
                await pumping
            except BaseException as error:
                pass_on_cancellation(error)
                if self._client_gone:
                    raise ConnectionResetError from error
                if error is not self.error:
                    self.error = stages.blame(error)
            if self._read_was_cancelled and self.error is None:
                # A timeout around anext() ends the source, which then looks complete.
                message = f"Plugin {chain.suspects('on_stream')} cancelled a read of the stream."
                self.error = Failure(message, 500, code="plugin_error")
            # Before the last write, which a slow client may hold up: generation stops now.
            self._source[0].close()
            if self.error is not None:
                writer.put(self._exchange._target.api.error_event(self.error, writer.last_events))
            self.ended = True
            writer.close()
            await response.write_eof(writer.take() + (b"" if self.error else self._terminator))
        finally:
            writer.close()
            self._source[0].close()
            await stages.close()
            if not getattr(source, "ag_running", False):
                await source.aclose()

    def _plugins_wait(self, writer: StreamWriter, source: AsyncGenerator[Event, None]) -> object:
        """What the stream is waiting for, unless that is the backend or the client."""
        return None if getattr(source, "ag_running", 0) or writer.is_held_up else writer.awaited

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

    async def _events(self, writer: StreamWriter) -> AsyncGenerator[Event, None]:
        meter, terminator = self._meter, self._terminator
        while True:
            answer, extra_usage = self._source
            framer, is_opening = sse.Framer(self._config.max_body), True
            try:
                while True:
                    data = await answer.read()
                    now = time.monotonic()
                    if extra_usage is not None and extra_usage.must_look_ahead(data):
                        data = await extra_usage.look_ahead(data, answer)
                    events = framer.feed(data) if data else framer.finish()
                    if not events and framer.held > UNCOUNTED:
                        await self._hold_event(framer.held)
                    for event in events:
                        if not meter.see_token(event, now):
                            if sse.is_keepalive(event):
                                writer.put(event)
                                continue
                            if sse.is_done(event):
                                meter.see_done()
                                self._terminator = event._encode()
                                answer.expect_end()
                                return
                            if is_opening and (is_opening := self._is_unseen(writer)):
                                self._leave_if_failing(event)
                            meter.see_event(event, now)
                            if self._watcher is not None:
                                await self._watcher(event)
                        if extra_usage is None or extra_usage.hide(event):
                            yield event
                    if not data:
                        break
                    if not answer.at_end and writer.note_read(now):
                        await self._flush(writer)
                self._terminator = b""
                if meter.is_complete(answer.end_is_marked):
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
                if not await self._resume(cut, self._is_unseen(writer)):
                    if isinstance(cut, ServerError):
                        meter.see_event(cut.event, time.monotonic())
                        yield cut.event
                        return
                    # Kept here, so that the client hears of it even if a plugin catches it.
                    self.error = cut
                    raise
                self._terminator = terminator

    async def _hold_event(self, size: int) -> None:
        try:
            await self._make_room(size, self._config.max_body)
        except Reject as refusal:
            raise StreamCut(refusal.message, 503) from None

    def _is_unseen(self, writer: StreamWriter) -> bool:
        return self._meter.has_said_nothing and not writer.last_events

    def _leave_if_failing(self, event: Event) -> None:
        if event.is_error and is_servers_fault(event) and self._resumption.can_move_on():
            raise ServerError(event)

    async def _resume(self, cut: StreamCut, is_unseen: bool) -> bool:
        try:
            source = await self._resumption.resume(cut, is_unseen)
        except asyncio.CancelledError:
            self._read_was_cancelled = True
            raise
        self._source = source or self._source
        return source is not None
