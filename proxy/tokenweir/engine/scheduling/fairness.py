"""Whose turn it is: the clients' lines for a slot, and who steps back for another."""

import collections
from collections.abc import Iterable

from tokenweir.engine.scheduling.sequence import Sequence


class Lines:
    """The waiting sequences. Each client has a line of its own, oldest first."""

    def __init__(self) -> None:
        #: The client that has waited longest comes first.
        self.by_client: dict[str, collections.deque[Sequence]] = {}

    def __bool__(self) -> bool:
        return bool(self.by_client)

    def add(self, sequence: Sequence) -> None:
        self.by_client.setdefault(sequence.client, collections.deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        line = self.by_client.pop(sequence.client, collections.deque())
        line.appendleft(sequence)
        self.by_client[sequence.client] = line

    def remove(self, sequence: Sequence) -> None:
        line = self.by_client.pop(sequence.client)
        line.remove(sequence)
        if line:
            self.by_client[sequence.client] = line

    def drop_abandoned(self) -> None:
        for client, line in list(self.by_client.items()):
            for sequence in line:
                if sequence.job.abandoned:
                    sequence.close()
            if left := collections.deque(each for each in line if not each.is_closed):
                self.by_client[client] = left
            else:
                del self.by_client[client]


def by_client(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups: dict[str, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.client, []).append(sequence)
    return groups


def gives_up_slot(running: list[Sequence], client: str, held: int) -> Sequence | None:
    """Who steps back for a client that holds this many slots. `running` is oldest first."""
    others = by_client(each for each in running if each.client != client)
    most = max(others.values(), key=len, default=[])
    if len(most) > held + 1:
        return most[-1]
    # There are more clients than slots, so they go round.
    return None if held else next((each for each in running if each.has_had_turn), None)


def gives_up_cells(running: list[Sequence], waiting: Sequence) -> Sequence | None:
    """Who steps back for a sequence that does not fit in the KV cache."""
    others = by_client(running)
    own = others.pop(waiting.client, [])
    largest_first = sorted(others.values(), key=_cells, reverse=True)
    if largest_first and _cells(largest_first[0][:-1]) >= _cells([*own, waiting]):
        return largest_first[0][-1]
    if own:
        return None
    candidates = (each for group in largest_first for each in reversed(group))
    return next((each for each in candidates if each.has_had_turn), None)


def newest_of_largest(running: list[Sequence]) -> Sequence:
    """Who steps back when the running sequences have outgrown the KV cache."""
    return max(by_client(running).values(), key=_cells)[-1]


def _cells(sequences: list[Sequence]) -> int:
    return sum(len(each.tokens) for each in sequences)


class Rests:
    """Logprobs, grammars and some samplers take the host's time, while every stream waits.

    A client that took more of it than the model did sits out steps until the others have had
    as much.
    """

    def __init__(self) -> None:
        self._owed: dict[str, float] = {}
        self._step_seconds = 0.0

    def note_step(self, seconds: float, host_seconds: dict[str, float]) -> None:
        self._step_seconds = seconds
        owed = self._owed
        for client, taken in host_seconds.items():
            owed[client] = owed.get(client, 0) + taken
        self._owed = {client: each - seconds for client, each in owed.items() if each > seconds}

    def awake(self, ready: list[Sequence]) -> list[Sequence]:
        if not self._owed:
            return ready
        awake = [each for each in ready if self._owed.get(each.client, 0) < self._step_seconds]
        if not awake:
            self._owed.clear()
        return awake or ready
