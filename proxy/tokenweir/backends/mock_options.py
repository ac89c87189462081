"""A mock backend's settings. Apart from mock.py, which needs the config that holds them."""

from dataclasses import dataclass


@dataclass
class MockOptions:
    mock: bool
