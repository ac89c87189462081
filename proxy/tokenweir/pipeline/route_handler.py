"""A request to a plugin's own path. It meets the keys and the chain as any other does."""

from tokenweir.pipeline import origins
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.plugin_answers import Answer, as_if_sent
from tokenweir.pipeline.quota import Account
from tokenweir.pipeline.request_body import RequestBody, read_content
from tokenweir.plugin_host.routes import Answerer


class RouteHandler(RequestHandler):
    answerer: Answerer

    async def _read(self) -> RequestBody:
        config, request, exchange = self._config, self._request, self._exchange
        exchange.response_headers.update(origins.admit(config, request) or {})
        if config.keys:
            self._account = Account(config, exchange)
            await self._account.open(self._services.hub, self._target, is_free=True)
        self._body = body = await read_content(request, exchange, config, self._new_hold())
        if self._observer:
            self._observer.read(body)
        return body

    async def _route(self, body: RequestBody) -> None:
        """It has no backend, and its chain is the config's own."""

    async def _answer_ourselves(self) -> Answer:
        reply = await self.answerer(self._exchange)
        self._is_answered_early = True
        return await as_if_sent(self._exchange, reply, self._config, None)
