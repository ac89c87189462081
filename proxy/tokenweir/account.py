"""One request on a client key's account: let in under its quota, and charged at the end."""

import re
from typing import Any

from tokenweir.config import Config
from tokenweir.exchange import Exchange
from tokenweir.shared.hub import Hub
from tokenweir.shared.lease import Lease

_FREE = ("models", "tokenize", "other")
_CHARACTERS_A_TOKEN = 4
_TOKENS_AN_ATTACHMENT = 1000
_BASE64_START = re.compile(r"data:[\w/+.-]+;base64,|[A-Za-z0-9+/]{2000}")
_PROMPT_FIELDS = (
    *("messages", "prompt", "input", "system", "instructions", "tools", "functions", "suffix"),
    *("query", "documents", "texts", "content", "input_prefix", "input_suffix", "input_extra"),
)


class Account:
    def __init__(self, config: Config, exchange: Exchange) -> None:
        """Raises a 401 unless the request has a valid key."""
        self.name = exchange.key_name = config.keys.authenticate(exchange.headers)
        self.key = config.keys.by_name[self.name]
        self._redis = config.redis
        self._exchange = exchange
        self._lease: Lease | None = None

    async def open(self, hub: Hub) -> None:
        exchange, quota = self._exchange, self.key.quota
        if quota is None or exchange.endpoint == "models":
            return
        estimate = 0
        if quota.tokens_per_minute:
            # So that a client that hangs up is charged by the server's own count.
            exchange.running_usage = True
            estimate = _estimate_prompt(exchange.body)
        self._lease = await hub.admit(self.name, quota, estimate, self._redis)

    def close(self) -> tuple[int, int]:
        """Charge for the input and output tokens, and return them."""
        exchange, stats = self._exchange, self._exchange.stats
        is_served = exchange.outcome in ("ok", "cancelled") and exchange.backend is not None
        prompt = stats.input_tokens
        if prompt is None and (is_served or stats.has_output) and exchange.endpoint not in _FREE:
            prompt = _estimate_prompt(exchange.body)
        if self._lease is not None:
            self._lease.release((prompt or 0) + stats.output_tokens)
        return prompt or 0, stats.output_tokens


def _estimate_prompt(body: dict[str, Any]) -> int:
    """Roughly the tokens of a request, for when no server has counted them."""
    characters = 0
    pending = [body[name] for name in _PROMPT_FIELDS if name in body]
    while pending:
        value = pending.pop()
        if type(value) is str:
            is_attachment = len(value) > 4000 and _BASE64_START.match(value) and " " not in value
            characters += (
                _TOKENS_AN_ATTACHMENT * _CHARACTERS_A_TOKEN if is_attachment else len(value)
            )
        elif type(value) is dict:
            pending += value.values()
        elif type(value) is list and value and type(value[0]) is int:
            characters += len(value) * _CHARACTERS_A_TOKEN
        elif type(value) is list:
            pending += value
    return -(-characters // _CHARACTERS_A_TOKEN)
