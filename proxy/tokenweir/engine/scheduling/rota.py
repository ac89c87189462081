"""Go round the clients, for work that only one can have done at a time."""

from tokenweir.engine.scheduling.fairness import by_client
from tokenweir.engine.scheduling.sequence import Sequence


class Rota:
    def __init__(self) -> None:
        #: The one that had the last turn is last.
        self._clients: list[str] = []

    def next_among(self, wanting: list[Sequence]) -> list[Sequence]:
        """The sequences of the client whose turn it is. A newcomer waits behind the others."""
        groups, last = by_client(wanting), self._clients[-1:]
        known = dict.fromkeys([*self._clients, *groups])
        first, *others = sorted(filter(groups.__contains__, known), key=last.__contains__)
        self._clients = [*others, first]
        return groups[first]
