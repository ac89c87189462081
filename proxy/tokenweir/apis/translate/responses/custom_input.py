"""A custom tool's text, from the arguments of the function that stood for the tool."""

import json
import re

_match_start = re.compile(r'\s*\{\s*"input"\s*:\s*"').match
_LONGEST_START = 64
# As much of a JSON string as can be decoded. Half of a surrogate pair waits for the other half.
_match_decodable = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4})*+"
).match
_LONGEST_ESCAPE = 12
# Models put raw line breaks in strings.
_decode = json.JSONDecoder(strict=False).decode


class InputDecoder:
    """Gives the text as its arguments arrive. It falls silent if they take another shape."""

    def __init__(self) -> None:
        self._rest = ""
        self._is_inside = self._is_over = False

    def feed(self, arguments: str) -> str:
        if self._is_over:
            return ""
        rest = self._rest + arguments
        if not self._is_inside:
            if (start := _match_start(rest)) is None:
                self._rest, self._is_over = rest, len(rest) > _LONGEST_START
                return ""
            rest, self._is_inside = rest[start.end() :], True
        decodable = _match_decodable(rest)
        assert decodable is not None
        self._rest = rest[decodable.end() :]
        self._is_over = self._rest.startswith('"') or len(self._rest) > _LONGEST_ESCAPE
        return str(_decode(f'"{decodable[0]}"'))


def whole_input(arguments: str, is_cut: bool) -> str:
    """Some models name the one string otherwise, or write the text with no JSON around it."""
    try:
        given = _decode(arguments)
    except (ValueError, RecursionError):
        return InputDecoder().feed(arguments) if is_cut else arguments
    if type(given) is dict and ("input" in given or len(given) < 2):
        given = given.get("input", next(iter(given.values()), ""))
    return given if type(given) is str else arguments
