"""A step computes with one LoRA adapter, so sequences with different ones take turns."""

import time

from tokenweir.engine.llama.adapters import Adapter, use_adapter
from tokenweir.engine.llama.context import Context
from tokenweir.engine.scheduling.rota import Rota
from tokenweir.engine.scheduling.sequence import Sequence

# llama.cpp plans its graph anew at each change, so a turn lasts for several steps.
_TURN_SECONDS = 0.2


class AdapterTurns:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._current: Adapter | None = None
        self._rota = Rota()
        #: When each last began a turn.
        self._began: dict[Adapter | None, float] = {None: 0.0}

    def choose(self, ready: list[Sequence]) -> list[Sequence]:
        """Those that can share the next step. Clients get equal turns, whatever they ask for."""
        same = [each for each in ready if each.job.adapter is self._current]
        if len(same) == len(ready):
            return ready
        now = time.monotonic()
        if same and now - self._began[self._current] < _TURN_SECONDS:
            return same
        wanted = [each.job.adapter for each in self._rota.next_among(ready)]
        self._current = min(wanted, key=lambda adapter: self._began.get(adapter, -1))
        self._began[self._current] = now
        use_adapter(self._context.handle, self._current)
        return [each for each in ready if each.job.adapter is self._current]
