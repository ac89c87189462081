"""The one shape in which the hub hands things out."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Lease(NamedTuple):
    #: To be called once. A quota's takes the tokens that were used.
    release: Callable[..., None]
    value: Any = None
