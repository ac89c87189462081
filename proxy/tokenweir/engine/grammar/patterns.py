"""A schema's regular expressions: spelt so that every engine reads them alike, and for grammars."""

import re
from collections.abc import Iterable, Iterator

_ESCAPE = r"\\(?:[pPux]\{[^{}]{0,80}\}|k<\w{1,80}>|c[A-Za-z]|[1-9][0-9]?|.|\Z)"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:[^\]\\]|\\.?)*+\]?|\((?:\?(?:<?[=!]|P?<\w{{1,80}}>|P=\w{{1,80}}\)|[>:]))?"
    r"|\{(?:\d+,?\d*|,\d+)\}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"\\u[0-9a-fA-F]{{4}}|\\x[0-9a-fA-F]{{2}}|{_ESCAPE}|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDwWsSpP]")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9k]|\(\?P=")
ANYTHING = r"[\s\S]"
_RESPELT = {"[^]": ANYTHING, "[]": r"[^\s\S]", r"\A": "^", r"\Z": "$", r"\z": "$"}
_RESPELT |= {"{": r"\{", "}": r"\}", "]": r"\]"}
# JSON Schema's dot and blanks are JavaScript's, and llguidance's are Rust's.
_BLANKS = r"\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_AS_IN_JAVASCRIPT = {".": r"[^\n\r\u2028\u2029]", r"\s": f"[{_BLANKS}]", r"\S": f"[^{_BLANKS}]"}


def respelt(pattern: str) -> str:
    """The same pattern without the liberties that JavaScript, Python and PCRE allow."""
    return "".join(map(_respelt, _TOKEN.findall(pattern)))


def _respelt(token: str) -> str:
    if token in _RESPELT:
        return _RESPELT[token]
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.startswith("[") and token.endswith("]"):
        negation = "^" if token.startswith("[^") else ""
        return f"[{negation}{''.join(_members(token[1 + len(negation) : -1]))}]"
    if token.startswith(r"\c") and len(token) == 3:
        return rf"\x{ord(token[2]) % 32:02x}"
    if token == r"\0":
        return r"\x00"
    if token[0] == "\\" and len(token) == 2 and not (token.isascii() and token[1].isalnum()):
        return escaped(token[1])
    return token


def _members(inside: str) -> Iterator[str]:
    members, at = _MEMBER.findall(inside), 0
    while at < len(members):
        ends = members[at : at + 3 : 2]
        is_range = len(ends) == 2 and members[at + 1] == "-"
        if not is_range or any(map(_CLASS_ESCAPE.match, ends)):
            ends = ends[:1]
        yield "-".join(
            escaped(each) if len(each) == 1 else r"\x08" if each == r"\b" else _respelt(each)
            for each in ends
        )
        at += 2 * len(ends) - 1


def escaped(text: str) -> str:
    """Matches this text, in a set or outside one."""
    return re.sub(r"[\\^$.|?*+()\[\]{}&~-]", lambda found: rf"\x{ord(found[0]):02x}", text)


def regular(pattern: str) -> list[str]:
    """Patterns without look-around or back references, all of which each match of this one fits.

    It must have been respelt.
    """
    tokens = _TOKEN.findall(pattern)
    kept: list[str] = []
    demands = []
    at = depth = 0
    has_alternatives = False
    while at < len(tokens):
        token = tokens[at]
        at += 1
        if token in _LOOK_AROUND:
            start, at = at, _after_group(tokens, at)
            if token == "(?=" and kept == ["^"]:
                demands.append(f"^(?:{''.join(tokens[start : at - 1])})")
            if tokens[at : at + 1] in (["?"], ["*"]):
                return []
        elif _BACK_REFERENCE.match(token):
            kept.append(f"(?:{ANYTHING}*)")
        elif token not in (r"\b", r"\B"):
            depth += token.startswith("(") - (token == ")")
            has_alternatives |= token == "|" and not depth
            kept.append("(?:" if token.startswith("(?") else _AS_IN_JAVASCRIPT.get(token, token))
    if has_alternatives:
        demands = []
    return ["".join(kept), *(each for demand in demands for each in regular(demand))]


def _after_group(tokens: list[str], at: int) -> int:
    depth = 1
    while depth and at < len(tokens):
        token = tokens[at]
        depth += (token[0] == "(" and not token.endswith(")")) - (token == ")")
        at += 1
    return at


def none_of(texts: Iterable[str]) -> str:
    """Matches every text but these."""

    def after(rests: set[str]) -> str:
        firsts = sorted({rest[0] for rest in rests if rest})
        ways = [] if "" in rests else [""]
        ways.append(f"[^{escaped(''.join(firsts))}]{ANYTHING}*" if firsts else f"{ANYTHING}+")
        for first in firsts:
            ways.append(escaped(first) + after({r[1:] for r in rests if r.startswith(first)}))
        return f"(?:{'|'.join(ways)})"

    return f"^{after(set(texts))}$"
