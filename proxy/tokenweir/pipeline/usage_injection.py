"""Ask a backend for the token counts that the stats need."""

from tokenweir.apis.optional_usage import ExtraUsage as ExtraUsage
from tokenweir.apis.optional_usage import ask_for_usage
from tokenweir.core.exchange import Exchange


def extra_usage(exchange: Exchange, dialect: str | None) -> ExtraUsage | None:
    url = exchange.backend.url if exchange.backend else None
    return ask_for_usage(exchange._target.api, exchange.body, dialect, url, exchange.running_usage)
