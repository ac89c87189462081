"""A client's request as a shell command, with `$API_KEY` where its credential was."""

import shlex
from urllib.parse import quote

from tokenweir.debug.tracing.display import escape_controls, masked
from tokenweir.debug.tracing.masking import MASK, Masker, is_credential, scheme_of
from tokenweir.debug.tracing.recording import Recording
from tokenweir.net import headers
from tokenweir.util import jsonio

LARGEST_BODY = 2**20
_LARGEST_HEADERS = 64 * 1024
# Linux lets one argument of a program have 128 KiB. The shell's own printf has no such limit.
_LARGEST_ARGUMENT = 100_000
_KEY = '"$API_KEY"'


def curl_command(recording: Recording, url: str) -> str:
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
    room = _LARGEST_HEADERS
    for name, value in headers.for_backend(sent.headers).items():
        if (room := room - len(name) - len(value)) >= 0:
            lines.append(f"-H {_header(name, value, masker)}")
    if 0 < len(sent.body) <= LARGEST_BODY:
        body = shlex.quote(
            escape_controls(jsonio.dumps(masked(jsonio.loads(sent.body), masker)).decode())
        )
        if len(body.encode()) > _LARGEST_ARGUMENT:
            return f"printf %s {body} | " + " \\\n  ".join([*lines, "--data-binary @-"])
        lines.append(f"--data-raw {body}")
    elif has_body:
        lines.append("--data-binary @request-body")
    return " \\\n  ".join(lines)


def _header(name: str, value: str, masker: Masker) -> str:
    if name.lower() in ("authorization", "api-key", "x-api-key", "x-goog-api-key"):
        return shlex.quote(f"{name}: {scheme_of(value)}") + _KEY
    shown = MASK if is_credential(name) else escape_controls(masker.url(value))
    # With a colon and no value, curl would leave the header out.
    return shlex.quote(f"{masker.text(name)}: {shown}" if shown else f"{masker.text(name)};")


def _quoted(text: str) -> str:
    return text and shlex.quote(text)
