"""What one process keeps from config to config."""

from tokenweir.access_log import AccessLog
from tokenweir.metrics import Metrics
from tokenweir.shared.hub import Hub


class Services:
    def __init__(self, hub: Hub | None = None) -> None:
        """`hub` is the main process's, in a worker."""
        self._owns_hub = hub is None
        self.hub = Hub() if hub is None else hub
        self.metrics = Metrics()
        self.access_log = AccessLog()

    async def close(self) -> None:
        self.access_log.close()
        if self._owns_hub:
            await self.hub.close()
