from dataclasses import dataclass

from tokenweir import Exchange, hookimpl


@dataclass
class CapTokens:
    """Let no reply run past `limit` tokens."""

    limit: int = 1024

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        exchange.max_output_tokens = min(exchange.max_output_tokens or self.limit, self.limit)
