"""One choice of a reply: from its tokens to text, reasoning, tool calls and logprobs."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenweir.engine.chat import Turn
from tokenweir.engine.endpoints.detokenizer import TextStream
from tokenweir.engine.endpoints.line_limits import LineLimits
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.engine.scheduling.logprobs import Score


class Scored(NamedTuple):
    token: int
    #: None for a prompt's first token, which nothing predicts.
    score: Score | None
    #: Where the token starts in the prompt and the reply together, in characters.
    offset: int


class Tally(NamedTuple):
    """A finished choice's tokens, and the time up to its first and from there on."""

    prompt: int
    cached: int
    generated: int
    prompt_seconds: float
    reply_seconds: float


class Part(NamedTuple):
    """What a choice has to add to the reply."""

    choice: int
    #: In the form of chat's deltas, on completions too.
    deltas: list[dict[str, Any]]
    scored: Sequence[Scored] = ()
    finish_reason: str | None = None
    #: The stop string or stop token that ended the choice.
    stop: str | int | None = None
    #: With the finish reason.
    tally: Tally | None = None


class Choice:
    def __init__(
        self,
        index: int,
        vocabulary: Vocabulary,
        text: TextStream,
        turn: Turn | None,
        offset: int,
        stop_tokens: frozenset[int] = frozenset(),
        lines: LineLimits | None = None,
    ) -> None:
        """`offset` is the length of the prompt's text."""
        self.index = index
        self._vocabulary = vocabulary
        self._text = text
        self._spelt = turn.spelt if turn else frozenset()
        self._reader = turn.new_reader() if turn else None
        self._offset = self._sent_up_to = offset
        self._unsent: list[Scored] = []
        self._stop_tokens = stop_tokens
        self._stop_token: int | None = None
        self._lines = lines
        self._began_at = time.monotonic()
        self._heard_at = 0.0
        self.generated = 0

    def take(self, job: Job, progress: Progress) -> Part:
        self._heard_at = self._heard_at or time.monotonic()
        part = self._read(job, progress)
        if not part.finish_reason:
            return part
        seconds = self._heard_at - self._began_at, time.monotonic() - self._heard_at
        tally = Tally(len(job.prompt), job.cached_tokens or 0, self.generated, *seconds)
        return part._replace(stop=self._text.stop or self._stop_token, tally=tally)

    def _read(self, job: Job, progress: Progress) -> Part:
        vocabulary, stream = self._vocabulary, self._text
        text, reason = "", progress.finish_reason
        for token in progress.tokens:
            self.generated += 1
            if token in vocabulary.end_tokens:
                break
            may_stop = self.generated > job.min_tokens
            if token in self._stop_tokens and may_stop and stream.may_end_here():
                reason, self._stop_token = "stop", token
                break
            if progress.score:
                self._unsent.append(Scored(token, progress.score, self._offset + stream.length))
            piece = vocabulary.spelling(token) if token in self._spelt else vocabulary.piece(token)
            text += stream.push(piece, may_stop)
            if stream.stopped:
                reason = "stop"
                break
        if reason:
            text += stream.finish()
        is_whole = bool(reason) and not stream.stopped
        if self._lines:
            text = self._lines.take(text)
            if self._lines.is_reached:
                reason, is_whole, stream.stop = "length", False, None
        scored = self._release_scores(text, everything=is_whole)
        if self._reader is None:
            return Part(self.index, [{"content": text}] if text else [], scored, reason)
        deltas = self._reader.push(text) if text else []
        if reason:
            deltas = deltas + self._reader.finish(cut=reason == "length")
        called = self._reader.finish_reason if reason == "stop" else None
        return Part(self.index, deltas, scored, called or reason)

    def _release_scores(self, text: str, everything: bool) -> Sequence[Scored]:
        """A token's logprob goes out with its text, so that it cannot give a stop string away."""
        self._sent_up_to += len(text)
        if not self._unsent:
            return ()
        ready = [each for each in self._unsent if everything or each.offset < self._sent_up_to]
        del self._unsent[: len(ready)]
        return ready


def echo_scores(vocabulary: Vocabulary, job: Job, text: str) -> list[Scored]:
    """The prompt's own logprobs, with their places in `text`."""
    stream, scored, offset = TextStream(()), [], 0
    for token, score in zip(job.prompt, [None, *job.prompt_scores], strict=True):
        scored.append(Scored(token, score, offset))
        piece = stream.push(vocabulary.spelling(token))
        if not text.startswith(piece, offset):
            # The tokenizer added a BOS, or the space that SentencePiece puts before a text.
            piece = "" if token == vocabulary.bos else piece.removeprefix(" ")
        offset += len(piece)
    return scored
