"""What one process keeps from config to config."""

from tokenweir.hub.hub import Hub
from tokenweir.net.body_budget import BodyBudget
from tokenweir.pipeline.observer import NewObserver
from tokenweir.pipeline.unseen_output import UnseenOutput
from tokenweir.telemetry.access_log import AccessLog
from tokenweir.telemetry.metrics import Metrics


class Services:
    def __init__(self, hub: Hub | None = None) -> None:
        """`hub` is the main process's, in a worker."""
        self._owns_hub = hub is None
        self.hub = Hub() if hub is None else hub
        self.metrics = Metrics()
        self.body_budget = BodyBudget()
        self.unseen_output = UnseenOutput()
        self.access_log = AccessLog()
        self.new_observer: NewObserver | None = None

    async def close(self) -> None:
        await self.unseen_output.close()
        self.access_log.close()
        if self._owns_hub:
            await self.hub.close()
