"""Web pages as clients: which may call, and the CORS headers that let them.

Any page can make a browser POST text to this machine without asking first, and can point a host
name of its own here. A server behind the proxy cannot see either, so the proxy has to check.
"""

import functools
import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from aiohttp import hdrs, web
from multidict import istr

from tokenweir.config.model import Config
from tokenweir.net.proxy_env import is_private
from tokenweir.util.errors import Reject

_FETCH_SITE = istr("Sec-Fetch-Site")
# How a container reaches its host. No one can register a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def admit(config: Config, request: web.BaseRequest) -> dict[str, str] | None:
    """Raise a 403 for a page or host name that is not allowed. Returns a page's CORS headers."""
    sent = request.headers
    if config.checks_host and not _is_ours(config, host := sent.get(hdrs.HOST, "")):
        message = (
            f"The host name {_name_in(host)[:100]!r} is not this machine's own. "
            "To allow it, list it under `allowed_hosts:` in the config."
        )
        raise Reject(message, 403, code="host_not_allowed")
    origin = sent.get(hdrs.ORIGIN)
    if origin is None:
        # A page can also send a GET without naming itself, as for an image or a frame.
        if _FETCH_SITE in sent and _is_embedded_by_another_site(request):
            page = re.match(r"[^/]+//[^/]*", sent.get(hdrs.REFERER, ""))
            _check(config, request, page[0] if page else "null")
        return None
    _check(config, request, origin)
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def guard_held_key(config: Config, request: web.BaseRequest) -> None:
    """Without client keys, being on this machine does not let a page spend a backend's key."""
    origin = request.headers.get(hdrs.ORIGIN)
    if origin is not None and not config.keys and not _is_trusted(config, request, origin):
        raise _refusal(origin)


def preflight(config: Config, request: web.BaseRequest) -> web.Response | None:
    """A browser asks before it sends a key, so this needs none."""
    sent = request.headers
    if not (method := sent.get("Access-Control-Request-Method")):
        return None
    try:
        allowing = admit(config, request)
    except Reject:
        return None  # It is refused, and logged, like any other request.
    if allowing is None:
        return None
    allowing["Access-Control-Allow-Methods"] = method
    allowing["Access-Control-Allow-Headers"] = sent.get("Access-Control-Request-Headers", "")
    return web.Response(status=204, headers=allowing | {"Access-Control-Max-Age": "600"})


def _check(config: Config, request: web.BaseRequest, origin: str) -> None:
    name = _name_in(origin.partition("://")[2])
    is_local = name == "0.0.0.0" or (_cannot_be_repointed(name) and is_private(name))
    if not (is_local or _is_trusted(config, request, origin)):
        raise _refusal(origin)


def _is_trusted(config: Config, request: web.BaseRequest, origin: str) -> bool:
    """Whether it is listed, an app or extension that the user installed, or the proxy itself."""
    origin = origin.lower()
    if any(fnmatchcase(origin, allowed) for allowed in config.cors):
        return True
    scheme, has_scheme, host = origin.partition("://")
    if has_scheme and scheme not in ("http", "https"):
        return True
    is_same = bool(has_scheme) and host == request.headers.get(hdrs.HOST, "").lower()
    return is_same and (bool(config.keys) or _is_ours(config, host))


def _is_embedded_by_another_site(request: web.BaseRequest) -> bool:
    """Following a link is the user's doing. Desktop apps' own calls have the mode `cors`."""
    sent = request.headers
    is_embedded = sent.get("Sec-Fetch-Mode") != "cors" and sent.get("Sec-Fetch-Dest") != "document"
    return is_embedded and sent[_FETCH_SITE] in ("cross-site", "same-site")


def _is_ours(config: Config, host: str) -> bool:
    if _is_this_machine(host):
        return True
    name = _name_in(host)
    listed = (config.listen.host.lower(), *config.allowed_hosts)
    return any(fnmatchcase(name, allowed) for allowed in listed)


@functools.lru_cache(maxsize=64)
def _is_this_machine(host: str) -> bool:
    name = _name_in(host)
    return _cannot_be_repointed(name) or name in (
        "",
        socket.gethostname().lower(),
        *_CONTAINER_HOSTS,
    )


def _name_in(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")


def _cannot_be_repointed(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return f".{name}".endswith(".localhost")
    return True


def _refusal(origin: str) -> Reject:
    message = (
        f"A web page on {origin[:100]!r} may not use the proxy. "
        "To allow it, list that origin under `cors:` in the config."
    )
    return Reject(message, 403, code="origin_not_allowed")
