"""All the text of an exchange, to search. It is masked, so no search can spell out a secret."""

import re
from typing import Any

from tokenweir.debug.tracing.display import is_attachment, masked, parsed
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.recording import Recording

_TERM = re.compile(r'"([^"]+)"?|([^\s"]+)')
_BEFORE, _AFTER = 24, 120


def terms_of(query: str) -> list[str]:
    """Words, and phrases in double quotes."""
    return [_lowered(phrase or word) for phrase, word in _TERM.findall(query)]


def _lowered(text: str) -> str:
    """With each character in its place. Python would make two of the Turkish capital I."""
    return text.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i").lower()


def all_text(recording: Recording, masker: Masker, labels: list[str]) -> bytes:
    """As bytes, since one emoji would make a string four times as large."""
    bodies = dict.fromkeys([recording.reply, recording.request.body, recording.received])
    bodies |= dict.fromkeys(version.body for version in recording.versions)
    lines = [part.title for part in recording.parts]
    for note in recording.notes:
        lines += [note.note, note.who if note.verdict or note.edit else ""]
        bodies[note.error] = None
        if note.message:
            line, (headers, body, _) = note.message
            lines += [
                masker.url(line),
                *(f"{n}: {masker.header(n, v)}" for n, v in headers.items()),
            ]
            bodies[body] = None
    for said in filter(None, (recording.said_in, recording.said_out)):
        lines += said.texts().values()
    found: dict[str, None] = {}
    for body in filter(None, bodies):
        _collect(masked(parsed(body), masker), found)
    found |= dict.fromkeys([*labels, *map(masker.text, lines)])
    return "\n".join(found).encode(errors="replace")


def _collect(value: Any, found: dict[str, None], name: str = "") -> None:
    if isinstance(value, str):
        # A call's arguments are JSON within JSON, which may have escaped what is searched for.
        is_escaped = name == "arguments" and "\\" in value
        if is_escaped and isinstance(inner := parsed(value.encode(errors="replace")), dict):
            _collect(inner, found)
        if not is_attachment(value):
            found[value] = None
    elif isinstance(value, dict):
        for key, member in value.items():
            _collect(member, found, key)
            is_plain = not isinstance(member, str | list | dict)
            found[f"{key}: {member}".lower() if is_plain else key] = None
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            _collect(item, found)


def find(text: bytes, terms: list[str]) -> str | None:
    """The line where the first term is, if all of them are somewhere."""
    lowered = _lowered(whole := text.decode())
    if not all(term in lowered for term in terms):
        return None
    at = lowered.index(terms[0])
    start = max(whole.rfind("\n", 0, at) + 1, at - _BEFORE)
    is_within = start > 0 and whole[start - 1 : start] != "\n"
    return "\N{HORIZONTAL ELLIPSIS}" * is_within + whole[start : at + _AFTER].partition("\n")[0]
