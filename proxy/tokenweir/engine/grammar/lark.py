"""Write llguidance's Lark: its strings, and whole grammars from llama.cpp's GBNF."""

import contextlib
import graphlib
import json
import re
from collections.abc import Iterator

from tokenweir.engine.grammar.lexing import Characters, Item, items_to_spell_out

_LONGEST_GBNF = 1_000_000
_DEEPEST_GBNF = 100
_LAST_CHARACTER = 0x10FFFF
#: Starts a grammar with spelt-out rules. Forcing text through those is slow, and holds the GIL.
SPELT_OUT = '%llguidance {"no_forcing": true}\n'
_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_GBNF_TOKEN = re.compile(
    r"""\s+ | \#[^\r\n]* | (?P<rule>[\w-]++)\s*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<repeat>[*+?] | \{\s*[0-9]+\s*(?:,\s*[0-9]*+\s*)?\}) | (?P<mark>[().|]) | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"(?:\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.)"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {each: each for each in '\\"[]-'}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def is_gbnf(source: str) -> bool:
    return _GBNF_RULE.search(source) is not None


def from_gbnf(source: str) -> str:
    """Each rule that is free of recursion becomes a terminal, the root included.

    llguidance's lexer takes the longest match and never goes back, which GBNF does not expect.
    Within one terminal that cannot matter. Where it would between two, they are spelt out.
    """
    if len(source) > _LONGEST_GBNF:
        raise ValueError(f"GBNF can have at most {_LONGEST_GBNF} characters")
    rules: dict[str, list[re.Match[str]]] = {}
    body = None
    for token in _GBNF_TOKEN.finditer(source):
        if token["rule"]:
            body = rules[token["rule"]] = []
        elif token.lastgroup:
            if body is None or token["stray"]:
                raise _unexpected(token)
            body.append(token)
    uses = {rule: {each["name"] for each in body if each["name"]} for rule, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"GBNF rule {min(missing)[:80]!r} not found")
    regular = set(_free_of_recursion(uses))
    items = {rule: _parse(rule, body) for rule, body in rules.items()}
    spelt = set() if "root" in regular else items_to_spell_out(items, regular)
    return ("" if spelt == set() else SPELT_OUT) + _Writer(items, regular, spelt).grammar()


class _Writer:
    def __init__(self, rules: dict[str, Item], regular: set[str], spelt: set[Item] | None) -> None:
        self._rules, self._regular, self._spelt = rules, regular, spelt
        self._names: dict[tuple[str, bool], str] = {}
        self._unwritten: list[tuple[str, bool]] = []

    def grammar(self) -> str:
        lines = [f"start: {self._expression(Item('root'), False)}"]
        while self._unwritten:
            rule, is_terminal = key = self._unwritten.pop()
            lines.append(f"{self._names[key]}: {self._expression(self._rules[rule], is_terminal)}")
        return "\n".join(lines)

    def _expression(self, item: Item, in_terminal: bool) -> str:
        if item.times:
            return f"({self._expression(item._replace(times=''), in_terminal)}){item.times}"
        if item.group:
            return " | ".join(self._sequence(each, in_terminal) for each in item.group)
        is_whole = in_terminal or (self._spelt is not None and item not in self._spelt)
        if item.rule:
            key = (item.rule, is_whole and item.rule in self._regular)
            if key not in self._names:
                # Numbered, since Lark's names have one case and fewer characters.
                self._names[key] = f"{'R' if key[1] else 'r'}{len(self._names)}"
                self._unwritten.append(key)
            return self._names[key]
        if len(item.run) == 1 and (len(item.run[0]) > 1 or len(set(item.run[0][0])) > 1):
            # By number, since a regular expression gives `&&`, `--` and `[` a meaning in a set.
            ranges = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in item.run[0])
            return f"/[{ranges}]/"
        text = "".join(chr(characters[0][0]) for characters in item.run)
        return literal(text) if is_whole or not text else " ".join(map(literal, text))

    def _sequence(self, items: tuple[Item, ...], in_terminal: bool) -> str:
        parts = [(each, self._expression(each, in_terminal)) for each in items]
        return (
            " ".join(f"({t})" if each.group and not each.times else t for each, t in parts) or '""'
        )


def _free_of_recursion(uses: dict[str, set[str]]) -> Iterator[str]:
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _parse(rule: str, body: list[re.Match[str]]) -> Item:
    #: The open groups, each a list of alternatives, each a list of items.
    groups: list[list[list[Item]]] = [[[]]]
    repeats = 0
    for token in body:
        kind, items = token.lastgroup, groups[-1][-1]
        repeats = repeats + 1 if kind == "repeat" else 0
        if len(groups) + repeats > _DEEPEST_GBNF:
            raise ValueError(f"GBNF rule {rule[:80]!r} is nested too deeply")
        if kind == "name":
            items.append(Item(token[0]))
        elif kind == "text":
            codes = map(ord, map(_unescaped, re.findall(_CHARACTER, token["text"], re.DOTALL)))
            items.append(Item(run=tuple(((code, code),) for code in codes)))
        elif kind == "set":
            items.append(Item(run=(_character_set(token["set"]),)))
        elif kind == "repeat" and items:
            repeated = _group([[items[-1]]]) if items[-1].times else items[-1]
            times = "".join(token[0].split())
            items[-1] = Item() if times in ("{0}", "{0,0}") else repeated._replace(times=times)
        elif token[0] == ".":
            items.append(Item(run=(((0, _LAST_CHARACTER),),)))
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == "(":
            groups.append([[]])
        elif token[0] == ")" and len(groups) > 1:
            group = _group(groups.pop())
            groups[-1][-1].append(group)
        else:
            raise _unexpected(token)
    if len(groups) > 1:
        raise ValueError(f"GBNF rule {rule[:80]!r} has an unclosed group")
    return _group(groups[0])


def _group(alternatives: list[list[Item]]) -> Item:
    return Item(group=tuple(map(tuple, alternatives)))


def _character_set(source: str) -> Characters:
    members = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", source.removeprefix("^"), re.DOTALL)
    ranges = sorted((ord(_unescaped(low)), ord(_unescaped(high or low))) for low, high in members)
    if any(low > high for low, high in ranges):
        raise ValueError(f"GBNF set [{source[:40]}] has a range that runs backwards")
    if source.startswith("^"):
        gaps, start = [], 0
        # Surrogates are no characters, and cannot be the end of a range.
        for low, high in sorted([*ranges, (0xD800, 0xDFFF), (_LAST_CHARACTER + 1,) * 2]):
            if start < low:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
        ranges = gaps
    if not ranges:
        raise ValueError(f"GBNF set [{source[:40]}] is empty")
    return tuple(ranges)


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) > 2:
        return chr(min(int(character[2:], 16), _LAST_CHARACTER))
    if character[1] not in _ESCAPES:
        raise ValueError(f"GBNF has no escape {character}")
    return _ESCAPES[character[1]]


def _unexpected(token: re.Match[str]) -> ValueError:
    line = token.string.count("\n", 0, token.start()) + 1
    return ValueError(f"unexpected {token[0][:40]!r} in line {line} of the GBNF")
