"""One server behind a backend: its key, its load, and what it is known to be."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Container
from urllib.parse import quote

from yarl import URL

from tokenweir.apis.endpoints import APIS, Target, classify
from tokenweir.backends import dialects
from tokenweir.backends.client import common
from tokenweir.backends.client.common import Exhausted
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.health import Health
from tokenweir.backends.spoken_apis import SpokenApis
from tokenweir.core.reply import Reply
from tokenweir.net import headers, hosts
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.net.url import Address
from tokenweir.util.errors import Failure, Unreachable

log = logging.getLogger("tokenweir")
_PROBE_TIMEOUT = 3.0
_LARGEST_PROBE_REPLY = 16 * 2**20
_MOST_PAGES = 50
# A draining SGLang says so at once. A healthy one generates a token first, which takes a second
# or, behind a long prompt, much more.
_WAIT_FOR_DRAINING = 0.5
_MODELS = "/v1/models"
_ANTHROPIC_VERSION = "2023-06-01"
# A server can be swapped between two requests with no outage that we notice.
_TRUST_DIALECT = 60.0
_RETRY_UNKNOWN_DIALECT = 10.0


class Replica:
    def __init__(
        self,
        backend_name: str,
        address: Address,
        connection: HttpClient,
        api_key: str | None = None,
        dialect: str = "auto",
        pinned: str = "",
    ) -> None:
        self.backend_name = backend_name
        self.address = address
        #: The one address of the host name's that this stands for, if any.
        self.pinned = pinned
        self.url: str | None = str(URL(address.url).with_host(pinned)) if pinned else address.url
        self.health = Health(f"Backend {backend_name} at {self.url}")
        self.health_path = _MODELS
        #: The config's, which replace a request's own.
        self.headers: dict[str, str] = {}
        self.holds_key = bool(api_key or address.basic_auth or address.query)
        #: Requests on their way here that have no answer yet.
        self.in_flight = 0
        self._connection = connection
        self._api_key = api_key
        self._is_like_azure = address.is_like_azure
        self._is_like_anthropic = hosts.is_anthropic(address.url)
        if dialect == "auto":
            dialect = dialects.by_address(address) or dialect
        self._dialect_is_set = dialect != "auto"
        self._dialect = dialect if self._dialect_is_set else None
        self._identify_after = 0.0
        self._identifying = asyncio.Lock()
        self._probed_at = 0.0
        self._probe_failure: Unreachable | None = None
        self._key_was_refused = False
        #: `HttpClient.breaks` when the server last said what it is; None if it then failed to.
        self._known_at_break: int | None = None
        self._checking: asyncio.Task[bool] | None = None
        self._is_draining = False
        self.apis = SpokenApis(f"Backend {backend_name}", self._post_nothing)
        if self._is_like_anthropic or dialects.by_address(address) == "openai":
            self.declare_apis(["messages"] if self._is_like_anthropic else ["responses"])

    def declare_apis(self, endpoints: Container[str]) -> None:
        self.apis.declared = {name: name in endpoints for name in APIS}

    async def _post_nothing(self, path: str, client: Headers) -> Reply:
        sent = headers.for_probe(client, with_credentials=not self.holds_key)
        sent["Content-Type"] = "application/json"
        headers.offer_key_as_bearer(sent)
        if self._api_key and (name := classify("POST", path).api.key_header):
            sent.setdefault(name, self._api_key)
        return await self._probe_with(self._request("POST", path, "", sent, b"{}", _PROBE_TIMEOUT))

    @property
    def load(self) -> int:
        """The requests that it has, or is about to."""
        return self.in_flight + self._connection.open_answers

    def send(
        self, method: str, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Awaitable[UpstreamResponse]:
        if target.api.lists_models:
            return self._ask_for_models(method, target.wire_path, query, sent, body)
        if self._api_key and target.api.key_header:
            sent.setdefault(target.api.key_header, self._api_key)
        return self._request(method, target.wire_path, query, sent, body)

    def add_own_headers(self, sent: Headers) -> None:
        """The config's headers, and its key wherever this kind of server looks for one."""
        if self.headers:
            sent.update(self.headers)
        if self._is_like_anthropic:
            sent.setdefault("anthropic-version", _ANTHROPIC_VERSION)
        if key := self._api_key:
            sent.setdefault("Authorization", f"Bearer {key}")
            if "anthropic-version" in sent:
                sent.setdefault("x-api-key", key)
            # A token from Entra ID is a JWT, which Azure takes only as a Bearer token.
            if self._is_like_azure and not key.startswith("eyJ"):
                sent.setdefault("api-key", key)
        elif self.address.basic_auth:
            sent.setdefault("Authorization", self.address.basic_auth)

    async def _ask_for_models(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        """In the other API's way only after a refusal, since gateways may list other things."""
        again = sent.copy()
        answer = await self._request(method, path, query, sent, body, patience)
        if answer.status not in (400, 401, 403) or not isinstance(body, bytes):
            return answer
        is_anthropics_key = "x-api-key" in sent and "Authorization" not in sent
        if is_anthropics_key and not (self.holds_key or self._is_like_anthropic):
            answer.close()
            headers.offer_key_as_bearer(again)
            return await self._request(method, path, query, again, body, patience)
        if not self.holds_key or "anthropic-version" in sent:
            return answer
        answer.close()
        again["anthropic-version"] = _ANTHROPIC_VERSION
        answer = await self._request(method, path, query, again, body, patience)
        self._is_like_anthropic |= answer.status == 200
        return answer

    async def get(self, path: str, client: Headers, query: str = "") -> Reply:
        """Ask the server about itself, with the headers that a gateway before it may want."""
        sent = headers.for_probe(client, with_credentials=not self.holds_key)
        ask = self._ask_for_models if path == _MODELS else self._request
        return await self._probe_with(ask("GET", path, query, sent, b"", _PROBE_TIMEOUT))

    async def _probe_with(self, asking: Awaitable[UpstreamResponse]) -> Reply:
        name = f"Backend {self.backend_name}"
        try:
            async with asyncio.timeout(self._connection.connect_timeout + _PROBE_TIMEOUT):
                answer = await asking
            try:
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    body = await answer.read_all(_LARGEST_PROBE_REPLY)
            finally:
                answer.close()
        except TimeoutError:
            raise common.slow_probe(name) from None
        if len(body) > _LARGEST_PROBE_REPLY:
            raise Failure(f"{name} said too much about itself.", 502, code="backend_error")
        return Reply._from_wire(body, answer.status, answer.headers)

    async def listing(self, client: Headers) -> Reply:
        """Its /v1/models, with all the pages that Anthropic's API cuts it into."""
        page = await self.get(_MODELS, client)
        if not (after := _next_page(page)):
            return page
        models, size = dialects.models_in(page), 0
        deadline = time.monotonic() + _PROBE_TIMEOUT
        for _ in range(_MOST_PAGES):
            page = await self.get(_MODELS, client, f"limit=1000&after_id={quote(after, safe='')}")
            if page.status != 200:
                return page
            models += dialects.models_in(page)
            size += len(page._bytes or b"")
            last, after = after, _next_page(page)
            if not after or after == last:
                return Reply({"data": models})
            if size > _LARGEST_PROBE_REPLY or time.monotonic() > deadline:
                break
        message = f"Backend {self.backend_name} did not come to the end of its models."
        raise Failure(message, 502, code="backend_error")

    async def is_ready(self) -> bool:
        """Those who ask at the same time share one check."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self.check())
        check = self._checking
        await asyncio.wait([check])  # Which leaves it running if this caller is cancelled.
        return not check.cancelled() and check.result()

    async def check(self) -> bool:
        """Any answer short of a 5xx passes, since the server may want a key that we lack."""
        passed = was_slow = False
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                reply = await self.get(self.health_path, Headers())
            passed = reply.status < 500 and not await self._is_draining_sglang(reply)
        except Exhausted:
            return self.health.is_up
        except (Failure, TimeoutError) as error:
            was_slow = not isinstance(error, Failure) or error.status == 504
        self.health.note_check(passed, was_slow)
        return passed

    async def _is_draining_sglang(self, listing: Reply) -> bool:
        """It goes on listing its models while it starts or drains."""
        if self.health_path != _MODELS or not (
            self._dialect == "sglang" or dialects.owners_in(listing) == {"sglang"}
        ):
            return False
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT if self._is_draining else _WAIT_FOR_DRAINING):
                self._is_draining = (await self.get("/health", Headers())).status >= 500
        except (Failure, TimeoutError) as error:
            if isinstance(error, Failure) and error.status != 504:
                raise
            self._is_draining = False
        return self._is_draining

    async def identify(self, client: Headers, insist: bool = True) -> str | None:
        """The server's dialect. Unless told to `insist`, a recent failure to learn it stands."""
        if self._dialect_is_set:
            return self._dialect
        now = time.monotonic()
        may_be_another = insist and self._known_at_break not in (None, self._connection.breaks)
        if self._dialect and self._identifying.locked() and not may_be_another:
            return self._dialect
        if now < self._identify_after and (self._dialect or not insist) and not may_be_another:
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
        breaks, is_silent = self._connection.breaks, False
        try:
            listing = await self.get(_MODELS, client)
            self._key_was_refused = listing.status == 401
            found = await dialects.recognise(listing, lambda path: self.get(path, client))
        except Unreachable as failure:
            self._probed_at, self._probe_failure = time.monotonic(), failure
            raise
        except Failure:
            is_silent = True
        if found == dialects.MIXED:
            found = self._dialect = None
        if found and found != self._dialect:
            log.info("Backend %s at %s has the dialect %s", self.backend_name, self.url, found)
        self._dialect = found or self._dialect
        if found or is_silent:
            # A server that is too busy to answer is not made to, request after request.
            self._known_at_break = breaks if found else None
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
    ) -> UpstreamResponse:
        url = self._address_request(path, query, sent)
        try:
            answer = await self._connection.request(method, url, sent, body, patience)
        except Exhausted:
            raise
        except Failure as failure:
            if isinstance(failure, Unreachable):
                self.health.note_gone(failure.message)
                self.apis.forget()
            elif patience is None:
                self.health.eject(failure.message)
            # A slow server is still the same server.
            if failure.status == 502 and not self._dialect_is_set:
                self._dialect, self._identify_after = None, 0.0
            raise
        if answer.status == 502 and patience is None:
            # A gateway in between is reporting the outage.
            self._identify_after = 0.0
        return answer

    def _address_request(self, path: str, query: str, sent: Headers) -> URL:
        """The URL to ask. This server's own headers are added to `sent`."""
        self.add_own_headers(sent)
        return self.address.join(path, query, self._dialect in (None, "llamacpp"))

    async def close(self) -> None:
        if self._checking is not None:
            self._checking.cancel()
        await self._connection.close()


def _next_page(listing: Reply) -> str | None:
    json = listing._peek()
    has_more = listing.status == 200 and isinstance(json, dict) and json.get("has_more") is True
    return json["last_id"] if has_more and isinstance(json.get("last_id"), str) else None
