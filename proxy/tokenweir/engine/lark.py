"""Write llguidance's Lark: its strings, and whole grammars from llama.cpp's GBNF."""

import contextlib
import graphlib
import json
import re
from collections.abc import Iterator

_LONGEST_GBNF = 1_000_000
_DEEPEST_GBNF = 100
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
    Within one terminal that cannot matter.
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
    # Numbered, since Lark's names have one case and fewer characters.
    names = {rule: f"{'R' if rule in regular else 'r'}{at}" for at, rule in enumerate(rules)}
    lines = [f"{names[rule]}: {_expression(rule, body, names)}" for rule, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _free_of_recursion(uses: dict[str, set[str]]) -> Iterator[str]:
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _expression(rule: str, body: list[re.Match[str]], names: dict[str, str]) -> str:
    #: The open groups, each a list of alternatives, each a list of items.
    groups: list[list[list[str]]] = [[[]]]
    repeats = 0
    for token in body:
        kind, items = token.lastgroup, groups[-1][-1]
        repeats = repeats + 1 if kind == "repeat" else 0
        if len(groups) + repeats > _DEEPEST_GBNF:
            raise ValueError(f"GBNF rule {rule[:80]!r} is nested too deeply")
        if kind == "name":
            items.append(names[token[0]])
        elif kind == "text":
            characters = re.findall(_CHARACTER, token["text"], re.DOTALL)
            items.append(literal("".join(map(_unescaped, characters))))
        elif kind == "set":
            items.append(_character_set(token["set"]))
        elif kind == "repeat" and items:
            repeated = f"({items[-1]})" if repeats > 1 else items[-1]
            times = "".join(token[0].split())
            items[-1] = '""' if times in ("{0}", "{0,0}") else repeated + times
        elif token[0] == ".":
            items.append("/(?s:.)/")
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == "(":
            groups.append([[]])
        elif token[0] == ")" and len(groups) > 1:
            group = _alternatives(groups.pop())
            groups[-1][-1].append(f"({group})")
        else:
            raise _unexpected(token)
    if len(groups) > 1:
        raise ValueError(f"GBNF rule {rule[:80]!r} has an unclosed group")
    return _alternatives(groups[0])


def _alternatives(group: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in group)


def _character_set(source: str) -> str:
    """By number, since a regular expression gives `&&`, `--` and `[` a meaning in a set."""
    members = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", source.removeprefix("^"), re.DOTALL)
    ranges = ["-".join(f"\\U{ord(_unescaped(end)):08x}" for end in ends if end) for ends in members]
    return f"/[{'^' if source.startswith('^') else ''}{''.join(ranges)}]/"


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) > 2:
        return chr(min(int(character[2:], 16), 0x10FFFF))
    if character[1] not in _ESCAPES:
        raise ValueError(f"GBNF has no escape {character}")
    return _ESCAPES[character[1]]


def _unexpected(token: re.Match[str]) -> ValueError:
    line = token.string.count("\n", 0, token.start()) + 1
    return ValueError(f"unexpected {token[0][:40]!r} in line {line} of the GBNF")
