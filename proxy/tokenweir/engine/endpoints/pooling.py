"""Run a model that gives one vector for each input. The inputs of all clients share its steps."""

import asyncio
import collections
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from tokenweir.engine.clients import Client
from tokenweir.engine.endpoints.prompts import Prompt, PromptReader
from tokenweir.engine.endpoints.replies import Json
from tokenweir.engine.endpoints.tokenize import Tokenizer
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import context_for_embedding
from tokenweir.engine.scheduling.watchdog import Watchdog
from tokenweir.util.errors import Failure

# Writing out more than this would hold up the other replies, so a thread does it.
_FEW_NUMBERS = 50_000


@dataclass(eq=False)
class Order:
    inputs: list[Prompt]
    #: How many numbers of each vector are wanted.
    width: int
    #: Takes the vectors, and the count of the inputs' tokens.
    reply: Callable[[NDArray[np.float32], int], web.Response]
    #: How many of the inputs have been put in a step.
    taken: int = 0
    abandoned: bool = False
    client: str = ""

    def __post_init__(self) -> None:
        self.vectors = np.empty((len(self.inputs), self.width), np.float32)
        self.done = asyncio.Event()


class Pooler:
    ability: str
    description: str

    def __init__(self, model: Model, loop: asyncio.AbstractEventLoop) -> None:
        """To be made on the thread that will call `run`."""
        self._model = model
        self._loop = loop
        self._context = context_for_embedding(model)
        self.layout = self._context.layout
        vocabulary = model.vocabulary
        self._inputs = PromptReader(vocabulary, self.layout.context, vocabulary.tokenize_input)
        tokenizer = Tokenizer(vocabulary, self._inputs)
        #: Each gives an order to answer, or the whole reply. Any thread may call them.
        self.endpoints: dict[str, Callable[[Json], Order | Json]] = {
            "tokenize": tokenizer.tokenize,
            "detokenize": tokenizer.detokenize,
        }
        # Attention spans the whole step, so its cost grows with the square of the step's size.
        self._packed_tokens = 2048 if model.gpus else 256
        self._arrivals: queue.SimpleQueue[Order] = queue.SimpleQueue()
        #: Each client's orders, and the tokens that it has had while it has been waiting.
        self._orders: dict[str, collections.deque[Order]] = {}
        self._served: dict[str, int] = {}
        self._step: list[tuple[Order, int]] = []
        self.watchdog = Watchdog(self._has_work, on_gpu=bool(model.gpus))

    def _has_work(self) -> bool:
        return bool(self._step or self._orders) or not self._arrivals.empty()

    async def answer(self, http: web.BaseRequest, order: Order, client: Client) -> web.Response:
        if order.inputs:
            order.client = client.name
            self._arrivals.put(order)
            try:
                await order.done.wait()
            finally:
                order.abandoned = True
        if not np.isfinite(order.vectors).all():
            raise Failure("The model's output is not numbers.", 500)
        tokens = sum(len(each.tokens) for each in order.inputs)
        if order.vectors.size > _FEW_NUMBERS:
            return await client.run(order.reply, order.vectors, tokens)
        return order.reply(order.vectors, tokens)

    def _envelope(self, tokens: int) -> Json:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self._model.options.model_id, "usage": usage}

    def run(self) -> NoReturn:
        context = self._context
        while True:
            while not self._orders or not self._arrivals.empty():
                self._receive(self._arrivals.get())
            self._step = self._fill_step()
            if self._step:
                context.step()
            for sequence, (order, index) in enumerate(self._step):
                order.vectors[index] = context.embedding(sequence)[: order.width]
                context.cut(sequence, 0)
                if index + 1 == len(order.inputs):
                    self._loop.call_soon_threadsafe(order.done.set)
            self._step = []

    def _receive(self, order: Order) -> None:
        self._orders.setdefault(order.client, collections.deque()).append(order)
        self._served.setdefault(order.client, min(self._served.values(), default=0))

    def _fill_step(self) -> list[tuple[Order, int]]:
        """The client that has had the fewest tokens goes next, and its orders go round."""
        step: list[tuple[Order, int]] = []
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
