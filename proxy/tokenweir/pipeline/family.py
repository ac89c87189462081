"""Keep a request and its further requests from waiting for what one of them holds."""

import asyncio
from typing import TYPE_CHECKING

from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.places import Place, Places

if TYPE_CHECKING:
    from tokenweir.pipeline.further import FurtherHandler

# Most further requests have ended by then, and so cost no reading ahead.
_READ_AHEAD_AFTER = 0.25


class Family:
    """A client's request, and all the further requests under it."""

    _timer: asyncio.TimerHandle | None = None
    _kept_place: Place | None = None

    def __init__(self, root: RequestHandler) -> None:
        self.root = root
        self.running: set[FurtherHandler] = set()
        self.places = (root._failover and root._failover.places) or Places(root._router)
        if root._failover:
            root._failover.places = self.places

    def add(self, handler: "FurtherHandler") -> None:
        self.running.add(handler)
        if self._timer is None:
            self._look_later()

    def remove(self, handler: "FurtherHandler") -> None:
        self.running.remove(handler)
        if self._timer is not None and not self.running:
            self._timer.cancel()
            self._timer = None

    def keep_place(self, place: Place) -> None:
        """At the backend that the client asked for, so that the next round need not queue again."""
        root = self.root
        route = root._router.match(root._exchange.model)
        is_own = route and route.destinations[0].backend == place.pool.name
        if is_own and not self._kept_place and root._exchange.outcome is None:
            self._kept_place = place
            place.users.append(None)

    def leave_kept_place(self) -> None:
        if self._kept_place:
            self.places.leave(self._kept_place, None)
            self._kept_place = None

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_READ_AHEAD_AFTER, self._make_way)

    def _make_way(self) -> None:
        """A request that has not begun to answer may be waiting for what the others hold."""
        is_waiting = self.places.is_waiting
        if is_waiting or not all(each._exchange.stats.has_output for each in self.running):
            for handler in (self.root, *self.running):
                if handler._stream:
                    handler._stream.read_ahead()
                if handler._download and handler._asker:
                    handler._asker.make_way()
            for further in self.running:
                further.buffer_more()
        if is_waiting:
            # Whoever has the place that it waits for may be waiting for one of these.
            self.leave_kept_place()
            for handler in (self.root, *self.running):
                if handler._failover:
                    handler._failover.leave_idle_place()
        self._look_later()
