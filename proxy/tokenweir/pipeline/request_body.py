"""Read a client's request: its JSON, or the start of a body that is relayed as it comes."""

import asyncio
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.net import headers
from tokenweir.net.body_budget import Hold
from tokenweir.net.upload import COPIES, BodyReader, Upload
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

MAX_DEPTH = 200
# Parsing holds up every other stream, for a time that follows the values more than the bytes.
MAX_VALUES = 2_000_000
_SOUND_TYPES = ("audio/", "video/", "application/octet-stream")
LARGE = 4 * 2**20
# Bytes of memory for a parsed value, with its key, and for a request apart from its body.
_A_VALUE, _A_REQUEST = 100, 32 * 1024
_WORTH_MEASURING, _QUICK_TO_MEASURE = 2**20, 20_000
_CONTAINERS = frozenset({dict, list})


@dataclass(slots=True)
class RequestBody:
    #: The body when it is not a JSON object. None when `exchange.body` is the body.
    opaque: bytes | Upload | None
    model: str | None
    hold: Hold
    #: That of a JSON body, in bytes.
    size: int = 0
    _was_sent: bool = False

    def encode(self, exchange: Exchange, json: dict[str, Any]) -> bytes | Upload:
        """The body to send on.

        JSON is always written anew, so that the backend reads just what the plugins saw, even if
        the client repeated a key.
        """
        if self.opaque is None:
            if not headers.is_json(exchange.headers):
                exchange.headers["Content-Type"] = "application/json"
            headers.forget_digests(exchange.headers)
            return jsonio.dumps(json)
        if isinstance(self.opaque, Upload):
            self.opaque.rename_model(exchange.body.get("model"))
        return self.opaque

    async def note_grown(self, size: int) -> None:
        await self.hold.grow(self.hold.size + COPIES * max(size - self.size, 0))
        self.size = size

    def note_sent(self) -> None:
        """The copy that was sent is no longer in memory."""
        if not self._was_sent:
            self._was_sent = True
            self.hold.shrink(max(self.hold.size - self.size, self.size))

    def close(self) -> None:
        if isinstance(self.opaque, Upload):
            self.opaque.close()


async def read_request(
    request: web.BaseRequest,
    exchange: Exchange,
    config: Config,
    hold: Hold,
    needs_model: bool,
    on_bytes: Callable[[bytes, bool], None] | None,
) -> RequestBody:
    """Read the body, and put its JSON in `exchange.body`. `on_bytes` is `Observer.received`."""
    api = exchange._target.api
    needs_json = api.takes_json
    if not (request.body_exists or needs_json):
        await hold.grow(_A_REQUEST)
        return RequestBody(b"", request.query.get("model"), hold)
    kind = headers.media_type(request.headers)
    is_form = kind == "multipart/form-data"
    is_sound = api.takes_uploads and (is_form or kind.startswith(_SOUND_TYPES))
    may_stream = is_sound or not (needs_json or headers.is_json(request.headers))
    reader = BodyReader(
        request, config.max_body, config.timeouts.request, hold, is_held=not may_stream
    )
    pieces = []
    if may_stream:
        await hold.grow(_A_REQUEST)
        start = await reader.read()
        while needs_json and len(start) < 64 and (more := await reader.read()):
            start += more
        pieces = [start]
        # On an inference endpoint, JSON under another content type is still JSON.
        if not needs_json or start.lstrip(b" \t\r\n\xef\xbb\xbf")[:1] not in (b"{", b""):
            if on_bytes:
                on_bytes(start, len(start) == reader.length)
            upload = await Upload.begin(reader, start, is_form, needs_model)
            return RequestBody(upload, upload.model or request.query.get("model"), hold)
    pieces = await reader.read_rest(pieces)
    size = reader.size
    if not hold.try_to_grow(least := COPIES * size + _A_REQUEST):
        await hold.grow(least)
    if reader.length is None:
        hold.shrink(least)  # It counted a decompressor too.
    try:
        if size > MAX_VALUES:
            await _refuse_too_many_values(pieces)
        pieces[:] = [data := b"".join(pieces)]
        if on_bytes:
            on_bytes(data, True)
        body, memory = await _parse(data, hold)
        if memory > size and not hold.try_to_grow(memory := memory + least - size):
            del body  # What waits must hold no more than the budget knows of.
            await hold.grow(memory)
            body, _ = await _parse(data, hold)
        if size > LARGE:
            await let_streams_run()
    except Reject as refusal:
        if needs_json or refusal.status == 503:
            raise
        return RequestBody(b"".join(pieces), request.query.get("model"), hold)
    exchange.body = body
    model = body.get("model")
    return RequestBody(None, model if isinstance(model, str) else None, hold, size)


async def read_content(
    request: web.BaseRequest, exchange: Exchange, config: Config, hold: Hold
) -> RequestBody:
    """Read a body of any kind into `exchange.content`, and a JSON object into `.body` too."""
    reader = BodyReader(request, config.max_body, config.timeouts.request, hold, is_held=True)
    pieces = await reader.read_rest([]) if request.body_exists else []
    await hold.grow(least := COPIES * reader.size + _A_REQUEST)
    exchange.content = data = b"".join(pieces)
    try:
        await _refuse_too_many_values(pieces)
        body, memory = await _parse(data, hold)
    except Reject:
        return RequestBody(data, None, hold)
    await hold.grow(least + memory - len(data))
    exchange.body = body
    return RequestBody(None, None, hold, len(data))


async def hold_copy(body: dict[str, Any], size: int, hold: Hold) -> RequestBody:
    """For the body of a further request, which is in memory already."""
    await hold.grow(COPIES * size + _A_REQUEST)
    model = body.get("model")
    return RequestBody(None, model if isinstance(model, str) else None, hold, size)


async def _parse(data: bytes, hold: Hold) -> tuple[dict[str, Any], int]:
    """The body, and about how much memory it takes."""
    if (size := len(data)) <= LARGE:
        body, is_standard = _load(data)
        return body, _measure(body, data, is_standard) if size > 2 * MAX_DEPTH else size
    async with hold.unmeasured:
        await let_streams_run()
        body, is_standard = _load(data)
        await let_streams_run()
        return body, _measure(body, data, is_standard)


def _load(data: bytes) -> tuple[dict[str, Any], bool]:
    """The body, and whether it is all of built-in types."""
    is_standard = True
    try:
        try:
            body = jsonio.loads_standard(data)
        except ValueError:
            body, is_standard = jsonio.loads(data), False
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        message = f"The request body is not valid JSON: {error if data else 'it is empty'}"
        raise Reject(message, code="invalid_json") from None
    if not isinstance(body, dict):
        raise Reject("The request body must be a JSON object.", code="invalid_json")
    return body, is_standard


async def _refuse_too_many_values(pieces: list[bytes]) -> None:
    marks = 0
    for piece in pieces:
        # Looking for a byte is many times quicker than counting it, and base64 has none of these.
        marks += sum(piece.count(mark) for mark in b"[{," if mark in piece)
        if marks > MAX_VALUES:
            message = f"The request body has over {MAX_VALUES:,} commas and opening brackets."
            raise Reject(message, 413, code="request_too_large")
        await asyncio.sleep(0)


def _measure(body: dict[str, Any], data: bytes, is_standard: bool) -> int:
    """Refuse a body that is nested too deeply. Returns about how much memory it takes."""
    level: list[Any] = [body]
    values, measured = 0, 0 if len(data) > _WORTH_MEASURING else None
    for depth in range(MAX_DEPTH, 0, -1):
        # The collector lists a whole level's members in one call, far quicker than a walk.
        level = gc.get_referents(*level)
        values += len(level)
        if measured is not None:
            is_quick = values < _QUICK_TO_MEASURE
            measured = measured + sum(map(sys.getsizeof, level)) if is_quick else None
        # Built-in scalars refer to nothing, so they fall away by themselves.
        if depth == 1 or not is_standard:
            level = [each for each in level if type(each) in _CONTAINERS]
        if level:
            continue
        if measured is not None:
            return max(measured, len(data))
        # One emoji makes Python give four bytes to every character of its string.
        may_be_wide = len(data) > _WORTH_MEASURING and (not data.isascii() or b"\\u" in data)
        return len(data) * (4 if may_be_wide else 1) + values * _A_VALUE
    raise _too_deep()


def _too_deep() -> Reject:
    message = f"The request body is nested too deeply; the limit is {MAX_DEPTH} levels."
    return Reject(message, code="invalid_json")


async def let_streams_run() -> None:
    """Between the long steps of a large request. A token needs a few turns of the loop."""
    await asyncio.sleep(0.001)
