"""One budget for all the request and reply bodies that a process holds in memory.

A client may take more only while that leaves room in proportion to what it has. So it fills its
share and waits, and another client still finds room, however many there are.
"""

import asyncio
import collections

from tokenweir.util.errors import Reject

# A request up to this part of the budget has the deeper reserve of small ones.
_SMALL = 1 / 1024
_PROVEN_LARGE = 4 * 2**20
_MOST_WAITING = 256
#: A reply or an event up to this size is no more than its connection buffers anyway.
UNCOUNTED = 256 * 1024


# The most of the budget that one body counts for, so that any body fits when it is alone.
_LARGEST = 3 / 8
# What must stay free, as a part of what the client then holds.
# Large requests can fill half of the budget, and small ones three quarters. Replies go deepest,
# since it is by them that requests end.
_LARGE_REQUEST, _SMALL_REQUEST, _REPLY = 1, 1 / 3, 1 / 8


class BodyBudget:
    def __init__(self) -> None:
        self.used = 0
        self._unmeasured = asyncio.Lock()
        self._by_client: dict[str, int] = {}
        #: What each client's waiting bodies hold already.
        self._stalled: collections.Counter[str] = collections.Counter()
        self._overdrawn: dict[str, Hold] = {}
        #: Oldest first, each with the size that it wants and the size that it may come to.
        self._waiting: dict[asyncio.Future[None], tuple[Hold, int, int]] = {}

    def _change(self, client: str, by: int) -> None:
        self.used += by
        if held := self._by_client.get(client, 0) + by:
            self._by_client[client] = held
        else:
            self._by_client.pop(client, None)
        if by < 0 and self._waiting:
            for turn, (hold, size, may_reach) in self._waiting.items():
                if not turn.done() and hold.try_to_grow(size, may_reach):
                    turn.set_result(None)


class Hold:
    """One body's part of the budget, in bytes."""

    __slots__ = (
        "_budget",
        "_client",
        "_is_reply",
        "_is_waiting",
        "_limit",
        "_patience",
        "_reply",
        "size",
    )

    def __init__(
        self, budget: BodyBudget, client: str, limit: int, patience: float, is_reply: bool = False
    ) -> None:
        self._budget = budget
        self._client = client
        self._limit = limit
        self._patience = patience
        self._is_reply = is_reply
        self._is_waiting = False
        self.size = 0
        self._reply: Hold | None = None

    @property
    def unmeasured(self) -> asyncio.Lock:
        """Held while a large body is parsed and not yet counted, so that only one ever is."""
        return self._budget._unmeasured

    def try_to_grow(self, size: int, may_reach: int = 0) -> bool:
        """Take `size` in all, if there is room for all that the body may come to.

        Otherwise bodies that arrive together could each take a part, and none could finish.
        """
        budget, limit, need = self._budget, self._limit, max(size, may_reach)
        if budget.used + need > limit * _LARGEST:  # Below this, there is room for anyone.
            size = min(size, int(limit * _LARGEST))
            if size > self.size and not self._has_room(need):
                return False
        if size > self.size:
            budget._change(self._client, size - self.size)
            self.size = size
        return True

    def _has_room(self, need: int) -> bool:
        budget, limit = self._budget, self._limit
        more = min(need, int(limit * _LARGEST)) - self.size
        free = limit - budget.used - more
        held = budget._by_client.get(self._client, 0) + more
        for_request = _LARGE_REQUEST if need > limit * _SMALL else _SMALL_REQUEST
        if free < held * (_REPLY if self._is_reply else for_request):
            # A body may prove larger than it was let in for. So that such bodies do not all wait
            # for each other, one of a client's at a time may then go as deep as a reply.
            if not (self.size and free >= held * _REPLY and self._may_overdraw(need)):
                return False
            budget._overdrawn[self._client] = self
        return True

    def _may_overdraw(self, need: int) -> bool:
        budget, client = self._budget, self._client
        if client in budget._overdrawn:
            return budget._overdrawn[client] is self
        # Not while the client has others running that will make room.
        stalled = budget._stalled[client] + (0 if self._is_waiting else self.size)
        return budget._by_client[client] - stalled < need / 4

    async def grow(self, size: int, may_reach: int = 0) -> None:
        """As `try_to_grow`, but wait for room, and raise a 503 if none comes."""
        if self.try_to_grow(size, may_reach):
            return
        budget, waiting = self._budget, self._budget._waiting
        # Each that waits has a socket's buffers, which the budget does not count.
        if sum(hold._client == self._client for hold, _, _ in waiting.values()) < _MOST_WAITING:
            turn = asyncio.get_running_loop().create_future()
            waiting[turn] = self, size, may_reach
            self._is_waiting = True
            budget._stalled += (own := collections.Counter({self._client: self.size}))
            try:
                await asyncio.wait([turn], timeout=self._patience)
            finally:
                del waiting[turn]
                self._is_waiting = False
                budget._stalled -= own
            if turn.done():
                return
        message = (
            "The proxy has no memory free for this body now "
            f"({self._limit / 2**20:g} MiB, body_memory_mib); try again shortly."
        )
        raise Reject(message, 503, code="memory_full", headers={"Retry-After": "1"})

    def shrink(self, size: int = 0) -> None:
        if (change := size - self.size) < 0:
            self.size = size
            if not size and self._budget._overdrawn.get(self._client) is self:
                del self._budget._overdrawn[self._client]
            self._budget._change(self._client, change)

    async def grow_reply(self, size: int, length: int | None, limit: int, objects: int = 0) -> None:
        """Make room for this request's reply: once as it is read, and once as parsed or sent.

        `objects` is what its many values would take on top. Room for them is taken now, since
        replies that had all been read could only wait for each other.
        """
        if self._reply is None:
            self._reply = Hold(self._budget, self._client, self._limit, self._patience, True)
        needed = 2 * size + objects
        await self._reply.grow(needed, needed * likely_size(size, length, limit) // size)

    def note_unparsed_reply(self, size: int) -> None:
        if self._reply is not None:
            self._reply.shrink(2 * size)

    def release(self) -> None:
        self.shrink()
        if self._reply is not None:
            self._reply.shrink()


def likely_size(so_far: int, length: int | None, limit: int) -> int:
    """A body of unknown length is taken for the largest only once it has proved large."""
    return min(length or (limit if so_far > _PROVEN_LARGE else so_far), limit)
