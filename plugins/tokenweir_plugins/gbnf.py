"""GBNF, llama.cpp's grammar format.

Some llama-server builds answer without any constraint when they cannot read a grammar, so one is
checked before it is sent.
"""

import collections
import graphlib
import re

_ESCAPE = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]])"""
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+|\#[^\r\n]*) | (?P<newline>[\r\n]+) | (?P<rule>[a-zA-Z0-9-]+)[ \t]*::=
    | (?P<name>[a-zA-Z0-9-]+) | (?P<empty>"")
    | (?P<terminal>"(?:[^"\\]|{_ESCAPE})*+" | \[(?:[^\]\\]|{_ESCAPE})*+\] | !?<[^>]+> | \.)
    | (?P<repeat>[*+?] | \{{\s*(?P<least>\d{{1,9}})\s*(?:,\s*(?P<most>\d{{0,9}})\s*)?\}})
    | (?P<mark>[()|]) | (?P<unknown>.)""",
    re.VERBOSE,
)
_MAX_REPEATS = 2000  # llama.cpp's own limit.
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


def _parse(grammar: str) -> Rules:
    rules: Rules = {"(empty": [[]]}
    #: The rule being read, then each group that is open within it.
    reading: list[str] = []
    for token in _TOKEN.finditer(grammar):
        kind, text = token.lastgroup, token[0]
        items = rules[reading[-1]][-1] if reading else None
        unnamed = f"({token.start()}"
        if kind == "space":
            continue
        if kind == "newline":
            # A rule goes on only inside brackets, or straight after `::=` or `|`.
            if len(reading) == 1 and items:
                reading.clear()
        elif kind == "rule" and not reading:
            reading.append(token["rule"])
            rules[token["rule"]] = [[]]
        elif items is not None and kind in ("name", "terminal", "empty"):
            items.append({"name": text, "empty": "(empty"}.get(kind))
        elif items and kind == "repeat" and items[-1] != "(empty":
            rules[unnamed] = _repeated(items[-1], token, unnamed)
            items[-1] = unnamed
        elif items is not None and text == "(":
            items.append(unnamed)
            reading.append(unnamed)
            rules[unnamed] = [[]]
        elif items is not None and text == "|":
            rules[reading[-1]].append([])
        elif len(reading) > 1 and text == ")":
            reading.pop()
        else:
            line = grammar.count("\n", 0, token.start()) + 1
            rest = grammar[token.start() :][:20]
            raise ValueError(f"it cannot be read from {rest!r}, on line {line}")
    if len(reading) > 1:
        raise ValueError("a bracket is not closed")
    return rules


def _repeated(item: str | None, repeat: re.Match[str], itself: str) -> list[list[str | None]]:
    """A repetition as a rule, exact in how it can begin and in whether it can be empty."""
    least, most = repeat["least"], repeat["most"]
    if max(int(least or 0), int(most or 0)) > _MAX_REPEATS:
        raise ValueError(f"{repeat[0]} repeats more than {_MAX_REPEATS} times")
    alternatives: list[list[str | None]] = [[item]]
    if repeat[0] in "*+" or most == "":
        alternatives.append([item, itself])
    if repeat[0] in "*?" or int(least or 1) == 0:
        alternatives.append([])
    return alternatives


def _may_be_empty(rules: Rules) -> set[str]:
    pending = [(name, set(items)) for name, alternatives in rules.items() for items in alternatives]
    waiting_for = collections.defaultdict(list)
    for name, needed in pending:
        for item in needed:
            waiting_for[item].append((name, needed))
    found, empty = [name for name, needed in pending if not needed], set()
    while found:
        if (item := found.pop()) not in empty:
            empty.add(item)
            for name, needed in waiting_for[item]:
                needed.discard(item)
                found += [] if needed else [name]
    return empty


def _refuse_left_recursion(rules: Rules) -> None:
    empty = _may_be_empty(rules)
    starts_with: dict[str, set[str]] = {name: set() for name in rules}
    for name, alternatives in rules.items():
        for items in alternatives:
            for item in items:
                if item:
                    starts_with[name].add(item)
                if item not in empty:
                    break
    try:
        graphlib.TopologicalSorter(starts_with).prepare()
    except graphlib.CycleError as cycle:
        name = max(cycle.args[1])
        if name.startswith("("):
            raise ValueError("it repeats something that may be empty") from None
        raise ValueError(f"the rule {name[:40]} is left-recursive") from None
