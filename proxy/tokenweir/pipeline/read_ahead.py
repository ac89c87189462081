"""Take a stream off its backend while a plugin is waiting for a further request.

A stream that is not read keeps its model loaded and its slot taken, and the further request may be
waiting for just those.
"""

import asyncio

from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.net.body_budget import UNCOUNTED, Hold
from tokenweir.pipeline.pipe import Pipe
from tokenweir.util.errors import Reject


class ReadAhead(Pipe):
    def __init__(self, upstream: UpstreamResponse, hold: Hold, limit: int) -> None:
        super().__init__(upstream.status, upstream.headers)
        self.length, self.end_is_marked = upstream.length, upstream.end_is_marked
        self._upstream = upstream
        self.task = asyncio.create_task(self._read(hold, limit))

    async def _read(self, hold: Hold, limit: int) -> None:
        try:
            while data := await self._upstream.read():
                self.write(data)
                if self.size > UNCOUNTED and not await self._has_room(hold, limit):
                    await self.drain()
        except Reject as cut:
            self.end(cut)
        finally:
            self._upstream.close()
            self.end()

    async def _has_room(self, hold: Hold, limit: int) -> bool:
        try:
            await hold.grow_reply(self.size, None, limit)
        except Reject:
            return False
        return self.size <= limit

    def expect_end(self) -> None:
        self._upstream.expect_end()

    def _let_go(self) -> None:
        super()._let_go()
        self._upstream.close()
