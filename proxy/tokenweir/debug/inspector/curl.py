"""A client's request as a shell command, with `$API_KEY` where its credential was."""

import shlex
from typing import NamedTuple
from urllib.parse import quote

from tokenweir.debug.inspector.replay import shown_body
from tokenweir.debug.tracing.display import escape_controls
from tokenweir.debug.tracing.masking import MASK, Masker, is_credential, scheme_of
from tokenweir.debug.tracing.recording import Recording
from tokenweir.net import headers

LARGEST_BODY = 2**20
_LARGEST_HEADERS = 64 * 1024
# Linux lets one argument of a program have 128 KiB. The shell's own printf has no such limit.
_LARGEST_ARGUMENT = 100_000
_KEY = '"$API_KEY"'


class Curl(NamedTuple):
    command: str
    #: What to do before running it, and how it differs from the original.
    caveats: list[str]


def curl_command(recording: Recording, url: str) -> Curl:
    """`url` is the proxy's. The request's Host is the client's word, and may be anything."""
    masker, sent = recording.learnt_masker(), recording.request
    method = recording.summary.method
    printable = "".join(map(chr, range(0x21, 0x7F)))
    pieces = (url + masker.url(recording.path)).split(MASK)
    pieces = [quote(piece, safe=printable, errors="replace") for piece in pieces]
    first = ["curl", "-sSN", *["-g"] * any(mark in "".join(pieces) for mark in "[]{}")]
    has_body = recording.body_kind != "none"
    if method == "HEAD":
        first.append("-I")
    elif method != ("POST" if has_body else "GET"):
        first += ["-X", shlex.quote(method)]
    lines = [" ".join([*first, _KEY.join(map(_quoted, pieces))])]
    room, caveats = _LARGEST_HEADERS, []
    for name, value in headers.without_framing(sent.headers).items():
        if (room := room - len(name) - len(value)) >= 0:
            lines.append(f"-H {_header(name, value, masker)}")
    if any(_KEY in line for line in lines):
        caveats.append("Set API_KEY to the client's key before you run it.")
    if any(MASK in line for line in lines):
        caveats.append(f"A header has {MASK} in place of a secret.")
    if recording.summary.parent:
        caveats.append(
            "A plugin made this request. From curl, it needs a key and meets that plugin."
        )
    if room < 0:
        caveats.append("Some headers were too long, and are left out.")
    start = ""
    if body := _body(recording, masker, caveats):
        if len(body.encode()) > _LARGEST_ARGUMENT:
            start = f"printf %s {body} | "
        lines.append("--data-binary @-" if start else f"--data-raw {body}")
    elif has_body:
        lines.append("--data-binary @request-body")
        caveats.append("The body is not in it: it reads that from a file named request-body.")
    return Curl(start + " \\\n  ".join(lines), caveats)


def _body(recording: Recording, masker: Masker, caveats: list[str]) -> str | None:
    """Quoted for the shell. None if it cannot be given as it was."""
    is_whole = not recording.is_request_shortened and recording.body_kind != "start"
    if not is_whole or not 0 < len(recording.request.body) <= LARGEST_BODY:
        return None
    text, is_masked = shown_body(recording, masker, is_indented=False)
    if recording.body_kind != "json" and ("\ufffd" in text or escape_controls(text) != text):
        return None
    if is_masked:
        caveats.append(f"The body is not the same: it has {MASK} in place of a secret.")
    return shlex.quote(text)


def _header(name: str, value: str, masker: Masker) -> str:
    if name.lower() in ("authorization", "api-key", "x-api-key", "x-goog-api-key"):
        return shlex.quote(f"{name}: {scheme_of(value)}") + _KEY
    shown = MASK if is_credential(name) else escape_controls(masker.url(value))
    # With a colon and no value, curl would leave the header out.
    return shlex.quote(f"{masker.text(name)}: {shown}" if shown else f"{masker.text(name)};")


def _quoted(text: str) -> str:
    return text and shlex.quote(text)
