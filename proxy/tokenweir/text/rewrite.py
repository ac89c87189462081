"""A text transform that is written once, for whole replies, streams and requests."""

import abc
import re
import typing
from collections.abc import AsyncIterator, Iterable

from tokenweir.endpoints import GENERATING
from tokenweir.event import Event
from tokenweir.exchange import Exchange
from tokenweir.hooks import hookimpl
from tokenweir.reply import Reply
from tokenweir.text.json_scanner import JsonScanner
from tokenweir.text.patterns import prepared
from tokenweir.text.places import (
    Kind,
    Text,
    remove_tokens,
    replies_in,
    reply_texts,
    request_texts,
)
from tokenweir.text.scanner import Replace, Scanner
from tokenweir.text.streams import Feeder, StreamRewriter

Regex = str | re.Pattern[str]
_STORED_REPLIES = ("response", "chat.completion")


class Rewrite:
    """`re.sub` for what a model says. A stream is held back only where a match may be under way.

    Of several patterns, each searches the original text, and matches that overlap are replaced
    as one. Logprobs and token ids would give the original away, so they go unless `keep_tokens`.
    """

    def __init__(
        self,
        pattern: Regex | Iterable[Regex],
        replacement: str | Replace,
        *,
        kinds: Kind | Iterable[Kind] = "text",
        keep_tokens: bool = False,
    ) -> None:
        patterns = [pattern] if isinstance(pattern, str | re.Pattern) else pattern
        self._patterns = [prepared(each) for each in patterns]
        if not self._patterns:
            raise ValueError("a Rewrite needs at least one pattern")
        self._replace = replacement if callable(replacement) else _expanding(replacement)
        self._kinds: set[Kind] = {kinds} if isinstance(kinds, str) else set(kinds)
        if unknown := self._kinds - set(known := typing.get_args(Kind)):
            raise ValueError(f"kinds takes {', '.join(known)}; got {unknown.pop()!r}")
        self._keep_tokens = keep_tokens

    def __call__(self, text: str) -> str:
        return self._new_plain_scanner().feed(text, last=True)

    def request(self, exchange: Exchange) -> None:
        """Rewrite the texts that the model would read."""
        self._rewrite(request_texts(exchange))

    def reply(self, exchange: Exchange, reply: Reply) -> None:
        """Rewrite the generated text of a whole reply."""
        if exchange.endpoint not in GENERATING and exchange.endpoint != "other":
            return
        for json in replies_in(reply.json):
            # GET /v1/responses/ID would otherwise be a way round.
            if exchange.endpoint != "other" or json.get("object") in _STORED_REPLIES:
                self._rewrite(reply_texts(json))
                if not self._keep_tokens:
                    remove_tokens(json)

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        """Rewrite the generated text of a stream. If it is cut, what was held back is not sent."""
        rewriter = StreamRewriter(self._new_scanner, self._kinds)
        async for event in events:
            if not self._keep_tokens:
                remove_tokens(event.json)
            for each in rewriter.push(event):
                yield each
        for each in rewriter.finish():
            yield each

    def _rewrite(self, texts: list[Text]) -> None:
        for text in texts:
            if text.kind in self._kinds:
                text.value = self._new_scanner(text.is_json).feed(text.value, last=True)

    def _new_scanner(self, is_json: bool) -> Feeder:
        return JsonScanner(self._new_plain_scanner) if is_json else self._new_plain_scanner()

    def _new_plain_scanner(self) -> Scanner:
        return Scanner(self._patterns, self._replace)


class TextPlugin(abc.ABC):
    """A plugin that rewrites generated text. It has both reply hooks, so neither is forgotten."""

    @abc.abstractmethod
    def rewrite(self, exchange: Exchange) -> Rewrite | None:
        """What to do to this exchange's reply. None leaves it alone."""

    @hookimpl
    def on_response(self, exchange: Exchange, reply: Reply) -> None:
        if rewrite := self.rewrite(exchange):
            rewrite.reply(exchange, reply)

    @hookimpl
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        rewrite = self.rewrite(exchange)
        return rewrite.stream(events) if rewrite else events


def _expanding(template: str) -> Replace:
    return (lambda match: match.expand(template)) if "\\" in template else lambda _: template
