from dataclasses import dataclass
from typing import Literal

from tokenweir import Exchange, Reject, hookimpl
from tokenweir_plugins._extension_fields import (
    EXTENSION_FIELDS,
    GUIDES,
    conflict,
    is_off,
    object_at,
)

_OF_INTEREST = EXTENSION_FIELDS | {"nvext"}


@dataclass
class MergeNvext:
    """Move the sampling and guided_* fields of `nvext` to the root of the request."""

    prefer: Literal["nvext", "root"] = "nvext"

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        body = exchange.body
        if _OF_INTEREST.isdisjoint(body) or not exchange.generates:
            return
        nvext = body.get("nvext")
        if isinstance(nvext, dict) and not EXTENSION_FIELDS.isdisjoint(nvext):
            for name in [name for name in nvext if name in EXTENSION_FIELDS]:
                value = nvext.pop(name)
                wins = self.prefer == "nvext" and not is_off(name, value)
                if value is not None and (wins or is_off(name, body.get(name))):
                    body[name] = value
            if not nvext:
                del body["nvext"]
        if EXTENSION_FIELDS.isdisjoint(body):
            return
        rivals = [name for name in GUIDES if not is_off(name, body.get(name))]
        if object_at(body, "response_format").get("type") not in (None, "text"):
            rivals.append("response_format")
        if len(rivals) > 1:
            raise conflict(*rivals[:2])
        least, most = body.get("min_tokens"), exchange.max_output_tokens
        if isinstance(least, int | float) and most is not None and least > most:
            message = f"min_tokens must not be above max_tokens ({most}), got {least}"
            raise Reject(message, param="min_tokens", code="invalid_value")
