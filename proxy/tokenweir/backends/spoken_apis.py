"""Find out whether a server speaks Responses or Messages, without making it generate."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable

from tokenweir.core.reply import Reply
from tokenweir.net.headers import Headers
from tokenweir.util.errors import Failure

log = logging.getLogger("tokenweir")
# A server can be swapped between two requests with no outage that we notice.
_TRUST_ANSWER = 60.0
# Not a list of paths that has /v1/models in it.
_ABOUT_A_MODEL = re.compile(rb"(?<!/)model", re.IGNORECASE)


class SpokenApis:
    def __init__(self, name: str, post: Callable[[str, Headers], Awaitable[Reply]]) -> None:
        """`post` sends an empty JSON object to a path."""
        self._name = name
        self._post = post
        #: By endpoint, where the config or the host's name settles it.
        self.declared: dict[str, bool] = {}
        self._found: dict[str, bool] = {}
        self._asked_at: dict[str, float] = {}
        #: Where the last probe's key was refused.
        self._refused: set[str] = set()
        self._asking = asyncio.Lock()

    async def has(self, endpoint: str, path: str, client: Headers) -> bool | None:
        """None while the server does not say."""
        if endpoint in self.declared:
            return self.declared[endpoint]
        now, known = time.monotonic(), self._found.get(endpoint)
        if known is not None and (
            now < self._asked_at[endpoint] + _TRUST_ANSWER or self._asking.locked()
        ):
            return known
        async with self._asking:
            # Those who waited for a probe share its result.
            if self._asked_at.get(endpoint, 0) >= now:
                return self._found.get(endpoint)
            if endpoint not in self._refused:
                await self._ask(endpoint, path, client)
                return self._found.get(endpoint)
        # A refused key's result is not shared, so taking turns would only make a queue.
        await self._ask(endpoint, path, client)
        return self._found.get(endpoint)

    def known(self, endpoint: str) -> bool | None:
        """What the server last said, however long ago."""
        return self.declared.get(endpoint, self._found.get(endpoint))

    def forget(self) -> None:
        """The server has been away, and may have come back as another."""
        self._asked_at = dict.fromkeys(self._asked_at, -_TRUST_ANSWER)

    async def _ask(self, endpoint: str, path: str, client: Headers) -> None:
        try:
            reply = await self._post(path, client)
        except Failure:
            reply = None
        # The next client's key may be better, so that one does not share this result.
        if reply is None or reply.status not in (401, 403) or endpoint in self._found:
            self._asked_at[endpoint] = time.monotonic()
            self._refused.discard(endpoint)
        else:
            self._refused.add(endpoint)
        if reply is None or (is_spoken := shows_a_route(reply)) is None:
            return
        if is_spoken and endpoint in self._found and not reply._peek():
            return  # A gateway's page, about this client's headers perhaps, proves no change.
        if not is_spoken and self._found.get(endpoint) is not False:
            log.info("%s has no %s, so those requests are translated to chat", self._name, path)
        self._found[endpoint] = is_spoken


def shows_a_route(reply: Reply) -> bool | None:
    """A server that has the path finds fault with the empty request."""
    status = reply.status
    if status in (401, 403, 407, 408, 429, 431) or 300 <= status < 400 or status > 501:
        return None
    if status == 404:
        # Gateways look for the request's model before anything else.
        return bool(reply._peek()) and bool(_ABOUT_A_MODEL.search(reply._bytes or b""))
    if status < 400:
        # Some answer every path: with a web page, or as LM Studio does, with an error and a 200.
        return bool(reply._peek()) and not reply.is_error
    return status not in (405, 501)
