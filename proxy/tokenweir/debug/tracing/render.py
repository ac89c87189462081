"""From a recording to a trace: compare, mask and shorten. Only what is looked at pays for this."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from tokenweir.apis.chat import without_identity
from tokenweir.apis.endpoints import classify
from tokenweir.apis.texts import prompt_texts
from tokenweir.debug.tracing.diff import add_changes, compare, compare_headers, compare_values
from tokenweir.debug.tracing.display import Display, Limits, parsed
from tokenweir.debug.tracing.recording import Note, Recording, Said, Sample, StreamEdits
from tokenweir.debug.tracing.trace import Change, Message, Section, Step, Summary, Token, Trace
from tokenweir.net.event import Event


def render(recording: Recording, limits: Limits) -> Trace:
    display = Display(recording.learnt_masker(), limits)
    sections = []
    for title, notes in recording.parts:
        steps = [(note, _step(note, display)) for note in notes]
        shown = [step for note, step in steps if step.changes or not note.is_optional]
        sections.append(Section(display.line(title), shown))
    trace = Trace(shown_summary(recording, display), sections)
    trace.summary.prompt = _prompt(recording, display)
    if (entered := recording.said_in) and (left := recording.said_out):
        trace.tokens_in, trace.tokens_out = _tokens(entered, display), _tokens(left, display)
        trace.has_more_tokens = entered.is_full or left.is_full
    return trace


def shown_summary(recording: Recording, display: Display) -> Summary:
    summary = recording.summary
    return dataclasses.replace(
        summary,
        method=display.line(summary.method, 20),
        path=display.line(summary.path, 200),
        model=summary.model and display.line(summary.model, 200),
        key=summary.key and display.line(summary.key, 200),
        replica=summary.replica and display.masker.url(summary.replica),
    )


def error_message(body: bytes, display: Display) -> str:
    """The words in an error, wherever its server puts them, or else all of it."""
    said = parsed(body)
    while isinstance(said, dict):
        places = (said.get(name) for name in ("error", "message", "detail", "response"))
        if (inner := next(filter(None, places), None)) is None:
            break
        said = inner
    return display.line(said if isinstance(said, str) else display.json(said))


def _prompt(recording: Recording, display: Display) -> str:
    api = classify(recording.summary.method, recording.path.partition("?")[0]).api
    asked = [text for text in prompt_texts(recording.json, api.prompt_roles) if text.role == "user"]
    return display.line(asked[-1].value, 200) if asked else ""


def note_of(note: Note, display: Display) -> str:
    """With the server's own words, if it reported an error."""
    said = [display.line(note.note), error_message(note.error, display) if note.error else ""]
    return ": ".join(filter(None, said))


def _step(note: Note, display: Display) -> Step:
    step = Step(note.who, note.what, note_of(note, display), note.verdict, note.seconds)
    step.changes, step.has_more_changes = note.changes.copy(), note.has_more_changes
    step.further = note.further
    if note.edit:
        add_changes(step, compare(*note.edit, display), display)
    if note.reply_headers:
        add_changes(step, compare_headers(*note.reply_headers, display, "reply header"), display)
    if note.stream:
        add_changes(step, _stream_changes(note.stream, display), display)
    if note.message:
        line, (headers, body, _) = note.message
        line, shown = display.line(display.masker.url(line)), display.headers(headers)
        step.message = Message(line, shown, display.body(body) if body else "")
    return step


def _stream_changes(edits: StreamEdits, display: Display) -> Iterator[Change]:
    texts = edits.before.texts(), edits.after.texts()
    if edits.is_over and not (edits.before.is_full or edits.after.is_full):
        yield from compare_values(*texts, display)
    # A single event may hold a part of a secret, which would not be recognised.
    if all(display.masker.text(text) == text for side in texts for text in side.values()):
        for sample in edits.samples:
            yield from _sample_changes(sample, display)


def _sample_changes(sample: Sample, display: Display) -> Iterator[Change]:
    label, (_, before, after) = f"event {sample.number}", sample
    if before and after:
        changes = compare_values(event_content(before), event_content(after), display, label)
        yield from itertools.islice(changes, display.limits.changes)
    else:
        shown = display.json(without_identity(event_content(before or after or b"")))
        yield Change(label, *((shown, None) if before else (None, shown)))


def event_content(frame: bytes) -> Any:
    event = Event._from_frame(frame)
    data = event.json or event.data
    # An event's name says nothing more where its data repeats it.
    name = None if event.event == event.json.get("type") else event.event
    fields = {"comments": event.comments, "event": name, "id": event.id, "data": data}
    fields = {name: value for name, value in fields.items() if value}
    return data if fields.keys() == {"data"} else fields


def _tokens(said: Said, display: Display) -> list[Token]:
    masked = {part: iter(display.masker.pieces(pieces)) for part, pieces in said.by_part().items()}
    return [
        Token(round(seconds, 4), part, next(masked[part]))
        for seconds, (part, _) in zip(said.times, said.pieces, strict=True)
    ]
