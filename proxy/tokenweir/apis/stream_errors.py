"""A server that fails after its 200 says so in an event, which another server may make good."""

import re

from tokenweir.net.event import Event

_SERVERS_FAULT = re.compile(
    r"429|5\d\d|api_error|slow_down|.*(overload|server_?error|rate_?limit|unavailable|timeout).*",
    re.IGNORECASE,
)


def is_servers_fault(event: Event) -> bool:
    """Whether an error event is the like of a 429 or 5xx, and not about the request."""
    json = event._peek()
    holder = json["response"] if isinstance(json.get("response"), dict) else json
    error = holder["error"] if isinstance(holder.get("error"), dict) else holder
    labels = [str(error.get(name))[:100] for name in ("code", "type", "error_type")]
    return not re.fullmatch(r"4(?!29)\d\d", labels[0]) and any(
        map(_SERVERS_FAULT.fullmatch, labels)
    )
