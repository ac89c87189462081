"""Offer a request to its route's replicas and fallbacks in turn, for as long as that is safe.

Every retry goes through `send`, also that of a stream which breaks before it has said anything.
"""

import asyncio
import contextlib
import functools
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.pool import Pool
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.engine import ENDPOINTS
from tokenweir.config.model import Destination, Route
from tokenweir.core.exchange import Backend
from tokenweir.core.reply import Reply
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.event import Event
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.pipeline.forwarder import Declined, Forwarder
from tokenweir.pipeline.places import Place, Places
from tokenweir.pipeline.plugin_answers import Answer, wants_stream
from tokenweir.pipeline.stored_responses import Home
from tokenweir.telemetry.metrics import Metrics
from tokenweir.util.errors import Failure, Reject, StreamCut, Unreachable

# With these, a server says that it did nothing. 529 is Anthropic's "overloaded".
_TURNED_AWAY = (429, 503, 529)
# The 52x are Cloudflare's, which stands before many hosted APIs.
_BAD_GATEWAY = (502, 504, 520, 521, 522, 523, 524, 530)
_BROKE = (408, 500, *_BAD_GATEWAY)
# Refused in an instant, unlike a connection that times out.
_QUICK = 0.5
_ANSWERED, _FAILED, _DECLINED = range(3)


class SkipBackend(Unreachable):
    """No other replica of this backend is worth a try."""


class ServerError(StreamCut):
    """A stream began with an event that reports a 429 or 5xx. If no other server answers, the
    client gets that event."""

    def __init__(self, event: Event) -> None:
        is_limit = re.search(rb"rate.?limit|\b429\b", event._encode(), re.IGNORECASE)
        super().__init__("it began a stream with an error", 429 if is_limit else 502)
        self.event = event


class _Setback(NamedTuple):
    #: If all fail, the client gets the first of the lowest rank.
    rank: int
    outcome: UpstreamResponse | Reject
    backend: Backend | None


class Failover:
    attempts = 0
    #: Of the last attempt: when it began, where it went, and what came back.
    sent_at: float | None = None
    replica: Replica | None = None
    _upstream: UpstreamResponse | None = None
    #: Whether that is a good answer, and if it has not come yet, the wait for it.
    _is_good = False
    _waiting: asyncio.Timeout | None = None
    place: Place | None = None
    places: Places | None = None
    #: The request before any `on_forward`. None if there is nowhere else to send it.
    _as_sent: tuple[Callable[[], dict[str, Any]], Headers] | None = None
    _setbacks: tuple[_Setback, ...] = ()
    _gave_500: tuple[Replica, ...] = ()
    #: Engines that were restarting. They are waited for once all else has failed.
    _put_off: tuple[Destination, ...] = ()

    def __init__(
        self,
        forwarder: Forwarder,
        router: Router,
        route: Route,
        metrics: Metrics,
        home: Home | None = None,
        is_unsure: bool = False,
    ) -> None:
        """`home` is the only place that can answer, if there is one."""
        self.forwarder = forwarder
        self._exchange = exchange = forwarder.exchange
        self._router = router
        self._metrics = metrics
        self._stops = stops = [home.destination] if home else route.destinations
        #: The one that the chain's API should have been chosen for, had it said what it speaks.
        self._unsure = stops[0] if is_unsure and not (exchange._rerouted_to or home) else None
        target = exchange._target
        if len(stops) > 1 and not (
            target.wire_path in ENDPOINTS or target.api.translator or exchange._client_target
        ):
            # An embedded fallback's refusal would hide the real failure, and stop clients retrying.
            fallbacks = [stop for stop in stops[1:] if not router.pools[stop.backend].is_embedded]
            self._stops = stops = [stops[0], *fallbacks]
        replicas = router.pools[stops[0].backend].replicas
        self._only = home.replica if home and home.replica else replicas[0]
        # A name with one address may have another by the time that this fails.
        has_choice = len(stops) > 1 or len(replicas) > 1 or replicas[0].pinned
        if has_choice and not (home and home.replica):
            self._as_sent = forwarder.snapshot(), exchange.headers.copy()
            self._tried: set[tuple[Destination, Replica]] = set()
            self._spent = dict.fromkeys(stops, 0.0)

    async def send(self) -> Answer:
        pools = self._router.pools
        while stop := self._next_stop():
            pool = pools[stop.backend]
            if self.place and self.place.pool is not pool:
                self._leave_place()
            self.forwarder.regain_place = None
            if pool.max_concurrent and not await self._has_place(stop, pool):
                continue
            if (answer := await self._try(stop, pool)) is not None:
                return answer
        setback = min(self._setbacks, key=lambda each: each.rank)
        self._exchange.backend = setback.backend
        self._turn_to(None)
        if isinstance(setback.outcome, Reject):
            raise setback.outcome
        return await self.forwarder.receive(setback.outcome)

    async def resume(self, cut: StreamCut, is_unseen: bool) -> UpstreamResponse | None:
        """A stream broke off. Another in its place, if the client has seen nothing of it."""
        if self._may_follow(cut) and is_unseen and self._next_stop():
            with contextlib.suppress(Reject):
                answer = await self.send()
                # The status has gone out, so only another stream will do.
                if not isinstance(answer, Reply) and answer.is_event_stream:
                    return answer if answer.status == 200 else None
        return None

    def can_move_on(self) -> bool:
        return self._is_repeatable() and self._next_stop() is not None

    def has_renamed_to(self, model: object) -> bool:
        is_sent = self.attempts > 0 and self._exchange.body.get("model") == model
        return is_sent and any(stop.upstream_model == model for stop in self._stops)

    def leave_idle_place(self, keep: bool = False) -> None:
        """Unless the backend is at work on the request. It waits again if it is yet to be sent.

        With `keep`, only its turn there goes, to its further requests.
        """
        is_at_work = self.forwarder.is_sending or (self._upstream and not self._upstream._is_closed)
        if self.places and self.place and not is_at_work:
            self.forwarder.regain_place = functools.partial(self._regain_place, self.place.pool)
            if not keep:
                self._leave_place()
            elif self.place.turn is self._exchange:
                self.places.lend(self.place)

    def interrupt(self, reason: StreamCut) -> None:
        if self._upstream is not None:
            self._upstream.interrupt(reason)

    def close(self) -> None:
        # A server that cuts every stream begins each with a 200, so only output shows it is well.
        if self.replica and self._is_good and self._exchange.stats.has_output:
            self.replica.health.note_success()
        self._turn_to(None)
        self.forwarder.regain_place = None  # It refers back to this.
        if self.place:
            self._leave_place()
        for setback in self._setbacks:
            if isinstance(setback.outcome, Reject):
                setback.outcome._forget_origin()

    def _next_stop(self) -> Destination | None:
        """The first with a healthy replica left to try, or else with any."""
        if self._as_sent is None:
            return None if self.attempts or self._setbacks else self._stops[0]
        last_resort = None
        for stop in self._stops:
            pool = self._router.pools[stop.backend]
            if self._spent[stop] <= pool.retries and (left := self._left(stop, pool)):
                if not left[0].health.is_ejected:
                    return stop
                last_resort = last_resort or stop
        return last_resort or next(iter(self._put_off), None)

    def _left(self, stop: Destination, pool: Pool) -> list[Replica]:
        untried = [each for each in pool.replicas if (stop, each) not in self._tried]
        return [each for each in untried if not each.health.is_ejected] or untried

    def _spend(self, stop: Destination, attempts: float) -> None:
        if self._as_sent is not None:
            self._spent[stop] += attempts

    async def _has_place(self, stop: Destination, pool: Pool) -> bool:
        has_turn = self.place and self.place.turn is self._exchange
        if has_turn or not self._exchange._target.api.is_inference:
            return True
        try:
            await self._take_place(pool)
        except Reject as busy:
            self._exchange.backend = self.forwarder.describe(pool.replicas[0])
            self._spend(stop, math.inf)
            self._put_off = tuple(each for each in self._put_off if each is not stop)
            self._note(_FAILED, busy)
            return False
        return self._as_sent is None or bool(self._left(stop, pool))

    async def _take_place(self, pool: Pool) -> None:
        began, self.places = time.monotonic(), self.places or Places(self._router)
        lent, self.place = self.place, None
        try:
            self.place = await self.places.take(pool, self.forwarder.client, self._exchange)
        finally:
            if lent:
                self.places.leave(lent, self._exchange)
        self._metrics.queue_time[pool.name,].add(time.monotonic() - began)

    async def _regain_place(self, pool: Pool) -> None:
        try:
            await self._take_place(pool)
        except Reject as busy:
            raise SkipBackend(
                busy.message, busy.status, code=busy.code, headers=busy.headers
            ) from None

    def _leave_place(self) -> None:
        assert self.places is not None and self.place is not None
        self.places.leave(self.place, self._exchange)
        self.place = None

    async def _try(self, stop: Destination, pool: Pool) -> Answer | None:
        """None if this attempt failed and another may follow."""
        replica, has_fallback = self._only, False
        if self._as_sent is not None:
            has_fallback = stop is not self._stops[-1] and stop not in self._put_off
            replica = await self._pick(stop, pool)
        self._turn_to(replica)
        self.attempts += 1
        if stop.upstream_model is not None:
            self._exchange.body["model"] = stop.upstream_model
        self.sent_at = began = time.monotonic()
        try:
            # Counted from now, so that requests which arrive together spread over the replicas.
            replica.in_flight += 1
            try:
                attempt = self.forwarder.attempt(replica, stop is self._unsure, has_fallback)
                answer = await (self._watched(attempt) if replica.health.is_checked else attempt)
            finally:
                replica.in_flight -= 1
            if self.forwarder.is_answered or isinstance(answer, Reply):
                return answer
            self._upstream = answer
            self._is_good = answer.status < 500 and answer.status not in (408, 429)
            if not self._is_good and await self._sets_aside(answer, replica):
                return None
            received = await self.forwarder.receive(answer)
            if self._is_good:
                self._note_success(replica, answer)
            return received
        except Declined as declined:
            # A 5xx is about this backend, not about the request.
            if stop is self._stops[0] and not self._setbacks and declined.refusal.status < 500:
                raise declined.refusal from None
            self._note(_DECLINED, declined.refusal)
        except Unreachable as failure:
            if self.forwarder.is_answered:
                raise
            if is_restarting := failure.code == "engine_restarting":
                self._put_off += (stop,)
                self._tried.remove((stop, replica))
            is_over = is_restarting or isinstance(failure, SkipBackend)
            self._spend(stop, math.inf if is_over else -(time.monotonic() - began < _QUICK))
            self._note(_FAILED, failure)
        except Failure as failure:
            if not self._may_follow(failure):
                raise
        return None

    async def _pick(self, stop: Destination, pool: Pool) -> Replica:
        exchange, chain = self._exchange, self.forwarder.chain
        if self.attempts:
            self._restore_request()
            self._metrics.retries[pool.name,] += 1
        replicas, choice = pool.in_order(self._left(stop, pool), exchange), 0
        if len(replicas) > 1 and chain.steps["on_pick"]:
            choice = await chain.pick(exchange, list(map(self.forwarder.describe, replicas)))
        self._tried.add((stop, replicas[choice]))
        self._put_off = tuple(each for each in self._put_off if each is not stop)
        self._spend(stop, 1)
        return replicas[choice]

    def _restore_request(self) -> None:
        """Take back what `on_forward` did for the last attempt."""
        assert self._as_sent is not None
        new_body, sent_headers = self._as_sent
        self._exchange.body, self._exchange.headers = new_body(), sent_headers.copy()

    def _turn_to(self, replica: Replica | None) -> None:
        if self._upstream is not None:
            self._upstream.close()
        if self.replica is not None and self.replica.health.on_hang:
            self.replica.health.on_hang.discard(self._give_up)
        self.replica, self._upstream, self._is_good = replica, None, False
        if replica is not None and replica.health.is_checked:
            replica.health.on_hang.add(self._give_up)

    async def _watched(self, attempt: Awaitable[Answer]) -> Answer:
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await attempt
        except TimeoutError:
            name = self.replica and self.replica.backend_name
            raise Failure(
                f"Backend {name} has stopped answering.", 502, code="backend_error"
            ) from None
        finally:
            self._waiting = None

    def _give_up(self) -> None:
        """The replica hangs. Leave it if that loses nothing, and a healthy one can take over."""
        if self._exchange.stats.has_output or not self._is_repeatable():
            return
        stop = self._next_stop()
        if not stop or self._left(stop, self._router.pools[stop.backend])[0].health.is_ejected:
            return
        if self._waiting is not None and not self._waiting.expired():
            self._waiting.reschedule(0)
        elif self._is_good and self._exchange._target.api.generates:
            self.interrupt(StreamCut("The backend has stopped answering."))

    def _note_success(self, replica: Replica, answer: UpstreamResponse) -> None:
        if not answer.is_event_stream:
            replica.health.note_success()
        # Only now is it clear that those 500s were not the request's own fault.
        for other in self._gave_500 if answer.status < 400 else ():
            if other.backend_name == replica.backend_name:
                other.health.note_error("it answers with status 500")

    async def _sets_aside(self, answer: UpstreamResponse, replica: Replica) -> bool:
        """Keep an error for the client if the request may move on after it."""
        status = answer.status
        if status == 500:
            self._gave_500 += (replica,)
        elif status in (503, 529, *_BAD_GATEWAY):
            replica.health.note_error(f"it answers with status {status}")
        is_in_memory = not isinstance(self.forwarder.body.opaque, Upload)
        may_repeat = is_in_memory if status in _TURNED_AWAY else self._is_repeatable()
        if self._as_sent is None or not may_repeat or status not in _TURNED_AWAY + _BROKE:
            return False
        if len(body := await answer.read_all(UNCOUNTED)) > UNCOUNTED:
            answer.unread(body)
            return False
        answer.close()
        kept = BufferedResponse(status, answer.headers, body)
        kept.framer = answer.framer
        self._note(_ANSWERED, kept)
        return True

    def _may_follow(self, failure: Failure) -> bool:
        """Note that the replica failed after it got the request. Whether another may get it."""
        if self.forwarder.is_answered:  # What failed was a plugin's stream.
            return False
        self._is_good = False
        if self._upstream is not None:
            self._upstream.close()
        # A cut with a 503 is our own doing, as at a shutdown.
        is_cut = isinstance(failure, StreamCut) and failure.status != 503
        # A whole reply may be slow only because it is long, and would be so elsewhere too.
        is_stalled = failure.code == "backend_timeout" and wants_stream(self._exchange)
        if self.replica is None or not (is_cut or is_stalled or failure.code == "backend_error"):
            return False
        if isinstance(failure, ServerError):
            if failure.status != 429:
                self.replica.health.note_error(failure.message)
        elif is_cut:
            self.replica.health.eject(failure.message)
        if observer := self.forwarder.observer:
            observer.attempt_failed(self.replica, failure)
        self._note(_FAILED, failure)
        return self._is_repeatable()

    def _is_repeatable(self) -> bool:
        is_in_memory = not isinstance(self.forwarder.body.opaque, Upload)
        return is_in_memory and not self.forwarder.is_answered and self._exchange.is_repeatable

    def _note(self, rank: int, outcome: UpstreamResponse | Reject) -> None:
        self._setbacks += (_Setback(rank, outcome, self._exchange.backend),)
