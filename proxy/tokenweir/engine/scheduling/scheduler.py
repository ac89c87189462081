"""Continuous batching: one thread owns the context and advances every request in each step."""

import collections
import itertools
import queue
import time
from collections.abc import Callable
from typing import NoReturn

from tokenweir.engine.llama.context import Context
from tokenweir.engine.scheduling import fairness
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.engine.scheduling.planner import Piece, Planner
from tokenweir.engine.scheduling.prefix_cache import Lane, Lookup, PrefixCache
from tokenweir.engine.scheduling.sampling import sample_shortlists
from tokenweir.engine.scheduling.sequence import Sequence
from tokenweir.engine.scheduling.watchdog import Watchdog

Reports = list[tuple[Job, Progress]]
# A shorter prefix is not worth the step that it takes to wait for it.
_WORTH_SHARING = 8
# A template's opening of the reply is often not how the next turn's prompt goes on.
_UNSETTLED_TAIL = 8
_ROOM_TO_GROW = 128
_TURNS_A_SWEEP = 32


class Scheduler:
    def __init__(self, context: Context, can_cut: bool, send: Callable[[Reports], object]) -> None:
        """`send` gets each step's reports, and must not keep the next step waiting."""
        self._context = context
        self._layout = context.layout
        self._cache = PrefixCache(context, can_cut)
        self._planner = Planner(context.layout)
        self._send = send
        self._reports: Reports = []
        #: None only wakes the thread, when a slow grammar has caught up.
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting = fairness.Lines()
        #: Oldest first.
        self._running: list[Sequence] = []
        #: Those that did not fit in the cache, since when nothing has left it.
        self._too_big: set[Sequence] = set()
        self._rests = fairness.Rests()
        self._turns = 0
        self._is_idle = True
        self.watchdog = Watchdog(self._has_work, on_gpu=bool(context.model.gpus))

    def _has_work(self) -> bool:
        return not (self._is_idle and self._arrivals.empty())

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
        """One step, after waiting for work if there is none."""
        while self._is_idle or not self._arrivals.empty():
            if job := self._arrivals.get():
                self._waiting.add(Sequence(job, self._context))
            self._is_idle = False
        for sequence in self._running.copy():
            if sequence.job.abandoned:
                self._retire(sequence)
            elif sequence.following and sequence.following.done():
                self._report(sequence, sequence.catch_up())
        self._turns += 1
        if self._turns % _TURNS_A_SWEEP == 0:
            self._waiting.drop_abandoned()
            self._too_big = {each for each in self._too_big if not each.is_closed}
        if self._waiting:
            self._admit()
        if ready := [each for each in self._running if not each.following]:
            self._step(self._rests.awake(ready))
        else:
            self._is_idle = bool(self._running) or not self._waiting
        if self._reports:
            reports, self._reports = self._reports, []
            self._send(reports)

    def _admit(self) -> None:
        """Each slot goes to the client that holds fewest."""
        lines, slots = self._waiting.by_client, self._layout.slots
        if len(self._running) == slots and len(lines) == 1:
            (client,) = lines
            if all(each.client == client for each in self._running):
                return
        # One that waits for a prefix keeps its place in line, and with that a slot.
        kept = collections.Counter[str]()
        for _ in range(slots):
            held = collections.Counter(each.client for each in self._running) + kept
            clients = [client for client, line in lines.items() if len(line) > kept[client]]
            if not clients:
                return
            client = min(clients, key=held.__getitem__)
            sequence, displaced = lines[client][kept[client]], None
            if held.total() >= slots:
                displaced = fairness.gives_up_slot(self._running, client, held[client])
                if displaced is None:
                    return
            if not self._begin(sequence):
                self._waiting.remove(sequence)
                sequence.close()
            elif self._awaits_prefix(sequence):
                kept[client] += 1
            elif not self._try_to_start(sequence, displaced):
                return

    def _begin(self, sequence: Sequence) -> bool:
        """Whether it needs a slot."""
        if sequence.job.abandoned:
            return False
        if not sequence.is_begun and (ending := sequence.begin()):
            self._reports.append((sequence.job, ending))
            return False
        return True

    @staticmethod
    def _awaits_prefix(sequence: Sequence) -> bool:
        leader, length = sequence.awaited
        return leader is not None and leader.is_busy and leader.held < length

    def _try_to_start(self, sequence: Sequence, displaced: Sequence | None) -> bool:
        """False if it must wait for room in the cache. `displaced` gives it a slot."""
        job, cache = sequence.job, self._cache
        while True:
            if sequence not in self._too_big:
                found = cache.look_up(sequence.tokens[: sequence.reusable], job.salt)
                leader, length = found.coming
                is_worth_it = length - found.ready.length >= _WORTH_SHARING
                if leader and is_worth_it and self._is_worth_following(leader, sequence):
                    sequence.awaited = found.coming
                    if not cache.can_cut:
                        leader.pauses.add(length)
                    return True
                # Leave the others room to grow, or this one would soon be sent back.
                headroom = min(_ROOM_TO_GROW * len(self._running), self._layout.capacity // 8)
                if not cache.would_fit(len(sequence.tokens) + headroom, found.ready):
                    self._too_big.add(sequence)
                elif displaced is None:
                    break
            if sequence in self._too_big:
                displaced = fairness.gives_up_cells(self._running, sequence)
            if displaced is None:
                return False
            self._send_back(displaced)
            displaced = None
        reusable = sequence.tokens[: sequence.reusable]
        if cache.bring_back(
            reusable, job.salt, found.ready.length, len(sequence.tokens) + headroom
        ):
            found = cache.look_up(reusable, job.salt)
        lane = cache.open(sequence.tokens, job.salt, found.ready, sequence.shortlisted)
        lane.pauses = self._pauses(sequence, found)
        sequence.start_turn(lane)
        if job.cached_tokens is None:
            job.cached_tokens = min(found.ready.length, len(job.prompt))
        self._waiting.remove(sequence)
        self._running.append(sequence)
        if sequence.following:
            self._arrivals.put(None)  # Its grammar may have caught up while it waited.
        return True

    def _is_worth_following(self, leader: Lane, sequence: Sequence) -> bool:
        """Not if another client's prompt has that prefix, and waits behind more of its own."""
        owner = next(each for each in self._running if each.lane is leader)
        ahead = self._running[: self._running.index(owner)]
        return owner.client == sequence.client or not any(
            each.client == owner.client and each.lane.pending > 1 for each in ahead
        )

    def _pauses(self, sequence: Sequence, found: Lookup) -> set[int]:
        job, pauses = sequence.job, set()
        if not self._cache.can_cut:
            likely_forks = (found.common, len(job.prompt) - _UNSETTLED_TAIL)
            pauses = {at for at in likely_forks if at - found.ready.length >= _WORTH_SHARING}
        if sequence.is_seeded:
            # A repeat finds all but the last token cached, and must round as the first did.
            pauses.add(len(sequence.tokens) - 1)
        return pauses

    def _step(self, ready: list[Sequence]) -> None:
        context, cache = self._context, self._cache
        pieces = self._planner.plan(ready)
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
        if not context.start_step(any(each.is_seeded for each, _ in pieces)):
            # Some kind of memory counts its cells differently than we do.
            return None if cache.forget_idle() else self._send_back_newest()
        host_seconds = collections.defaultdict[str, float](float)
        for sequence, _ in pieces:
            if sequence.guide:
                since = time.thread_time()
                sequence.guide.prepare()
                host_seconds[sequence.client] += time.thread_time() - since
        context.finish_step()
        model_seconds = max(0, time.perf_counter() - began - sum(host_seconds.values()))
        cache.used += size
        self._advance(pieces, rows, host_seconds)
        cache.host.note_speed(size, model_seconds)
        self._planner.note_speed(size, time.perf_counter() - began)
        return self._rests.note_step(model_seconds, host_seconds)

    def _advance(
        self, pieces: list[Piece], rows: list[int], host_seconds: dict[str, float]
    ) -> None:
        context = self._context
        logits = context.logits()
        advanced: list[tuple[Sequence, Progress]] = []
        shortlisted: dict[int, Sequence] = {}
        for (sequence, count), row in zip(pieces, rows, strict=True):
            lane = sequence.lane
            since = 0.0 if sequence.shortlisted else time.thread_time()
            if sequence.job.scores_prompt and sequence.unscored:
                sequence.score_prompt(logits[row : row + count], lane.held)
                row += count - 1
            sequence.note_computed(count)
            if lane.held < len(lane.tokens):
                if lane.held in lane.pauses and not self._cache.can_cut:
                    self._cache.keep_copy(lane)
            elif sequence.shortlisted:
                shortlisted[row] = sequence
            elif progress := sequence.sample(logits[row], row):
                advanced.append((sequence, progress))
            elif sequence.following:
                sequence.following.add_done_callback(lambda _: self._arrivals.put(None))
            if not sequence.shortlisted:
                host_seconds[sequence.client] += time.thread_time() - since
        if shortlisted:
            sequences = shortlisted.values()
            samplers, may_end = [s.sampler for s in sequences], [s.may_end for s in sequences]
            drawn = sample_shortlists(context, list(shortlisted), samplers, may_end)
            advanced += [(s, s.accept(token)) for s, token in zip(sequences, drawn, strict=True)]
        for sequence, progress in advanced:
            self._report(sequence, progress)

    def _report(self, sequence: Sequence, progress: Progress) -> None:
        self._reports.append((sequence.job, progress))
        if progress.finish_reason or progress.error:
            self._retire(sequence)

    def _send_back_newest(self) -> None:
        if len(self._running) == 1:
            raise RuntimeError("the KV cache has no room for a single request")
        newest = fairness.newest_of_largest(self._running)
        self._send_back(newest)
        self._too_big.add(newest)

    def _send_back(self, sequence: Sequence) -> None:
        """Its tokens stay cached for as long as the others leave room for them."""
        self._release(sequence)
        self._waiting.put_back(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.close()

    def _release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.close(sequence.lane)
        self._too_big.clear()
