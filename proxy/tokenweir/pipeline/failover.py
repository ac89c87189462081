"""Offer a request to its route's replicas and fallbacks in turn, for as long as that is safe."""

import asyncio
import collections
import time
from typing import NamedTuple

from tokenweir.apis.endpoints import GENERATING
from tokenweir.apis.stream_errors import ServerError
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.pool import Pool
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.engine import ENDPOINTS
from tokenweir.config.model import Destination, Route
from tokenweir.core.exchange import Backend
from tokenweir.core.reply import Reply
from tokenweir.hub.lease import Lease
from tokenweir.net.headers import Headers, media_type
from tokenweir.net.upload import Upload
from tokenweir.pipeline.attempt import Declined, Forwarder
from tokenweir.pipeline.stored_responses import Home
from tokenweir.telemetry.metrics import Metrics
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, StreamCut, Unreachable

# With these, a server says that it did nothing. 529 is Anthropic's "overloaded".
_TURNED_AWAY = (429, 503, 529)
# The 52x are Cloudflare's, which stands before many hosted APIs.
_BAD_GATEWAY = (502, 504, 520, 521, 522, 523, 524, 530)
_BROKE = (408, 500, *_BAD_GATEWAY)
_LARGEST_ERROR = 256 * 1024
_NEVER_QUEUED = ("models", "other", "tokenize")
# Refused in an instant, unlike a connection that times out.
_QUICK = 0.5


class _Setback(NamedTuple):
    #: If all fail, the client gets the first of the lowest rank.
    rank: int
    outcome: UpstreamResponse | Reject
    backend: Backend | None


_ANSWERED, _FAILED, _DECLINED = range(3)


class Failover:
    def __init__(
        self,
        forwarder: Forwarder,
        router: Router,
        route: Route,
        metrics: Metrics,
        home: Home | None = None,
    ) -> None:
        """`home` is the only place that can answer, if there is one."""
        self.forwarder = forwarder
        self._exchange = forwarder.exchange
        self._router = router
        self._stops = [home.destination] if home else route.destinations
        self._only = home.replica if home else None
        if len(self._stops) > 1 and forwarder.target.wire_path not in ENDPOINTS:
            # An embedded fallback's refusal would hide the real failure, and stop clients retrying.
            first, *fallbacks = self._stops
            self._stops = [
                first,
                *(s for s in fallbacks if not router.pools[s.backend].is_embedded),
            ]
        self._metrics = metrics
        self.attempts = 0
        #: When the last attempt began.
        self.sent_at: float | None = None
        self.replica: Replica | None = None
        #: What the last attempt is at: the wait for an answer, or reading a good one.
        self._waiting: asyncio.Timeout | None = None
        self._reading: UpstreamResponse | None = None
        self._tried: set[tuple[Destination, Replica]] = set()
        self._spent: dict[Destination, float] = collections.defaultdict(float)
        self._setbacks: list[_Setback] = []
        #: Engines that were restarting. They are waited for once all else has failed.
        self._put_off: list[Destination] = []
        self._gave_500: list[Replica] = []
        self._place: tuple[Pool, Lease] | None = None
        self._as_sent: tuple[bytes | Upload, Headers] | None = None

    async def forward(self) -> UpstreamResponse | Reply:
        pools = self._router.pools
        replicas = pools[self._stops[0].backend].replicas
        # A name with one address may have another by the time that this fails.
        if not self._only and (len(self._stops) > 1 or len(replicas) > 1 or replicas[0].pinned):
            self._as_sent = self._as_sent or (
                self.forwarder.encode(),
                self._exchange.headers.copy(),
            )
        while stop := self._next_stop():
            pool = pools[stop.backend]
            if pool.max_concurrent and not await self._has_place(stop, pool):
                continue
            if self._place and self._place[0] is not pool:
                self._leave_place()
            if (result := await self._try(stop, pool)) is not None:
                return result
        setback = min(self._setbacks, key=lambda each: each.rank)
        self._exchange.backend = setback.backend
        self._turn_to(None)
        if isinstance(setback.outcome, Reject):
            raise setback.outcome
        return setback.outcome

    def may_follow(self, cut: StreamCut) -> bool:
        """The last answer broke off. Whether `forward` has anywhere else to send the request."""
        self._reading = None
        # A 503 is our own shutdown.
        if self.replica is None or cut.status == 503:
            return False
        if isinstance(cut, ServerError):
            self.replica.health.note_error(cut.message)
        else:
            self.replica.health.eject(cut.message)
        self._note(_FAILED, cut)
        return self.can_move_on()

    def can_move_on(self) -> bool:
        return self._is_repeatable() and self._next_stop() is not None

    def close(self) -> None:
        if self.replica and self._reading and self._exchange.stats.has_output:
            self.replica.health.note_success()
        self._turn_to(None)
        self._leave_place()
        for setback in self._setbacks:
            if isinstance(setback.outcome, Reject):
                setback.outcome._forget_origin()

    def _turn_to(self, replica: Replica | None) -> None:
        if self.replica is not None and self.replica.health.on_hang:
            self.replica.health.on_hang.discard(self._give_up)
        self.replica, self._reading = replica, None
        if replica is not None and replica.health.is_checked:
            replica.health.on_hang.add(self._give_up)

    def _give_up(self) -> None:
        """The replica hangs. Leave it if that loses nothing, and a healthy one can take over."""
        if self._exchange.stats.has_output or not self._is_repeatable():
            return
        stop = self._next_stop()
        if not stop or self._left(stop, self._router.pools[stop.backend])[0].health.is_ejected:
            return
        if self._waiting is not None and not self._waiting.expired():
            self._waiting.reschedule(0)
        elif self._reading is not None and self._exchange.endpoint in GENERATING:
            self._reading.interrupt(StreamCut("The backend has stopped answering."))

    def _leave_place(self) -> None:
        if self._place is not None:
            self._place[1].release()
            self._place = None

    def _next_stop(self) -> Destination | None:
        """The first with a healthy replica left to try, or else with any."""
        if self._as_sent is None:  # There is no choice.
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

    async def _has_place(self, stop: Destination, pool: Pool) -> bool:
        exchange = self._exchange
        if exchange.endpoint in _NEVER_QUEUED or (self._place and self._place[0] is pool):
            return True
        self._leave_place()
        client, began = self.forwarder.client, time.monotonic()
        try:
            self._place = pool, await self._router.take_place(pool, client)
        except Reject as busy:
            exchange.backend = self.forwarder.describe(pool.replicas[0])
            self._spent[stop] = float("inf")
            self._note(_FAILED, busy)
            return False
        self._metrics.queue_time[pool.name,].add(time.monotonic() - began)
        return bool(self._left(stop, pool))

    async def _try(self, stop: Destination, pool: Pool) -> UpstreamResponse | Reply | None:
        if self.attempts:
            self._restore_request()
            self._metrics.retries[pool.name,] += 1
        if self._as_sent is None:
            replica = self._only or pool.replicas[0]
        else:
            replica = await self._pick(stop, pool)
        self._turn_to(replica)
        self.attempts += 1
        self._tried.add((stop, replica))
        self._spent[stop] += 1
        if is_put_off := stop in self._put_off:
            self._put_off.remove(stop)
        self.forwarder.has_fallback = not is_put_off and stop is not self._stops[-1]
        if stop.upstream_model is not None:
            self._exchange.body["model"] = stop.upstream_model
        # Counted from now, so that requests which arrive together spread over the replicas.
        replica.in_flight += 1
        self.sent_at = began = time.monotonic()
        try:
            attempt = self._watched_attempt if replica.health.is_checked else self.forwarder.attempt
            result = await attempt(replica)
            return result if isinstance(result, Reply) else await self._judge(result, replica)
        except Declined as declined:
            # A 5xx is about this backend, not about the request.
            if stop is self._stops[0] and not self._setbacks and declined.refusal.status < 500:
                raise declined.refusal from None
            self._note(_DECLINED, declined.refusal)
        except Unreachable as failure:
            if failure.code == "engine_restarting":
                self._put_off.append(stop)
                self._tried.remove((stop, replica))
                self._spent[stop] = float("inf")
            self._spent[stop] -= time.monotonic() - began < _QUICK
            self._note(_FAILED, failure)
        except Failure as failure:
            broke = failure.code in ("backend_error", "backend_reply_cut")
            # A whole reply may be slow only because it is long, and would be so elsewhere too.
            stalled = failure.code == "backend_timeout" and self._exchange.body.get("stream")
            if not ((broke or stalled) and self._is_repeatable()):
                raise
            self._note(_FAILED, failure)
        finally:
            replica.in_flight -= 1
        return None

    async def _watched_attempt(self, replica: Replica) -> UpstreamResponse | Reply:
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await self.forwarder.attempt(replica)
        except TimeoutError:
            message = f"Backend {replica.backend_name} has stopped answering."
            raise Failure(message, 502, code="backend_error") from None
        finally:
            self._waiting = None

    async def _pick(self, stop: Destination, pool: Pool) -> Replica:
        chain = self.forwarder.chain
        replicas = pool.in_order(self._left(stop, pool), self._exchange.body)
        if len(replicas) > 1 and chain.steps["on_pick"]:
            offered = [self.forwarder.describe(replica) for replica in replicas]
            return replicas[await chain.pick(self._exchange, offered)]
        return replicas[0]

    async def _judge(self, answer: UpstreamResponse, replica: Replica) -> UpstreamResponse | None:
        status = answer.status
        if status < 500 and status not in (408, 429):
            self._reading = answer
            # A server that cuts every stream begins each with a 200, so `close` judges those.
            if media_type(answer.headers) != "text/event-stream":
                replica.health.note_success()
            # Only now is it clear that those 500s were not the request's own fault.
            for other in self._gave_500 if status < 400 else ():
                if other.backend_name == replica.backend_name:
                    other.health.note_error("it answers with status 500")
            return answer
        if status == 500:
            self._gave_500.append(replica)
        elif status in (503, 529, *_BAD_GATEWAY):
            replica.health.note_error(f"it answers with status {status}")
        is_in_memory = not isinstance(self.forwarder.request_body.opaque, Upload)
        may_repeat = is_in_memory if status in _TURNED_AWAY else self._is_repeatable()
        if self._as_sent is None or not may_repeat or status not in _TURNED_AWAY + _BROKE:
            return answer
        try:
            body = await answer.read_all(_LARGEST_ERROR)
        except BaseException:
            answer.close()
            raise
        if len(body) > _LARGEST_ERROR:
            answer.unread(body)
            return answer
        answer.close()
        self._note(_ANSWERED, BufferedResponse(status, answer.headers, body))
        return None

    def _is_repeatable(self) -> bool:
        is_in_memory = not isinstance(self.forwarder.request_body.opaque, Upload)
        return is_in_memory and self._exchange.is_repeatable

    def _restore_request(self) -> None:
        """Take back what `on_forward` did for the last attempt."""
        assert self._as_sent is not None
        body, sent_headers = self._as_sent
        is_json = self.forwarder.request_body.opaque is None
        self._exchange.body = jsonio.loads(body) if is_json and isinstance(body, bytes) else {}
        self._exchange.headers = sent_headers.copy()

    def _note(self, rank: int, outcome: UpstreamResponse | Reject) -> None:
        self._setbacks.append(_Setback(rank, outcome, self._exchange.backend))
