"""How a request wants its tokens drawn, and which of the samplers that puts to work."""

import functools
import itertools
from dataclasses import dataclass, field

USUAL_ORDER = (
    *("penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc"),
    *("temperature", "adaptive_p"),
)
# Dividing by a lower temperature overflows the logits.
LOWEST_TEMPERATURE = 1e-5
# These can work on a row of logits in place, as long as no other has come before them.
_ON_WHOLE_ROW = ("penalties", "dry", "top_n_sigma")
_KEEP_THE_BEST = frozenset({*_ON_WHOLE_ROW, "top_k", "top_p", "min_p", "temperature"})
_COMMON = _KEEP_THE_BEST - {"top_n_sigma"}


@dataclass(frozen=True)
class Dry:
    #: One of llama.cpp's that has seen no tokens. Each sequence clones it.
    sampler: int
    window: int


@dataclass(frozen=True)
class Sampling:
    """The defaults are llama-server's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 1
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    #: How many of the last tokens the penalties count; -1 for all.
    penalty_window: int = -1
    dry: Dry | None = None
    order: tuple[str, ...] = USUAL_ORDER
    seed: int = -1
    logit_bias: dict[int, float] = field(default_factory=dict)

    @functools.cached_property
    def stages(self) -> tuple[str, ...]:
        """The samplers that have an effect, in order."""
        is_set = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        is_on = {
            "penalties": is_set and self.penalty_window,
            "dry": self.dry,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typical_p": 0 < self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": True,
            "infill": True,
            "adaptive_p": self.adaptive_target > 0,
        }
        stages = [name for name in self.order if is_on[name]]
        if self.mirostat:  # It takes the place of every filter.
            stages = [*(name for name in stages if name in ("penalties", "dry")), "temperature"]
            return (*stages, "mirostat") if self.temperature >= LOWEST_TEMPERATURE else (*stages,)
        if self.dynatemp_range:
            stages = ["dynatemp" if name == "temperature" else name for name in stages]
        # It draws the token, so nothing can come after it.
        return tuple(sorted(stages, key="adaptive_p".__eq__))

    @functools.cached_property
    def on_whole_row(self) -> tuple[str, ...]:
        """The first stages, which are applied before llama.cpp is handed any candidates."""
        return tuple(itertools.takewhile(_ON_WHOLE_ROW.__contains__, self.stages))

    @property
    def in_chain(self) -> tuple[str, ...]:
        return self.stages[len(self.on_whole_row) :]

    @property
    def is_common(self) -> bool:
        """Whether a banned token can stay among the candidates without changing the draw."""
        return _COMMON.issuperset(self.stages)

    @property
    def lifts_no_token(self) -> bool:
        """Whether these are common samplers, of which none can raise a token's logit."""
        deductions = (self.frequency_penalty, self.presence_penalty, self.repetition_penalty - 1)
        return self.is_common and min(deductions) >= 0 >= max(self.logit_bias.values(), default=0)

    @property
    def contenders(self) -> int:
        """How many of the best logits can be chosen; 0 for all."""
        chain = self.in_chain
        is_cold = "temperature" in chain and self.temperature < LOWEST_TEMPERATURE
        if is_cold and _KEEP_THE_BEST.difference(_ON_WHOLE_ROW).issuperset(chain):
            return 1
        # The temperature has no bearing on which tokens top_k keeps.
        first = next((name for name in chain if name != "temperature"), None)
        return self.top_k if first == "top_k" else 0
