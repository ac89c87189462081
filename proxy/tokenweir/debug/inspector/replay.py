"""A recorded request as a draft for the send box, and a draft as a request again.

The page never has a credential. A masked value is put back only where it was, in a line that was
not edited, and only for the client that sent it.
"""

import json
import re
from dataclasses import dataclass, field

from tokenweir.debug.inspector.recorder import Outgoing
from tokenweir.debug.tracing.display import escape_controls, masked
from tokenweir.debug.tracing.inject import parse_headers
from tokenweir.debug.tracing.masking import MASK, Masker
from tokenweir.debug.tracing.recording import Recording
from tokenweir.net import headers
from tokenweir.util import jsonio


@dataclass
class Draft:
    """What the send box holds."""

    path: str
    method: str = ""
    body: str = ""
    headers: str = ""
    #: The name of a client in `keys`.
    key: str | None = None
    #: The id of the exchange that it began as.
    replays: str | None = None
    #: How sending it would differ from the original.
    caveats: list[str] = field(default_factory=list)


def why_not_replayable(recording: Recording) -> str | None:
    if recording.summary.parent:
        return "A plugin made this request. Send the one that it was made for."
    if "Sec-WebSocket-Key" in recording.request.headers:
        return "A WebSocket cannot be sent from here."
    if recording.is_request_shortened or recording.body_kind == "start":
        return "Only part of this request's body is recorded."
    return None


def shown_body(recording: Recording, masker: Masker, is_indented: bool) -> tuple[str, bool]:
    """The whole body as printable text, and whether masking has changed it."""
    if recording.body_kind != "json":
        text = recording.request.body.decode(errors="replace")
        return (shown := masker.text(text)), shown != text
    body = masked(original := recording.json, masker)
    compact = jsonio.dumps(body)
    text = json.dumps(body, ensure_ascii=False, indent=2) if is_indented else compact.decode()
    return escape_controls(text), compact != jsonio.dumps(original)


def draft_of(recording: Recording, keys: list[str]) -> Draft:
    masker, summary = recording.learnt_masker(), recording.summary
    body, is_masked = shown_body(recording, masker, is_indented=True)
    lines = "\n".join(line for line, _, _ in _header_lines(recording, masker))
    key = summary.key if summary.key in keys else None
    draft = Draft(masker.url(recording.path), summary.method, body, lines, key, summary.id)
    if recording.body_kind == "unread":
        draft.caveats.append("Its body was never read, so it is missing here.")
    if recording.body_kind == "other" and ("\ufffd" in body or "\r" in body):
        draft.caveats.append(
            "The body has bytes that a text box cannot hold. If you edit it or change the key, "
            "they are lost."
        )
    if is_masked:
        draft.caveats.append(
            f"The body has {MASK} for a secret. If you edit the body or change the key, {MASK} is "
            "what is sent."
        )
    return draft


def outgoing(draft: Draft, original: Recording | None, keys: list[str]) -> Outgoing:
    """Raises ValueError."""
    path, body, key = draft.path, draft.body.encode(), draft.key or None
    method = draft.method or ("POST" if body else "GET")
    lines, real = draft.headers.split("\n"), dict[str, list[tuple[str, str]]]()
    if original is not None:
        if problem := why_not_replayable(original):
            raise ValueError(problem)
        first = draft_of(original, keys)
        if key == first.key:
            key = None  # It goes with the credentials that it came with.
            for line, name, value in _header_lines(original, original.learnt_masker()):
                real.setdefault(line.strip(), []).append((name, value))
            path = original.path if path == first.path else path
            # A browser gives all line ends in a text box as LF.
            if draft.body.splitlines() == first.body.splitlines():
                body = original.request.body
        else:
            lines = [line for line in lines if MASK not in line]
            path = re.sub(f"(?<=[?&])[^&=]*=[^&]*{MASK}[^&]*&?", "", path).rstrip("?&")
    elif draft.replays:  # It was erased, or recorded before a restart.
        if MASK in draft.body:
            raise ValueError(f"the body has {MASK} for a secret that is not known; write it out")
        if key:
            lines = [line for line in lines if not _is_replaced_by_key(line)]
    sent = headers.Headers()
    for line in lines:
        sent.extend([found.pop(0)] if (found := real.get(line.strip())) else _unmasked(line))
    if MASK in path:
        raise ValueError(f"the path has {MASK} where a secret was; write it out, or undo your edit")
    return Outgoing(method, path, sent, body, key)


def _is_replaced_by_key(line: str) -> bool:
    return line.partition(":")[0].strip().lower() in map(str.lower, headers.CREDENTIALS)


def _unmasked(line: str) -> headers.Headers:
    parsed = parse_headers([line])
    if MASK in line:
        name = next(iter(parsed))
        raise ValueError(
            f"the header {name} has {MASK} for a value that is not known; write it out"
        )
    return parsed


def _header_lines(recording: Recording, masker: Masker) -> list[tuple[str, str, str]]:
    """Each header as it is shown, with its real name and value."""
    sent = headers.without_framing(recording.request.headers)
    hosts = [("Host", host) for host in recording.request.headers.getall("Host", ())]
    return [
        (f"{masker.text(name)}: {masker.header(name, value)}", name, value)
        for name, value in (*hosts, *sent.items())
    ]
