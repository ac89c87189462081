"""Drafts from a small model, or from the model's own multi-token head."""

import time
from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.drafting.draft import Draft, Source
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.llama.model import Model
from tokenweir.util.errors import StartupError

#: The most tokens of one draft.
LONGEST = 8
# The drafter sees only a reply's last tokens, between half this many and this many. That bounds
# its memory, and what it costs to start drafting deep in a long conversation.
_WINDOW = 1024
#: What the drafter's own KV cache holds for each of the engine's slots.
CELLS_A_SLOT = _WINDOW + LONGEST
_STEP_TOKENS = 256
_USUAL_CHANCE, _LEARNING_RATE = 0.75, 0.02
# While it is not used, its record fades, so that it gets another try when the text has changed.
_FADING = 0.001


@dataclass(eq=False)
class Track:
    """One reply, as the drafter knows it."""

    #: The prompt and the reply, which is appended to it.
    tokens: "array[int]"
    id: int | None = None
    #: The drafter's memory holds the tokens from `start` up to `end`.
    start: int = 0
    end: int = 0
    #: For a head: the model's hidden states, of the tokens just before `states_end`.
    states: list[NDArray[np.float32]] = field(default_factory=list)
    states_end: int = 0


class DraftModel:
    def __init__(self, target: Context, model: Model) -> None:
        """With the target's own model, its head drafts."""
        self.is_head = model is target.model
        self.source: Source = "head" if self.is_head else "model"
        self._target = target
        slots = target.layout.slots
        layout = Layout(CELLS_A_SLOT, CELLS_A_SLOT * slots, slots, _STEP_TOKENS, ids=slots)
        self._context = Context(model, layout, drafts_for=target)
        self._vocabulary = min(model.vocabulary.size, target.model.vocabulary.size)
        self._free_ids = list(range(slots))
        #: That a drafted token is right, if those before it were.
        self.chance = _USUAL_CHANCE
        self._time_steps()

    def _time_steps(self) -> None:
        seconds = []
        for size in (1, 1, 32):
            began = time.perf_counter()
            states = np.zeros((size, self._context.model.width), np.float32)
            self._context.add(0, 0, [0] * size, 1, states if self.is_head else None)
            self._context.step()
            seconds.append(time.perf_counter() - began)
            if not self._context.cut(0, size // 2):
                raise StartupError("draft: a recurrent or hybrid model cannot be a draft model")
        self._context.cut(0, 0)
        self._step_seconds, self._token_seconds = seconds[1], seconds[2] / 32

    def seconds(self, length: int) -> float:
        """What drafts of this length take, once it has caught up."""
        return length * self._step_seconds

    def seconds_to_catch_up(self, track: Track) -> float:
        return (len(track.tokens) - 1 - self._resumes_at(track)) * self._token_seconds

    def can_draft(self, track: Track) -> bool:
        return not self.is_head or track.states_end == len(track.tokens) - 1 > 0

    def note_states(self, track: Track, row: int, position: int, count: int) -> None:
        """The target's last step computed these tokens, from this row on, and they stand."""
        again = track.states_end - position
        del track.states[max(0, len(track.states) - again) if again >= 0 else 0 :]
        track.states += list(self._target.states()[row : row + count].copy())
        del track.states[: -_WINDOW // 2]
        track.states_end = position + count

    def note_outcome(self, drafted: int, accepted: int) -> None:
        for is_right in [True] * accepted + [False] * (accepted < drafted):
            self.chance += _LEARNING_RATE * (is_right - self.chance)

    def note_unused(self) -> None:
        self.chance += _FADING * max(0, _USUAL_CHANCE - self.chance)

    def chances(self, length: int) -> list[float]:
        return [self.chance**place for place in range(1, length + 1)]

    def draft(self, tracks: list[Track], length: int) -> list[Draft]:
        context = self._context
        # A head gives the right states only from a step in which every token is an output.
        self._catch_up(tracks, leave=1 if self.is_head else _STEP_TOKENS // len(tracks))
        began = time.perf_counter()
        for track in tracks:
            self._feed(track, len(track.tokens), outputs=1)
        drafts = [Draft(self.source, [], self.chances(length)) for _ in tracks]
        for place in range(length):
            context.step()
            drawn = context.logits()[:, : self._vocabulary].argmax(axis=1).tolist()
            states = context.states()[:, None].copy() if self.is_head else [None] * len(tracks)
            for track, draft, token, state in zip(tracks, drafts, drawn, states, strict=True):
                assert track.id is not None
                draft.tokens.append(token)
                if place < length - 1:
                    context.add(track.id, track.end + place, [token], 1, state)
                else:
                    # The accepted ones are fed again, since a head then has their true states.
                    context.cut(track.id, track.end)
        taken = (time.perf_counter() - began) / length
        self._step_seconds += 0.2 * (min(taken, 2 * self._step_seconds) - self._step_seconds)
        return drafts

    def _resumes_at(self, track: Track) -> int:
        length = len(track.tokens)
        oldest = length - len(track.states) if self.is_head else 0
        if track.id is not None and length - track.start <= _WINDOW and track.end >= oldest:
            return track.end
        return max(oldest, length - _WINDOW // 2)

    def _catch_up(self, tracks: list[Track], leave: int) -> None:
        room = _STEP_TOKENS
        for track in tracks:
            if track.id is not None and track.end == len(track.tokens):
                # Its last draft was never checked, and a new one needs the last token's logits.
                track.end -= 1
                self._context.cut(track.id, track.end)
            start = self._resumes_at(track)
            if track.id is None or start != track.end:
                self.release(track)
                track.id, track.start, track.end = self._free_ids.pop(), start, start
            while (count := min(len(track.tokens) - leave - track.end, room)) > 0:
                self._feed(track, track.end + count, outputs=0)
                if not (room := room - count):
                    self._context.step()
                    room = _STEP_TOKENS
        if room < _STEP_TOKENS:
            self._context.step()

    def _feed(self, track: Track, end: int, outputs: int) -> None:
        assert track.id is not None
        tokens = [t if 0 <= t < self._vocabulary else 0 for t in track.tokens[track.end : end]]
        states = None
        if self.is_head:
            # Each token goes in with the hidden state of the one before it.
            first = len(track.states) - (len(track.tokens) - track.end)
            states = np.stack(track.states[first : first + len(tokens)])
        self._context.add(track.id, track.end, tokens, outputs, states)
        track.end = end

    def release(self, track: Track) -> None:
        if track.id is not None:
            self._context.cut(track.id, 0)
            self._free_ids.append(track.id)
            track.id = None
