"""Refuse the requests that would get round a key or a plugin."""

from fnmatch import fnmatchcase

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.config.keys import Key
from tokenweir.config.model import Config
from tokenweir.config.plugins import DEFAULTS
from tokenweir.core.exchange import Exchange
from tokenweir.net.upload import Upload
from tokenweir.pipeline import origins
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.util.errors import Reject


def check_path(config: Config, request: web.BaseRequest, target: Target, holds_key: bool) -> None:
    if holds_key:
        origins.guard_held_key(config, request)
    if target.climbs:
        raise Reject("A path must not contain '..'.", code="invalid_path")
    if not target.passthrough:
        return
    if any(fnmatchcase(target.path, pattern) for pattern in config.passthrough):
        return
    if config.keys:
        reason = "it could get round a client key's limits"
    elif holds_key:
        reason = "the proxy holds this backend's key"
    elif _is_plain_get(request) or all(p.built_in and p.name in DEFAULTS for p in config.plugins):
        return
    else:
        reason = "it could get round a plugin"
    raise Reject(
        f"{request.method} {target.path} is not passed through, because {reason}. "
        "To allow it, list the path under `passthrough:` in the config.",
        403,
        code="passthrough_not_allowed",
    )


def check_models(
    key: Key, request: web.BaseRequest, exchange: Exchange, request_body: RequestBody
) -> None:
    """Every name that some server might take for the model."""
    api = exchange._target.api
    if not api.is_known and request_body.opaque:
        # Ollama, for one, reads a body as JSON whatever its label.
        message = "This key is limited to some models, so on this path it can send only JSON."
        raise Reject(message, 403, "model", "model_not_allowed")
    if request_body.model is not None or api.takes_json:
        key.check(request_body.model)
    # Servers written in Go read JSON's keys in any case.
    others = [value for name, value in exchange.body.items() if name.lower() == "model"]
    for model in [*others, *request.query.getall("model", ())]:
        key.check(None if model is None else str(model))
    if isinstance(request_body.opaque, Upload):
        request_body.opaque.refuses_second_model = True


def _is_plain_get(request: web.BaseRequest) -> bool:
    plain = not request.body_exists and "Upgrade" not in request.headers
    return plain and request.method in ("GET", "HEAD", "OPTIONS")
