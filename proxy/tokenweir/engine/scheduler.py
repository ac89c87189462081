"""Continuous batching: one thread owns the context and advances every request in each step."""

import asyncio
import collections
import logging
import os
import queue
import threading
from dataclasses import dataclass, field

from tokenweir.engine.model import Model
from tokenweir.engine.sampling import Sampler, Sampling

log = logging.getLogger("tokenweir")


@dataclass(eq=False)
class Job:
    """One generation, as the event loop sees it."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    #: The model may not end its answer before it has this many tokens.
    min_tokens: int
    #: Each token, up to an end token or `max_tokens`.
    tokens: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    #: Set by the event loop when it wants no more.
    abandoned: bool = False


@dataclass(eq=False)
class _Sequence:
    job: Job
    tokens: list[int]
    sampler: Sampler | None = None
    slot: int = -1
    #: How many of `tokens` the KV cache holds.
    cached: int = 0


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._waiting: collections.deque[_Sequence] = collections.deque()
        #: Oldest first.
        self._running: list[_Sequence] = []
        self._free_slots = list(range(model.slots))
        self.warm = asyncio.Event()
        threading.Thread(target=self._run, name="generate", daemon=True).start()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def _run(self) -> None:
        try:
            # On this thread: each one that decodes gets an OpenMP team of its own, and with more
            # team members than cores they all sleep at every barrier instead of spinning.
            self._model.warm_up()
            self._loop.call_soon_threadsafe(self.warm.set)
            while True:
                self._take_arrivals()
                for sequence in [each for each in self._running if each.job.abandoned]:
                    self._retire(sequence)
                self._make_room()
                self._admit()
                if self._running:
                    self._step()
        except BaseException:
            # The context's state is unknown now. The proxy reports the cut and starts a new engine.
            log.exception("The engine failed")
            os._exit(1)

    def _take_arrivals(self) -> None:
        while not (self._running or self._waiting) or not self._arrivals.empty():
            job = self._arrivals.get()
            self._waiting.append(_Sequence(job, job.prompt.copy()))

    def _tokens_in_use(self) -> int:
        return sum(len(sequence.tokens) for sequence in self._running)

    def _make_room(self) -> None:
        """When the cache is full the newest request steps back, and is later computed again."""
        while self._tokens_in_use() > self._model.capacity:
            newest = self._running[-1]
            self._vacate(newest)
            self._waiting.appendleft(newest)

    def _admit(self) -> None:
        while self._waiting and self._free_slots:
            sequence = self._waiting[0]
            if sequence.job.abandoned:
                self._retire(self._waiting.popleft())
                continue
            # Leave the others room to grow, or this one would soon be sent back.
            headroom = self._model.capacity // 8 if self._running else 0
            if self._tokens_in_use() + len(sequence.tokens) + headroom > self._model.capacity:
                return
            sequence.slot = self._free_slots.pop()
            self._running.append(self._waiting.popleft())

    def _step(self) -> None:
        """Decode one token for each stream that is under way, and prompts in the room left."""
        model = self._model
        room = model.step_tokens
        rows: list[tuple[_Sequence, int]] = []
        for sequence in sorted(self._running, key=lambda each: len(each.tokens) - each.cached > 1):
            piece = sequence.tokens[sequence.cached : sequence.cached + room]
            if not piece:
                break
            caught_up = sequence.cached + len(piece) == len(sequence.tokens)
            row = model.add(sequence.slot, sequence.cached, piece, wants_logits=caught_up)
            sequence.cached += len(piece)
            room -= len(piece)
            if caught_up:
                rows.append((sequence, row))
        model.decode()
        sampled = [(sequence.job, self._advance(sequence, row)) for sequence, row in rows]
        # One wake-up a step. The event loop turns tokens into replies during the next decode.
        self._loop.call_soon_threadsafe(_deliver, sampled)

    def _advance(self, sequence: _Sequence, row: int) -> int:
        job = sequence.job
        generated = len(sequence.tokens) - len(job.prompt)
        sequence.sampler = sequence.sampler or Sampler(self._model, job.sampling, job.prompt)
        token = sequence.sampler.sample(row, may_end=generated >= job.min_tokens)
        sequence.tokens.append(token)
        if token in self._model.vocabulary.end_tokens or generated + 1 >= job.max_tokens:
            self._retire(sequence)
        return token

    def _vacate(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        self._model.forget(sequence.slot)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.cached = -1, 0

    def _retire(self, sequence: _Sequence) -> None:
        if sequence.slot >= 0:
            self._vacate(sequence)
        if sequence.sampler is not None:
            sequence.sampler.close()


def _deliver(sampled: list[tuple[Job, int]]) -> None:
    for job, token in sampled:
        job.tokens.put_nowait(token)
