"""The engine's OpenAI-compatible HTTP, which only the proxy talks to."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from tokenweir import jsonio
from tokenweir.engine.constraints import CONSTRAINT_FIELDS
from tokenweir.engine.embedder import Embedder
from tokenweir.engine.generator import Generator
from tokenweir.engine.guide import STACK_SIZE
from tokenweir.engine.options import ENDPOINTS
from tokenweir.errors import Reject

_LONG_BODY = 4096
_SLOW_TO_PREPARE = frozenset({*CONSTRAINT_FIELDS, "structured_outputs", "tools", "functions"})


class Api:
    def __init__(self, service: Generator | Embedder) -> None:
        self._service: Any = service
        threading.stack_size(STACK_SIZE)
        self._helpers = ThreadPoolExecutor(4, "prepare")

    async def listen(self, socket_path: str) -> None:
        # The proxy has applied its own limits already.
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            max_line_size=2**20,
            max_field_size=2**20,
        )
        await asyncio.get_running_loop().create_unix_server(server, socket_path, backlog=4096)
        self._watching = asyncio.create_task(self._service.watchdog.watch())

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if http.path == "/health":
            is_stuck = self._service.watchdog.is_stuck
            return _json_response(
                {"status": "stuck" if is_stuck else "ok"}, 503 if is_stuck else 200
            )
        try:
            order = await self._prepare(await http.content.read(), ENDPOINTS[http.path])
            answer: web.StreamResponse | dict[str, Any] = await self._service.answer(http, order)
        except Reject as refusal:
            return _json_response(refusal.json, refusal.status)
        return _json_response(answer) if isinstance(answer, dict) else answer

    async def _prepare(self, data: bytes, endpoint: str) -> object:
        if endpoint not in self._service.endpoints:
            does = "makes embeddings" if endpoint != "embeddings" else "generates text"
            message = f"This model {does}, and cannot answer on the {endpoint} endpoint."
            raise Reject(message, param="model", code="unsupported_parameter")
        body, prepare = jsonio.loads(data), self._service.prepare
        if len(data) > _LONG_BODY or not _SLOW_TO_PREPARE.isdisjoint(body):
            return await asyncio.wrap_future(self._helpers.submit(prepare, body, endpoint))
        return prepare(body, endpoint)


def _json_response(json: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=jsonio.dumps(json), status=status, content_type="application/json")
