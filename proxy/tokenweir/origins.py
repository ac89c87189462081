"""Web pages as clients: which origins may call, and the CORS headers that let them."""

import ipaddress
from fnmatch import fnmatchcase

from aiohttp import web

from tokenweir.config import Config
from tokenweir.errors import Reject


def cors_headers(config: Config, request: web.BaseRequest) -> dict[str, str]:
    """For a request from a listed origin; otherwise none."""
    origin = request.headers.get("Origin")
    if not origin or not any(fnmatchcase(origin.lower(), allowed) for allowed in config.cors):
        return {}
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def preflight(config: Config, request: web.BaseRequest) -> web.Response | None:
    """A browser asks before it sends a key, so this needs none."""
    method = request.headers.get("Access-Control-Request-Method")
    if not method or not (allowing := cors_headers(config, request)):
        return None
    allowing["Access-Control-Allow-Methods"] = method
    allowing["Access-Control-Allow-Headers"] = request.headers.get(
        "Access-Control-Request-Headers", ""
    )
    return web.Response(status=204, headers=allowing | {"Access-Control-Max-Age": "600"})


def check(config: Config, request: web.BaseRequest, holds_key: bool) -> None:
    """Any page can POST text to localhost without asking, and we read text as JSON."""
    origin = request.headers.get("Origin")
    if origin is None or not (holds_key or config.cors) or cors_headers(config, request):
        return
    scheme, _, host = origin.partition("://")
    if origin != "null" and scheme not in ("http", "https"):
        return  # An app or an extension, which the user installed.
    # A page can point its own name at this machine, and so pass for one of ours.
    if host != request.host or not (config.keys or _cannot_be_repointed(request.url.host or "")):
        message = "A web page on this origin may not use the proxy; `cors:` lists those that may."
        raise Reject(message, 403, code="origin_not_allowed")


def _cannot_be_repointed(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return True
