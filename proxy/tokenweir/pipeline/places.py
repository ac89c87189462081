"""Places in backends' queues. A request and its further requests take one in each between them."""

import asyncio

from tokenweir.backends.pool import Pool
from tokenweir.backends.router import Router
from tokenweir.hub.lease import SharedLease
from tokenweir.util.errors import Reject


class _Wait:
    def __init__(self) -> None:
        self.is_over = asyncio.Event()
        self.refusal: Reject | None = None


class Places:
    def __init__(self) -> None:
        self._held: dict[Pool, SharedLease] = {}
        #: None while only one request is waiting for that place.
        self._awaited: dict[Pool, _Wait | None] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    async def take(self, router: Router, pool: Pool, client: str) -> SharedLease:
        while pool in self._awaited:
            self._awaited[pool] = wait = self._awaited[pool] or _Wait()
            await wait.is_over.wait()
            if busy := wait.refusal:
                raise Reject(busy.message, busy.status, code=busy.code, headers=busy.headers)
        if (place := self._held.get(pool)) and place.users:
            return place.share()
        self._awaited[pool], refusal = None, None
        try:
            self._held[pool] = place = SharedLease(await router.take_place(pool, client))
        except Reject as error:
            refusal = error
            raise
        finally:
            if others := self._awaited.pop(pool):
                others.refusal = refusal
                others.is_over.set()
            del refusal  # Its traceback refers to this frame.
        return place
