"""One exchange as it happened: bytes and headers that are neither masked nor compared.

That is cheap to write, and can be sent to another process. It holds credentials, so it is only
ever shown through `render`.
"""

import collections
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenweir.apis.content import choices_of
from tokenweir.apis.texts import reply_texts
from tokenweir.apis.usage import as_object
from tokenweir.debug.tracing.display import masked, parsed
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.trace import Change, Summary, Verdict
from tokenweir.net.headers import Headers
from tokenweir.text.prefixes import Served

#: What is known of a client's body. Of a `start` there is more, which was not recorded.
BodyKind = Literal["none", "unread", "json", "other", "start"]
# How chat, Messages, llama.cpp and Responses say that the model itself ended its text.
_OWN_ENDS = (
    *("stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence"),
    *("eos", "word", "completed"),
)


class Snapshot(NamedTuple):
    """With the body encoded, which is the quickest way both to copy it and to compare it."""

    headers: Headers
    body: bytes
    status: int | None = None


class Said(NamedTuple):
    """The pieces of a stream's text at one place in the chain."""

    #: The part and the text of each, and when it passed.
    pieces: list[tuple[str, str]]
    times: list[float]
    is_full: bool = False

    def by_part(self) -> dict[str, list[str]]:
        parts = collections.defaultdict(list)
        for part, text in self.pieces:
            parts[part].append(text)
        return parts

    def texts(self) -> dict[str, str]:
        return {part: "".join(pieces) for part, pieces in self.by_part().items()}


class Sample(NamedTuple):
    """An event before and after a plugin. None is where there was no such event."""

    number: int
    before: bytes | None
    after: bytes | None


class StreamEdits(NamedTuple):
    before: Said
    after: Said
    samples: list[Sample]
    is_over: bool


@dataclass(slots=True)
class Note:
    """What becomes a `Step`."""

    who: str
    what: str
    note: str = ""
    verdict: Verdict | None = None
    seconds: float | None = None
    #: The request or the reply before and after this step, if they may differ.
    edit: tuple[Snapshot, Snapshot] | None = None
    #: The same for `exchange.response_headers`.
    reply_headers: tuple[Headers, Headers] | None = None
    stream: StreamEdits | None = None
    #: Worked out at once, for bodies that are too large to keep.
    changes: list[Change] = field(default_factory=list)
    has_more_changes: bool = False
    #: Whether there is no step to show unless something has changed.
    is_optional: bool = False
    #: A request's or a reply's first line, and the rest of it.
    message: tuple[str, Snapshot] | None = None
    #: The body or the event with which a server reported an error.
    error: bytes = b""
    further: str | None = None


class Part(NamedTuple):
    """What becomes a `Section`."""

    title: str
    notes: list[Note]


class Version(NamedTuple):
    """The request's body as someone left it."""

    who: str
    endpoint: str
    body: bytes


@dataclass(slots=True)
class Recording:
    summary: Summary
    masker: Masker
    #: With its query.
    path: str
    #: As it came.
    request: Snapshot
    body_kind: BodyKind
    parts: list[Part] = field(default_factory=list)
    #: From the client's own to the one that the last backend got.
    versions: list[Version] = field(default_factory=list)
    #: The reply as it entered the chain and as the client got it. A stream is put together.
    received: bytes = b""
    reply: bytes = b""
    said_in: Said | None = None
    said_out: Said | None = None
    #: Once it has ended, if a backend read the prompt.
    served: Served | None = None
    #: Whether any body was too large to keep whole, and whether the client's was.
    is_shortened: bool = False
    is_request_shortened: bool = False
    #: Whether nothing more will be added. `on_finish` runs after the outcome is known.
    is_final: bool = False
    #: About how many bytes it holds.
    size: int = 0

    @property
    def notes(self) -> list[Note]:
        return [note for part in self.parts for note in part.notes]

    @property
    def json(self) -> dict[str, Any]:
        """The client's body, or {} if that is not a JSON object."""
        return as_object(parsed(self.request.body)) if self.body_kind == "json" else {}

    def learnt_masker(self) -> Masker:
        """One that also knows the credentials that this exchange carries."""
        masker = self.masker.copy()
        masker.url(self.path)
        masker.learn(self.request.headers)
        for note in self.notes:
            for state in note.edit or ():
                masker.learn(state.headers)
            if note.message:
                masker.learn(note.message[1].headers)
        # Masking a credential's field is what teaches its value.
        masked(self.json, masker)
        if self.body_kind in ("other", "start"):
            masker.learn_fields(self.request.body.decode(errors="replace"))
        self._teach_endings(masker)
        return masker

    def _teach_endings(self, masker: Masker) -> None:
        replies = [as_object(parsed(body)) for body in {self.received, self.reply}]
        is_unfinished = not all(map(_is_finished, replies))
        between_plugins = [note.stream.after for note in self.notes if note.stream]
        for said in filter(None, (self.said_in, self.said_out, *between_plugins)):
            for text in said.texts().values():
                masker.learn_ending(text, is_unfinished or said.is_full)
        for reply in replies:
            for each in reply_texts(reply):
                masker.learn_ending(each.value, not _is_finished(reply))


def _is_finished(reply: dict[str, Any]) -> bool:
    ends = [choice.get("finish_reason") for choice in choices_of(reply)]
    ends = ends or [reply.get("stop_reason") or reply.get("stop_type") or reply.get("status")]
    return all(end in _OWN_ENDS for end in ends)
