"""One request on a client key's account: let in under its quota, and charged at the end."""

import asyncio
import copy
import functools
from collections.abc import Callable
from typing import Any

from tokenweir.apis.endpoints import Target
from tokenweir.apis.prompts import choices_in
from tokenweir.apis.stored import is_background, is_running, response_in
from tokenweir.apis.usage import Counts
from tokenweir.config.keys import Quota
from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.hub.hub import Hub
from tokenweir.hub.lease import Lease, SharedLease
from tokenweir.pipeline.charge import Charge, most_output, prompt_tokens, seen_so_far
from tokenweir.pipeline.services import Services
from tokenweir.pipeline.unseen_output import Generation, UnseenOutput
from tokenweir.telemetry.metrics import Metrics


class Account:
    #: Whether it was let in without a look at the key's tokens and its requests at once.
    _is_free = False
    #: For its further requests, if so.
    _second_lease: SharedLease | None = None
    _admitting: asyncio.Lock | None = None

    def __init__(self, config: Config, exchange: Exchange) -> None:
        """Raises a 401 unless the request has a valid key."""
        self.name = exchange.key_name = config.keys.authenticate(exchange.headers)
        self.key = config.keys.by_name[self.name]
        self._config = config
        self._exchange = exchange
        self._lease: Lease | SharedLease | None = None
        self.counts_tokens = False
        #: That of a background response which was last seen unfinished.
        self._running_id: str | None = None

    async def open(self, hub: Hub, target: Target, is_free: bool = False) -> None:
        """Before the body is read, so that a request over its key's limits costs nothing."""
        quota = self.key.quota
        if quota is None or target.api.lists_models:
            return
        if is_free or target.stored_id is not None:
            # A key at its limit must still be able to fetch or cancel what it has running,
            # and to read a plugin's page.
            quota, self._is_free = Quota(quota.requests_per_minute, None, None), True
        self._lease = await hub.admit(self.name, quota, self._config.redis)
        self.counts_tokens = bool(quota.tokens_per_minute)

    async def for_further(self, hub: Hub, exchange: Exchange) -> "Account":
        """A further request adds its tokens to the charge of the client's, which was let in."""
        lease, quota = None, self.key.quota
        if quota and (self._is_free or self._lease is None):
            self._admitting = self._admitting or asyncio.Lock()
            async with self._admitting:
                if self._second_lease is None:
                    rest = quota._replace(requests_per_minute=None)
                    admitted = await hub.admit(self.name, rest, self._config.redis)
                    self._second_lease = SharedLease(admitted)
            lease = self._second_lease.share()
        elif self._lease:
            if not isinstance(self._lease, SharedLease):
                self._lease = SharedLease(self._lease)
            lease = self._lease.share()
        exchange.running_usage = bool(quota and quota.tokens_per_minute)
        other = copy.copy(self)
        other._exchange, other._lease, other.counts_tokens = exchange, lease, False
        other._running_id = other._second_lease = None
        return other

    async def reserve(self, hub: Hub) -> None:
        """Once the body is read, if `counts_tokens`."""
        assert self._lease is not None
        exchange = self._exchange
        # So that a client that hangs up is charged by the server's own count.
        exchange.running_usage = True
        await hub.reserve(self._lease.value, prompt_tokens(exchange), most_output(exchange))

    def see(self, json: Any, unseen: UnseenOutput) -> None:
        """A reply or an event of the Responses API."""
        unseen.see(self.name, json)
        if is_background(self._exchange.body) and (response := response_in(json)):
            self._running_id = str(response.get("id")) if is_running(response) else None

    def close(
        self, services: Services, model: str, sent_at: float | None, error_code: str | None
    ) -> None:
        """Charge for the tokens. `sent_at` is None if no backend had to work."""
        exchange, unseen = self._exchange, services.unseen_output
        if self._second_lease:
            self._second_lease.release()
        # It may be called long after, so it must not hold on to the request.
        settle = functools.partial(_settle, services.metrics, self.name, model, self._lease)
        if sent_at is None or (backend := exchange.backend) is None:
            exchange.state[Charge] = charge = Charge()
            return settle(charge)
        is_given_up = exchange.outcome == "cancelled" or error_code == "backend_reply_too_large"
        charge = seen_so_far(exchange, is_served=is_given_up or bool(self._running_id))
        exchange.state[Charge] = charge
        if exchange.generates:
            choices, most = choices_in(exchange.body), most_output(exchange)
            generation = Generation(self.name, backend.name, backend.url, sent_at, choices, most)
            if self._running_id:
                charge.final = asyncio.get_running_loop().create_future()
                later = functools.partial(_settle_later, settle, charge, charge.final)
                timeout = self._config.timeouts.first_byte
                return unseen.follow(self._running_id, generation, exchange.headers, timeout, later)
            if exchange.outcome == "ok":
                unseen.note_pace(generation, charge.output_tokens)
            elif is_given_up and not charge.output_tokens:
                # A background response runs on, and without its id we cannot ask about it.
                output = (is_background(exchange.body) and most) or unseen.estimate(generation)
                charge.output_tokens, charge.estimated = output, True
        return settle(charge)


def _settle(
    metrics: Metrics, key: str, model: str, lease: Lease | SharedLease | None, charge: Charge
) -> None:
    metrics.record_charge(key, model, charge.input_tokens, charge.output_tokens)
    if lease is not None:
        lease.release(charge.input_tokens, charge.output_tokens)


def _settle_later(
    settle: Callable[[Charge], None], known: Charge, final: asyncio.Future[Charge], counts: Counts
) -> None:
    prompt = counts.input or known.input_tokens
    settle(whole := Charge(prompt, counts.cached or 0, counts.output or 0, not counts.input))
    if not final.done():  # A plugin may have cancelled it.
        final.set_result(whole)
