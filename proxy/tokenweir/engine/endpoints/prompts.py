"""A request's prompts or inputs as tokens, checked against the vocabulary and the context."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import Reject

MOST_PROMPTS = 2048
_CHARACTERS_AT_ONCE = 8192
_USUAL_LONGEST_TOKEN = 16


class Prompt(NamedTuple):
    tokens: "array[int]"
    #: As the client sent it, unless it sent tokens.
    text: str | None


class PromptReader:
    def __init__(
        self, vocabulary: Vocabulary, context: int, tokenize: Callable[[str], list[int]]
    ) -> None:
        self._vocabulary = vocabulary
        self._context = context
        self._tokenize = tokenize

    def read(self, given: Any, param: str, reply: int = 0) -> list[Prompt]:
        """`given` is a text, an array of tokens, or an array of either.

        Each must leave room for `reply` more tokens.
        """
        if given is None or given == []:
            raise Reject(f"{param} is required", param=param)
        if not isinstance(given, list) or not isinstance(given[0], str | list):
            return [self._read_one(given, param, param, reply)]
        if len(given) > MOST_PROMPTS:
            raise Reject(f"{param} can have at most {MOST_PROMPTS} entries", param=param)
        return [
            self._read_one(each, param, f"{param}[{at}]", reply) for at, each in enumerate(given)
        ]

    def count(self, text: str) -> int:
        """Exact for a text that could fit the context. A longer one is judged by its start."""
        most = self._context * _USUAL_LONGEST_TOKEN
        if len(text) <= most:
            return len(self._tokenize(text))
        return len(self._tokenize(text[:most])) * len(text) // most

    def _read_one(self, given: Any, param: str, name: str, reply: int) -> Prompt:
        if isinstance(given, str):
            self._refuse_if_far_too_long(given, param, name)
            tokens = self._tokenize(given)
        elif isinstance(given, list):
            tokens = given
        else:
            raise Reject(f"{name} must be a string or an array of token ids", param=param)
        if not tokens:
            raise Reject(f"{name} must not be empty", param=param)
        if len(tokens) + reply > self._context:
            needed = f" and the reply needs at least {reply}" if reply else ""
            raise self.too_long(param, f"{name} has {len(tokens)} tokens{needed}")
        if isinstance(given, str):
            return Prompt(array("i", tokens), given)
        return Prompt(array("i", [self.token_id(each, param) for each in given]), None)

    def _refuse_if_far_too_long(self, text: str, param: str, name: str) -> None:
        """Spares us from tokenizing megabytes in one call, which cannot be interrupted."""
        if len(text) > self._context * self._vocabulary.longest_token:
            raise self.too_long(param, f"{name} has {len(text)} characters")
        if len(text) < 4 * max(self._context, _CHARACTERS_AT_ONCE):
            return
        count = 0
        for end in range(_CHARACTERS_AT_ONCE, len(text), _CHARACTERS_AT_ONCE):
            count += len(self._tokenize(text[end - _CHARACTERS_AT_ONCE : end]))
            if count > 2 * self._context:
                raise self.too_long(param, f"{name} has about {count * len(text) // end} tokens")

    def token_id(self, given: Any, param: str) -> int:
        size = self._vocabulary.size
        if type(given) not in (int, float) or not 0 <= given < size or given % 1:
            message = f"{param} has {str(given)[:40]!r}, which is no token id from 0 to {size - 1}"
            raise Reject(message, param=param)
        return int(given)

    def too_long(self, param: str, problem: str) -> Reject:
        message = f"This model's maximum context length is {self._context} tokens, but {problem}."
        return Reject(message, param=param, code="context_length_exceeded")
