"""Replace the matches in JSON text that arrives in pieces, and keep it JSON.

Each string is searched as its reader will see it, with escapes undone, and so is each number.
What does not match keeps its spelling.
"""

import json
import re
from collections.abc import Callable

from tokenweir.text.scanner import Scanner

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_IN_STRING = re.compile(
    rf"""(?P<plain>[^"\\]+)
    | (?P<quote>")
    | (?P<pair>{_HIGH}{_LOW})
    | (?P<cut>(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z)
    | (?P<escape>\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt])
    | (?P<stray>\\)""",
    re.VERBOSE,
)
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
        if punctuation or quote or last:
            spaced = "".join(self._bare)
            self._bare.clear()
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
        read, spellings, closing = [], self._spellings, ""
        for token in _IN_STRING.finditer(text, position):
            position, spelt = token.end(), token[0]
            if token.lastgroup == "quote":
                closing, self._string = spelt, None
                break
            if token.lastgroup in ("pair", "escape"):
                read.append(json.loads(f'"{spelt}"'))
                spellings.append(spelt)
            elif token.lastgroup == "cut" and not last:
                self._cut_escape += spelt
            else:
                read.append(spelt)
                spellings += spelt
        used = 0
        for old, new in scanner.edits("".join(read), last or bool(closing)):
            out.append("".join(spellings[used : used + len(old)]) if new is None else _escaped(new))
            used += len(old)
        del spellings[:used]
        out.append(closing)
        return position


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
