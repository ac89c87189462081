"""One exchange in the inspector's history, and each way in which the page shows it."""

import re
from typing import Any

from tokenweir.apis.endpoints import classify
from tokenweir.apis.usage import as_object
from tokenweir.debug.inspector import conversations, search
from tokenweir.debug.inspector.turns import (
    Block,
    Turn,
    reply_turns,
    request_turns,
    settings_of,
    stop_reason,
    tools_of,
)
from tokenweir.debug.tracing.display import Display, Limits, masked, parsed
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.recording import Note, Recording, Said
from tokenweir.debug.tracing.render import error_message, note_of, render, shown_summary
from tokenweir.util.errors import reports_error

Json = dict[str, Any]
LIMITS = Limits(string=20_000, items=400, body=256 * 1024, changes=100, trace=2 * 2**20)
_PREVIEW = 160
_SCALAR = re.compile(r"true|false|null|-?[\d.]+")
_UNREADABLE: Json = {"api": "", "preview": "", "is_failure": False, "backends": []}


class Entry:
    def __init__(self, recording: Recording, source: object) -> None:
        self.recording = recording
        #: The process that serves it.
        self.source = source
        self.id = recording.summary.id
        #: Whether the recording as it is now has been given to `read`.
        self.is_read = False
        #: Whether `read` has been through it since it ended.
        self.is_settled = False
        #: The names by which the conversation's next request finds this one.
        self.names: list[str] = []
        self.previous: str | None = None
        self.finding: conversations.Finding | None = None
        #: What the list shows of it besides its summary. None until it has been read.
        self.extras: Json | None = None
        self._masker = recording.masker
        self._text = b""
        self._found: tuple[list[str], str | None] = [], None

    @property
    def size(self) -> int:
        return self.recording.size + len(self._text)

    @property
    def is_running(self) -> bool:
        return not self.recording.is_final

    def read(self, recording: Recording, earlier: list["Entry"]) -> None:
        """Work out what the list and the search need. `earlier` has the newest first."""
        is_final = recording.is_final
        try:
            self._read(recording, earlier)
        finally:
            self.extras, self.is_settled = self.extras or _UNREADABLE, is_final

    def _read(self, recording: Recording, earlier: list["Entry"]) -> None:
        summary = recording.summary
        self._masker = masker = recording.learnt_masker()
        api = classify(summary.method, recording.path.partition("?")[0]).api
        body = recording.json
        if last := self._find_previous(body, earlier) if api.generates else None:
            self.previous = last.id
            self.finding = conversations.cache_miss(recording, last.recording)
        notes = recording.notes
        has_fault = any(note.verdict and note.what == "on_finish" for note in notes)
        is_failure = has_fault or summary.outcome in ("rejected", "failed", "lost")
        self.extras = {
            "api": api.endpoint,
            "preview": _preview(request_turns(masked(body, masker))),
            "is_failure": is_failure,
            "error": _error(recording, masker) if is_failure else None,
            "has_late_fault": has_fault,
            "backends": sorted({note.who for note in _attempted(recording, "gets", "fails")}),
            "miss": self.finding and self.finding.cause,
            "previous": self.previous,
        }
        row = self.row()
        labels = [row[name] for name in ("id", "model", "key", "backend", "status", "outcome")]
        labels += ["failed" * is_failure, "retried" * (summary.attempts > 1)]
        labels.append(self.finding and f"cache miss: {self.finding.text}")
        self._text = search.all_text(recording, masker, [str(each) for each in labels if each])
        self._found = [], None

    def _find_previous(self, body: Json, earlier: list["Entry"]) -> "Entry | None":
        recording = self.recording
        prompt = conversations.prompt_of(recording, body)
        # A request may name a stored response in place of repeating the conversation.
        stored = [as_object(parsed(recording.reply)).get("id"), body.get("previous_response_id")]
        own, named = (f"{recording.summary.key} {id}" for id in stored)
        self.names = [*(prompt.names if prompt else ()), *[own] * bool(stored[0])]
        # A request that was refused left nothing in the cache.
        earlier = sorted(earlier, key=lambda each: each.recording.served is None)
        for name in prompt.earlier_names if prompt else [named] * bool(stored[1]):
            if (last := next((each for each in earlier if name in each.names), None)) is None:
                continue
            then = prompt and conversations.prompt_of(last.recording, last.recording.json)
            if prompt is None or (then and prompt.follows(then)):
                return last
        return None

    def row(self) -> Json:
        summary = shown_summary(self.recording, Display(self._masker, LIMITS))
        return vars(summary) | (self.extras or {})

    def find(self, terms: list[str]) -> str | None:
        if self._found[0] != terms:
            self._found = terms, search.find(self._text, terms)
        return self._found[1]

    def detail(self) -> Json:
        """All but the request's turns, which do not change while the reply comes."""
        recording = self.recording
        self._masker = masker = recording.learnt_masker()
        replies = {
            "client": _reply(recording.reply, recording.said_out, masker),
            "backend": _reply(recording.received, recording.said_in, masker),
        }
        return vars(render(recording, LIMITS)) | {
            "summary": self.row(),
            "finding": self.finding,
            "replies": replies,
            "versions": len(recording.versions),
            "is_shortened": recording.is_shortened,
            "is_final": self.is_settled,
        }

    def conversation(self, last: "Entry | None") -> Json:
        """The request as the client sent it and, if that differs, as the backend got it."""
        recording, versions = self.recording, self.recording.versions
        masker, body = recording.learnt_masker(), recording.json
        sides = {"client": _request(body, last.recording.json if last else None, masker)}
        sides["client"]["api"] = (self.extras or {}).get("api")
        if recording.body_kind in ("other", "start"):
            sides["client"]["raw"] = Display(masker, LIMITS).body(recording.request.body)
        if versions and _attempted(recording, "gets"):
            sent, then = versions[-1], last.recording.versions[-1:] if last else []
            earlier = as_object(parsed(then[0].body)) if then else None
            sides["backend"] = _request(as_object(parsed(sent.body)), earlier, masker)
            sides["backend"]["api"] = sent.endpoint
        return sides


def _attempted(recording: Recording, *verbs: str) -> list[Note]:
    """The backends' steps of these kinds."""
    attempts = (part for part in recording.parts if part.title.startswith("Attempt"))
    return [note for part in attempts for note in part.notes if note.what in verbs]


def _request(body: Json, last: Json | None, masker: Masker) -> Json:
    shown = masked(body, masker)
    return {
        "settings": settings_of(shown),
        "tools": tools_of(shown),
        "turns": request_turns(shown),
        "repeated": None if last is None else conversations.repeated_paths(body, last),
    }


def _reply(body: bytes, said: Said | None, masker: Masker) -> Json:
    display = Display(masker, LIMITS)
    reply = masked(parsed(body), masker)
    turns = reply_turns(reply)
    if not turns and said and said.pieces:
        # A Responses stream has its output whole only in its last event.
        blocks = [
            Block("reasoning" if part.startswith("reasoning") else "text", masker.text(text))
            for part, text in said.texts().items()
        ]
        turns = [Turn("assistant", [], blocks)]
    is_error = reports_error(reply)
    return {
        "turns": turns,
        "stop": stop_reason(reply),
        "error": error_message(body, display) if is_error else None,
        "raw": display.body(body) if body and not (turns or is_error or said) else None,
    }


def _error(recording: Recording, masker: Masker) -> str | None:
    """What the client was told, or else what went wrong last, as when a stream breaks off."""
    display = Display(masker, LIMITS)
    if reports_error(parsed(recording.reply)):
        return error_message(recording.reply, display)[:_PREVIEW]
    for note in reversed(recording.notes):
        if note.verdict == "failed" and note.what != "gets" and (said := note_of(note, display)):
            return said[:_PREVIEW]
    return None


def _preview(turns: list[Turn]) -> str:
    """What tells this request from its conversation's others, which is its end."""
    for turn in reversed(turns):
        if turn.role in ("system", "developer") and len(turns) > 1:
            continue
        telling = [block for block in turn.blocks if block.kind in ("text", "call")]
        for block in (telling or turn.blocks)[-1:]:
            said = block.text if block.kind == "text" else f"[{block.kind}]"
            if block.kind == "call":
                # A flag or a number says less than a path or a command does.
                texts = (value for _, value in block.arguments if not _SCALAR.fullmatch(value))
                first = next(texts, block.text)
                said = f"\N{DOWNWARDS ARROW WITH TIP RIGHTWARDS} {block.name} {first}"
            return " ".join(said[: 4 * _PREVIEW].split())[:_PREVIEW]
    return ""
