"""A backend's limit on requests at once, with a bounded queue in which clients take turns."""

import asyncio
import collections

from tokenweir.hub.lease import Lease
from tokenweir.util.errors import Reject


class RequestQueue:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._limit = self._taken = 0
        #: Each client's waiting requests. The first client is next.
        self._queues: dict[str, collections.deque[asyncio.Future[bool]]] = {}
        #: Those that have a place and could use another. They get one that no client wants.
        self._spare: list[asyncio.Future[bool]] = []

    async def enter(self, client: str | None, limit: int, max_queue: int, patience: float) -> Lease:
        """Without a `client`, wait for a spare place, and take up no room in the queue."""
        self._limit = limit
        turn = asyncio.get_running_loop().create_future()
        if client is None:
            return await self._wait_for_spare(turn)
        self._queues.setdefault(client, collections.deque()).append(turn)
        self._let_in()
        if sum(map(len, self._queues.values())) > max_queue:
            # Whoever has the most waiting gives one up, so that no client can fill the queue.
            self._turn_away(max([client, *self._queues], key=self._waiting), None)
        if not turn.done():
            timer = turn.get_loop().call_later(patience, self._turn_away, client, turn)
            try:
                await asyncio.shield(turn)
            except asyncio.CancelledError:
                self._turn_away(client, turn)
                if turn.result():
                    self._leave()
                raise
            finally:
                timer.cancel()
        if not turn.result():
            message = f"Backend {self._backend} is busy with {limit} requests; try again shortly."
            raise Reject(message, 429, code="backend_busy", headers={"Retry-After": "1"})
        return Lease(self._leave)

    async def _wait_for_spare(self, turn: asyncio.Future[bool]) -> Lease:
        self._spare.append(turn)
        self._let_in()
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self._leave()
            else:
                self._spare.remove(turn)
            raise
        return Lease(self._leave)

    def _waiting(self, client: str) -> int:
        return len(self._queues.get(client, ()))

    def _turn_away(self, client: str, turn: asyncio.Future[bool] | None) -> None:
        """That request, or else the client's newest."""
        if turn is None or not turn.done():
            queue = self._queues[client]
            queue.remove(turn := turn or queue[-1])
            turn.set_result(False)
            if not queue:
                del self._queues[client]

    def _leave(self) -> None:
        self._taken -= 1
        self._let_in()

    def _let_in(self) -> None:
        while self._queues and self._taken < self._limit:
            queue = self._queues.pop(client := next(iter(self._queues)))
            queue.popleft().set_result(True)
            self._taken += 1
            if queue:
                self._queues[client] = queue
        while self._spare and self._taken < self._limit:
            self._spare.pop(0).set_result(True)
            self._taken += 1
