"""One server behind a backend: its key, its load, and what it is known to be."""

import asyncio
import logging
import time

from yarl import URL

from tokenweir import headers
from tokenweir.backends.address import Address
from tokenweir.backends.answer import Answer
from tokenweir.backends.connection import Connection
from tokenweir.backends.dialects import recognise
from tokenweir.backends.standing import Standing
from tokenweir.endpoints import Target
from tokenweir.errors import Failure, Unreachable
from tokenweir.headers import Headers
from tokenweir.reply import Reply
from tokenweir.upload import Upload

log = logging.getLogger("tokenweir")
_PROBE_TIMEOUT = 3.0
# A server can be swapped between two requests with no outage that we notice.
_TRUST_DIALECT = 60.0
_RETRY_UNKNOWN_DIALECT = 10.0


class Replica:
    def __init__(
        self,
        backend_name: str,
        address: Address,
        connection: Connection,
        api_key: str | None = None,
        dialect: str = "auto",
        pinned: str = "",
    ) -> None:
        self.backend_name = backend_name
        self.address = address
        #: The one address of the host name's that this stands for, if any.
        self.pinned = pinned
        self.url: str | None = str(URL(address.url).with_host(pinned)) if pinned else address.url
        self.standing = Standing(f"Backend {backend_name} at {self.url}")
        self.health_path = "/v1/models"
        self.holds_key = bool(api_key or address.basic_auth or address.query)
        #: Requests on their way here that have no answer yet.
        self.in_flight = 0
        self._connection = connection
        self._api_key = api_key
        self._dialect_is_set = dialect != "auto"
        self._dialect = dialect if self._dialect_is_set else None
        self._identify_after = 0.0
        self._identifying = asyncio.Lock()
        self._probed_at = 0.0
        self._probe_failure: Unreachable | None = None
        self._key_was_refused = False

    @property
    def load(self) -> int:
        """The requests that it has, or is about to."""
        return self.in_flight + self._connection.open_answers

    async def send(
        self, method: str, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Answer:
        if self._api_key and ("anthropic-version" in sent or target.endpoint == "messages"):
            sent.setdefault("x-api-key", self._api_key)
        return await self._request(method, target.wire_path, query, sent, body)

    async def get(self, path: str, client: Headers) -> Reply:
        """Ask the server about itself, with the headers that a gateway before it may want."""
        sent = headers.for_probe(client, with_credentials=not self.holds_key)
        answer = await self._request("GET", path, "", sent, b"", _PROBE_TIMEOUT)
        try:
            return Reply._from_wire(await answer.read_all(), answer.status, answer.headers)
        finally:
            answer.close()

    async def is_ready(self) -> bool:
        return await self.check()

    async def check(self) -> bool:
        """Any answer short of a 5xx passes, since the server may want a key that we lack."""
        passed = was_slow = False
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                passed = (await self.get(self.health_path, Headers())).status < 500
        except (Failure, TimeoutError) as error:
            was_slow = not isinstance(error, Failure) or error.status == 504
        self.standing.note_check(passed, was_slow)
        return passed

    async def identify(self, client: Headers, insist: bool = True) -> str | None:
        """The server's dialect. Unless told to `insist`, a recent failure to learn it stands."""
        now = time.monotonic()
        if self._dialect_is_set or (self._dialect and self._identifying.locked()):
            return self._dialect
        if now < self._identify_after and (self._dialect or not insist):
            return self._dialect
        async with self._identifying:
            # Those who waited for a probe share its result, unless only its key was at fault.
            if self._probed_at < now or (self._key_was_refused and insist):
                await self._probe(client)
            elif self._probe_failure is not None:
                raise self._probe_failure.with_traceback(None)
        # A client with a wrong key should hear that from the server.
        return self._dialect or ("generic" if self._key_was_refused else None)

    async def _probe(self, client: Headers) -> None:
        found, self._key_was_refused, self._probe_failure = None, False, None
        try:
            listing = await self.get("/v1/models", client)
            self._key_was_refused = listing.status == 401
            found = await recognise(self.address.url, listing, lambda path: self.get(path, client))
        except Unreachable as failure:
            self._probed_at, self._probe_failure = time.monotonic(), failure
            raise
        except Failure:
            pass
        if found and found != self._dialect:
            log.info("Backend %s at %s has the dialect %s", self.backend_name, self.url, found)
        self._dialect = found or self._dialect
        self._probed_at = time.monotonic()
        self._identify_after = self._probed_at + (
            _TRUST_DIALECT if self._dialect else _RETRY_UNKNOWN_DIALECT
        )

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> Answer:
        if self._api_key:
            sent.setdefault("Authorization", f"Bearer {self._api_key}")
        elif self.address.basic_auth:
            sent.setdefault("Authorization", self.address.basic_auth)
        url = self.address.join(path, query)
        try:
            answer = await self._connection.request(method, url, sent, body, patience)
        except Failure as failure:
            if isinstance(failure, Unreachable):
                self.standing.note_gone(failure.message)
            elif patience is None:
                self.standing.eject(failure.message)
            # A slow server is still the same server.
            if failure.status == 502 and not self._dialect_is_set:
                self._dialect, self._identify_after = None, 0.0
            raise
        if answer.status == 502 and patience is None:
            # A gateway in between is reporting the outage.
            self._identify_after = 0.0
        return answer

    async def close(self) -> None:
        await self._connection.close()
