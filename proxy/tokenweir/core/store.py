"""A plugin's own values and counters, which outlive a request, a worker and a reload."""

import hashlib
import math
from typing import Any, Literal, NamedTuple, Protocol, overload

from tokenweir.util import jsonio

LARGEST_VALUE = 2**20
_LONGEST_NAME = 200
# Redis adds up whole numbers exactly only so far.
_LARGEST_AMOUNT = 2**63
_LONGEST_TTL = 10**10


class Operation(NamedTuple):
    #: `add` is a `set` that leaves an existing entry alone.
    kind: Literal["get", "set", "add", "incr", "delete"]
    name: bytes
    #: JSON: the value, or the amount.
    data: bytes = b""
    ttl: float | None = None


class Keeper(Protocol):
    async def use_store(self, plugin: str, operation: Operation, redis: str | None) -> bytes | None:
        """The entry's JSON: after an `incr`, and otherwise as it was before."""


class Store:
    """JSON values and counters by name. `ttl` is the number of seconds until one expires."""

    _keeper: Keeper | None = None
    _redis: str | None = None

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    async def get(self, name: str, default: Any = None) -> Any:
        data = await self._do("get", name)
        return default if data is None else jsonio.loads(data)

    async def set(
        self, name: str, value: Any, ttl: float | None = None, *, if_absent: bool = False
    ) -> bool:
        """Whether it was set, which with `if_absent` it is only if the name is free."""
        if len(data := jsonio.dumps(value)) > LARGEST_VALUE:
            raise ValueError(f"a stored value may have {LARGEST_VALUE:,} bytes, got {len(data):,}")
        return await self._do("add" if if_absent else "set", name, data, ttl) is None

    @overload
    async def incr(self, name: str, amount: int = 1, ttl: float | None = None) -> int: ...
    @overload
    async def incr(self, name: str, amount: float, ttl: float | None = None) -> float: ...
    async def incr(self, name: str, amount: float = 1, ttl: float | None = None) -> float:
        """Add in one step, and give the total. Only the call that begins a counter sets `ttl`."""
        if type(amount) not in (int, float) or not abs(amount) < _LARGEST_AMOUNT:
            raise ValueError(f"the amount must be a finite number below 2**63, got {amount!r}")
        if (data := await self._do("incr", name, jsonio.dumps(amount), ttl)) is None:
            raise TypeError(f"the store's {name!r} is not a number")
        total: float = jsonio.loads(data)
        return total

    async def delete(self, name: str) -> None:
        await self._do("delete", name)

    def _connect(self, keeper: Keeper, redis: str | None) -> None:
        self._keeper, self._redis = keeper, redis

    async def _do(
        self, kind: Any, name: str, data: bytes = b"", ttl: float | None = None
    ) -> bytes | None:
        if not isinstance(name, str):
            raise TypeError(f"a name in the store must be a str, not {type(name).__name__}")
        if ttl is not None and not 0 < ttl <= math.inf:
            raise ValueError(f"ttl must be a number of seconds above 0, or None, got {ttl!r}")
        if len(encoded := name.encode(errors="surrogatepass")) > _LONGEST_NAME:
            # No text starts with this byte, so no short name is the same.
            encoded = b"\xff" + hashlib.sha256(encoded).digest()
        assert self._keeper is not None
        operation = Operation(kind, encoded, data, ttl and float(min(ttl, _LONGEST_TTL)))
        return await self._keeper.use_store(self._plugin, operation, self._redis)
