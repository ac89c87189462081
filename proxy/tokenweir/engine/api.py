"""The engine's OpenAI-compatible HTTP, which only the proxy talks to."""

import asyncio
import contextlib
import os
import time
from typing import Any

from aiohttp import web

from tokenweir import jsonio
from tokenweir.engine.generation import Generation
from tokenweir.engine.model import Model
from tokenweir.engine.request import Request, StreamOptions, read_request, unsupported
from tokenweir.engine.sampling import recommended_sampling
from tokenweir.engine.scheduler import Scheduler
from tokenweir.engine.template import ChatTemplate
from tokenweir.errors import Reject
from tokenweir.event import Event
from tokenweir.shapes import DONE

Json = dict[str, Any]
_CHAT_PATHS = ("/v1/chat/completions", "/chat/completions")
_LONG_BODY = 4096


class Api:
    def __init__(self, model: Model, model_id: str) -> None:
        self._model = model
        self._model_id = model_id
        self._loaded_at = int(time.time())
        self._scheduler = Scheduler(model)
        self._defaults = recommended_sampling(model)
        words = model.vocabulary
        self._template = ChatTemplate(
            model.metadata("tokenizer.chat_template"),
            bos=words.text_of(words.bos),
            eos=words.text_of(words.eos),
        )

    async def listen(self, socket_path: str) -> None:
        await self._scheduler.warm.wait()
        # The proxy has applied its own limits already.
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            max_line_size=2**20,
            max_field_size=2**20,
        )
        await asyncio.get_running_loop().create_unix_server(server, socket_path, backlog=4096)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            if http.method == "POST" and http.path in (*_CHAT_PATHS, "/v1/completions"):
                return await self._generate(http, chat=http.path in _CHAT_PATHS)
            if http.path == "/v1/models":
                return _json_response({"object": "list", "data": [self._listing()]})
            if http.path in ("/v1/embeddings", "/v1/responses", "/v1/messages"):
                raise unsupported("model", f"the endpoint {http.path}")
            raise Reject(
                f"The embedded engine has no {http.method} {http.path}; it answers POST "
                "/v1/chat/completions and /v1/completions.",
                404,
                code="unknown_url",
            )
        except Reject as refusal:
            return _json_response(refusal.json, refusal.status)

    def _listing(self) -> Json:
        return {
            "id": self._model_id,
            "object": "model",
            "created": self._loaded_at,
            "owned_by": "tokenweir",
            "max_model_len": self._model.context_length,
        }

    async def _generate(self, http: web.BaseRequest, chat: bool) -> web.StreamResponse:
        data = await http.content.read()
        if len(data) > _LONG_BODY:
            request, generation = await asyncio.to_thread(self._prepare, data, chat)
        else:
            request, generation = self._prepare(data, chat)
        if not generation.finish_reason:
            self._scheduler.submit(generation.job)
        shape = _Shape(chat, bool(request.stream), self._model_id)
        try:
            if request.stream:
                options = request.stream_options or StreamOptions()
                return await _stream(http, generation, shape, options)
            pieces = []
            while not generation.finish_reason:
                pieces.append(await generation.next_text())
            reply = shape.with_choice("".join(pieces), generation.finish_reason, role=True)
            return _json_response(reply | {"usage": generation.usage})
        finally:
            generation.job.abandoned = True

    def _prepare(self, data: bytes, chat: bool) -> tuple[Request, Generation]:
        request = read_request(jsonio.loads(data))
        if not chat:
            prompt = request.prompt_text
        elif request.messages:
            prompt = self._template.render(request.messages, self._model.vocabulary.defuse)
        else:
            raise Reject("messages is required", param="messages")
        return request, Generation(self._model, request, prompt, self._defaults)


class _Shape:
    """The JSON of one reply, or of its chunks."""

    def __init__(self, chat: bool, streamed: bool, model_id: str) -> None:
        self.chat = chat
        self._member = "delta" if streamed else "message"
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        self.envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model_id,
        }

    def with_choice(self, text: str, finish_reason: str | None, role: bool = False) -> Json:
        said: Json = {"text": text}
        if self.chat:
            message = {"content": text} if text else {}
            said = {self._member: {"role": "assistant", "content": text} if role else message}
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        return {**self.envelope, "choices": [choice]}


async def _stream(
    http: web.BaseRequest, generation: Generation, shape: _Shape, options: StreamOptions
) -> web.StreamResponse:
    def frame(chunk: Json, with_usage: bool | None = options.continuous_usage_stats) -> bytes:
        if with_usage:
            chunk["usage"] = generation.usage
        return Event(json=chunk)._encode()

    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        ready = frame(shape.with_choice("", None, role=True)) if shape.chat else b""
        while not generation.finish_reason:
            if text := await generation.next_text():
                ready += frame(shape.with_choice(text, None))
            if ready and not generation.finish_reason and generation.job.tokens.empty():
                await response.write(ready)
                ready = b""
        ready += frame(shape.with_choice("", generation.finish_reason))
        if options.include_usage:
            ready += frame({**shape.envelope, "choices": []}, with_usage=True)
        await response.write_eof(ready + DONE)
    return response


def _json_response(json: Json, status: int = 200) -> web.Response:
    return web.Response(body=jsonio.dumps(json), status=status, content_type="application/json")
