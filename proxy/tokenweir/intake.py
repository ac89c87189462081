"""Read a client's request: its JSON, or the start of a body that is relayed as it comes."""

import asyncio
import gc
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tokenweir import headers, jsonio
from tokenweir.config import Config
from tokenweir.errors import Reject
from tokenweir.exchange import Exchange
from tokenweir.upload import BodyReader, Upload

MAX_DEPTH = 200
# Parsing holds up every other stream, for a time that follows the values more than the bytes.
MAX_VALUES = 2_000_000
_SOUND_TYPES = ("audio/", "video/", "application/octet-stream")
LARGE = 4 * 2**20
_CONTAINERS = frozenset({dict, list})


@dataclass(slots=True)
class Intake:
    #: The body when it is not a JSON object. None when `exchange.body` is the body.
    opaque: bytes | Upload | None
    model: str | None

    def encode(self, exchange: Exchange, added: dict[str, Any] | None) -> bytes | Upload:
        """The body to send on.

        JSON is always written anew, so that the backend reads just what the plugins saw, even if
        the client repeated a key.
        """
        if self.opaque is None:
            if not headers.is_json(exchange.headers):
                exchange.headers["Content-Type"] = "application/json"
            headers.forget_digests(exchange.headers)
            return jsonio.dumps(exchange.body | added if added else exchange.body)
        if isinstance(self.opaque, Upload):
            self.opaque.rename_model(exchange.body.get("model"))
        return self.opaque

    def close(self) -> None:
        if isinstance(self.opaque, Upload):
            self.opaque.close()


async def read_request(
    request: web.BaseRequest, exchange: Exchange, config: Config, needs_model: bool
) -> Intake:
    """Read the body, and put its JSON in `exchange.body`."""
    needs_json = exchange.endpoint not in ("models", "other")
    if not (request.body_exists or needs_json):
        return Intake(b"", request.query.get("model"))
    kind = headers.media_type(request.headers)
    is_form = kind == "multipart/form-data"
    is_sound = exchange.endpoint == "audio" and (is_form or kind.startswith(_SOUND_TYPES))
    may_stream = is_sound or not (needs_json or headers.is_json(request.headers))
    reader = BodyReader(request, config, is_held=not may_stream)
    pieces = []
    if may_stream:
        start = await reader.read()
        while needs_json and len(start) < 64 and (more := await reader.read()):
            start += more
        pieces = [start]
        # On an inference endpoint, JSON under another content type is still JSON.
        if not needs_json or start.lstrip(b" \t\r\n\xef\xbb\xbf")[:1] not in (b"{", b""):
            upload = await Upload.begin(reader, start, is_form, needs_model)
            return Intake(upload, upload.model or request.query.get("model"))
    pieces = await reader.read_rest(pieces)
    try:
        exchange.body = await _parse(pieces, reader.size)
    except Reject:
        if needs_json:
            raise
        return Intake(b"".join(pieces), request.query.get("model"))
    model = exchange.body.get("model")
    return Intake(None, model if isinstance(model, str) else None)


async def _parse(pieces: list[bytes], size: int) -> dict[str, Any]:
    brackets = await _count_brackets(pieces) if size > MAX_VALUES else size // 2
    data = b"".join(pieces)
    if size > LARGE:
        await let_streams_run()
    is_standard = True
    try:
        try:
            body = jsonio.loads_standard(data)
        except ValueError:
            body, is_standard = jsonio.loads(data), False
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        message = f"The request body is not valid JSON: {error if size else 'it is empty'}"
        raise Reject(message, code="invalid_json") from None
    if not isinstance(body, dict):
        raise Reject("The request body must be a JSON object.", code="invalid_json")
    if size > LARGE:
        await let_streams_run()
    if brackets > MAX_DEPTH:
        _refuse_too_deep(body, is_standard)
    return body


async def _count_brackets(pieces: list[bytes]) -> int:
    """Count the opening brackets, and refuse a body that may have too many values."""
    brackets = commas = 0
    for piece in pieces:
        # Looking for a byte is many times quicker than counting it, and base64 has none of these.
        square, curly, comma = (piece.count(mark) if mark in piece else 0 for mark in b"[{,")
        brackets += square + curly
        commas += comma
        if brackets + commas > MAX_VALUES:
            message = f"The request body has over {MAX_VALUES:,} commas and opening brackets."
            raise Reject(message, 413, code="request_too_large")
        await asyncio.sleep(0)
    return brackets


def _refuse_too_deep(body: dict[str, Any], is_standard: bool) -> None:
    level: list[Any] = [body]
    for depth in range(MAX_DEPTH, 0, -1):
        # The collector lists a whole level's members in one call, far quicker than a walk.
        level = gc.get_referents(*level)
        # Built-in scalars refer to nothing, so they fall away by themselves.
        if depth == 1 or not is_standard:
            level = [each for each in level if type(each) in _CONTAINERS]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> Reject:
    message = f"The request body is nested too deeply; the limit is {MAX_DEPTH} levels."
    return Reject(message, code="invalid_json")


async def let_streams_run() -> None:
    """Between the long steps of a large request. A token needs a few turns of the loop."""
    await asyncio.sleep(0.001)
