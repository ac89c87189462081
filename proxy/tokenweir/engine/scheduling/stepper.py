"""One step of the model: compute the planned tokens and drafts, and draw what comes next."""

import collections
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.drafting.draft import Draft
from tokenweir.engine.llama.context import Context
from tokenweir.engine.scheduling.fairness import Rests
from tokenweir.engine.scheduling.job import Progress
from tokenweir.engine.scheduling.planner import Planner
from tokenweir.engine.scheduling.prefix_cache import PrefixCache
from tokenweir.engine.scheduling.sampling import sample_shortlists
from tokenweir.engine.scheduling.sequence import Sequence
from tokenweir.engine.scheduling.speculation import Speculation, Step

if TYPE_CHECKING:
    from tokenweir.engine.llama.projector import Projector

Advanced = list[tuple[Sequence, Progress]]


class Stepper:
    def __init__(
        self,
        context: Context,
        cache: PrefixCache,
        speculation: Speculation,
        announce: Callable[[int], object],
        wake: Callable[[], object],
    ) -> None:
        """`announce` is told each step's size. `wake` is for when a slow grammar has caught up."""
        self._context = context
        self._cache = cache
        self._speculation = speculation
        self._announce = announce
        self._wake = wake
        self._planner = Planner(context.layout)
        self._rests = Rests()

    def step(self, ready: list[Sequence]) -> Advanced | None:
        """None if the cache has no room, even with nothing idle in it."""
        context, cache = self._context, self._cache
        step = self._speculation.plan(self._planner.plan(self._rests.awake(ready)))
        size = sum([count for _, count in step.pieces])
        drafted = sum([len(draft.tokens) for draft in step.drafts.values()])
        self._keep_repeatable(step.pieces[0][0], size + drafted)
        if drafted and not cache.make_room(size + drafted):
            step, drafted = Step(step.pieces, {}), 0
        if not cache.make_room(size):
            return None
        rows = [self._add(each, count, step.drafts.get(each)) for each, count in step.pieces]
        self._announce(size := size + drafted)
        began = time.perf_counter()
        if not context.start_step(any(each.is_seeded for each, _ in step.pieces), step.by_rows):
            for sequence in step.drafts:
                cache.drop_checkpoint(sequence.lane)
            # Some kind of memory counts its cells differently than we do.
            return [] if cache.forget_idle() else None
        host_seconds = collections.defaultdict[str, float](float)
        for sequence, _ in step.pieces:
            if sequence.guide:
                since = time.thread_time()
                sequence.guide.prepare()
                host_seconds[sequence.client] += time.thread_time() - since
        context.finish_step()
        model_seconds = max(1e-6, time.perf_counter() - began - sum(host_seconds.values()))
        self._speculation.note_step(step, size, model_seconds)
        advanced = self._advance(step, rows, host_seconds)
        if not drafted:
            cache.host.note_speed(size, model_seconds)
        self._planner.note_speed(size, time.perf_counter() - began)
        self._rests.note_step(model_seconds, host_seconds)
        return advanced

    def step_image(
        self, sequence: Sequence, projector: "Projector", running: list[Sequence]
    ) -> Advanced | None:
        """Like `step`, for a tile or a piece of one. Not every model can mix that with text."""
        context, cache, lane, span = self._context, self._cache, sequence.lane, sequence.span
        assert span and sequence.embeddings is not None
        done, count = lane.held - span.start, span.end - lane.held
        if projector.is_causal:
            count = min(count, self._planner.most_of_an_image(running), sequence.longest_piece)
        self._keep_repeatable(sequence, count)
        if not cache.make_room(count):
            return None
        positions = projector.positions(span.tile, span.origin, range(done, done + count))
        context.add_image(lane.id, positions, sequence.embeddings[done : done + count])
        self._announce(count)
        began = time.perf_counter()
        context.set_causal(projector.is_causal)
        has_room = context.start_step(sequence.is_seeded)
        context.set_causal(True)
        if not has_room:
            return [] if cache.forget_idle() else None
        context.finish_step()
        cache.host.note_speed(count, seconds := time.perf_counter() - began)
        self._planner.note_speed(count, seconds)
        sequence.note_computed(count)
        cache.used += count
        if lane.held == span.end:
            lane.lag += span.tile.tokens - span.tile.advance
            sequence.find_span()
            if not cache.can_cut and any(span.start < at <= span.end for at in lane.pauses):
                cache.keep_copy(lane)
        return []

    def _keep_repeatable(self, sequence: Sequence, cells: int) -> None:
        """Not on a GPU, whose rounding depends on the cells' places even if they are in order."""
        if sequence.is_seeded and not self._context.model.gpus:
            self._cache.put_in_order(sequence.lane, cells)

    def _add(self, sequence: Sequence, count: int, draft: Draft | None) -> int:
        """Returns the sequence's first row of logits."""
        lane = sequence.lane
        end = lane.held + count
        is_scoring = sequence.job.scores_prompt and sequence.unscored
        outputs = count if is_scoring else int(end == len(lane.tokens))
        tokens = lane.tokens[lane.held : end]
        if draft:
            tokens.extend(draft.tokens)
            outputs += len(draft.tokens)
            self._cache.checkpoint(lane)
        return self._context.add(lane.id, lane.held - lane.lag, tokens, outputs)

    def _advance(self, step: Step, rows: list[int], host_seconds: dict[str, float]) -> Advanced:
        logits, cache = self._context.logits(), self._cache
        advanced: Advanced = []
        shortlisted: dict[int, Sequence] = {}
        has_shortlists = self._context.shortlists is not None
        first_token = 0
        for (sequence, count), row in zip(step.pieces, rows, strict=True):
            lane, draft = sequence.lane, step.drafts.get(sequence)
            position, accepted = lane.held, 0
            is_plain = has_shortlists and sequence.is_plain and not draft
            since = 0.0 if is_plain else time.thread_time()
            if sequence.job.scores_prompt and sequence.unscored:
                sequence.score_prompt(logits[row : row + count], position)
                row += count - 1
            if count == lane.pending and is_plain:
                shortlisted[row] = sequence
            elif count == lane.pending:
                accepted = self._draw(
                    sequence, logits, row, draft.tokens if draft else [], advanced
                )
            self._speculation.note_computed(sequence, first_token, position, count + accepted)
            first_token += count
            if draft:
                first_token += len(draft.tokens)
                self._speculation.note_outcome(draft, accepted)
            if not draft or cache.settle(lane, count + accepted, accepted == len(draft.tokens)):
                sequence.note_computed(count + accepted)
                cache.used += count + accepted
            if lane.pending and lane.held in lane.pauses and not (cache.can_cut or draft):
                cache.keep_copy(lane)
            if not is_plain:
                host_seconds[sequence.client] += time.thread_time() - since
        if shortlisted:
            sequences = shortlisted.values()
            samplers, may_end = [s.sampler for s in sequences], [s.may_end for s in sequences]
            drawn = sample_shortlists(self._context, list(shortlisted), samplers, may_end)
            advanced += [(s, s.accept(token)) for s, token in zip(sequences, drawn, strict=True)]
        return advanced

    def _draw(
        self,
        sequence: Sequence,
        logits: NDArray[np.float32],
        row: int,
        draft: list[int],
        advanced: Advanced,
    ) -> int:
        """Draw tokens for as long as they agree with the draft, and return how many of it stand.

        Each is drawn just as it would be without a draft, which only has the next logits ready.
        So a draft cannot change the distribution, whatever the samplers and the grammar do.
        """
        tokens, start, accepted = sequence.tokens, len(sequence.tokens), 0
        while True:
            progress = sequence.sample(logits[row + accepted], row + accepted)
            if progress is None:
                assert sequence.following
                sequence.following.add_done_callback(lambda _: self._wake())
                return accepted
            advanced.append((sequence, progress))
            if progress.finish_reason or progress.error:
                return accepted
            # A grammar may have forced several.
            for token in tokens[start + accepted :]:
                if accepted == len(draft) or token != draft[accepted]:
                    return accepted
                accepted += 1
