"""Continuous batching: one thread owns the context and advances every request in each step."""

import collections
import queue
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from tokenweir.engine.llama.context import Context
from tokenweir.engine.scheduling import fairness
from tokenweir.engine.scheduling.adapter_turns import AdapterTurns
from tokenweir.engine.scheduling.image_encoder import ImageEncoder
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.engine.scheduling.prefix_cache import Lane, Lookup, PrefixCache
from tokenweir.engine.scheduling.rota import Rota
from tokenweir.engine.scheduling.sequence import Sequence
from tokenweir.engine.scheduling.speculation import Speculation
from tokenweir.engine.scheduling.stepper import Stepper
from tokenweir.engine.scheduling.watchdog import Watchdog

if TYPE_CHECKING:
    from tokenweir.engine.llama.projector import Projector

Reports = list[tuple[Job, Progress]]
# A shorter prefix is not worth the step that it takes to wait for it.
_WORTH_SHARING = 8
# A template's opening of the reply is often not how the next turn's prompt goes on.
_UNSETTLED_TAIL = 8
_ROOM_TO_GROW = 128
_TURNS_A_SWEEP = 32


class Scheduler:
    def __init__(
        self,
        context: Context,
        can_cut: bool,
        send: Callable[[Reports], object],
        speculation: Speculation,
        projector: "Projector | None" = None,
    ) -> None:
        """`send` gets each step's reports, and must not keep the next step waiting."""
        self._context = context
        self._layout = context.layout
        self._cache = PrefixCache(context, can_cut)
        self._speculation = speculation
        self._send = send
        self._reports: Reports = []
        # Whoever gets the reports competes for the GIL, and a GPU would stand idle meanwhile. So
        # they go out as the next step begins, unless something slow comes before that.
        self._sends_during_step = bool(context.model.gpus) and not speculation.has_model
        #: None only wakes the thread, when a slow grammar has caught up or an image is decoded.
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting = fairness.Lines()
        #: Oldest first.
        self._running: list[Sequence] = []
        #: Those that did not fit in the cache, since when nothing has left it.
        self._too_big: set[Sequence] = set()
        self._turns = 0
        self._is_idle = True
        self.watchdog = Watchdog(self._has_work, on_gpu=bool(context.model.gpus))
        self._stepper = Stepper(context, self._cache, speculation, self._begin_step, self._wake)
        self._adapters = AdapterTurns(context)
        self._encoder = projector and ImageEncoder(projector, self._serve_others, self._wake)
        self._image_steps = Rota()

    def _wake(self) -> None:
        self._arrivals.put(None)

    def _begin_step(self, size: int) -> None:
        self.watchdog.note_step(size)
        self._send_reports()

    def _send_reports(self) -> None:
        if self._reports:
            reports, self._reports = self._reports, []
            self._send(reports)

    def _has_work(self) -> bool:
        return not (self._is_idle and self._arrivals.empty())

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def figures(self) -> dict[str, object]:
        """For `backends/engine_metrics.py`. Any thread may ask."""
        return {
            "draft_tokens": dict(self._speculation.drafted),
            "accepted_draft_tokens": dict(self._speculation.accepted),
            "running_sequences": len(self._running),
            "waiting_sequences": sum(map(len, list(self._waiting.by_client.values()))),
            "cache_tokens": self._cache.used,
            "cache_capacity_tokens": self._layout.capacity,
            "host_cache_bytes": self._cache.host.size,
            "threads": self._context.threads,
        }

    def run(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """One step and one tile's encoding, after waiting for work if there is none."""
        has_worked = self._advance()
        if self._encoder and (sequence := self._encoder.next_to_encode(self._running)):
            self._begin_step(0)
            problem = self._encoder.encode(sequence)
            if problem and sequence in self._running:
                error = f"The model cannot take one of the images: {problem}"
                self._report(sequence, Progress((), error=error, error_code="invalid_image"))
        elif not has_worked:
            self._is_idle = bool(self._running) or not self._waiting

    def _serve_others(self, seconds: float) -> None:
        """Called from within a tile's encoding."""
        self.watchdog.note_step(0)
        until = time.monotonic() + seconds
        while self._advance() and time.monotonic() < until:
            pass
        self._send_reports()

    def _advance(self) -> bool:
        """Whether there was anything to compute."""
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
        ready = [each for each in self._running if not each.following]
        if self._encoder:
            self._encoder.prepare(self._running)
            ready = [each for each in ready if each.text_ahead or each.embeddings is not None]
        if ready:
            self._step(self._adapters.choose(ready))
        if not (self._sends_during_step and ready and self._running):
            self._send_reports()
        return bool(ready)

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
            self._send_reports()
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
        lane = cache.open(sequence.tokens, job.salt, found.ready)
        lane.pauses = self._pauses(sequence, found)
        sequence.start_turn(lane)
        self._speculation.start(sequence)
        if job.cached_tokens is None:
            job.cached_tokens = min(found.ready.length, len(job.prompt))
        self._waiting.remove(sequence)
        self._running.append(sequence)
        if sequence.following:
            self._wake()  # Its grammar may have caught up while it waited.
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
            after_images = job.images[-1].end if job.images else 0
            likely_forks = (found.common, after_images, len(job.prompt) - _UNSETTLED_TAIL)
            pauses = {at for at in likely_forks if at - found.ready.length >= _WORTH_SHARING}
        if sequence.is_seeded:
            # A repeat finds all but the last token cached, and must round as the first did.
            pauses.add(len(sequence.tokens) - 1)
        return pauses

    def _step(self, ready: list[Sequence]) -> None:
        if self._encoder and (at_image := [each for each in ready if not each.text_ahead]):
            sequence = self._image_steps.next_among(at_image)[0]
            if self._stepper.step_image(sequence, self._encoder.projector, self._running) is None:
                return self._send_back_newest()
            if not (ready := [each for each in ready if each.text_ahead]):
                return None
        if (advanced := self._stepper.step(ready)) is None:
            self._send_back_newest()
        for sequence, progress in advanced or ():
            self._report(sequence, progress)
        return None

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
        self._release(sequence, is_done=False)
        self._waiting.put_back(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._release(sequence, is_done=True)
        sequence.close()

    def _release(self, sequence: Sequence, is_done: bool) -> None:
        self._running.remove(sequence)
        self._speculation.stop(sequence, is_done)
        self._cache.close(sequence.lane)
        self._too_big.clear()
