"""The places that a request and its further requests hold in backends' queues.

A further request may use the place of a request that it was made for, so that it never waits for
that one. Any other two take turns in a place, while they queue for another.
"""

import asyncio

from tokenweir.backends.pool import Pool
from tokenweir.backends.router import Router
from tokenweir.core.exchange import Exchange
from tokenweir.hub.lease import Lease
from tokenweir.util.errors import Reject


class Place:
    def __init__(self, pool: Pool, lease: Lease) -> None:
        self.pool, self.lease = pool, lease
        #: None stands for a user that only keeps the place for later.
        self.users: list[Exchange | None] = []

    def has_room_for(self, exchange: Exchange) -> bool:
        return all(
            user is None or _is_under(exchange, user) or _is_under(user, exchange)
            for user in self.users
        )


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
        if pool in self._queuing or self._has_one_at(pool):
            return await self._wait_for_turn(pool, exchange)
        self._queuing[pool] = None
        try:
            place = await self._queue(pool)
            place.users.append(exchange)
            return place
        finally:
            del self._queuing[pool]
            if self._waiting:
                self._hand_out(pool)

    def leave(self, place: Place, user: Exchange | None) -> None:
        place.users.remove(user)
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
        try:
            lease = await self._router.take_place(pool, self._client)
        except Reject as busy:
            # If they hold a place there, those that are waiting will get their turns in it.
            for turn in () if self._has_one_at(pool) else self._waiting_at(pool):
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
            return await turn
        except asyncio.CancelledError:
            if not (turn.cancel() or turn.cancelled() or turn.exception()):
                self.leave(turn.result(), exchange)
            self._hand_out(pool)
            raise
        finally:
            del self._waiting[turn]

    def _hand_out(self, pool: Pool) -> None:
        """Let in those that there is room for, and queue for another place while any are left."""
        are_any_left = False
        for turn in self._waiting_at(pool):
            exchange = self._waiting[turn][1]
            usable = (p for p in self._held if p.pool is pool and p.has_room_for(exchange))
            if place := next(usable, None):
                place.users.append(exchange)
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
