"""A request's prompts or inputs as tokens, checked against the vocabulary and the context."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokenweir.engine.images.vision import Span
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import Reject

MOST_PROMPTS = 2048
_CHARACTERS_AT_ONCE = 8192
_USUAL_LONGEST_TOKEN = 16
# Tokenizing cannot be interrupted, and this much takes a few seconds.
_MOST_BYTES = 4 * 2**20
_SAMPLES, _SAMPLE_SIZE = 128, 2048
# Cutting a text changes the tokens near the cut, so this many more are read than are kept.
_MARGIN = 64


class Prompt(NamedTuple):
    tokens: "array[int]"
    #: As the client sent it, unless it sent tokens.
    text: str | None
    #: Whether a part of it was left out.
    is_cut: bool = False
    images: Sequence[Span] = ()


class Cut(NamedTuple):
    """How a request wants a long input shortened."""

    size: int
    #: Whether the end is kept, not the start.
    from_end: bool = False

    def of(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self.from_end else tokens[:count]

    def room_beside(self, specials: int) -> int:
        if self.size <= specials:
            message = f"truncate_prompt_tokens must be over the {specials} that this model adds"
            raise Reject(message, param="truncate_prompt_tokens")
        return self.size - specials


class PromptReader:
    def __init__(
        self, vocabulary: Vocabulary, context: int, tokenize: Callable[[str], list[int]]
    ) -> None:
        self._vocabulary = vocabulary
        self.context = context
        self._tokenize = tokenize
        self._most_bytes = max(_MOST_BYTES, context * _USUAL_LONGEST_TOKEN)

    def read(self, given: Any, param: str, reply: int = 0, cut: Cut | None = None) -> list[Prompt]:
        """`given` is a text, an array of tokens, or an array of either.

        Each must leave room for `reply` more tokens.
        """
        if given is None or given == []:
            raise Reject(f"{param} is required", param=param)
        if not isinstance(given, list) or not isinstance(given[0], str | list):
            return [self._read_one(given, param, param, reply, cut)]
        if len(given) > MOST_PROMPTS:
            raise Reject(f"{param} can have at most {MOST_PROMPTS} entries", param=param)
        return [
            self._read_one(each, param, f"{param}[{at}]", reply, cut)
            for at, each in enumerate(given)
        ]

    def all_of(self, prompt: str) -> list[int]:
        """The tokens of a chat's prompt, even one that is too long to answer."""
        self.check_size(prompt, "messages")
        return self._tokenize(prompt)

    def count(self, prompt: str) -> int:
        """Never refused, since agents count to learn that they must shorten their history.

        A prompt that is too long to tokenize is estimated from evenly spaced samples.
        """
        if self.is_countable(prompt):
            return len(self._tokenize(prompt))
        starts = range(0, len(prompt), len(prompt) // _SAMPLES)
        sample = "".join([prompt[start : start + _SAMPLE_SIZE] for start in starts])
        return len(self._tokenize(sample)) * len(prompt) // len(sample)

    def is_countable(self, text: str) -> bool:
        return _bytes_in(text) <= self._most_bytes

    def plain(self, text: str, param: str) -> list[int]:
        """The tokens of a text that is a part of a prompt, with no special ones."""
        self._refuse_if_far_too_long(text, param, param)
        return self._vocabulary.encode(text, parse_special=False)

    def part(self, text: str, count: int, from_end: bool = False) -> list[int]:
        """The first or last plain tokens of a text, of which little more than that is read."""
        size = 4 * (count + _MARGIN)
        while True:
            piece = text[-size:] if from_end else text[:size]
            tokens = self._vocabulary.encode(piece, parse_special=False)
            if len(tokens) >= count + _MARGIN or size >= min(len(text), self._most_bytes):
                return Cut(count, from_end).of(tokens, count)
            size *= 2

    def check_size(self, text: str, param: str) -> None:
        self.check_bytes(_bytes_in(text), param)

    def check_bytes(self, size: int, param: str) -> None:
        if size > self._most_bytes:
            problem = f"{param} comes to {size} bytes, and at most {self._most_bytes} are counted"
            raise self.too_long(param, problem)

    def check_fits(self, count: int, param: str, name: str, reply: int = 0) -> None:
        if count + reply > self.context:
            needed = f" and the reply needs at least {reply}" if reply else ""
            raise self.too_long(param, f"{name} has {count} tokens{needed}")

    def _shortened(self, given: str | list[Any], cut: Cut) -> list[Any]:
        """The special tokens around an input stay, since the model's pooling relies on them."""
        opening, closing = self._vocabulary.opening, self._vocabulary.closing
        if isinstance(given, str):
            kept = self.part(given, cut.room_beside(len(opening + closing)), cut.from_end)
        elif len(given) <= cut.size:
            return given
        else:
            opening = opening if given[: len(opening)] == opening else []
            closing = closing if given[len(given) - len(closing) :] == closing else []
            inside = given[len(opening) : len(given) - len(closing)]
            kept = cut.of(inside, cut.room_beside(len(opening + closing)))
        return [*opening, *kept, *closing]

    def _read_one(self, given: Any, param: str, name: str, reply: int, cut: Cut | None) -> Prompt:
        if not isinstance(given, str | list):
            raise Reject(f"{name} must be a string or an array of token ids", param=param)
        if cut:
            tokens = self._shortened(given, cut)
        elif isinstance(given, str):
            self._refuse_if_far_too_long(given, param, name)
            tokens = self._tokenize(given)
        else:
            tokens = given
        if not tokens:
            raise Reject(f"{name} must not be empty", param=param)
        self.check_fits(len(tokens), param, name, reply)
        if isinstance(given, str):
            return Prompt(array("i", tokens), given)
        return Prompt(array("i", [self.token_id(each, param) for each in tokens]), None)

    def _refuse_if_far_too_long(self, text: str, param: str, name: str) -> None:
        """Spares us from tokenizing megabytes in one call, which cannot be interrupted."""
        if len(text) > self.context * self._vocabulary.longest_token:
            raise self.too_long(param, f"{name} has {len(text)} characters")
        if len(text) < 4 * max(self.context, _CHARACTERS_AT_ONCE):
            return
        count = 0
        for end in range(_CHARACTERS_AT_ONCE, len(text), _CHARACTERS_AT_ONCE):
            count += len(self._tokenize(text[end - _CHARACTERS_AT_ONCE : end]))
            if count > 2 * self.context:
                raise self.too_long(param, f"{name} has about {count * len(text) // end} tokens")

    def token_id(self, given: Any, param: str) -> int:
        size = self._vocabulary.size
        if type(given) not in (int, float) or not 0 <= given < size or given % 1:
            message = f"{param} has {str(given)[:40]!r}, which is no token id from 0 to {size - 1}"
            raise Reject(message, param=param)
        return int(given)

    def too_long(self, param: str, problem: str) -> Reject:
        message = f"This model's maximum context length is {self.context} tokens, but {problem}."
        return Reject(message, param=param, code="context_length_exceeded")


def _bytes_in(text: str) -> int:
    return len(text.encode(errors="replace"))
