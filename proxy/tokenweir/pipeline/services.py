"""What one process keeps from config to config."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenweir.hub.hub import Hub
from tokenweir.net.body_budget import BodyBudget
from tokenweir.pipeline.unseen_output import UnseenOutput
from tokenweir.telemetry.access_log import AccessLog
from tokenweir.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from tokenweir.pipeline.handler import RequestHandler


class Services:
    def __init__(self, hub: Hub | None = None) -> None:
        """`hub` is the main process's, in a worker."""
        self._owns_hub = hub is None
        self.hub = Hub() if hub is None else hub
        self.metrics = Metrics()
        self.body_budget = BodyBudget()
        self.unseen_output = UnseenOutput()
        self.access_log = AccessLog()
        #: Called in place of `RequestHandler`, with its arguments, where exchanges are traced.
        self.new_handler: Callable[..., RequestHandler] | None = None

    async def close(self) -> None:
        await self.unseen_output.close()
        self.access_log.close()
        if self._owns_hub:
            await self.hub.close()
