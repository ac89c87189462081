"""The settings that servers and embedded models have in common."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Queueing:
    #: The most requests at the backend at once, over all its replicas.
    max_concurrent: int | None = None
    #: The most that wait for a place.
    max_queue: int | None = None
    #: Let client keys share the prefix cache, which shows each what the others have sent.
    shared_cache: bool = False

    def __post_init__(self) -> None:
        if self.max_concurrent is not None and self.max_concurrent < 1:
            raise ValueError("max_concurrent: must be at least 1; leave it out for no limit")
        if self.max_queue is not None and (self.max_queue < 0 or not self.max_concurrent):
            raise ValueError("max_queue: must be 0 or more, and needs max_concurrent")
