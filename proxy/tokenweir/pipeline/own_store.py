"""One request's use of the responses that the proxy made by translating."""

import dataclasses

from tokenweir.apis.translate.responses import ResponsesTranslator
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.hub.hub import Hub
from tokenweir.pipeline import own_responses
from tokenweir.pipeline.own_responses import Note
from tokenweir.pipeline.request_body import RequestBody


class OwnStore:
    def __init__(self, hub: Hub, redis: str | None, exchange: Exchange, model: str | None) -> None:
        """To be made before any plugin has run."""
        self._key = exchange.key_name or ""
        self._place = hub, redis, self._key
        self._exchange = exchange
        self._model = model
        self._named: list[tuple[str, str | None]] = []

    @property
    def _owner(self) -> str:
        return self._key or str(self._exchange.key_name or "")

    async def expand(self, body: RequestBody) -> None:
        """Put in the items that the request names."""
        exchange = self._exchange
        expanded = await own_responses.expand(
            *self._place, exchange.body, lambda more: body.note_grown(body.size + more)
        )
        if expanded is not exchange.body:
            self._named = own_responses.named_in(exchange.body)
            exchange.body = expanded

    async def look_up(self, id: str) -> Note | None:
        """For a request whose path names a response."""
        exchange, self._named = self._exchange, [(id, None)]
        (note,) = await own_responses.notes_of(*self._place, [id])
        if note and note.is_rewritten and exchange.path.endswith(id):
            exchange._target = dataclasses.replace(exchange._target, is_rewritten=True)
        return note

    async def check(self) -> None:
        """After `on_request`. Without `keys`, only then has a plugin said who the client is."""
        if self._key or not self._named:
            return
        notes = await own_responses.notes_of(*self._place, [id for id, _ in self._named])
        for (id, param), note in zip(self._named, notes, strict=True):
            if note is None or note.owner != self._owner:
                raise own_responses.not_found(id, param)

    async def keep(self, translator: ResponsesTranslator) -> None:
        is_rewritten = self._exchange._client_target is not None
        await own_responses.keep(
            *self._place, translator, Note(self._owner, self._model, is_rewritten)
        )

    async def answer(self, query: own_responses.Query) -> Reply:
        exchange = self._exchange
        status, json = await own_responses.answer(
            *self._place, exchange.method, exchange.path, query
        )
        return Reply(json, status)
