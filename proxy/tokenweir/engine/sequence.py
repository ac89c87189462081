"""A job on the generating thread: its tokens so far, and how the next ones are arrived at."""

from array import array

import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.context import Context
from tokenweir.engine.guide import Guide, GuideError
from tokenweir.engine.job import Job, Progress
from tokenweir.engine.logprobs import Score, log_softmax, score
from tokenweir.engine.prefix_cache import Lane, Match
from tokenweir.engine.sampling import Sampler


class Sequence:
    lane: Lane

    def __init__(self, job: Job, context: Context) -> None:
        self.job = job
        self.tokens = array("i", job.prompt)
        self.sampler = Sampler(context, job.sampling, job.prompt)
        #: Whether the device's shortlist is all that this needs of the logits.
        self.shortlisted = (
            context.layout.shortlisting_ids > 0
            and self.sampler.can_use_shortlist
            and job.guide is None
            and job.alternatives is None
        )
        #: A prefix that another sequence is computing, for which this one waits.
        self.awaited = Match()
        self._ends = context.model.vocabulary.end_tokens
        self._reported = len(job.prompt)
        self._least = len(job.prompt) + (job.max_tokens if job.ignore_eos else job.min_tokens)
        self._most = len(job.prompt) + job.max_tokens

    @property
    def may_end(self) -> bool:
        return len(self.tokens) >= self._least

    @property
    def is_replying(self) -> bool:
        return self._reported > len(self.job.prompt)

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
        guide = self.job.guide
        if guide is None or self.job.alternatives is not None:
            return None
        try:
            self._follow(guide, None)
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

    def sample(self, logits: NDArray[np.float32], row: int) -> Progress:
        """Go on from a whole row of logits."""
        job, guide = self.job, self.job.guide
        if not job.max_tokens:
            return Progress((), None, "length")
        logprobs = None if job.alternatives is None else log_softmax(logits)
        try:
            allowed = guide.allowed() if guide else None
            token = self.sampler.sample(logits, row, self.may_end, allowed)
            self._extend([token])
            is_complete = token in self._ends
            if guide and not is_complete:
                self._follow(guide, token)
                is_complete = guide.is_complete
        except GuideError as error:
            return Progress((), error=str(error))
        scored = None if logprobs is None else score(logprobs, token, job.alternatives or 0)
        return self._progress(scored, is_complete)

    def accept(self, token: int) -> Progress:
        """Go on with a token that was drawn from the shortlist."""
        self.tokens.append(token)
        return self._progress(None, token in self._ends)

    def _follow(self, guide: Guide, token: int | None) -> None:
        # Forced tokens are computed in one piece, which would leave them without logprobs.
        room = self._most - len(self.tokens) if self.job.alternatives is None else 0
        self._extend(guide.advance(token, room))

    def _extend(self, tokens: list[int]) -> None:
        self.tokens.extend(tokens)
        if self.sampler.penalties:
            self.sampler.penalties.count(tokens)

    def _progress(self, scored: Score | None, is_complete: bool) -> Progress:
        new, self._reported = self.tokens[self._reported :], len(self.tokens)
        if is_complete:
            return Progress(new, scored, "stop")
        return Progress(new, scored, "length" if self._reported >= self._most else None)
