"""A job on the generating thread: its tokens so far, and how the next ones are arrived at."""

from array import array
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.grammar.matcher import Guide, GuideError
from tokenweir.engine.images.vision import Span
from tokenweir.engine.llama.context import MOST_TOKENS_THAT_REPEAT, Context
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.engine.scheduling.logprobs import Score, log_softmax, score
from tokenweir.engine.scheduling.prefix_cache import Lane, Match
from tokenweir.engine.scheduling.sampling import Sampler

# Where clients go round, a turn is this many steps. A big piece of a prompt counts as several.
_TURN_STEPS, _PROMPT_TOKENS_A_STEP = 32, 32
# Tokens that had to be computed again lengthen the turn, so that most of the work is new.
_LOST_TOKENS_A_STEP = 8
_ENCODING_SECONDS_A_STEP = 0.05


class Sequence:
    lane: Lane
    tokens: "array[int]"
    sampler: Sampler
    #: Whether its next token is a mere draw from a shortlist, which can be done for many at once.
    is_plain: bool

    def __init__(self, job: Job, context: Context) -> None:
        """Takes next to no memory until it is begun."""
        self.job = job
        self.client = job.client
        self.is_seeded = job.sampling.seed != -1
        # Other seeded prompts repeat because they are cached. This one is computed each time.
        is_recomputed = self.is_seeded and job.shares_nothing and not context.model.gpus
        #: The most of its prompt to compute in one step.
        self.longest_piece = MOST_TOKENS_THAT_REPEAT if is_recomputed else context.layout.context
        self.guide: Guide | None = None
        self.is_begun = self.is_closed = False
        #: A prefix that another sequence is computing, for which this one waits.
        self.awaited = Match()
        #: The tokens that a slow grammar forces next. The sequence sits out until they are known.
        self.following: Future[list[int]] | None = None
        #: The next tile of an image that is still to be computed, and its embeddings once made.
        self.span: Span | None = None
        self.embeddings: NDArray[np.float32] | None = None
        self._context = context
        self._unreported_score: Score | None = None
        self._ends = context.model.vocabulary.end_tokens
        self._reported = len(job.prompt)
        self._least = len(job.prompt) + (job.max_tokens if job.ignore_eos else job.min_tokens)
        self._most = len(job.prompt) + job.max_tokens
        self._furthest = 0
        self._steps_left: float = _TURN_STEPS

    def close(self) -> None:
        if self.is_begun:
            self.sampler.close()
        if self.following:
            self.following.cancel()
        self.is_closed = True

    def start_turn(self, lane: Lane) -> None:
        self.lane, self._steps_left = lane, _TURN_STEPS
        self.find_span()

    def find_span(self) -> None:
        span = next((each for each in self.job.images if each.end > self.lane.held), None)
        if span is not self.span:
            self.span, self.embeddings = span, None

    @property
    def text_ahead(self) -> int:
        """How many tokens there are to compute before the next tile."""
        return max(0, self.span.start - self.lane.held) if self.span else self.lane.pending

    def note_encoding(self, seconds: float) -> None:
        self._steps_left -= seconds / _ENCODING_SECONDS_A_STEP

    def note_computed(self, count: int) -> None:
        self.lane.held = held = self.lane.held + count
        if held <= self._furthest:
            self._steps_left += count / _LOST_TOKENS_A_STEP
        else:
            self._furthest = held
            self._steps_left -= 1 + count // _PROMPT_TOKENS_A_STEP

    @property
    def has_had_turn(self) -> bool:
        return self._steps_left <= 0

    @property
    def may_end(self) -> bool:
        return len(self.tokens) >= self._least

    @property
    def is_replying(self) -> bool:
        return self._reported > len(self.job.prompt)

    @property
    def room_to_draft(self) -> int:
        """The token that is drawn after a whole draft must fit too."""
        return self._most - len(self.tokens) - 1

    @property
    def unscored(self) -> int:
        """How many of the prompt's tokens are still owed a logprob."""
        job = self.job
        return len(job.prompt) - 1 - len(job.prompt_scores) if job.scores_prompt else 0

    @property
    def reusable(self) -> int:
        """How many tokens can come from the cache. The others' logits are needed."""
        return len(self.job.prompt_scores) if self.unscored else len(self.tokens) - 1

    def begin(self) -> Progress | None:
        """Add the tokens that a grammar starts with. Returns them if they are the whole reply."""
        job = self.job
        self.tokens = array("i", job.prompt)
        text = [token for token in job.prompt if token >= 0] if job.images else job.prompt
        self.sampler = Sampler(self._context, job.sampling, text)
        self.guide = guide = job.guide and job.guide.copy()
        needs_more = guide is not None or job.alternatives is not None or not job.max_tokens
        self.is_plain = self.sampler.is_plain and not needs_more
        self.is_begun = True
        if guide is None or job.alternatives is not None:
            return None
        try:
            self._extend(guide.advance(None, self._room_to_force))
        except GuideError as error:
            return Progress((), error=str(error))
        is_over = guide.is_complete or len(self.tokens) >= self._most
        return self._progress(None, guide.is_complete) if is_over else None

    def score_prompt(self, logits: NDArray[np.float32], position: int) -> None:
        """`logits` has a row for each token from `position` on."""
        job = self.job
        # After a pre-emption, some are computed again.
        del job.prompt_scores[position:]
        following = job.prompt[position + 1 : position + 1 + len(logits)]
        for row, token in zip(logits, following, strict=False):
            job.prompt_scores.append(score(log_softmax(row), token, job.alternatives or 0))

    def sample(self, logits: NDArray[np.float32], row: int) -> Progress | None:
        """Go on from a whole row of logits. With None, `catch_up` gives the progress later."""
        job, guide = self.job, self.guide
        if not job.max_tokens:
            return Progress((), None, "length")
        logprobs = None if job.alternatives is None else log_softmax(logits)
        try:
            allowed = guide.allowed() if guide else None
            token = self.sampler.sample(logits, row, self.may_end, allowed)
            self._extend([token])
            scored = None if logprobs is None else score(logprobs, token, job.alternatives or 0)
            if guide is None or token in self._ends:
                return self._progress(scored, token in self._ends)
            if guide.is_slow:
                self._unreported_score = scored
                self.following = guide.advance_aside(token, self._room_to_force)
                return None
            self._extend(guide.advance(token, self._room_to_force))
        except GuideError as error:
            return Progress((), error=str(error))
        return self._progress(scored, guide.is_complete)

    def catch_up(self) -> Progress:
        """Go on once `following` is done."""
        following, self.following = self.following, None
        assert following and self.guide
        try:
            self._extend(following.result())
        except GuideError as error:
            return Progress((), error=str(error))
        return self._progress(self._unreported_score, self.guide.is_complete)

    def accept(self, token: int) -> Progress:
        """Go on with a token that was drawn from the shortlist."""
        self.tokens.append(token)
        return self._progress(None, token in self._ends)

    @property
    def _room_to_force(self) -> int:
        # Forced tokens are computed in one piece, which would leave them without logprobs.
        return self._most - len(self.tokens) if self.job.alternatives is None else 0

    def _extend(self, tokens: list[int]) -> None:
        self.tokens.extend(tokens)
        if self.sampler.penalties:
            self.sampler.penalties.count(tokens)

    def _progress(self, scored: Score | None, is_complete: bool) -> Progress:
        new, self._reported = self.tokens[self._reported :], len(self.tokens)
        if is_complete:
            return Progress(new, scored, "stop")
        return Progress(new, scored, "length" if self._reported >= self._most else None)
