"""A text transform that is written once, for whole replies, streams and requests."""

import abc
import asyncio
import functools
import re
import typing
from collections.abc import AsyncIterator, Callable, Iterable

from tokenweir.apis.texts import INCIDENTAL, Kind, Text, incidental_texts, remove_tokens
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.event import Event
from tokenweir.plugin_host.hookspecs import hookimpl
from tokenweir.text.fields import request_texts
from tokenweir.text.json_scanner import JsonScanner
from tokenweir.text.pacing import Feeder, Pacer
from tokenweir.text.partial_regex import prepared
from tokenweir.text.scanner import Replace, Scanner
from tokenweir.text.stream_rewriter import StreamRewriter
from tokenweir.util import jsonio

Regex = str | re.Pattern[str]
# Bytes of JSON in which finding the texts may take more than some milliseconds.
_LARGE = 2**18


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
        """Rewrite the texts that the model would read. Nothing else runs meanwhile."""
        self._rewrite(request_texts(exchange))

    def reply(self, exchange: Exchange, reply: Reply) -> None:
        """Rewrite the generated text of a whole reply. Nothing else runs meanwhile."""
        self._rewrite(self._open_reply(exchange, reply))

    async def request_async(self, exchange: Exchange) -> None:
        """As `request`, while other requests go on."""
        size = jsonio.rough_size(exchange.body)
        await self._rewrite_paced(size, functools.partial(request_texts, exchange))

    async def reply_async(self, exchange: Exchange, reply: Reply) -> None:
        """As `reply`, while other requests go on."""
        size = len(reply._bytes or b"")
        await self._rewrite_paced(size, functools.partial(self._open_reply, exchange, reply))

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        """Rewrite the generated text of a stream. If it is cut, what was held back is not sent."""
        rewriter = StreamRewriter(self._new_scanner, self._kinds, self._keep_tokens)
        async for event in events:
            if rewriter.push_if_alike(event):
                yield event
                continue
            for each in await rewriter.push(event):
                yield each
        for each in rewriter.finish():
            yield each

    def _open_reply(self, exchange: Exchange, reply: Reply) -> list[Text]:
        """The reply's texts, once its tokens are removed."""
        replies, texts = exchange._target.api.generated_texts(reply.json)
        if not self._keep_tokens:
            remove_tokens(replies)
        if not self._kinds.isdisjoint(INCIDENTAL) and (replies or reply.is_error):
            texts += incidental_texts(reply.json, reply.is_error)
        return texts

    def _rewrite(self, texts: list[Text]) -> None:
        for text in texts:
            if text.kind in self._kinds and self._may_match(value := text.value, text.is_json):
                text.value = self._new_scanner(text.is_json).feed(value, last=True)

    async def _rewrite_paced(self, size: int, find_texts: Callable[[], list[Text]]) -> None:
        # Only the walk is in a thread: a replacement is the plugin's code, and stays on the loop.
        texts = await asyncio.to_thread(find_texts) if size > _LARGE else find_texts()
        pacer = Pacer()
        for text in texts:
            if text.kind in self._kinds and self._may_match(value := text.value, text.is_json):
                text.value = await pacer.feed(self._new_scanner(text.is_json), value, last=True)
            else:
                await pacer.count(0)

    def _may_match(self, text: str, is_json: bool) -> bool:
        """A quick look that rules most text out. An escape could hide part of a match from it."""
        has_escapes = is_json and "\\" in text
        return has_escapes or any(pattern.may_match(text) for pattern in self._patterns)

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
