"""The settings that servers and embedded models have in common."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tokenweir.util.units import Limit, Seconds

IdleTime = Annotated[Seconds, Meta(gt=0, description="leave it out for never")]


@dataclass(kw_only=True)
class Queueing:
    #: The most requests at the backend at once, over all its replicas.
    max_concurrent: Limit | None = None
    #: The most that wait for a place.
    max_queue: Annotated[int, Meta(ge=0)] | None = None
    #: Let client keys share the prefix cache, which shows each what the others have sent.
    shared_cache: bool = False

    def __post_init__(self) -> None:
        if self.max_queue is not None and not self.max_concurrent:
            raise ValueError("max_queue: needs max_concurrent")
