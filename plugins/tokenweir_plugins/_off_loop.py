"""Keep long work on a large JSON value from stalling other requests' streams."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
# Python walks this many members in about a millisecond.
_LARGE = 2000
_CHARACTERS_PER_MEMBER = 16


async def in_thread_if_large(json: Any, work: Callable[[], _Result]) -> _Result:
    return await asyncio.to_thread(work) if _is_large(json) else work()


def _is_large(json: Any) -> bool:
    size, unseen = 0, [json]
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            size += len(value) // _CHARACTERS_PER_MEMBER
        elif isinstance(value, dict | list) and (size := size + len(value)) <= _LARGE:
            unseen += value.values() if isinstance(value, dict) else value
        if size > _LARGE:
            return True
    return False
