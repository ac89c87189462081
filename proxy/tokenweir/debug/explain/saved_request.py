"""A request from a file: its JSON body, a line of a batch, a curl command, or HTTP as text."""

import argparse
import codecs
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from tokenweir.apis.shapes import path_for
from tokenweir.debug.tracing.inject import parse_headers
from tokenweir.debug.tracing.masking import is_credential
from tokenweir.net.headers import Headers
from tokenweir.util import jsonio

_REQUEST_LINE = re.compile(r"([A-Z]+) +(\S+)( +HTTP/[\d.]+)? *(\n|$)")
_LEADING_COMMENTS = re.compile(r"(\s*(#|//).*\n)*\s*(\$ )?")


@dataclass
class SavedRequest:
    body: bytes
    #: None if the file does not say.
    path: str | None = None
    method: str = "POST"
    headers: Headers = field(default_factory=Headers)


def parse_request(data: bytes, folder: Path) -> SavedRequest:
    """Raises ValueError. `folder` is where a curl command's `@file` is looked for."""
    text = _decoded(data)
    text = _LEADING_COMMENTS.sub("", text, count=1)
    if re.match(r"(curl|printf)\s", text):
        saved = _from_curl(text, folder)
    elif start := _REQUEST_LINE.match(text):
        head, _, body = text[start.end() - 1 :].partition("\n\n") if start[4] else ("", "", "")
        sent = parse_headers(head.splitlines())
        saved = SavedRequest(body.strip().encode(), _path_of(start[2]), start[1], sent)
    else:
        return _from_json(text)
    if saved.body:
        _json_in(saved.body)
    return saved


def guess_path(request: SavedRequest) -> str:
    return path_for(_json_in(request.body), request.headers)


def _decoded(data: bytes) -> str:
    # PowerShell's `>` writes UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def _json_in(data: bytes) -> dict[str, Any]:
    try:
        value = jsonio.loads(data)
    except (ValueError, RecursionError) as error:
        if str(error).startswith("Extra data"):
            raise ValueError("it holds more than one JSON value; give one request") from None
        raise ValueError(f"not valid JSON: {error}" if data.strip() else "it is empty") from None
    if not isinstance(value, dict):
        raise ValueError('a request is a JSON object, such as {"model": ..., "messages": [...]}')
    return value


def _from_json(text: str) -> SavedRequest:
    value = _json_in(data := text.encode())
    if isinstance(value.get("body"), dict) and isinstance(value.get("url"), str):
        method = str(value.get("method", "POST")).upper()
        return SavedRequest(jsonio.dumps(value["body"]), _path_of(value["url"]), method)
    return SavedRequest(data)


def _path_of(url: str) -> str:
    parts = urlsplit(url if "://" in url or url.startswith("/") else f"//{url}")
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


class _CurlOptions(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("-X", "--request")
        self.add_argument("-H", "--header", action="append", default=[])
        self.add_argument("-d", "--data", "--data-binary", "--data-raw", "--json", default="")
        self.add_argument("-F", "--form")
        # So that their values are not taken for the URL.
        self.add_argument("-o", "--output", "-u", "--user", "-x", "--proxy", "-b", "--cookie")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"cannot read this curl command: {message}")


def _from_curl(command: str, folder: Path) -> SavedRequest:
    if re.search(r"(-d|--data[\w-]*) +\$'", command):
        raise ValueError("cannot read a body in $'...' quotes; save the JSON alone")
    words = shlex.split(command.replace("\\\n", " "))
    if "curl" not in words:
        raise ValueError("there is no curl in this command")
    start = words.index("curl")
    end = words.index("|", start) if "|" in words[start:] else len(words)
    options, others = _CurlOptions().parse_known_args(words[start + 1 : end])
    if options.form:
        raise ValueError("it uploads a form, whose content plugins do not see")
    urls = [word for word in others if "/" in word and not word.startswith("-")]
    if not urls:
        raise ValueError("this curl command has no URL")
    body: str = options.data
    if body == "@-" and start > 2:
        body = words[start - 2]  # printf %s BODY | curl
    elif body.startswith("@"):
        try:
            body = _decoded((folder / body[1:]).read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {body[1:]}: {error.strerror}") from None
    # curl writes an empty header as `Name;`.
    sent = parse_headers([re.sub(r"^([^:]+);$", r"\1:", line) for line in options.header])
    for name in filter(is_credential, set(sent)):
        sent[name] = os.path.expandvars(sent[name])
    method = options.request or ("POST" if body else "GET")
    return SavedRequest(body.encode(), _path_of(urls[0]), method.upper(), sent)
