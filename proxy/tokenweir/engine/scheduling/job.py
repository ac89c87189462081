"""What the event loop and the generating thread tell each other."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenweir.engine.grammar.matcher import Guide
from tokenweir.engine.images.vision import Span
from tokenweir.engine.llama.adapters import Adapter
from tokenweir.engine.scheduling.host_cache import is_unshared
from tokenweir.engine.scheduling.logprobs import Score
from tokenweir.engine.scheduling.sampling import Sampling


class Progress(NamedTuple):
    #: New tokens: the one that was drawn, with any that a grammar forces around it.
    tokens: Sequence[int]
    #: That of the only token, if logprobs are wanted.
    score: Score | None = None
    finish_reason: Literal["stop", "length"] | None = None
    #: Why the job cannot go on.
    error: str | None = None
    error_code: str = "constraint_failed"


@dataclass(eq=False, slots=True)
class Job:
    """One reply to generate."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    #: Called on the event loop.
    report: Callable[[Progress], None]
    #: The model may not end its answer before it has this many tokens.
    min_tokens: int = 0
    ignore_eos: bool = False
    #: At the start of its grammar. The job follows a copy.
    guide: Guide | None = None
    #: How many of the likeliest tokens each score lists. None: no logprobs.
    alternatives: int | None = None
    scores_prompt: bool = False
    #: Where the prompt's tokens stand in for images, in order.
    images: Sequence[Span] = ()
    #: Jobs with different ones must have different salts.
    adapter: Adapter | None = None
    #: Jobs share prefixes only if this is equal.
    salt: object = None
    #: Clients take turns.
    client: str = ""
    #: What the client expects the reply to be, to draft from.
    prediction: "array[int] | None" = None

    #: These two are filled in before the first report. The first token has no score.
    prompt_scores: list[Score] = field(default_factory=list)
    cached_tokens: int | None = None
    #: Set by the event loop when it wants no more.
    abandoned: bool = False

    @property
    def shares_nothing(self) -> bool:
        return is_unshared(self.salt)
