"""Find where llguidance's lexer would rule out a text that a recursive grammar allows.

The lexer takes the longest match and never goes back. So it loses a text wherever one reading
ends a lexeme before a character, and another reading takes that character into its lexeme.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

#: Ranges of code points, both ends included.
Characters = tuple[tuple[int, int], ...]
_MOST_STEPS = 300_000


class Item(NamedTuple):
    """A rule's name, a run of characters, or a group of alternatives. It may repeat."""

    rule: str = ""
    run: tuple[Characters, ...] = ()
    group: tuple[tuple["Item", ...], ...] = ()
    #: As GBNF writes it: `*`, `{2,5}` and so on.
    times: str = ""


class _TooLargeError(Exception):
    pass


def items_to_spell_out(rules: dict[str, Item], regular: set[str]) -> set[Item] | None:
    """The rules and runs that must be matched a character at a time. None: all of them."""
    spelt: set[Item] = set()
    steps = itertools.count()
    try:
        while greedy := set(_Automaton(rules, regular, spelt, steps).greedy_lexemes()):
            spelt |= greedy
    except (_TooLargeError, RecursionError):
        return None
    return spelt


@dataclass(eq=False)
class _State:
    #: What it reads, if anything, and as a part of which lexeme.
    characters: Characters = ()
    lexeme: Item | None = None
    ends_lexeme: bool = False
    following: list["_State"] = field(default_factory=list)


class _Automaton:
    """Reads all that the grammar allows and more, since it keeps no stack and no counts."""

    def __init__(
        self, rules: dict[str, Item], regular: set[str], spelt: set[Item], steps: Iterator[int]
    ) -> None:
        self._rules, self._spelt, self._steps = rules, spelt, steps
        self._recursive = {rule: (_State(), _State()) for rule in rules if rule not in regular}
        for rule, (first, last) in self._recursive.items():
            self._add(rules[rule], first, None).following.append(last)

    def _add(self, item: Item, state: _State, lexeme: Item | None) -> _State:
        """Go on from `state` with the item, and return the state after it."""
        self._count_step()
        if item.times:
            first, last = self._after(state), _State()
            end = self._add(item._replace(times=""), first, lexeme)
            end.following.append(last)
            if item.times != "?":
                end.following.append(first)
            if item.times in "*?" or not item.times.split(",")[0].strip("{0}"):
                state.following.append(last)
            return last
        if item.group:
            last = _State()
            for alternative in item.group:
                end = state
                for each in alternative:
                    end = self._add(each, end, lexeme)
                end.following.append(last)
            return last
        if item.rule in self._recursive:
            first, last = self._recursive[item.rule]
            state.following.append(first)
            return self._after(last)
        if lexeme is None and item not in self._spelt:
            return self._after(self._add(item, state, item), ends_lexeme=True)
        if item.rule:
            return self._add(self._rules[item.rule], state, lexeme)
        for characters in item.run:
            self._count_step()
            state.following.append(state := _State(characters, lexeme))
            state = self._after(state, ends_lexeme=lexeme is None)
        return state

    @staticmethod
    def _after(state: _State, ends_lexeme: bool = False) -> _State:
        state.following.append(_State(ends_lexeme=ends_lexeme))
        return state.following[-1]

    def greedy_lexemes(self) -> Iterator[Item]:
        """Follows each two readings of one text for as long as they split it alike."""
        start = _State(ends_lexeme=True, following=[self._recursive["root"][0]])
        pending = [(start, start)]
        seen = set(pending)
        ahead: dict[_State, tuple[list[_State], list[_State]]] = {}
        while pending:
            one, other = pending.pop()
            for state in {one, other} - ahead.keys():
                ahead[state] = self._readers_after(state)
            (within, beyond), (others_within, others_beyond) = ahead[one], ahead[other]
            yield from (
                each.lexeme for each, _ in self._alike(within, others_beyond) if each.lexeme
            )
            alike = {*self._alike(within, others_within), *self._alike(beyond, others_beyond)}
            pending += alike - seen
            seen |= alike

    def _readers_after(self, start: _State) -> tuple[list[_State], list[_State]]:
        """The states that can read the next character: in this lexeme, and in a new one."""
        readers: tuple[list[_State], list[_State]] = ([], [])
        pending, seen = [(each, start.ends_lexeme) for each in start.following], set()
        while pending:
            self._count_step()
            state, has_ended = place = pending.pop()
            if place not in seen:
                seen.add(place)
                if state.characters:
                    readers[has_ended].append(state)
                else:
                    pending += [(each, has_ended or state.ends_lexeme) for each in state.following]
        return readers

    def _alike(self, some: list[_State], others: list[_State]) -> Iterator[tuple[_State, _State]]:
        for one, other in itertools.product(some, others):
            self._count_step()
            ranges = itertools.product(one.characters, other.characters)
            if any(a[0] <= b[1] and b[0] <= a[1] for a, b in ranges):
                yield one, other

    def _count_step(self) -> None:
        if next(self._steps) > _MOST_STEPS:
            raise _TooLargeError
