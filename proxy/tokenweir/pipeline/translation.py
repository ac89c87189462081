"""Carry a Responses or Messages request to a server that speaks only chat, and its answer back.

If that server is the route's first, the handler translates before `on_request` and the responder
translates back, so the chain sees chat. For a fallback, the forwarder does both.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from tokenweir.apis.endpoints import Target, classify, usual_path
from tokenweir.apis.tokenize import COUNT_CHAT
from tokenweir.apis.translate.base import ChatServer, Json, StreamTranslator, Translator
from tokenweir.apis.translate.plain_token import feed_token
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.model import Route
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers, sse
from tokenweir.net.event import Event
from tokenweir.pipeline.translation_edits import TranslationEdits
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject

CHAT = classify("POST", "/v1/chat/completions")
COUNT_IN_CHAT = classify("POST", COUNT_CHAT)
#: Stores a finished response, for later requests to name.
Keep = Callable[[Any], Awaitable[None]]


def in_chat(target: Target) -> Target:
    return CHAT if target.api.generates else COUNT_IN_CHAT


async def speaks(replica: Replica, exchange: Exchange) -> bool | None:
    """Whether the server has the request's API. None while it does not say."""
    endpoint = exchange._prompt_api.endpoint
    return await replica.apis.has(endpoint, usual_path(endpoint), exchange.headers)


async def first_speaker(
    router: Router, route: Route, exchange: Exchange
) -> tuple[Replica, bool | None]:
    """The server that decides what the chain sees, and whether it has the request's API.

    That is one of the route's first backend, unless they are all down and have never said.
    """
    replicas = [router.pools[stop.backend].replicas for stop in route.destinations]
    endpoint = exchange._prompt_api.endpoint
    for group in replicas:
        for replica in sorted(group, key=lambda each: not each.health.is_up):
            if replica.health.is_ejected and (len(replicas) > 1 or len(group) > 1):
                is_spoken = replica.apis.known(endpoint)  # Asking would only hold things up.
            else:
                is_spoken = await speaks(replica, exchange)
            if is_spoken is not None or replica.health.is_up:
                return replica, is_spoken
    return replicas[0][0], None


async def describe_server(replica: Replica, client: headers.Headers) -> ChatServer:
    try:
        dialect = await replica.identify(client, insist=False)
    except Failure:
        dialect = None  # The attempt will say what is wrong, and may move on.
    return ChatServer(dialect)


class Translation:
    """The way back: from chat's replies, errors and chunks to those of the client's API."""

    def __init__(
        self, translator: Translator, keep: Keep | None, edits: TranslationEdits | None = None
    ) -> None:
        # Only a request that generates gets a stream.
        self.translator = cast(StreamTranslator, translator)
        self._edits = edits or TranslationEdits()
        self._keep = keep
        #: Why the stream ended in an error that the translator found, if it did.
        self.error: Reject | None = None
        self._has_ended = False

    def request(self, server: ChatServer) -> Json:
        self.translator.prompt = chat = self.translator.request(server)
        return chat

    async def reply(self, chat: Reply) -> Reply:
        if chat.is_error:
            error = chat._json_or_text()
            return self.error_reply(chat.status if chat.status >= 400 else 502, error, chat.headers)
        if not isinstance(json := chat._peek(), dict):
            raise Failure("The reply is not a JSON object.", 502, code="backend_error")
        json = self.translator.reply(json)
        await self._store()
        for edit in self._edits.reply:
            json = await edit(json)
        return _reply(chat.status, jsonio.dumps(json), "application/json", chat.headers)

    def error_reply(self, status: int, chat_error: Any, sent: headers.Headers) -> Reply:
        return _reply(*self.translator.error(status, chat_error), sent)

    def frames(self, event: Event) -> bytes:
        if self._has_ended:
            return b""
        if event._bytes is None:  # A comment, such as a plugin's metrics.
            return b"" if sse.is_keepalive(event) else event._encode()
        if event.continues is not None:
            return self.token_frames(event._bytes)
        if event.is_error:
            self._has_ended = True
            return self.translator.fail(502, event._peek() or event.data)
        return self._edited(self.translator.feed(event._peek()))

    def keepalive(self) -> bytes:
        return b"" if self._has_ended else self._edited(self.translator.keepalive())

    def _edited(self, frames: bytes) -> bytes:
        if not self._edits.event:
            return frames
        events = sse.Framer(len(frames)).feed(frames)
        for event in events:
            for edit in self._edits.event:
                event.json = edit(event.json)
        return b"".join(event._encode() for event in events)

    def token_frames(self, chunk: bytes) -> bytes:
        """As `frames`, and quicker for a chunk that is likely to be a plain token."""
        is_plain = not (self._has_ended or self._edits.event)
        frames = feed_token(self.translator, chunk) if is_plain else None
        return self.frames(Event._from_line(chunk)) if frames is None else frames

    async def last_frames(self, error: Reject | None) -> bytes:
        if self._has_ended:
            return b""
        self._has_ended = True
        try:
            if error is None:
                frames = self.translator.end()
                await self._store()
                return self._edited(frames)
        except Reject as failure:
            self.error = error = failure
        return self.translator.fail(error.status, error.json)

    async def _store(self) -> None:
        if self._keep and self.translator.is_stored:
            await self._keep(self.translator)


def check_is_chat(reply: Reply) -> None:
    """Before any plugin has cut it down, a reply without choices is not a chat reply."""
    if not reply.is_error and not (isinstance(json := reply._peek(), dict) and json.get("choices")):
        raise Failure("The backend's reply is not a chat completion.", 502, code="backend_error")


def _reply(status: int, body: bytes, content_type: str, chat: headers.Headers) -> Reply:
    headers.forget_digests(sent := chat.copy())
    sent["Content-Type"] = content_type
    return Reply._from_wire(body, status, sent)


class TranslatingFramer(sse.Framer):
    """It cuts a fallback's chat stream into the events of the API that the chain sees."""

    _failure: Reject | None = None

    def __init__(self, translation: Translation, max_event: int) -> None:
        super().__init__(max_event)
        self._translation = translation
        self._translated = sse.Framer(max_event)

    def split(self, data: bytes) -> list[Event | bytes]:
        return self._translate(super().split(data))

    def _translate(self, chat: Sequence[Event | bytes]) -> list[Event | bytes]:
        translation, frames = self._translation, []
        try:
            for frame in chat:
                if sse.is_done(Event._from_line(frame) if isinstance(frame, bytes) else frame):
                    self.has_ended = True
                    break
                if isinstance(frame, bytes):
                    frames.append(translation.token_frames(frame))
                else:
                    frames.append(translation.frames(frame))
        except Reject as failure:
            self.has_ended, self._failure = True, failure
        return [*self._translated.split(b"".join(frames))]

    async def last_events(self) -> list[Event | bytes]:
        """None of them ends a stream that was cut, and so the meter finds it incomplete."""
        events = [] if self.has_ended else self._translate(self.finish())
        if self.has_ended or self._translation.translator.has_finish_reason:
            events += self._translated.split(await self._translation.last_frames(self._failure))
        return events
