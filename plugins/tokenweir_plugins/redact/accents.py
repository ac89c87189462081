"""Make a pattern match `é` both as one code point and as `e` with a combining accent.

The two look alike, and some sources, such as macOS file names and PDFs, give the second. The
pattern is changed rather than the text, so that whatever does not match stays as it was sent.
"""

import re
import unicodedata

# The combining accents of Latin, Greek and Cyrillic, and the voicing marks of kana.
_MARKS = r"\u0300-\u036f\u3099\u309a"
_PART = re.compile(
    r"""(?P<fixed>\(\?<[=!](?:\\.|[^)])*\) | \(\?(?:P[<=]|\(|\#)[^>)]*)
    | (?P<set>\[\^?\]?(?:\\.|[^\]])*\]) (?=(?P<repeat>[*+{])?)
    | \\[\x00-\x7f] | \\?(?P<letter>[^\x00-\x7f])""",
    re.VERBOSE | re.DOTALL,
)


def in_either_form(pattern: re.Pattern[str]) -> re.Pattern[str]:
    source = pattern.pattern
    # Only a pattern that was typed decomposed: NFC would also replace some rare single letters.
    if unicodedata.is_normalized("NFD", source):
        source = unicodedata.normalize("NFC", source)
    has_accents = not unicodedata.is_normalized("NFD", source)
    # To `re`, a combining accent is no part of a word, so it would end `\w+` and hide `\b`.
    word = r"\w" if pattern.flags & re.ASCII else rf"{_MARKS}\w"
    escapes = {r"\w": f"[{word}]"}
    if has_accents:
        escapes[r"\b"] = rf"(?:\b|(?<=[{_MARKS}])(?!\w))"

    def widen(part: re.Match[str]) -> str:
        if part["set"]:
            inside = re.sub(r"\\.", lambda each: word if each[0] == r"\w" else each[0], part[0])
            apart = "" if inside.startswith("[^") else "".join(map(_apart, part[0]))
            # A repeated set has to stay a set, which is searched far faster than alternatives are.
            apart = f"[{_MARKS}]|" if apart and part["repeat"] else apart
            return f"(?:{apart}{inside})" if apart else inside
        if part["letter"] and (apart := _apart(part["letter"])):
            return f"(?:{apart}{part['letter']})"
        return escapes.get(part[0], part[0])

    return re.compile(_PART.sub(widen, source), pattern.flags)


def _apart(letter: str) -> str:
    """An alternative for the letter's decomposed form, if it has one."""
    decomposed = unicodedata.normalize("NFD", letter)
    return "" if decomposed == letter else f"{re.escape(decomposed)}|"
