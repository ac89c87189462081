"""Tell where a regular expression's verdict on a growing text depends on what has yet to come.

`re` cannot say whether a search ran into the end of the text, so each pattern gets a twin that
can. The twin runs on the text plus one character that stands for the future. It tries the same
paths in the same order, but a step that would look at that character consumes it and succeeds,
as does every step after it. So a match of the twin that takes the last character is undecided.
"""

import functools
import importlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

# Private, but the only parser that is sure to read a pattern as `re` does.
_parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

Step = tuple[Any, Any]
_CHARACTERS = (_parser.LITERAL, _parser.NOT_LITERAL, _parser.ANY, _parser.IN)
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)
_LOOKS = (_parser.ASSERT, _parser.ASSERT_NOT)
_REFERENCES = (_parser.GROUPREF, _parser.GROUPREF_EXISTS)
_DOLLAR = (_parser.AT, _parser.AT_END)
_FUTURE = "\0"
_LONG_RUN = 32


class Pattern:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._tree = tree = _parser.parse(pattern.pattern, pattern.flags)
        steps = list(_steps_in(tree))
        behind = [look[1] for op, look in steps if op in _LOOKS and look[0] < 0]
        #: How many characters before a match the pattern may look at.
        self.context: int = 1 + sum(each.getwidth()[1] for each in behind)
        self._needed = "" if pattern.flags & re.IGNORECASE else _longest_literal(tree)
        self._skipping: re.Pattern[str] | None = None
        if not any(op in _REFERENCES for op, _ in steps) and (run := self._opening_run(tree)):
            # Where `\w+@` fails, it fails all along the word, and finding that out is quadratic.
            self._tree = self._sequence(self._either(tree, run))
            self._skipping = _compiler.compile(self._tree)

    def may_match(self, text: str) -> bool:
        return self._needed in text

    def matches(self, text: str, start: int) -> Iterator[re.Match[str]]:
        """What `finditer` finds."""
        if not self.may_match(text):
            return iter(())
        if self._skipping is None:
            return self._pattern.finditer(text, start)
        candidates = self._skipping.finditer(text, start)
        return filter(None, (self._pattern.match(text, each.start()) for each in candidates))

    def look(self, text: str, start: int) -> tuple[int, bool]:
        """The first position at which more text could make, change or undo a match, and whether
        there may be a match before it."""
        size, padded = len(text), text + _FUTURE
        first = self._twin.search(padded, start)
        if first is None:
            return size, False
        begin, end = first.span()
        if end > size:
            return (begin if begin < size else size), False
        for match in self._twin.finditer(padded, begin):
            if match.end() > size:
                return min(match.start(), size), True
        return size, True

    @functools.cached_property
    def _twin(self) -> re.Pattern[str]:
        twin: re.Pattern[str] = _compiler.compile(self._twin_of(self._tree))
        return twin

    def _twin_of(self, steps: Any) -> Any:
        return self._sequence(*map(self._twin_of_step, steps))

    def _twin_of_step(self, step: Step) -> Step:
        op, value = step
        at_future, all_the_rest = _parsed(r".?\Z"), _parsed(".*")
        if op in _CHARACTERS:
            return self._either([step], at_future)
        if op in _REPEATS and op is not _parser.MIN_REPEAT and value[1] and _is_one_set(value[2]):
            # `re` runs through a plain set far faster than through alternatives for each character.
            most = value[1] if value[1] == _parser.MAXREPEAT else value[1] - 1
            run = _parser.POSSESSIVE_REPEAT, (0, most, value[2])
            return self._either([run, *at_future], [step])
        if op in _REPEATS or op is _parser.SUBPATTERN:
            return op, (*value[:-1], self._twin_of(value[-1]))
        if op is _parser.ATOMIC_GROUP:
            return op, self._twin_of(value)
        if op is _parser.BRANCH:
            return self._either(at_future, *map(self._twin_of_alternative, value[1]))
        if op is _parser.GROUPREF_EXISTS:
            return op, (value[0], self._twin_of(value[1]), value[2] and self._twin_of(value[2]))
        if op is _parser.GROUPREF:
            longest = self._tree.state.groupwidths[value][1]
            cut_short = _parsed(rf".{{0,{longest}}}\Z") if longest < 2**16 else all_the_rest
            return self._either([step], cut_short)
        if step == _DOLLAR:
            return self._either(_parsed(r"\n?.?\Z"), [step])
        if op in _LOOKS and value[0] > 0:
            first_path = (_parser.ATOMIC_GROUP, self._twin_of(value[1]))
            runs_out = (_parser.ASSERT, (1, self._sequence(first_path, *_parsed(r"\Z"))))
            return self._either([runs_out, *all_the_rest], [step])
        if op in (_parser.AT, _parser.FAILURE) or (op in _LOOKS and not _looks_ahead(value[1])):
            return self._either(at_future, [step])
        return self._either(all_the_rest)

    def _twin_of_alternative(self, steps: Any) -> list[Step]:
        """Its first character is not the future, and left plain it keeps long word lists quick."""
        plain = 1 if len(steps) and steps[0][0] in _CHARACTERS else 0
        return [*steps[:plain], *self._twin_of(steps[plain:])]

    def _opening_run(self, steps: Any) -> list[Step] | None:
        """If the pattern opens with any number of one kind of character: a long run of them."""
        anchors: list[Step] = []
        for op, value in steps:
            if op is _parser.AT:
                anchors.append((op, value))
                continue
            if op is _parser.SUBPATTERN and value[1:3] == (0, 0):
                return self._opening_run([*anchors, *value[-1]])
            is_endless = op in _REPEATS and value[0] > 0 and value[1] == _parser.MAXREPEAT
            if is_endless and _is_one_set(value[2]):
                return [*anchors, (_parser.MAX_REPEAT, (_LONG_RUN, *value[1:]))]
            break
        return None

    def _sequence(self, *steps: Step) -> Any:
        return _parser.SubPattern(self._tree.state, list(steps))

    def _either(self, *alternatives: Any) -> Step:
        return _parser.BRANCH, (None, [self._sequence(*each) for each in alternatives])


@functools.lru_cache(maxsize=512)
def prepared(pattern: str | re.Pattern[str]) -> Pattern:
    return Pattern(re.compile(pattern))


@functools.cache
def _parsed(source: str) -> list[Step]:
    return list(_parser.parse(f"(?s:{source})"))


def _longest_literal(steps: Any) -> str:
    """Text that every match holds. `in` finds it far sooner than `re` tries each position."""
    runs = itertools.groupby(steps, key=lambda step: step[0] is _parser.LITERAL)
    literals = ["".join(chr(code) for _, code in run) for is_literal, run in runs if is_literal]
    return max(literals, key=len, default="")


def _steps_in(value: Any) -> Iterator[Step]:
    """Every step of a parsed pattern, at any depth."""
    if isinstance(value, _parser.SubPattern):
        yield from value.data
        value = [argument for _, argument in value.data]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _steps_in(each)


def _is_one_set(steps: Any) -> bool:
    return len(steps) == 1 and steps[0][0] in _CHARACTERS


def _looks_ahead(steps: Any) -> bool:
    return any(
        (op, value) == _DOLLAR or (op in _LOOKS and value[0] > 0) for op, value in _steps_in(steps)
    )
