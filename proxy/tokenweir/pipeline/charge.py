"""What a request costs its key in tokens, which may be more than the client was seen to get."""

import asyncio
from dataclasses import dataclass

from tokenweir.apis.prompts import choices_in, estimate_prompt
from tokenweir.core.exchange import Exchange


@dataclass(slots=True)
class Charge:
    #: With the cached tokens.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    #: Whether a count is the proxy's estimate rather than the backend's.
    estimated: bool = False
    #: For a response that runs on in the background: the whole charge, once it has ended.
    final: "asyncio.Future[Charge] | None" = None

    @staticmethod
    def of(exchange: Exchange) -> "Charge":
        """From `on_finish`. It is nothing if no backend had to work."""
        noted: Charge | None = exchange.state.get(Charge)
        if noted is not None:
            return noted
        if exchange.backend is None or exchange.outcome == "answered":
            return Charge()
        return seen_so_far(exchange, is_served=exchange.outcome == "cancelled")

    @staticmethod
    def at_most(exchange: Exchange, unlimited: int) -> "Charge":
        """Before the request is sent. `unlimited` stands for an output that has no limit."""
        most = most_output(exchange)
        return Charge(prompt_tokens(exchange), 0, unlimited if most is None else most, True)


def seen_so_far(exchange: Exchange, is_served: bool) -> Charge:
    """`is_served` says that the backend read the prompt, though nothing came back to show it."""
    stats = exchange.stats
    charge = Charge(
        stats.input_tokens or 0, stats.cached_tokens or 0, stats.output_tokens, stats.estimated
    )
    is_served = is_served or exchange.outcome == "ok" or stats.has_output
    if stats.input_tokens is None and is_served and exchange._target.api.is_inference:
        charge.input_tokens, charge.estimated = prompt_tokens(exchange), True
    return charge


def most_output(exchange: Exchange) -> int | None:
    limit = exchange.max_output_tokens if exchange.generates else 0
    return None if limit is None else limit * choices_in(exchange.body)


def prompt_tokens(exchange: Exchange) -> int:
    return estimate_prompt(exchange.body, exchange._target.api.prompt_roles)
