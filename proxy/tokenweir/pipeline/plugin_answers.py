"""A plugin's `Reply`, whole or live, as the answer of a backend that speaks the request's API.

`ask` gives chat unless it is told otherwise, so an answer in chat's shape suits any API.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import hdrs

from tokenweir.apis.base import Api, Json
from tokenweir.apis.content import choices_of
from tokenweir.apis.shapes import Assembler, carries_output
from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.usage import as_object, read_counts
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.core import caller
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import LiveReply, Reply
from tokenweir.net import headers, sse
from tokenweir.net.event import Event
from tokenweir.pipeline.pipe import Pipe
from tokenweir.pipeline.translation import CHAT, Keep, Translation
from tokenweir.plugin_host.chain import blame, pass_on_cancellation, timed_out
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, error_in

#: A reply that has been read whole, or one to relay as it comes.
Answer = Reply | UpstreamResponse
EVENT_STREAM = "text/event-stream"
_HOOK = "Reply.stream"
_BLANK = "\0"


def wants_stream(exchange: Exchange) -> bool:
    return exchange.body.get("stream") is True and exchange._target.api.generates


async def as_if_sent(exchange: Exchange, reply: Reply, config: Config, keep: Keep | None) -> Answer:
    """It leaves the plugin's own reply as it is."""
    sent = headers.for_client(reply.headers)
    if isinstance(reply, LiveReply):
        return await _LiveAnswer(exchange, reply, sent, config, keep).begin()
    whole = Reply._from_wire(reply._current_bytes() or b"", reply.status, sent)
    if exchange.endpoint != "chat":
        whole = await in_own_api(exchange, whole, keep)
    if not wants_stream(exchange) or whole.is_error:
        return whole
    whole.headers[hdrs.CONTENT_TYPE] = EVENT_STREAM
    events = exchange._target.api.as_stream(exchange.body, whole.json)
    stream = BufferedResponse(whole.status, whole.headers, events)
    stream.is_event_stream = True
    return stream


async def in_own_api(exchange: Exchange, reply: Reply, keep: Keep | None) -> Reply:
    """`reply` itself, unless it is in chat's shape and the request is not."""
    api = exchange._target.api
    if not api.generates or api.endpoint == "chat" or not isinstance(json := reply._peek(), dict):
        return reply
    choices = choices_of(json)
    is_chats_error = json.keys() == {"error"} and reply.status >= 400
    if api.translator and (is_chats_error or (choices and "message" in choices[0])):
        return await _translation(exchange, keep).reply(reply)
    if not (choices and "message" in choices[0]):
        return reply
    is_cut_off, counts = choices[0].get("finish_reason") == "length", read_counts(json)
    whole = api.text_reply(exchange.id, json.get("model") or "", reply.output_text, is_cut_off)
    whole |= api.usage(counts.input or 0, counts.output or 0)
    return Reply._from_wire(jsonio.dumps(whole), reply.status, reply.headers)


def _translation(exchange: Exchange, keep: Keep | None) -> Translation:
    make = exchange._target.api.translator
    assert make is not None
    translator = make(exchange.body, exchange.id)
    translator.request(ChatServer(), is_lenient=True)  # It learns the request's tools from this.
    return Translation(translator, keep)


async def assemble(stream: UpstreamResponse, config: Config) -> Reply:
    """The whole reply that a stream amounts to. Raises what the stream does."""
    assembler, framer, size = Assembler(), sse.Framer(config.max_body), 0
    while data := await stream.read():
        check_size(size := size + len(data), config)
        for event in framer.feed(data):
            if event.is_error:
                raise error_in(event._peek(), 502)
            assembler.add(event)
    sent = stream.headers.copy()
    sent[hdrs.CONTENT_TYPE] = "application/json"
    return Reply._from_wire(jsonio.dumps(assembler.json), stream.status, sent)


def check_size(size: int, config: Config) -> None:
    if size > config.max_reply:
        message = f"The reply is over {config.max_reply / 2**20:g} MiB (max_reply_mib)."
        raise Failure(message, 502, code="backend_reply_too_large")


class _LiveAnswer(Pipe):
    """A task of its own reads the plugin's events, so that they may wait for whatever they like."""

    #: The API of the plugin's events, once the first has shown it.
    _api: Api | None = None
    _translation: Translation | None = None
    #: What goes before and after a piece of text, in an event of `_api`.
    _around_text: tuple[bytes, bytes] | None = None
    _has_finished = _has_usage = _is_cut_off = False

    def __init__(
        self,
        exchange: Exchange,
        reply: LiveReply,
        sent: headers.Headers,
        config: Config,
        keep: Keep | None,
    ) -> None:
        super().__init__(reply.status, sent)
        sent[hdrs.CONTENT_TYPE] = EVENT_STREAM
        self.is_event_stream = True
        self._exchange, self._config, self._keep = exchange, config, keep
        self._plugin = reply._caller.name if reply._caller else "(unknown)"
        self._envelope: Json = {}
        #: The indexes of the choices that have been given a role.
        self._begun: set[int] = set()
        self.task = asyncio.create_task(self._write_all(reply))

    async def begin(self) -> Answer:
        """An error before the first event still gets a status of its own."""
        try:
            self.unread(await self.read())
            if wants_stream(self._exchange) or not self._exchange.generates:
                return self
            return await assemble(self, self._config)
        except BaseException:
            self.close()
            raise

    async def _wait_for_more(self) -> None:
        timer = asyncio.get_running_loop().call_later(self._config.timeouts.hook, self._give_up)
        try:
            await super()._wait_for_more()
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        self.end(timed_out(self._plugin, _HOOK, self._config.timeouts.hook))

    async def _write_all(self, reply: LiveReply) -> None:
        caller.current.set(reply._caller)
        try:
            events = reply._take_events()
            try:
                async for item in events:
                    self._add(item)
                    if self.writing_paused:
                        await self.drain()
            finally:
                if isinstance(events, AsyncGenerator):
                    await events.aclose()
            await self._finish()
            self.end()
        except BaseException as error:
            pass_on_cancellation(error)
            self.end(blame(self._plugin, _HOOK, error))

    def _add(self, item: object) -> None:
        if not isinstance(item, str | dict | Event):
            raise TypeError(f"a stream is of Events, dicts and text, not of {type(item).__name__}")
        if isinstance(item, dict):
            item = Event(json=item, event=item.get("type"))
        if not self._exchange.generates:
            self.write((Event(item) if isinstance(item, str) else item)._encode())
        elif isinstance(item, str):
            self._add_text(item)
        elif item.is_error:
            raise error_in(item._peek(), 502)
        elif not (json := item._peek()):
            self.write(b"" if sse.is_done(item) else item._encode())
        else:
            self._add_event(item, json)

    def _add_event(self, event: Event, json: Json) -> None:
        own, choices = self._exchange._target.api, choices_of(json)
        is_chat = any("delta" in choice for choice in choices) or json.get("choices") == []
        if self._api is None:
            self._choose_api(is_chat)
        if is_chat and self._api is not CHAT.api and own.endpoint != "chat":
            # Completions have only text, and that of one choice is all that is kept.
            for choice in (each for each in choices if not each.get("index")):
                self._add_text(as_object(choice.get("delta")).get("content") or "")
                self._is_cut_off |= choice.get("finish_reason") == "length"
            return
        if is_chat and (joined := self._joined(json)) is not json:
            event, json = Event(json=joined), joined
        if choices:
            self._envelope = json
            if any(choice.get("finish_reason") for choice in choices):
                self._has_finished = True
            elif self._has_finished and carries_output(json):
                self._has_finished = False
        elif "choices" not in json:
            self._has_finished = json.get("stop") is True or bool(own.last_events)
        self._has_usage |= bool(json.get("usage"))
        self._put(event)

    def _joined(self, chunk: Json) -> Json:
        """Chunks from several streams must read as one reply, with one id and one role.

        OpenAI's client, for one, would make "assistantassistant" of a second role.
        """
        if (id := self._envelope.get("id")) and chunk.get("id") != id:
            chunk = chunk | {"id": id}
        for n, choice in enumerate(choices := choices_of(chunk)):
            if (delta := as_object(choice.get("delta"))).get("role"):
                if (index := choice.get("index") or 0) in self._begun:
                    rest = {name: value for name, value in delta.items() if name != "role"}
                    choices = [*choices[:n], choice | {"delta": rest}, *choices[n + 1 :]]
                    chunk = chunk | {"choices": choices}
                self._begun.add(index)
        return chunk

    def _add_text(self, text: str) -> None:
        if self._around_text is None:
            is_first = self._api is None
            if is_first:
                self._choose_api(is_chat=True)
            if self._api and self._api.last_events:
                raise TypeError(f"text cannot be mixed with the events of {self._api.endpoint}")
            opening, token, _ = self._events_around()
            for event in opening if is_first else ():
                self._envelope = self._joined(event._peek())
                self._put(event)
            before, _, after = (token._bytes or b"").partition(jsonio.dumps(_BLANK))
            self._around_text = before, after
        if text:
            self._has_finished = False
            self._put(Event._from_line(jsonio.dumps(text).join(self._around_text)))

    def _choose_api(self, is_chat: bool) -> None:
        self._api = self._exchange._target.api
        if is_chat and self._api.translator:
            self._api, self._translation = CHAT.api, _translation(self._exchange, self._keep)

    def _events_around(self) -> tuple[list[Event], Event, list[Event]]:
        """The events that open a reply, one with a stand-in for text, and those that close it."""
        exchange, api, handler = self._exchange, self._api, self._exchange._handler
        assert api is not None
        model = exchange.body.get("model") or ""
        whole = api.text_reply(exchange.id, model, _BLANK, self._is_cut_off)
        whole |= {name: self._envelope[name] for name in ("id", "model") if name in self._envelope}
        whole |= api.usage(*(handler.further_tokens if handler else (0, 0)))
        request: Any = exchange.body
        if self._translation or exchange._client_target or not wants_stream(exchange):
            request = {"stream_options": {"include_usage": True}}
        events = api.events({} if self._has_usage else request, whole, lambda text: [text])
        at = next(n for n, event in enumerate(events) if carries_output(event._peek()))
        return events[:at], events[at], events[at + 1 :]

    def _put(self, event: Event) -> None:
        self.write(self._translation.frames(event) if self._translation else event._encode())

    async def _finish(self) -> None:
        """Add what the plugin left out of a proper ending."""
        if not self._exchange.generates:
            return None
        if self._api is None:
            self._add_text("")
        assert self._api is not None
        if self._api.last_events:
            return None
        for event in self._events_around()[2]:
            if not self._has_finished or event._peek().get("choices") == []:
                self._put(event)
        if self._translation is None:
            return self.write(self._api.terminator)
        frames = await self._translation.last_frames(None)
        if error := self._translation.error:
            raise error
        return self.write(frames)
