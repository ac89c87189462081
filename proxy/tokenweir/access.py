"""Refuse the requests that would get round a key or a plugin."""

from fnmatch import fnmatchcase

from aiohttp import web

from tokenweir.config import Config
from tokenweir.endpoints import Target
from tokenweir.errors import Reject


def check(config: Config, request: web.BaseRequest, target: Target, holds_key: bool) -> None:
    if holds_key and _is_from_another_site(request):
        message = "A web page on another origin may not use the key that this proxy holds."
        raise Reject(message, 403, code="origin_not_allowed")
    if target.climbs:
        raise Reject("A path must not contain '..'.", code="invalid_path")
    if not target.passthrough:
        return
    if any(fnmatchcase(target.path, pattern) for pattern in config.passthrough):
        return
    if holds_key:
        reason = "the proxy holds this backend's key"
    elif _is_plain_get(request) or all(plugin.built_in for plugin in config.plugins):
        return
    else:
        reason = "it could get round a plugin"
    raise Reject(
        f"{request.method} {target.path} is not passed through, because {reason}. "
        "To allow it, list the path under `passthrough:` in the config.",
        403,
        code="passthrough_not_allowed",
    )


def _is_plain_get(request: web.BaseRequest) -> bool:
    plain = not request.body_exists and "Upgrade" not in request.headers
    return plain and request.method in ("GET", "HEAD", "OPTIONS")


def _is_from_another_site(request: web.BaseRequest) -> bool:
    """Any page can POST text to localhost without asking, and we read text as JSON."""
    origin = request.headers.get("Origin", "")
    scheme, _, host = origin.partition("://")
    return origin == "null" or (scheme in ("http", "https") and host != request.host)
