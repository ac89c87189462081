"""Refuse the requests that would get round a key or a plugin."""

from fnmatch import fnmatchcase

from aiohttp import web

from tokenweir import origins
from tokenweir.config import Config
from tokenweir.endpoints import Target
from tokenweir.errors import Reject
from tokenweir.exchange import Exchange
from tokenweir.intake import Intake
from tokenweir.keys import Key
from tokenweir.loader import DEFAULTS
from tokenweir.upload import Upload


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


def check_models(key: Key, request: web.BaseRequest, exchange: Exchange, intake: Intake) -> None:
    """Every name that some server might take for the model."""
    if exchange.endpoint == "other" and intake.opaque:
        # Ollama, for one, reads a body as JSON whatever its label.
        message = "This key is limited to some models, so on this path it can send only JSON."
        raise Reject(message, 403, "model", "model_not_allowed")
    if intake.model is not None or exchange.endpoint not in ("models", "other"):
        key.check(intake.model)
    # Servers written in Go read JSON's keys in any case.
    others = [value for name, value in exchange.body.items() if name.lower() == "model"]
    for model in [*others, *request.query.getall("model", ())]:
        key.check(None if model is None else str(model))
    if isinstance(intake.opaque, Upload):
        intake.opaque.refuses_second_model = True


def _is_plain_get(request: web.BaseRequest) -> bool:
    plain = not request.body_exists and "Upgrade" not in request.headers
    return plain and request.method in ("GET", "HEAD", "OPTIONS")
