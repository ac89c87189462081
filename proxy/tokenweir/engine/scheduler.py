"""Continuous batching: one thread owns the context and advances every request in each step."""

import collections
import itertools
import queue
import time
from collections.abc import Callable
from typing import NoReturn

from tokenweir.engine.context import Context
from tokenweir.engine.job import Job, Progress
from tokenweir.engine.planner import Piece, Planner
from tokenweir.engine.prefix_cache import Lookup, PrefixCache
from tokenweir.engine.sampling import sample_shortlists
from tokenweir.engine.sequence import Sequence
from tokenweir.engine.watchdog import Watchdog

Reports = list[tuple[Job, Progress]]
# A shorter prefix is not worth the step that it takes to wait for it.
_WORTH_SHARING = 8
# A template's opening of the reply is often not how the next turn's prompt goes on.
_UNSETTLED_TAIL = 8
_ROOM_TO_GROW = 128


class Scheduler:
    def __init__(self, context: Context, can_cut: bool, send: Callable[[Reports], object]) -> None:
        """`send` gets each step's reports, and must not keep the next step waiting."""
        self._context = context
        self._layout = context.layout
        self._cache = PrefixCache(context, can_cut)
        self._planner = Planner(context.layout)
        self._send = send
        self._reports: Reports = []
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._waiting: collections.deque[Sequence] = collections.deque()
        #: Oldest first.
        self._running: list[Sequence] = []
        #: Whether the next in line did not fit, and nothing has ended since.
        self._is_full = False
        self.watchdog = Watchdog(self._has_work, on_gpu=bool(context.model.gpus))

    def _has_work(self) -> bool:
        return bool(self._running or self._waiting) or not self._arrivals.empty()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def warm_up(self) -> None:
        """The first steps page the weights in and load GPU kernels; no request should pay that."""
        sizes = (self._layout.step_tokens // 4, 8, 1) if self._context.model.gpus else (1,)
        for position, size in zip(itertools.accumulate((0, *sizes)), sizes, strict=False):
            self._context.add(0, position, [0] * size, outputs=1)
            self._context.step()
        self._context.cut(0, 0)

    def run(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """One step, after waiting for a job if there is none."""
        while not (self._running or self._waiting or self._reports) or not self._arrivals.empty():
            self._receive(self._arrivals.get())
        for sequence in [each for each in self._running if each.job.abandoned]:
            self._retire(sequence)
        if self._waiting:
            self._admit()
        if self._running:
            self._step()
        if self._reports:
            reports, self._reports = self._reports, []
            self._send(reports)

    def _receive(self, job: Job) -> None:
        sequence = Sequence(job, self._context)
        if ending := sequence.begin():
            self._reports.append((job, ending))
            sequence.sampler.close()
        else:
            self._waiting.append(sequence)

    def _admit(self) -> None:
        # One that waits for a prefix keeps its place in line, and with that a slot.
        free_slots = self._layout.slots - len(self._running)
        for sequence in list(itertools.islice(self._waiting, free_slots)):
            leader, length = sequence.awaited
            if sequence.job.abandoned:
                self._waiting.remove(sequence)
                sequence.sampler.close()
                self._is_full = False
            elif leader is not None and leader.is_busy and leader.held < length:
                continue
            elif self._is_full:
                return
            else:
                self._try_to_start(sequence)

    def _try_to_start(self, sequence: Sequence) -> None:
        job, cache = sequence.job, self._cache
        found = cache.look_up(sequence.tokens[: sequence.reusable], job.salt)
        if found.coming.lane and found.coming.length - found.ready.length >= _WORTH_SHARING:
            sequence.awaited = found.coming
            if not cache.can_cut:
                found.coming.lane.pauses.add(found.coming.length)
            return
        # Leave the others room to grow, or this one would soon be sent back.
        headroom = min(_ROOM_TO_GROW * len(self._running), self._layout.capacity // 8)
        if not cache.would_fit(len(sequence.tokens) + headroom, found.ready):
            self._is_full = True
            return
        sequence.lane = cache.open(sequence.tokens, job.salt, found.ready, sequence.shortlisted)
        sequence.lane.pauses = self._pauses(sequence, found)
        if job.cached_tokens is None:
            job.cached_tokens = min(found.ready.length, len(job.prompt))
        self._waiting.remove(sequence)
        self._running.append(sequence)

    def _pauses(self, sequence: Sequence, found: Lookup) -> set[int]:
        job, pauses = sequence.job, set()
        if not self._cache.can_cut:
            likely_forks = (found.common, len(job.prompt) - _UNSETTLED_TAIL)
            pauses = {at for at in likely_forks if at - found.ready.length >= _WORTH_SHARING}
        if job.sampling.seed != -1:
            # A repeat finds all but the last token cached, and must round as the first did.
            pauses.add(len(sequence.tokens) - 1)
        return pauses

    def _step(self) -> None:
        context, cache = self._context, self._cache
        pieces = self._planner.plan(self._running)
        size = sum([count for _, count in pieces])
        if not cache.make_room(size):
            return self._send_back_newest()
        rows = []
        for sequence, count in pieces:
            lane = sequence.lane
            end = lane.held + count
            is_scoring = sequence.job.scores_prompt and sequence.unscored
            outputs = count if is_scoring else int(end == len(lane.tokens))
            rows.append(context.add(lane.id, lane.held, lane.tokens[lane.held : end], outputs))
        self.watchdog.note_step(size)
        began = time.perf_counter()
        if not context.start_step():
            # Some kind of memory counts its cells differently than we do.
            return None if cache.forget_idle() else self._send_back_newest()
        for sequence, _ in pieces:
            if sequence.job.guide:
                sequence.job.guide.prepare()
        context.finish_step()
        self._planner.note_speed(size, time.perf_counter() - began)
        cache.used += size
        return self._advance(pieces, rows)

    def _advance(self, pieces: list[Piece], rows: list[int]) -> None:
        context = self._context
        logits = context.logits()
        advanced: list[tuple[Sequence, Progress]] = []
        shortlisted: dict[int, Sequence] = {}
        for (sequence, count), row in zip(pieces, rows, strict=True):
            lane = sequence.lane
            if sequence.job.scores_prompt and sequence.unscored:
                sequence.score_prompt(logits[row : row + count], lane.held)
                row += count - 1
            lane.held += count
            if lane.held < len(lane.tokens):
                if lane.held in lane.pauses and not self._cache.can_cut:
                    self._cache.keep_copy(lane)
            elif sequence.shortlisted:
                shortlisted[row] = sequence
            else:
                advanced.append((sequence, sequence.sample(logits[row], row)))
        if shortlisted:
            sequences = shortlisted.values()
            samplers, may_end = [s.sampler for s in sequences], [s.may_end for s in sequences]
            drawn = sample_shortlists(context, list(shortlisted), samplers, may_end)
            advanced += [(s, s.accept(token)) for s, token in zip(sequences, drawn, strict=True)]
        for sequence, progress in advanced:
            self._reports.append((sequence.job, progress))
            if progress.finish_reason or progress.error:
                self._retire(sequence)

    def _send_back_newest(self) -> None:
        """Its tokens stay cached for as long as the others leave room for them."""
        if len(self._running) == 1:
            raise RuntimeError("the KV cache has no room for a single request")
        newest = self._running.pop()
        self._cache.close(newest.lane)
        self._waiting.appendleft(newest)
        self._is_full = True

    def _retire(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.close(sequence.lane)
        sequence.sampler.close()
        self._is_full = False
