"""A request's body as it arrives, within the limits, and uploads that are never held whole."""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import Self

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from tokenweir.net import compression
from tokenweir.net.body_budget import Hold, likely_size
from tokenweir.util.errors import Reject

# The `model` field of a multipart form, as in an audio upload.
_ANY_MODEL_FIELD = re.compile(rb"name\*?\s{0,8}=[^\r\n=]{0,16}?\bmodel\b", re.IGNORECASE)
_FORM_MODEL = re.compile(
    rb'\r\ncontent-disposition: *form-data; *name="?model"?\r\n'
    rb"(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,500})\r\n",
    re.IGNORECASE,
)
_LONGEST_FIELD = 2048
_PIECE = 256 * 1024
_SPOOL_IN_BODIES = 16
#: A body is in memory as parsed, as it is sent, and as it is kept for another attempt.
COPIES = 3


class BodyReader:
    def __init__(
        self, request: web.BaseRequest, max_body: int, patience: float, hold: Hold, is_held: bool
    ) -> None:
        encoding = request.headers.get(hdrs.CONTENT_ENCODING, "")
        try:
            self._read = compression.unpacking(encoding, request.content.readany)
        except KeyError:
            message = f"Content-Encoding {encoding!r} is not supported; use gzip, zstd or none."
            raise Reject(message, 415, code="unsupported_encoding") from None
        self.size, sent_length = 0, request.content_length
        self.hold = hold
        self._window = compression.window_size(encoding) if encoding else 0
        #: The size that the body will have, if that is known.
        self.length = None if encoding else sent_length
        self.max_body = max_body
        self._patience = patience
        self._content = request.content
        # What passes straight through needs no limit, unless a little can unpack to a lot.
        self._is_limited = is_held or bool(encoding)
        if self._is_limited and (sent_length or 0) > self.max_body:
            raise self._too_large()
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self, deadline: float | None = None) -> bytes:
        """The next piece, or b"" at the end."""
        if self._window and not self.size:
            await self.hold.grow(self._window)
        try:
            if self._content.is_eof():
                piece = await self._read()
            else:
                async with asyncio.timeout_at(deadline or self._deadline()):
                    piece = await self._read()
        except TimeoutError:
            message = f"The request did not arrive within {self._patience:g} s (timeouts.request)."
            raise Reject(message, 408, code="request_timeout") from None
        except (web.RequestPayloadError, HttpProcessingError, compression.BadCoding):
            message = "The request body does not match its Content-Encoding or Transfer-Encoding."
            raise Reject(message, code="invalid_body") from None
        self.size += len(piece)
        if self._is_limited and self.size > self.max_body:
            raise self._too_large()
        return piece

    async def read_rest(self, pieces: list[bytes]) -> list[bytes]:
        self._is_limited = True
        if self.length and not pieces and self._content.is_eof():  # As for most requests.
            self.size = self.length
            return [await self._read()]
        deadline = self._deadline()
        while piece := await self.read(deadline):
            pieces.append(piece)
            if self.size == self.length:
                break
            may_reach = COPIES * likely_size(self.size, self.length, self.max_body)
            await self.hold.grow(self.size + self._window, may_reach)
        self._read = self._content.readany  # Lets go of the decompressor.
        return pieces

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._patience

    def _too_large(self) -> Reject:
        limit = f"{self.max_body / 2**20:g} MiB (max_body_mib)"
        return Reject(
            f"The request body is over the limit of {limit}.", 413, code="request_too_large"
        )


class Upload:
    """What was read to find the form's model waits in a file. The rest is relayed as it comes."""

    def __init__(self, reader: BodyReader) -> None:
        self.model: str | None = None
        #: Why the client's side failed, if it did.
        self.error: Reject | None = None
        self.on_progress: Callable[[], None] | None = None
        self.refuses_second_model = False
        self._reader = reader
        self._start = tempfile.SpooledTemporaryFile(4 * _PIECE)  # noqa: SIM115 (see close)
        self._field_at = 0
        self._model_span = (0, 0)
        self._model_as_sent = self._new_model = self._tail = b""

    @classmethod
    async def begin(
        cls, reader: BodyReader, first: bytes, is_form: bool, needs_model: bool
    ) -> Self:
        upload = cls(reader)
        try:
            upload._start.write(first)
            if is_form:
                await upload._find_model(first, needs_model)
        except BaseException:
            upload.close()
            raise
        return upload

    async def _find_model(self, window: bytes, insist: bool) -> None:
        reader = self._reader
        while not (field := _FORM_MODEL.search(window)):
            if not insist or not (piece := await reader.read()):
                return
            if reader.size > _SPOOL_IN_BODIES * reader.max_body:
                message = "In so large a form, the model field must come before the file."
                raise Reject(message, 413, "model", "request_too_large")
            # Temporary files are often in memory too.
            await reader.hold.grow(reader.size, reader.length or 0)
            self._start.write(piece)
            window = window[-_LONGEST_FIELD:] + piece
        offset = reader.size - len(window)
        self._field_at = offset + field.start()
        self._model_span = (offset + field.start(1), offset + field.end(1))
        self._model_as_sent = self._new_model = field[1]
        self.model = field[1].decode(errors="replace")

    def rename_model(self, model: object) -> None:
        if self.model is not None:
            self._new_model = model.encode() if isinstance(model, str) else self._model_as_sent

    @property
    def length(self) -> int | None:
        if self._reader.length is None:
            return None
        return self._reader.length + len(self._new_model) - len(self._model_as_sent)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        start, (before, after) = self._start, self._model_span
        start.seek(0)
        try:
            while piece := start.read(min(_PIECE, self._field_at - start.tell())):
                yield self._checked(piece)
            if field := start.read(before - self._field_at) + self._new_model:
                yield field
            start.seek(after)
            while piece := start.read(_PIECE) or await self._reader.read():
                if self.on_progress:
                    self.on_progress()
                yield self._checked(piece)
        except Reject as error:
            self.error = error
            raise

    def _checked(self, piece: bytes) -> bytes:
        if self.refuses_second_model:
            if _ANY_MODEL_FIELD.search(window := self._tail + piece):
                raise Reject("A form must name its model once.", param="model")
            self._tail = window[-64:]
        return piece

    def close(self) -> None:
        self._start.close()
