"""A mock backend's settings. Apart from mock.py, which needs the config that holds them."""

from dataclasses import dataclass

from tokenweir.apis.endpoints import Endpoint


@dataclass
class MockOptions:
    mock: bool
    apis: list[Endpoint] | None = None
    reply: str | None = None
    tokens_per_second: float | None = None

    def __post_init__(self) -> None:
        if not self.mock:
            raise ValueError("mock: must be true; for a real backend, give url or model instead")
        if self.tokens_per_second is not None and self.tokens_per_second <= 0:
            raise ValueError("tokens_per_second: must be more than 0")
