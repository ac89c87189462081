"""The embeddings endpoint. The inputs of all clients take turns in shared steps."""

import asyncio
import base64
import collections
import queue
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec
import numpy as np
from aiohttp import web
from llama_cpp import llama_cpp
from numpy.typing import NDArray

from tokenweir.engine.clients import Client
from tokenweir.engine.endpoints.prompts import Prompt, PromptReader
from tokenweir.engine.endpoints.request import EmbeddingsRequest, read_request
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import context_for_embedding
from tokenweir.engine.scheduling.watchdog import Watchdog
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject

Json = dict[str, Any]
# Writing out more than this would hold up the other replies, so a thread does it.
_FEW_NUMBERS = 50_000


@dataclass(eq=False)
class _Order:
    request: EmbeddingsRequest
    inputs: list[Prompt]
    vectors: NDArray[np.float32]
    #: How many of the inputs have been put in a step.
    taken: int = 0
    abandoned: bool = False
    client: str = ""

    def __post_init__(self) -> None:
        self.done = asyncio.Event()


class Embedder:
    endpoints = ("embeddings",)

    def __init__(self, model: Model, loop: asyncio.AbstractEventLoop) -> None:
        """To be made on the thread that will call `run`."""
        self._model = model
        self._loop = loop
        self._context = context_for_embedding(model)
        self.layout = self._context.layout
        self._width = llama_cpp.llama_model_n_embd_out(model.handle)
        vocabulary = model.vocabulary
        self._inputs = PromptReader(vocabulary, self.layout.context, vocabulary.tokenize_input)
        # Attention spans the whole step, so its cost grows with the square of the step's size.
        self._packed_tokens = 2048 if model.gpus else 256
        self._arrivals: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        #: Each client's orders, and the tokens that it has had while it has been waiting.
        self._orders: dict[str, collections.deque[_Order]] = {}
        self._served: dict[str, int] = {}
        self.description = f"context {self.layout.context}, embeddings of {self._width}"
        self._step: list[tuple[_Order, int]] = []
        self.watchdog = Watchdog(self._has_work, on_gpu=bool(model.gpus))

    def _has_work(self) -> bool:
        return bool(self._step or self._orders) or not self._arrivals.empty()

    def prepare(self, body: Json, endpoint: str) -> _Order:
        request = read_request(body, endpoint, EmbeddingsRequest)
        if (request.dimensions or 0) > self._width:
            message = f"dimensions must be at most {self._width} for this model"
            raise Reject(message, param="dimensions")
        inputs = self._inputs.read(body.get("input"), "input")
        width = request.dimensions or self._width
        return _Order(request, inputs, np.empty((len(inputs), width), np.float32))

    async def answer(self, http: web.BaseRequest, order: _Order, client: Client) -> Json:
        order.client = client.name
        self._arrivals.put(order)
        try:
            await order.done.wait()
        finally:
            order.abandoned = True
        if order.vectors.size > _FEW_NUMBERS:
            return await client.run(self._reply, order)
        return self._reply(order)

    def _reply(self, order: _Order) -> Json:
        if not np.isfinite(order.vectors).all():
            raise Failure("The model's embeddings are not numbers.", 500)
        lengths = np.linalg.norm(order.vectors, axis=1, keepdims=True)
        vectors = order.vectors / np.maximum(lengths, 1e-12)
        if order.request.encoding_format == "base64":
            encoded: list[object] = [
                base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors
            ]
        else:
            # A float32 has no more digits than this, but would be printed with twice as many.
            rounded = vectors.astype(np.float64).round(9)
            # One at a time, since the GIL is held throughout a call.
            encoded = [msgspec.Raw(jsonio.dumps(each.tolist())) for each in rounded]
        tokens = sum(len(each.tokens) for each in order.inputs)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(encoded)
            ],
            "model": self._model.options.model_id,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def run(self) -> NoReturn:
        context = self._context
        while True:
            while not self._orders or not self._arrivals.empty():
                self._receive(self._arrivals.get())
            self._step = self._fill_step()
            if self._step:
                context.step()
            for sequence, (order, index) in enumerate(self._step):
                order.vectors[index] = context.embedding(sequence)[: order.vectors.shape[1]]
                context.cut(sequence, 0)
                if index + 1 == len(order.inputs):
                    self._loop.call_soon_threadsafe(order.done.set)
            self._step = []

    def _receive(self, order: _Order) -> None:
        self._orders.setdefault(order.client, collections.deque()).append(order)
        self._served.setdefault(order.client, min(self._served.values(), default=0))

    def _fill_step(self) -> list[tuple[_Order, int]]:
        """The client that has had the fewest tokens goes next, and its orders go round."""
        step: list[tuple[_Order, int]] = []
        size = 0
        while self._orders and len(step) < self.layout.ids:
            client = min(self._served, key=self._served.__getitem__)
            line = self._orders[client]
            order = line.popleft()
            if not order.abandoned:
                tokens = order.inputs[order.taken].tokens
                if step and size + len(tokens) > self._packed_tokens:
                    line.appendleft(order)
                    break
                self._context.add(len(step), 0, tokens, outputs=len(tokens))
                step.append((order, order.taken))
                size += len(tokens)
                self._served[client] += len(tokens)
                order.taken += 1
                if order.taken < len(order.inputs):
                    line.append(order)
            if not line:
                del self._orders[client], self._served[client]
        self.watchdog.note_step(size)
        return step
