"""Read a client's request: its JSON, or the bytes that stand in for it."""

import re
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tokenweir import headers, jsonio
from tokenweir.errors import Reject
from tokenweir.exchange import Exchange

# The `model` field of a multipart form, as in an audio upload.
_FORM_MODEL = re.compile(
    rb'(\r\ncontent-disposition: *form-data; *name="?model"?\r\n'
    rb"(?:[^\r\n]+\r\n){0,8}\r\n)([^\r\n]*)",
    re.IGNORECASE,
)


@dataclass(slots=True)
class Intake:
    #: The body when it is not a JSON object. None when `exchange.body` is the body.
    opaque: bytes | None
    model: str | None

    def encode(self, exchange: Exchange, added: dict[str, Any] | None) -> bytes:
        """The body to send on.

        JSON is always written anew, so that the backend reads just what the plugins saw, even if
        the client repeated a key.
        """
        if self.opaque is None:
            if not headers.is_json(exchange.headers):
                exchange.headers["Content-Type"] = "application/json"
            return jsonio.dumps(exchange.body | added if added else exchange.body)
        model = exchange.body.get("model")
        if isinstance(model, str) and model != self.model:
            return _FORM_MODEL.sub(lambda field: field[1] + model.encode(), self.opaque, count=1)
        return self.opaque


async def read_request(request: web.BaseRequest, exchange: Exchange, max_body: int) -> Intake:
    """Read the body, and put its JSON in `exchange.body`."""
    data = await _read_body(request, max_body) if request.body_exists else b""
    is_form = headers.media_type(request.headers) == "multipart/form-data"
    optional = exchange.endpoint in ("models", "other") or (
        exchange.endpoint == "audio" and is_form and data.lstrip().startswith(b"--")
    )
    if not optional or (data and headers.is_json(request.headers)):
        try:
            exchange.body = _parse(data)
        except Reject:
            if not optional:
                raise
        else:
            model = exchange.body.get("model")
            return Intake(None, model if isinstance(model, str) else None)
    field = _FORM_MODEL.search(data) if is_form else None
    return Intake(data, field[2].decode(errors="replace") if field else request.query.get("model"))


async def _read_body(request: web.BaseRequest, max_body: int) -> bytes:
    encoding = request.headers.get("Content-Encoding", "")
    if encoding.lower() not in headers.UNPACKED_ENCODINGS:
        message = f"Content-Encoding {encoding!r} is not supported; use gzip or none."
        raise Reject(message, 415, code="unsupported_encoding")
    if (request.content_length or 0) > max_body:
        raise _too_large(max_body)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    pieces, size = [], 0
    try:
        while piece := await request.content.readany():
            size += len(piece)
            if size > max_body:
                raise _too_large(max_body)
            pieces.append(piece)
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The request body does not match its Content-Encoding or Transfer-Encoding."
        raise Reject(message, code="invalid_body") from None
    return b"".join(pieces)


def _too_large(max_body: int) -> Reject:
    message = f"The request body is over the limit of {max_body / 2**20:g} MiB (max_body_mib)."
    return Reject(message, 413, code="request_too_large")


def _parse(data: bytes) -> dict[str, Any]:
    try:
        body = jsonio.loads(data)
    except RecursionError:
        raise Reject("The request body is nested too deeply.", code="invalid_json") from None
    except ValueError as error:
        problem = error if data else "it is empty"
        raise Reject(
            f"The request body is not valid JSON: {problem}", code="invalid_json"
        ) from None
    if not isinstance(body, dict):
        raise Reject("The request body must be a JSON object.", code="invalid_json")
    return body
