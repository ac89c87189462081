"""Which plugin's code is running. All share one `Exchange`, whose `store` and `ask` must know."""

from contextvars import ContextVar
from dataclasses import dataclass

from tokenweir.core.store import Store


@dataclass(frozen=True, eq=False)
class Caller:
    """One entry of a chain. It holds none of the plugin, since a task may outlive a reload."""

    name: str
    store: Store


#: Set before a hook is called. A task that the hook starts inherits it.
current: ContextVar[Caller | None] = ContextVar("caller", default=None)


def of(what: str) -> Caller:
    if (caller := current.get()) is None:
        raise RuntimeError(f"{what} works in a plugin's hooks, and in the tasks that they start")
    return caller
