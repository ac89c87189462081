"""What one process keeps from config to config."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenweir.access_log import AccessLog
from tokenweir.metrics import Metrics
from tokenweir.shared.hub import Hub

if TYPE_CHECKING:
    from tokenweir.passage import Passage


class Services:
    def __init__(self, hub: Hub | None = None) -> None:
        """`hub` is the main process's, in a worker."""
        self._owns_hub = hub is None
        self.hub = Hub() if hub is None else hub
        self.metrics = Metrics()
        self.access_log = AccessLog()
        #: Called in place of `Passage`, with its arguments, where exchanges are traced.
        self.new_passage: Callable[..., Passage] | None = None

    async def close(self) -> None:
        self.access_log.close()
        if self._owns_hub:
            await self.hub.close()
