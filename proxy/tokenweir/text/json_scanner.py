"""Replace the matches in JSON text that arrives in pieces, and keep it JSON.

Each string is searched as its reader will see it, with escapes undone, and so is each number.
What does not match keeps its spelling.
"""

import functools
import json
import re
from collections.abc import Callable

from tokenweir.text.scanner import Scanner

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rf'{_HIGH}{_LOW}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt]')
_CHARACTER = re.compile(rf"{_ESCAPE.pattern}|.", re.DOTALL)
# The start of an escape that the next piece may complete.
_CUT = rf"(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z"
# A string's text, and then its closing quote or a cut escape.
_IN_STRING = re.compile(rf'((?:[^"\\]++|(?!{_CUT})(?:{_ESCAPE.pattern}|\\))*+)(?:(")|({_CUT}))')
_BARE = re.compile(r'([^"{}\[\],:]*)([{}\[\],:]*)("?)')
_WORDS = ("true", "false", "null", "")


class JsonScanner:
    def __init__(self, new_scanner: Callable[[], Scanner]) -> None:
        self._new_scanner = new_scanner
        self._has_begun = False
        #: For text that turns out to be no JSON object or array.
        self._plain: Scanner | None = None
        #: For the string that is open.
        self._string: Scanner | None = None
        #: How each character that the string's scanner holds was spelt.
        self._spellings: list[str] = []
        self._cut_escape = ""
        self._bare: list[str] = []
        self._bare_size = 0

    @property
    def held(self) -> int:
        scanner = self._plain or self._string
        return scanner.held if scanner else self._bare_size

    def feed(self, piece: str, last: bool) -> str:
        if not self._has_begun and (start := piece.lstrip()):
            self._has_begun = True
            if start[0] not in "{[":
                self._plain = self._new_scanner()
                piece = "".join(self._bare) + piece
        if self._plain:
            return self._plain.feed(piece, last)
        text, self._cut_escape = self._cut_escape + piece, ""
        out: list[str] = []
        position = 0
        while True:
            if self._string:
                position = self._read_string(self._string, text, position, last, out)
            else:
                position = self._read_outside(text, position, last, out)
            if position >= len(text):
                return "".join(out)

    def _read_outside(self, text: str, position: int, last: bool, out: list[str]) -> int:
        match = _BARE.match(text, position)
        assert match is not None
        bare, punctuation, quote = match.groups()
        self._bare.append(bare)
        self._bare_size += len(bare)
        if punctuation or quote or last:
            spaced = "".join(self._bare)
            self._bare, self._bare_size = [], 0
            if (old := spaced.strip()) not in _WORDS:
                new = self._new_scanner().feed(old, last=True)
                if new != old:
                    is_number = re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", new)
                    spaced = spaced.replace(old, new if is_number else f'"{_escaped(new)}"')
            out += [spaced, punctuation, quote]
        if quote:
            self._string = self._new_scanner()
        return match.end()

    def _read_string(
        self, scanner: Scanner, text: str, position: int, last: bool, out: list[str]
    ) -> int:
        match = _IN_STRING.match(text, position)
        assert match is not None
        spelt, closing, cut = match.groups("")
        read = _ESCAPE.sub(lambda escape: _unescaped(escape[0]), spelt) if "\\" in spelt else spelt
        if last:
            spelt, read = spelt + cut, read + cut
        else:
            self._cut_escape = cut
        if closing:
            self._string = None
        edits, spellings = scanner.edits(read, last or bool(closing)), self._spellings
        if closing and not spellings and all(new is None for _, new in edits):
            out += [spelt, closing]
            return match.end()
        spellings += spelt if len(spelt) == len(read) else _characters(spelt, cut if last else "")
        used = 0
        for old, new in edits:
            out.append("".join(spellings[used : used + len(old)]) if new is None else _escaped(new))
            used += len(old)
        del spellings[:used]
        out.append(closing)
        return match.end()


def _characters(spelt: str, cut: str) -> list[str]:
    """How each character is spelt. A `cut` escape at the end stands for itself."""
    return [*_CHARACTER.findall(spelt.removesuffix(cut)), *cut]


@functools.lru_cache(maxsize=4096)
def _unescaped(escape: str) -> str:
    character: str = json.loads(f'"{escape}"')
    return character


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
