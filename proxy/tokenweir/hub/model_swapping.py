"""Which models are loaded, and whose turn it is when there is no room for all."""

import asyncio
import collections
import math
from typing import Protocol


class Loadable(Protocol):
    #: Where it listens. Of those with the same address, one is loaded at a time.
    address: str

    def load(self) -> None:
        """Start loading."""

    def unload(self) -> asyncio.Task[None]:
        """Start unloading. The memory is free when the task is done."""


class ModelSwapper:
    def __init__(self) -> None:
        self.limit: int | None = None
        #: Loaded or loading, least recently used first.
        self._resident: list[Loadable] = []
        self._line: list[tuple[Loadable, asyncio.Future[None]]] = []
        self._users: collections.Counter[Loadable] = collections.Counter()
        #: Models load one at a time, each sizing its cache by the memory that the others left.
        self.loading = asyncio.Lock()
        self.unloading: set[asyncio.Task[None]] = set()

    async def enter(self, model: Loadable) -> None:
        """Wait for the model's turn. It then stays until `leave`."""
        turn = asyncio.get_running_loop().create_future()
        self._line.append((model, turn))
        self._advance()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._advance()
            else:
                self.leave(model)
            raise

    def holds(self, model: Loadable) -> bool:
        return model in self._resident

    def leave(self, model: Loadable) -> None:
        self._users[model] -= 1
        self._advance()

    def unload_if_unused(self, model: Loadable) -> None:
        if model in self._resident and not self._users[model]:
            self._unload(model)
            self._advance()

    def forget(self, model: Loadable) -> None:
        """It has been closed for good."""
        if model in self._resident:
            self._resident.remove(model)
        del self._users[model]
        self._advance()

    def _unload(self, model: Loadable) -> None:
        self._resident.remove(model)
        self.unloading.add(task := model.unload())
        task.add_done_callback(self.unloading.discard)

    def _advance(self) -> None:
        """A model that must make way takes no requests that came after the one it makes way for."""
        line = [(model, turn) for model, turn in self._line if not turn.cancelled()]
        making_way: list[Loadable] = []
        shut_out: list[Loadable] = []
        for model, turn in line:
            if turn.done() or model in making_way or model in shut_out:
                continue
            if model in self._resident:
                self._admit(model, turn)
            elif self._find_room(model, making_way):
                self._resident.append(model)
                model.load()
                # All that wait for it, or each pair of requests would cost a swap.
                for wanted, waiting in line:
                    if wanted is model:
                        self._admit(model, waiting)
            else:
                shut_out.append(model)
        self._line = [(model, turn) for model, turn in line if not turn.done()]

    def _find_room(self, wanted: Loadable, making_way: list[Loadable]) -> bool:
        if rival := next((each for each in self._resident if each.address == wanted.address), None):
            if self._users[rival] or rival in making_way:
                making_way.append(rival)
                return False
            self._unload(rival)
            return True
        if len(self._resident) < (self.limit or math.inf):
            return True
        staying = [model for model in self._resident if model not in making_way]
        if unused := [model for model in staying if not self._users[model]]:
            self._unload(unused[0])
            return True
        making_way += staying[:1]
        return False

    def _admit(self, model: Loadable, turn: asyncio.Future[None]) -> None:
        self._users[model] += 1
        self._resident.remove(model)
        self._resident.append(model)
        turn.set_result(None)
