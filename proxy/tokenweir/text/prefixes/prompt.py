"""A request's prompt: which earlier request it follows, and where it parts from that one."""

import hashlib
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tokenweir.apis.stored import HISTORY_FIELDS
from tokenweir.text.prefixes.fingerprint import Fingerprint, PartPrint, TextPrint, id_of
from tokenweir.text.prefixes.parts import Part, digest, parts_of

# In characters: how much of a text's start is hashed at each one, and in how many steps the rest.
_EXACT_IN_SYSTEM, _EXACT_IN_TURN, _STEPS_IN_SYSTEM, _STEPS_IN_TURN = 1024, 64, 512, 16
#: The hashes taken for one request, give or take those of one text. It bounds the time.
_MOST_HASHES = 2048
#: A longer text is most likely an image.
_LONGEST = 500_000
#: A shorter reply, such as "OK", is found in many conversations.
_TELLING_REPLY = 24
_TURNS = ("said", "reply")
_THOUGHTS = ("reasoning", "thinking", "signature", "summary", "encrypted", ".data")


@dataclass(frozen=True, slots=True)
class Parting:
    """The first place where a prompt does not repeat the last turn's. `str()` of it has no text."""

    #: Such as `messages[0].content` or `tools[3]`, in the new request.
    path: str
    change: Literal["edited", "added", "removed", "reordered"]
    #: The share of the last prompt, from 0 to 1, that lies from here on.
    share: float
    #: For an edit: the first and the last character, from 0, that may be the first to differ.
    characters: tuple[int, int] | None = None
    #: The texts at that place, then and now. `before` is known only from a `Prompt`.
    before: str | None = field(default=None, repr=False)
    after: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.change == "reordered":
            return f"{self.path} (tools reordered)"
        if self.change != "edited":
            return f"{self.path} ({'added' if self.change == 'added' else 'something removed'})"
        if self.characters is None:
            return self.path
        first, last = self.characters
        where = f"character {first}" if first == last else f"characters {first} to {last}"
        return f"{self.path}, {where}"


class Prompt:
    """The texts of a request as they were when it was made. Later edits do not reach it."""

    def __init__(self, parts: list[Part], scope: str) -> None:
        self._parts, self._scope = parts, scope
        self._is_raw = parts[0].kind == "raw"

    @classmethod
    def of(cls, body: dict[str, Any], scope: str = "") -> Self | None:
        """For a request that generates, in any API. None if it does not hold its whole prompt.

        Prompts share names only within a `scope`, such as a key's name, and for the same model.
        """
        if any(map(body.get, HISTORY_FIELDS)):
            return None
        parts = parts_of(body)
        return cls(parts, repr((scope, body.get("model")))) if parts else None

    @property
    def names(self) -> list[str]:
        """Keep this turn under each of these, for the next turn to find."""
        return self._names(self._parts)

    @property
    def earlier_names(self) -> list[str]:
        """Where the turn before may be kept, best first. A conversation's first turn has none.

        That turn is this one without its last reply and what came after. So a retry, a regenerated
        reply or an edited question finds the turn that it really extends.
        """
        if self._is_raw:
            return self.names
        start, end = _last_reply(self._parts)
        return self._names(self._parts[:start]) if end else []

    def _names(self, parts: list[Part]) -> list[str]:
        """One for the very same prompt, and one that outlasts changes to all but its last reply."""
        start, end = _last_reply(parts)
        said = [part.digest for part in parts[: start or None] if part.kind == "said"]
        reply = [
            (each, len(text))
            for part in parts[start:end]
            for (path, text), each in zip(part.texts, part.digests, strict=True)
            if not any(word in path for word in _THOUGHTS)
        ]
        is_telling = sum(length for _, length in reply) >= _TELLING_REPLY + len("assistant")
        marks: list[Any] = [[part.digest for part in parts], (reply, is_telling or said[-1:])]
        if self._is_raw:
            marks = [digest(parts[0].texts[0][1][:256]), "raw"]
        return [hashlib.sha256(repr((self._scope, m)).encode()).hexdigest()[:32] for m in marks]

    def follows(self, last: "Fingerprint | Prompt") -> bool:
        """Whether this is a later turn of `last`, which was found under one of `earlier_names`."""
        last = _print_of(last)
        if self._is_raw:
            lines, size = self._lines(), len(last.ending)
            starts = range(len(lines) - size if size else 0)
            return any(lines[n : n + size] == last.ending for n in starts)
        mine = {part.digest for part in self._parts}
        turns = [part for part in last.parts if part.kind in _TURNS]
        # Two conversations may get the same stock reply, and then share nothing else.
        return any(part.digest in mine for part in turns if part.kind == "said") or (
            sum(part.digest in mine for part in turns) > 1
        )

    def _lines(self) -> list[int]:
        """Of a raw prompt. The last line is left out, since the reply goes on from it."""
        return [digest(line) for line in self._parts[0].texts[0][1].split("\n")[:-1] if line]

    def parting(self, last: "Fingerprint | Prompt", secret: bytes = b"") -> Parting | None:
        """None if this prompt only adds to `last`. `secret` is that of its fingerprint."""
        old, new = _print_of(last).parts, self._parts
        at = _count_same([part.digest for part in old], [part.digest for part in new])
        if at == len(old):
            return None
        sizes = [sum(text.length for text in part.texts) for part in old]

        def share(characters_in: int = 0) -> float:
            return (sum(sizes[at:]) - characters_in) / (sum(sizes) or 1)

        if moved := _moved(old, new, at):
            return Parting(new[min(at, len(new) - 1)].path, moved, share())
        then, now = old[at].texts, new[at]
        n = _count_same([text.digest for text in then], now.digests)
        same = sum(text.length for text in then[:n])
        if len(then) != len(now.texts):
            path = now.path + (now.texts[n][0] if n < len(now.texts) else "")
            if n == len(then) or then[n].digest in now.digests[n:]:
                return Parting(path, "added", share(same))
            if n == len(now.texts) or any(text.digest == now.digests[n] for text in then[n:]):
                return Parting(now.path, "removed", share(same))
        (path, text), before, characters = now.texts[n], None, None
        if digest(text[: then[n].length]) == then[n].digest:
            if self._is_raw:
                return None
            characters = (then[n].length,) * 2
        if isinstance(last, Prompt):
            before = last._parts[at].texts[n][1]
            characters = (_count_same(before, text),) * 2
        elif not characters and then[n].hashes and last.secret_id == id_of(secret):
            characters = then[n].first_difference(text, secret)
        same += characters[0] if characters else 0
        return Parting(now.path + path, "edited", share(same), characters, before, text)

    def fingerprint(
        self, secret: bytes = b"", last: Fingerprint | None = None, parting: Parting | None = None
    ) -> Fingerprint:
        """Without a `secret` (of at most 64 bytes), it can place a change only in a whole text.

        What `last` has is not hashed again. Around `parting`, the next change is placed exactly.
        """
        is_usable = last is not None and last.secret_id == id_of(secret)
        known = {part.digest: part for part in last.parts} if last and is_usable else {}
        left, parts = _MOST_HASHES if secret else 0, []
        for part in self._parts:
            if (made := known.get(part.digest)) is None:
                made = PartPrint(part.kind, part.digest, [])
                for (path, text), each in zip(part.texts, part.digests, strict=True):
                    made.texts.append(kept := TextPrint(each, len(text)))
                    if left > 0 and len(text) < _LONGEST and not path.endswith(("role", "id")):
                        here = parting if parting and parting.path == part.path + path else None
                        kept.take_hashes(text, secret, *_detail(part, here))
                        left -= len(kept.hashes) // 2
            parts.append(made)
        lines = self._lines() if self._is_raw else []
        return Fingerprint(parts, lines[len(lines) // 2 :][-256:], id_of(secret))


def _detail(part: Part, parting: Parting | None) -> tuple[int, list[tuple[int, int]]]:
    is_system = part.kind in ("system", "raw")
    windows = (
        [] if part.kind == "tool" else [(0, _EXACT_IN_SYSTEM if is_system else _EXACT_IN_TURN)]
    )
    if parting and parting.characters:
        first, last = parting.characters
        windows.append((first - _EXACT_IN_TURN, min(last, first + 512) + _EXACT_IN_TURN))
    return _STEPS_IN_SYSTEM if is_system else _STEPS_IN_TURN, windows


def _print_of(last: Fingerprint | Prompt) -> Fingerprint:
    return last.fingerprint() if isinstance(last, Prompt) else last


def _last_reply(parts: list[Part]) -> tuple[int, int]:
    """Responses has several items for one reply."""
    end = len(parts)
    while end and parts[end - 1].kind != "reply":
        end -= 1
    start = end
    while start and parts[start - 1].kind == "reply":
        start -= 1
    return start, end


def _count_same(old: Iterable[object], new: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, old, new)))


def _moved(
    old: list[PartPrint], new: list[Part], at: int
) -> Literal["added", "removed", "reordered"] | None:
    """What happened to whole parts at the first that differs. None if it was only edited."""
    if at == len(new):
        return "removed"
    # Only as far as the last turn went, since a later question may repeat an earlier one.
    sent = new[at : _last_reply(new)[0]]
    is_later = any(part.digest == old[at].digest for part in sent)
    was_later = any(part.digest == new[at].digest for part in old[at:])
    if old[at].kind == new[at].kind == "tool" and is_later and was_later:
        return "reordered"
    if was_later and len(sent) < len(old) - at:
        return "removed"
    if is_later and len(sent) > len(old) - at:
        return "added"
    if old[at].kind != new[at].kind:
        return "removed" if was_later else "added"
    return None
