"""The places that a request and its further requests hold in backends' queues.

They take turns in a place, and take another if one is spare. A request lends its place to those
under it whenever the backend is not at work on it, so none of them depends on a second place.
"""

import asyncio

from tokenweir.backends.pool import Pool
from tokenweir.backends.router import Router
from tokenweir.core.exchange import Exchange
from tokenweir.hub.lease import Lease
from tokenweir.util.errors import Reject

# How often a further request looks whether a request above it can lend its place yet.
_LOOK_EVERY = 0.01


class Place:
    def __init__(self, pool: Pool, lease: Lease) -> None:
        self.pool, self.lease = pool, lease
        #: None stands for a user that only keeps the place for later.
        self.users: list[Exchange | None] = []
        #: The user whose turn it is.
        self.turn: Exchange | None = None

    def give_to(self, exchange: Exchange) -> None:
        self.users.append(exchange)
        self.turn = exchange


class Places:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._client = ""
        self._held: list[Place] = []
        #: Oldest first.
        self._waiting: dict[asyncio.Future[Place], tuple[Pool, Exchange]] = {}
        #: They are in each backend's queue once at most. None if a request is queuing by itself.
        self._queuing: dict[Pool, asyncio.Task[None] | None] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting or self._queuing)

    async def take(self, pool: Pool, client: str, exchange: Exchange) -> Place:
        self._client = client
        if pool not in self._queuing and not self._has_one_at(pool):
            self._queuing[pool] = None
            try:
                place = await self._queue(pool)
                # Further requests go first, since a guard's verdict holds up its parent's answer.
                if not (self._waiting and exchange.parent is None and self._waiting_at(pool)):
                    place.give_to(exchange)
                    return place
            finally:
                del self._queuing[pool]
                if self._waiting:
                    self._hand_out(pool)
        return await self._wait_for_turn(pool, exchange)

    def lend(self, place: Place) -> None:
        """Whoever has the turn gives it up, and still keeps the place."""
        place.turn = None
        self._hand_out(place.pool)

    def leave(self, place: Place, user: Exchange | None) -> None:
        place.users.remove(user)
        if place.turn not in place.users:
            place.turn = None
        if self._waiting:
            self._hand_out(place.pool)
        self._release_if_unused(place)

    def _release_if_unused(self, place: Place) -> None:
        if not place.users:
            self._held.remove(place)
            place.lease.release()

    def _has_one_at(self, pool: Pool) -> bool:
        return bool(self._held) and any(place.pool is pool for place in self._held)

    def _waiting_at(self, pool: Pool) -> list[asyncio.Future[Place]]:
        return [turn for turn, (at, _) in self._waiting.items() if at is pool and not turn.done()]

    async def _queue(self, pool: Pool) -> Place:
        # With a place to take turns in, they must not push another request out of the queue.
        client = None if self._has_one_at(pool) else self._client
        try:
            lease = await self._router.take_place(pool, client)
        except Reject as busy:
            for turn in () if client is None else self._waiting_at(pool):
                turn.set_exception(
                    Reject(busy.message, busy.status, code=busy.code, headers=busy.headers)
                )
            raise
        self._held.append(place := Place(pool, lease))
        return place

    async def _queue_for_another(self, pool: Pool) -> None:
        try:
            place = await self._queue(pool)
        except Reject:
            del self._queuing[pool]
        else:
            del self._queuing[pool]
            self._hand_out(pool)
            self._release_if_unused(place)

    async def _wait_for_turn(self, pool: Pool, exchange: Exchange) -> Place:
        turn: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = pool, exchange
        self._hand_out(pool)
        try:
            while not turn.done() and self._borrow(pool, exchange):
                await asyncio.wait([turn], timeout=_LOOK_EVERY)
            return await turn
        except asyncio.CancelledError:
            if not (turn.cancel() or turn.cancelled() or turn.exception()):
                self.leave(turn.result(), exchange)
            self._hand_out(pool)
            raise
        finally:
            del self._waiting[turn]

    def _borrow(self, pool: Pool, exchange: Exchange) -> bool:
        """Ask the requests above it for their turns. False if none of them has one."""
        turns = [place.turn for place in self._held if place.pool is pool]
        above = [each for each in turns if each and _is_under(exchange, each)]
        for each in above:
            if each._handler:
                each._asker.make_way()
        return bool(above)

    def _hand_out(self, pool: Pool) -> None:
        """Let in those that there is room for, and queue for another place while any are left."""
        are_any_left = False
        for turn in self._waiting_at(pool):
            exchange = self._waiting[turn][1]
            usable = (p for p in self._held if p.pool is pool and p.turn is None)
            if place := next(usable, None):
                place.give_to(exchange)
                turn.set_result(place)
            else:
                are_any_left = True
        if are_any_left and pool not in self._queuing:
            self._queuing[pool] = asyncio.create_task(self._queue_for_another(pool))
        elif not are_any_left and (task := self._queuing.get(pool)):
            del self._queuing[pool]
            task.cancel()


def _is_under(exchange: Exchange, other: Exchange) -> bool:
    parent = exchange.parent
    return parent is not None and (parent is other or _is_under(parent, other))
