"""Hold a reply to a grammar, with llguidance."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from tokenweir.engine.llama.hardware import give_way
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import Reject

_LIMITS = LLParserLimits(verbose_errors=False)
# Rules that are matched a character at a time need a parser's item for each branch of the
# vocabulary. Other grammars keep the lower limit, since it also ends text that is forced for ever.
_LIMITS_IF_SPELT_OUT = LLParserLimits(verbose_errors=False, step_max_items=1_000_000)
_LONGEST_REASON = 500
# llguidance ends some errors with advice on its own options, which no client can set.
_ADVICE = re.compile(r"[.;,]\s+(?:[Tt]ry|Enable|[Cc]onsider|[Uu]se|[Ss]et) .*", re.DOTALL)
# llguidance recurses, up to 5 kB at a time, once for each part, and an overflow is fatal. Its time
# grows with the square of one constraint's parts, and it cannot be interrupted.
_MOST_PARTS, _MOST_PARTS_OF_TOOLS = 10_000, 50_000
#: The stack that a thread needs to compile any grammar within that limit.
STACK_SIZE = 512 * 2**20
# A grammar that has lately taken longer than this for a token is followed on a thread of its own.
_SLOW_SECONDS = 0.003
_FORGETTING = 0.95


def refuse_if_too_intricate(source: object, param: str) -> None:
    text, most = json.dumps(source), _MOST_PARTS_OF_TOOLS if param == "tools" else _MOST_PARTS
    if sum(map(text.count, ("{", "(", "\\n", "?", "*"))) > most:
        message = f"{param} has more than {most} rules, groups, repetitions and subschemas"
        raise Reject(message, param=param, code="invalid_constraint")


class GuideError(Exception):
    """The grammar turned out, part-way, to be too complex or to lead nowhere."""


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        ends = sorted(vocabulary.end_tokens) or None
        self._tokenizer = lltokenizer_from_vocab(vocabulary.handle, eos_token=ends)
        self._unknown = np.array(vocabulary.unknown_tokens, np.intp)

    def compile(self, grammar: str, param: str, is_spelt_out: bool = False) -> Guide:
        limits = _LIMITS_IF_SPELT_OUT if is_spelt_out else _LIMITS
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        guide = Guide(matcher, self._tokenizer, self._unknown, _Pace())
        # Only a first step shows that a grammar matches nothing, or forces text without end.
        guide.prepare()
        trial = matcher.deep_copy()
        for token in trial.compute_ff_tokens():
            trial.consume_token(token)
        if trial.is_error():
            message = f"{param} cannot be enforced: {_reason(trial)}"
            raise Reject(message, param=param, code="invalid_constraint")
        return guide


class _Pace:
    """How long one request's grammar takes for a token, and the thread that its choices share."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.thread = ThreadPoolExecutor(1, "grammar", give_way)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds = max(self.seconds * _FORGETTING, time.thread_time() - began)


class Guide:
    """A place in a grammar.

    Of llguidance's steps only the mask lets go of the GIL, so the others go a token at a time.
    """

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, unknown: NDArray[np.intp], pace: _Pace
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._unknown = unknown
        self._pace = pace
        self._mask: bytes | None = None
        self._has_strayed = False

    def copy(self) -> Guide:
        copy = Guide(self._matcher.deep_copy(), self._tokenizer, self._unknown, self._pace)
        copy._mask = self._mask
        return copy

    @property
    def is_slow(self) -> bool:
        return self._pace.seconds > _SLOW_SECONDS

    def prepare(self) -> bytes:
        """Work out what may come next. It can be done while the model computes."""
        if self._mask is None:
            with self._pace.timing():
                self._mask = self._matcher.compute_bitmask()
        return self._mask

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        bits = np.frombuffer(self.prepare(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._tokenizer.vocab_size, bitorder="little")
        # llguidance takes these for the text "<unk>", but they add nothing to a reply.
        allowed[self._unknown] = 0
        return allowed.view(bool)

    def advance(self, token: int | None, room: int) -> list[int]:
        """Move past `token`, and past the tokens that must follow it, of which `room` at most."""
        with self._pace.timing():
            if token is not None:
                self._consume(token)
            forced = self._matcher.compute_ff_tokens()[:room] if room else []
            for each in forced:
                self._consume(each)
        self._check()
        return forced

    def advance_aside(self, token: int, room: int) -> Future[list[int]]:
        """The same on the grammar's own thread, which also prepares the next mask."""

        def advance() -> list[int]:
            self.advance(token, 0)
            if self.is_complete:
                return []
            # With the mask made first, finding the forced tokens holds the GIL only briefly.
            self.prepare()
            forced = self.advance(None, room)
            if not self.is_complete:
                self.prepare()
            return forced

        return self._pace.thread.submit(advance)

    def _consume(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end can follow."""
        return self._matcher.is_stopped()

    def could_end_after(self, text: str) -> bool:
        """Move past `text`, and say whether the grammar is satisfied there."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        self._has_strayed |= not all(self._matcher.try_consume_tokens([each]) for each in tokens)
        return not self._has_strayed and self._matcher.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GuideError(f"The constraint could not be followed: {_reason(self._matcher)}")


def _reason(matcher: LLMatcher) -> str:
    reason = matcher.get_error().partition("<backtrace>")[0].removesuffix("<non-verbose/>").strip()
    return _ADVICE.sub("", reason).replace("NoExtensionBias", "no text matches it")[
        :_LONGEST_REASON
    ]
