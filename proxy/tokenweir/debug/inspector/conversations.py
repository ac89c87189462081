"""How a request follows on from its conversation's last one, and who broke the cached prefix."""

import collections
from dataclasses import dataclass
from typing import Any

from tokenweir.apis.usage import as_object
from tokenweir.debug.inspector.turns import tools_of
from tokenweir.debug.tracing.display import masked, parsed
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.recording import Recording
from tokenweir.text.prefixes import CacheMiss, Parting, Prompt
from tokenweir.text.prefixes.parts import parts_of

_BEFORE, _AFTER = 100, 160
_GAP = "\N{HORIZONTAL ELLIPSIS}"
#: Who changed a body, and how many times they had done so before.
_Stage = tuple[str, int]


@dataclass
class Finding:
    """A cache miss, as the page shows it."""

    cause: str
    #: The sentence that `prefix_watch` logs.
    text: str
    #: "client", a plugin or the core, if the prompt changed.
    who: str | None = None
    #: What is at that place, in the last request and in this one.
    before: str | None = None
    after: str | None = None


def prompt_of(recording: Recording, body: Any) -> Prompt | None:
    return Prompt.of(as_object(body), recording.summary.key or "")


def repeated_paths(body: dict[str, Any], last: dict[str, Any]) -> list[str]:
    """The messages and tools of a request that the last one had too."""
    left = collections.Counter(part.digest for part in parts_of(last))
    paths = []
    for part in parts_of(body):
        if left[part.digest] > 0:
            left[part.digest] -= 1
            paths.append(part.path)
    return paths


def cache_miss(now: Recording, last: Recording) -> Finding | None:
    served_last, served_now = last.served, now.served
    if not (served_last and served_now and now.versions and last.versions):
        return None
    if now.is_shortened or last.is_shortened:
        return None
    bodies = [parsed(each.versions[-1].body) for each in (last, now)]
    then, prompt = prompt_of(last, bodies[0]), prompt_of(now, bodies[1])
    if then is None or prompt is None:
        return None
    if (miss := CacheMiss.of(prompt.parting(then), served_last, served_now)) is None:
        return None
    masker = now.learnt_masker()
    finding = Finding(miss.cause, masker.text(str(miss)))
    if miss.parting:
        finding.who = _culprit(now, last, miss.parting)
        finding.before, finding.after = _texts(bodies, [last.learnt_masker(), masker], now)
    return finding


def _texts(
    bodies: list[Any], maskers: list[Masker], now: Recording
) -> tuple[str | None, str | None]:
    """Compared anew once they are masked, so that no excerpt begins or ends within a secret."""
    for masker in reversed(maskers):
        bodies = [masked(body, masker) for body in bodies]
    if (parting := _parting(now, *bodies)) is None:
        return None, None
    if parting.before is not None and parting.after is not None:
        at = parting.characters[0] if parting.characters else 0
        return _excerpt(parting.before, at), _excerpt(parting.after, at)
    before, after = (_from_first_difference(*sides) for sides in (bodies, bodies[::-1]))
    if parting.change == "reordered":
        return _tool_names(bodies[0]), _tool_names(bodies[1])
    return (None, after) if parting.change == "added" else (before, None)


def _from_first_difference(body: dict[str, Any], other: dict[str, Any]) -> str:
    """The start of the first part that `other` does not have in the same place."""
    for part, counterpart in zip(parts_of(body), [*parts_of(other), None], strict=False):
        if counterpart is None or part.digest != counterpart.digest:
            known = set(counterpart.digests) if counterpart else set()
            own = zip(part.texts, part.digests, strict=True)
            return _excerpt("\n".join(text for (_, text), each in own if each not in known), 0)
    return ""


def _tool_names(body: dict[str, Any]) -> str:
    return ", ".join(tool.name for tool in tools_of(body))


def _excerpt(text: str, at: int) -> str:
    """The line with this place, and one on each side."""
    before = text[max(at - _BEFORE, 0) : at].split("\n")[-2:]
    after = text[at : at + _AFTER].split("\n")[:2]
    start, end = at - len("\n".join(before)), at + len("\n".join(after))
    return _GAP * (start > 0) + text[start:end] + _GAP * (end < len(text))


def _parting(now: Recording, last_body: Any, body: Any) -> Parting | None:
    then, prompt = prompt_of(now, last_body), prompt_of(now, body)
    return prompt.parting(then) if then and prompt else None


def _culprit(now: Recording, last: Recording, final: Parting) -> str:
    """The first after whom the two requests differ as they did at the backend."""
    old, new = _by_stage(last), _by_stage(now)
    stages, place = list(new), 0
    for stage in old:
        if stage not in new:  # A plugin that changed only the last request.
            stages.insert(place, stage)
        place = stages.index(stage) + 1
    before = after = b""
    for stage in stages:
        before, after = old.get(stage, before), new.get(stage, after)
        parting = _parting(now, parsed(before), parsed(after))
        if parting and _likeness(parting) == _likeness(final):
            return stage[0]
    return stages[-1][0]


def _by_stage(recording: Recording) -> dict[_Stage, bytes]:
    counts: collections.Counter[str] = collections.Counter()
    bodies = {}
    for who, _, body in recording.versions:
        bodies[who, counts[who]] = body
        counts[who] += 1
    return bodies


def _likeness(parting: Parting) -> tuple[str, ...]:
    """Not its place, which moves when a later step adds to the prompt or translates it."""
    at = parting.characters[0] if parting.characters else 0
    return parting.change, *((text or "")[at : at + 1] for text in (parting.before, parting.after))
