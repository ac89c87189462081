"""A mock backend's settings. Apart from backends/mock.py, which imports the config."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tokenweir.apis.endpoints import Endpoint


@dataclass
class MockOptions:
    mock: bool
    apis: list[Endpoint] | None = None
    reply: str | None = None
    tokens_per_second: Annotated[float, Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        if not self.mock:
            raise ValueError("mock: must be true; for a real backend, give url or model instead")
