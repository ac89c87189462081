"""The engine's OpenAI-compatible HTTP, which only the proxy talks to."""

import asyncio
import threading
from typing import Any

from aiohttp import web

from tokenweir.config.engine import CLIENT_HEADER, ENDPOINTS
from tokenweir.engine.clients import Client, Clients
from tokenweir.engine.endpoints.generate import Generator
from tokenweir.engine.endpoints.pooling import Pooler
from tokenweir.engine.endpoints.replies import json_response
from tokenweir.engine.grammar.constraints import CONSTRAINT_FIELDS
from tokenweir.engine.grammar.matcher import STACK_SIZE
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

_LONG_BODY = 4096
_SLOW_TO_PREPARE = frozenset(
    {*CONSTRAINT_FIELDS, "structured_outputs", "tools", "functions", "dry_multiplier", "options"}
)
_PREPARE_SECONDS = 60
# Roughly what a waiting request takes: its connection and jobs, and its body as objects and tokens.
_BYTES_A_REQUEST, _BYTES_A_BODY_BYTE = 2**16, 16
# An image in base64 takes less, since it stays one string and then becomes bytes.
_BYTES_AN_IMAGE_BYTE, _BASE64, _MOST_IMAGES_COUNTED = 3, b";base64,", 1000


class Api:
    def __init__(self, service: Generator | Pooler) -> None:
        self._service: Any = service
        threading.stack_size(STACK_SIZE)
        self._clients = Clients()
        # Even a short request can hold an image that takes long to decode.
        takes_images = isinstance(service, Generator) and service.takes_images
        self._long_body = 0 if takes_images else _LONG_BODY

    async def listen(self, socket_path: str) -> asyncio.Server:
        # The proxy has applied its own limits already.
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            max_line_size=2**20,
            max_field_size=2**20,
        )
        self._watching = asyncio.create_task(self._service.watchdog.watch())
        loop = asyncio.get_running_loop()
        return await loop.create_unix_server(server, socket_path, backlog=4096)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if http.path == "/health":
            if self._service.watchdog.is_stuck:
                return json_response({"status": "stuck"}, 503)
            return json_response({"status": "ok"})
        if http.path == "/figures":
            is_generator = isinstance(self._service, Generator)
            return json_response(self._service.figures() if is_generator else {})
        name, admit = http.headers.get(CLIENT_HEADER, ""), self._clients.admit
        try:
            with admit(name, _BYTES_A_REQUEST + _BYTES_AN_IMAGE_BYTE * (http.content_length or 0)):
                data = await http.content.read()
            with admit(name, _memory_for(data)) as client:
                order = await self._prepare(data, http.path, client)
                del data
                if isinstance(order, dict):
                    return json_response(order)
                answer: web.StreamResponse = await self._service.answer(http, order, client)
                return answer
        except Reject as refusal:
            return json_response(refusal.json, refusal.status, refusal.headers)

    async def _prepare(self, data: bytes, path: str, client: Client) -> object:
        if (prepare := self._service.endpoints.get(ENDPOINTS[path])) is None:
            message = f"This model {self._service.ability}, and cannot answer on {path}."
            raise Reject(message, param="model", code="unsupported_parameter")
        if len(data) <= self._long_body and _SLOW_TO_PREPARE.isdisjoint(body := jsonio.loads(data)):
            return prepare(body)
        try:
            async with asyncio.timeout(_PREPARE_SECONDS):
                return await client.run(lambda: prepare(jsonio.loads(data)))
        except TimeoutError:
            message = (
                f"The prompt and constraints were not prepared within {_PREPARE_SECONDS} seconds; "
                "send simpler ones, or fewer at once."
            )
            raise Reject(message, 422, code="request_too_complex") from None


def _memory_for(body: bytes) -> int:
    in_images = end = 0
    for _ in range(_MOST_IMAGES_COUNTED):
        if (start := body.find(_BASE64, end)) < 0:
            break
        end = max(start + 1, body.find(b'"', start))
        in_images += end - start
    others = len(body) - in_images
    return _BYTES_A_REQUEST + _BYTES_AN_IMAGE_BYTE * in_images + _BYTES_A_BODY_BYTE * others
