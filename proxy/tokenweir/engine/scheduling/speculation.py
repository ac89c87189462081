"""Choose each step's drafts, size and kernels, for the most tokens a second."""

import collections
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.drafting.draft import Draft, Source
from tokenweir.engine.drafting.draft_model import LONGEST, DraftModel, Track
from tokenweir.engine.drafting.lookup import EarlierReplies, Lookup, Text
from tokenweir.engine.drafting.step_costs import StepCosts, are_round, usual_costs
from tokenweir.engine.llama.context import MOST_TOKENS_THAT_REPEAT, Context
from tokenweir.engine.scheduling.planner import Piece
from tokenweir.engine.scheduling.sequence import Sequence

# Costs and chances are estimates, so a change to the plain step must promise this much more.
_MARGIN = 1.03
# A long draft has more to lose, so above this size each doubling must promise that much again.
_SHORT_STEP = 8
# A search takes tens of microseconds, which would add up over a GPU's many streams.
_SEARCHES_A_STEP = 2
_HOPELESS = 0.1
_MODEL_DRAFT_LENGTHS = (1, 2, 3, 5, LONGEST)
# A draft model's catching up is spread over the rest of the reply, taken to be at least this.
_LIKELY_TOKENS_LEFT = 128


class Step(NamedTuple):
    pieces: list[Piece]
    drafts: dict[Sequence, Draft]
    by_rows: bool = False


@dataclass
class _Stream:
    lookup: Lookup
    track: Track
    searched_at: int = 0
    stepped_at: int = 0


class _Choice(NamedTuple):
    tokens_a_second: float
    #: How many tokens of each draft to check.
    counts: dict[Sequence, int]


class Speculation:
    def __init__(
        self,
        context: Context,
        can_cut: bool,
        drafts: bool = True,
        model: DraftModel | None = None,
        costs: StepCosts | None = None,
    ) -> None:
        self._context = context
        self._vocabulary = context.model.vocabulary
        self._can_cut = can_cut
        self._drafts = drafts
        self._model = model
        self.has_model = model is not None
        self._most = context.layout.step_outputs
        on_gpu = bool(context.model.gpus)
        self._costs = costs or StepCosts(self._most, on_gpu, *context.warm_up())
        self._usual = usual_costs(self._most, on_gpu)
        sizes = np.arange(self._most + 1)
        #: The sizes that drafts may fill a step to. Each takes a few tries to learn.
        self._is_round = are_round(sizes)
        self._margins = _MARGIN ** np.log2(np.maximum(sizes / _SHORT_STEP, 1))
        self._earlier = EarlierReplies()
        self._streams: dict[Sequence, _Stream] = {}
        self._steps = 0
        self._last, self._last_size, self._repeats = Step([], {}), 0, 0
        self.drafted = collections.Counter[Source]()
        self.accepted = collections.Counter[Source]()

    def start(self, sequence: Sequence) -> None:
        job, others = sequence.job, []
        if job.prediction:
            others.append(Text("prediction", job.prediction))
        # Drafts change a step's size and so its rounding, and a seeded reply must repeat exactly.
        if not sequence.is_seeded and (earlier := self._earlier.of(_owner(sequence))):
            others.append(Text("earlier_reply", earlier))
        lookup = Lookup(sequence.tokens, len(job.prompt), others, self._vocabulary.piece)
        self._streams[sequence] = _Stream(lookup, Track(sequence.tokens))

    def stop(self, sequence: Sequence, is_done: bool) -> None:
        stream = self._streams.pop(sequence)
        if self._model:
            self._model.release(stream.track)
        may_share = self._drafts and not sequence.job.shares_nothing
        if is_done and may_share and sequence.is_replying:
            self._earlier.add(_owner(sequence), sequence.tokens, len(sequence.job.prompt))

    def plan(self, pieces: list[Piece]) -> Step:
        """A step with a piece of a prompt is full already, and stays as it is."""
        self._steps += 1
        size = sum([count for _, count in pieces])
        if size > self._most or not all(
            count == each.lane.pending and each.is_replying for each, count in pieces
        ):
            return Step(pieces, {})
        is_seeded = any(each.is_seeded for each, _ in pieces)
        threads = self._context.threads
        costs = self._usual if is_seeded else self._costs.estimate(threads, _depth(pieces))
        drafting = [each for each, _ in pieces if self._may_draft(each)]
        most = min(self._most, MOST_TOKENS_THAT_REPEAT) if is_seeded else self._most
        # The first of a run of drafts also pays for the two slow steps that follow the run.
        changing = costs.change * (1 if self._last.drafts else 3)
        with_drafts = costs.seconds + changing
        drafts: dict[Sequence, Draft] = {}
        if drafting and most > size:
            # A drafted token must at least earn its share of the cheapest larger step.
            added = with_drafts[size + 1 : most + 1] / costs.seconds[size] - 1
            least_chance = len(pieces) * (added / np.arange(1, len(added) + 1)).min()
            drafts = self._look_up(drafting, most - size, max(_HOPELESS, least_chance))
        at_once, rate = len(pieces), len(pieces) / costs.seconds[size]
        if size == len(pieces) > 1 and not is_seeded:
            rates = np.arange(size) / (costs.seconds[:size] + costs.change)
            if rates.max() > rate * _MARGIN:
                at_once, rate = int(rates.argmax()), rates.max()
        to_beat = rate * _MARGIN
        best = self._choose(drafts, len(pieces), size, with_drafts, to_beat)
        if self._model and not is_seeded:
            best = self._add_model_drafts(drafting, drafts, len(pieces), size, with_drafts, best)
        drafts = {each: drafts[each].first(count) for each, count in best.counts.items()}
        if not drafts and at_once < len(pieces):
            pieces, size = self._take_turns(pieces, at_once), at_once
        return Step(pieces, drafts, bool(costs.by_rows[size + sum(best.counts.values())]))

    def _may_draft(self, sequence: Sequence) -> bool:
        if sequence.room_to_draft < 1 or (sequence.guide and sequence.guide.is_slow):
            return False
        # A recurrent state goes back to before a wrong draft, and must get past that point first.
        return self._drafts and (self._can_cut or sequence.lane.pending == 1)

    def _look_up(
        self, sequences: list[Sequence], room: int, least_chance: float
    ) -> dict[Sequence, Draft]:
        streams = [self._streams[each] for each in sequences]
        searching = [each for each in streams if each.lookup.follow()]
        for stream in sorted(searching, key=lambda each: each.searched_at)[:_SEARCHES_A_STEP]:
            stream.lookup.search()
            stream.searched_at = self._steps
        ends = self._vocabulary.end_tokens
        return {
            sequence: draft
            for sequence, stream in zip(sequences, streams, strict=True)
            if (draft := stream.lookup.draft(min(room, sequence.room_to_draft), least_chance, ends))
        }

    def _choose(
        self,
        drafts: dict[Sequence, Draft],
        streams: int,
        size: int,
        costs: NDArray[np.float64],
        to_beat: float,
        drafting_seconds: float = 0,
    ) -> _Choice:
        """The likeliest tokens of all drafts go first, for as long as they raise the rate."""
        if not drafts:
            return _Choice(to_beat, {})
        owners = [sequence for sequence, draft in drafts.items() for _ in draft.chances]
        chances = np.array([chance for draft in drafts.values() for chance in draft.chances])
        order = np.argsort(-chances, kind="stable")[: self._most - size]
        if not len(order):
            return _Choice(to_beat, {})
        tokens = streams + chances[order].cumsum()
        sizes = slice(size + 1, size + 1 + len(order))
        seconds = costs[sizes] + drafting_seconds
        if not self._can_cut:
            # After a wrong draft, its right part is computed again, in a step without a draft.
            wrong = 1 - chances[order]
            again = np.minimum(tokens.astype(int) + 1, self._most)
            tokens, seconds = tokens + wrong * streams, seconds + wrong * costs[again]
        rates = tokens / seconds * self._is_round[sizes]
        if rates[last := int((rates / self._margins[sizes]).argmax())] <= to_beat:
            return _Choice(to_beat, {})
        return _Choice(rates[last], collections.Counter(owners[at] for at in order[: last + 1]))

    def _add_model_drafts(
        self,
        sequences: list[Sequence],
        drafts: dict[Sequence, Draft],
        streams: int,
        size: int,
        costs: NDArray[np.float64],
        best: _Choice,
    ) -> _Choice:
        """Run the draft model, if that beats `best`, and put what it says in `drafts`."""
        model = self._model
        assert model
        tracks = {
            each: self._streams[each].track
            for each in sequences
            if (each not in drafts or drafts[each].chances[0] < model.chance)
            and model.can_draft(self._streams[each].track)
        }
        chosen = 0
        for length in _MODEL_DRAFT_LENGTHS if tracks else ():
            chances = model.chances(length)
            hoped = {
                each: Draft(model.source, [], chances[: each.room_to_draft]) for each in tracks
            }
            seconds = model.seconds(length) + (1 + sum(chances)) * math.fsum(
                model.seconds_to_catch_up(track) / _likely_tokens_left(each)
                for each, track in tracks.items()
            )
            choice = self._choose(
                drafts | hoped, streams, size, costs, best.tokens_a_second, seconds
            )
            if choice.counts.keys() & tracks.keys():
                best, chosen = choice, length
        if not chosen:
            model.note_unused()
            return best
        tracks = {each: track for each, track in tracks.items() if each in best.counts}
        made = model.draft(list(tracks.values()), max(best.counts[each] for each in tracks))
        drafts.update(zip(tracks, made, strict=True))
        return best

    def _take_turns(self, streams: list[Piece], count: int) -> list[Piece]:
        """For where fewer streams in a step give more tokens a second."""
        streams = sorted(streams, key=lambda each: self._streams[each[0]].stepped_at)[:count]
        for sequence, _ in streams:
            self._streams[sequence].stepped_at = self._steps
        return streams

    def note_step(self, step: Step, size: int, seconds: float) -> None:
        """Only a step with logits for every token is of the kind that is being chosen among."""
        is_same = size == self._last_size and step.pieces == self._last.pieces
        self._last, self._last_size, self._repeats = step, size, self._repeats + 1 if is_same else 0
        if size == len(self._context.outputs) <= self._most:
            threads, depth = self._context.threads, _depth(step.pieces)
            self._costs.note(threads, depth, size, step.by_rows, seconds, self._repeats)

    def note_computed(self, sequence: Sequence, row: int, position: int, count: int) -> None:
        """The step's tokens from `row` on are the sequence's from `position`, and `count` stand."""
        if self._model and self._model.is_head:
            self._model.note_states(self._streams[sequence].track, row, position, count)

    def note_outcome(self, draft: Draft, accepted: int) -> None:
        self.drafted[draft.source] += len(draft.tokens)
        self.accepted[draft.source] += accepted
        if self._model and draft.source == self._model.source:
            self._model.note_outcome(len(draft.tokens), accepted)


def _owner(sequence: Sequence) -> Hashable:
    """The client too, since keys that share a prefix cache have the same salt."""
    return sequence.client, sequence.job.salt


def _depth(pieces: list[Piece]) -> int:
    return sum([each.lane.held for each, _ in pieces]) // len(pieces)


def _likely_tokens_left(sequence: Sequence) -> int:
    written = len(sequence.tokens) - len(sequence.job.prompt)
    return min(sequence.room_to_draft, max(_LIKELY_TOKENS_LEFT, written))
