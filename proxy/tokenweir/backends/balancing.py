"""The order in which a backend's replicas are offered a request."""

import hashlib

from tokenweir.apis.prompts import conversation_digest
from tokenweir.backends.replica import Replica
from tokenweir.config.model import Balance
from tokenweir.core.exchange import Exchange

# A replica is overloaded when it has this much more to do than the least busy one.
_SPILL_RATIO, _SPILL_MARGIN = 1.5, 4


class Balancer:
    def __init__(self, balance: Balance) -> None:
        self._balance = balance
        self._turn = -1

    def order(self, replicas: list[Replica], exchange: Exchange) -> list[Replica]:
        if self._balance == "prefix" and (
            conversation := conversation_digest(exchange.body, exchange.headers)
        ):
            return _by_affinity(replicas, conversation)
        self._turn = turn = (self._turn + 1) % len(replicas)
        in_turn = replicas[turn:] + replicas[:turn]
        if self._balance == "round_robin":
            return in_turn
        return sorted(in_turn, key=lambda replica: replica.load)


def _by_affinity(replicas: list[Replica], conversation: bytes) -> list[Replica]:
    """Rendezvous hashing: copies of the proxy agree, and a lost replica moves only its own."""
    most = min(replica.load for replica in replicas) * _SPILL_RATIO + _SPILL_MARGIN

    def rank(replica: Replica) -> tuple[bool, bytes]:
        draw = hashlib.blake2b(str(replica.url).encode(), key=conversation, digest_size=8)
        return replica.load >= most, draw.digest()

    return sorted(replicas, key=rank)
