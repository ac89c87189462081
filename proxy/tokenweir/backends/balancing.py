"""The order in which a backend's replicas are offered a request."""

import hashlib
from typing import Any

from tokenweir.backends.replica import Replica
from tokenweir.config.model import Balance

# A replica is overloaded when it has this much more to do than the least busy one.
_SPILL_RATIO, _SPILL_MARGIN = 1.5, 4
_PROMPT_CHARACTERS = 512
_OPENING_ROLES = ("system", "developer")


class Balancer:
    def __init__(self, balance: Balance) -> None:
        self._balance = balance
        self._turn = -1

    def order(self, replicas: list[Replica], body: dict[str, Any]) -> list[Replica]:
        if self._balance == "prefix" and (conversation := _conversation(body)):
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


def _conversation(body: dict[str, Any]) -> bytes | None:
    """A digest of what stays the same from turn to turn, and differs between conversations."""
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    if isinstance(named := body.get("prompt_cache_key"), str) and named:
        texts = [named]
    elif not turns:
        return None
    elif isinstance(turns, list) and isinstance(turns[0], dict):
        texts = [_text(body.get("system") or body.get("instructions"))]
        for turn in turns:
            texts.append(_text(turn))
            if not isinstance(turn, dict) or turn.get("role") not in _OPENING_ROLES:
                break
    elif "input" in body:
        texts = [_text(body.get("instructions")), _text(turns)]
    else:
        start = turns[:_PROMPT_CHARACTERS] if isinstance(turns, str | list) else turns
        texts = [str(start)[:_PROMPT_CHARACTERS]]
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).digest()


def _text(value: Any) -> str:
    """The text alone, since clients move marks such as `cache_control` from turn to turn."""
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text"))
    if isinstance(value, list):
        return "".join(map(_text, value))
    return value if isinstance(value, str) else ""
