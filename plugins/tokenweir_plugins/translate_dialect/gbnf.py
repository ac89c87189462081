"""GBNF, llama.cpp's grammar format.

Some llama-server builds answer without any constraint when they cannot read a grammar, so one is
checked before it is sent.
"""

import graphlib
import re
from dataclasses import dataclass

_ESCAPE = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]])"""
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+|\#[^\r\n]*) | (?P<newline>[\r\n]+) | (?P<rule>[a-zA-Z0-9-]+)[ \t]*::=
    | (?P<name>[a-zA-Z0-9-]+) | (?P<empty>"")
    | (?P<terminal>"(?:[^"\\]|{_ESCAPE})*+" | \[(?:[^\]\\]|{_ESCAPE})*+\] | !?<\[\d{{1,9}}\]> | \.)
    | (?P<repeat>[*+?] | \{{\s*(?P<least>\d{{1,9}})\s*(?:,\s*(?P<most>\d{{0,9}})\s*)?\}})
    | (?P<mark>[()|]) | (?P<unknown>.)""",
    re.VERBOSE,
)
# llama.cpp writes a repetition out as rules, and refuses one that would make this many.
_MAX_REPEATED_RULES = 2000
_LITERAL_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\"} | {n: f"\\x{n:02x}" for n in range(32)}


#: Each rule's alternatives, as lists of the rules that they use, with None for text.
Rules = dict[str, list[list[str | None]]]


def choice_grammar(choices: list[str]) -> str:
    return "root ::= " + " | ".join(f'"{each.translate(_LITERAL_ESCAPES)}"' for each in choices)


def checked(grammar: str) -> str:
    """The grammar as every build can read it. Raises ValueError, with the cause, if none could."""
    grammar = re.sub(r"\\.", lambda pair: r"\x2d" if pair[0] == r"\-" else pair[0], grammar)
    if "\0" in grammar:
        raise ValueError("it holds a NUL character")
    rules = _parse(grammar)
    used = {item for alternatives in rules.values() for items in alternatives for item in items}
    if undefined := {name for name in {"root", *used} if name and name not in rules}:
        raise ValueError(f"the rule {min(undefined)[:40]} is not defined")
    _refuse_left_recursion(rules)
    return grammar


@dataclass
class _Reading:
    """A rule, or a group within one, that is being read."""

    alternatives: list[list[str | None]]
    #: How many rules there were when it began.
    rules_before: int
    #: Where the latest item starts in the last alternative; None before the first.
    last_item: int | None = None
    #: How many rules that item has made.
    last_weight: int = 1

    def add(self, *items: str | None) -> None:
        self.last_item, self.last_weight = len(self.alternatives[-1]), 1
        self.alternatives[-1] += items


def _parse(grammar: str) -> Rules:
    rules: Rules = {}
    reading: list[_Reading] = []
    names: set[str] = set()
    made = 0
    for token in _TOKEN.finditer(grammar):
        kind, text, unnamed = token.lastgroup, token[0], f"({token.start()}"
        inner = reading[-1] if reading else None
        if kind == "space":
            continue
        if kind == "newline":
            # A rule goes on only inside brackets, or straight after `::=` or `|`.
            if len(reading) == 1 and reading[0].last_item is not None:
                reading.clear()
        elif kind == "rule" and not inner:
            names.add(token["rule"])
            rules[token["rule"]] = [[]]
            reading.append(_Reading(rules[token["rule"]], 0))
        elif inner and kind == "name":
            names.add(text)
            inner.add(text)
        elif inner and kind in ("terminal", "empty"):
            inner.add(*[None] * (kind == "terminal"))
        elif (
            inner
            and kind == "repeat"
            and inner.last_item not in (None, len(inner.alternatives[-1]))
        ):
            made += _repeat(inner, token, unnamed, rules)
        elif inner and text == "(":
            inner.add(unnamed)
            rules[unnamed] = [[]]
            reading.append(_Reading(rules[unnamed], made + len(names)))
            made += 1
        elif inner and text == "|":
            inner.alternatives.append([])
            inner.last_item = None
        elif len(reading) > 1 and text == ")":
            group = reading.pop()
            reading[-1].last_weight = made + len(names) - group.rules_before
        else:
            line = grammar.count("\n", 0, token.start()) + 1
            rest = grammar[token.start() :][:20]
            hint = "; give a token by its id, as <[123]>" if text in "!<" else ""
            raise ValueError(f"it cannot be read from {rest!r}, on line {line}{hint}")
    if len(reading) > 1:
        raise ValueError("a bracket is not closed")
    return rules


def _repeat(reading: _Reading, repeat: re.Match[str], name: str, rules: Rules) -> int:
    """Write the latest item out as llama.cpp does, in short. Returns how many rules that makes."""
    least, most = {"*": (0, None), "+": (1, None), "?": (0, 1)}.get(repeat[0]) or (
        int(repeat["least"]),
        None if repeat["most"] == "" else int(repeat["most"] or repeat["least"]),
    )
    if most is not None and most < least:
        raise ValueError(f"{repeat[0]} has its bounds the wrong way round")
    reading.last_weight *= most or least or 1
    if reading.last_weight >= _MAX_REPEATED_RULES:
        raise ValueError(f"{repeat[0]} makes over {_MAX_REPEATED_RULES - 1} repetitions in all")
    items = reading.alternatives[-1]
    # Only how an item begins matters here, and a chain of repetitions must not grow it for ever.
    item = items[reading.last_item :][:8]
    if not least:
        del items[reading.last_item :]
    if most != least:
        rules[name] = [[*item, name] if most is None else item, []]
        items.append(name)
    return 1 if most is None else most - least


def _refuse_left_recursion(rules: Rules) -> None:
    starts_with: dict[str, set[str]] = {name: set() for name in rules}
    may_be_empty = {name for name, alternatives in rules.items() if [] in alternatives}
    for name, alternatives in rules.items():
        for items in alternatives:
            for item in items:
                if item:
                    starts_with[name].add(item)
                if item not in may_be_empty:
                    break
    try:
        graphlib.TopologicalSorter(starts_with).prepare()
    except graphlib.CycleError as cycle:
        name = max(cycle.args[1])
        if name.startswith("("):
            raise ValueError("it repeats something that may be empty") from None
        raise ValueError(f"the rule {name[:40]} is left-recursive") from None
