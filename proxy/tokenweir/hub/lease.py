"""The one shape in which the hub hands things out."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self


class Lease(NamedTuple):
    #: To be called once. A quota's takes the tokens that were used.
    release: Callable[..., None]
    value: Any = None


class SharedLease:
    """It is released when the last of its users has let go, with the sum of what they used."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self.value = lease.value
        self.users = 1
        self._used: tuple[int, ...] = ()

    def share(self) -> Self:
        self.users += 1
        return self

    def release(self, *used: int) -> None:
        if self._used:
            used = tuple(map(sum, itertools.zip_longest(used, self._used, fillvalue=0)))
        self._used = used
        self.users -= 1
        if not self.users:
            self._lease.release(*used)
