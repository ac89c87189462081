"""The texts of a request."""

from tokenweir.apis.texts import Text, prompt_texts
from tokenweir.core.exchange import Exchange


def request_texts(exchange: Exchange) -> list[Text]:
    """Every text that the model would read, on any endpoint: the tools' descriptions come last."""
    return prompt_texts(exchange.body, exchange._target.api.prompt_roles)
