"""Hide credentials: by the name that they travel under, and by value wherever they turn up."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from tokenweir.config.model import Config, UpstreamOptions
from tokenweir.net import headers

MASK = "\N{BULLET}" * 4
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CREDENTIAL_WORDS = frozenset(
    {"apikey", "assertion", "auth", "authorization", "cookie", "credential", "credentials", "jwt"}
    | {"key", "passwd", "password", "secret", "sig", "signature", "token"}
)
# Narrower than the above, since replies have `token` and requests have `prompt_cache_key`.
_CREDENTIAL_FIELD = re.compile(
    r"(api|access|secret|private)[_-]?key$|(access|api|auth|authorization|bearer|hf)[_-]?token$"
    r"|(authorization|password|secret)$",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"(Bearer|Basic) +", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&#])([^=&#?]+)=([^&#]+)")
# A member of broken JSON, or a field of a form, whether in a URL's encoding or in parts.
_FIELD = re.compile(
    r"""\b([\w-]{1,64})["']?(?:\s{0,8}[:=]\s{0,8}["']?|\r\n\r\n)(?=([^"'&\r\n]{1,4096}))"""
)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
# Clients send `EMPTY` or `none` where they need no key, and prompts have those words too.
_SHORTEST_HELD, _SHORTEST_GUESSED = 4, 8
_MOST_LEARNT = 64


def is_credential(name: str) -> bool:
    """Of a header, a query parameter, an option or an environment variable."""
    words = {word.lower() for word in _WORD.findall(name)}
    # Browsers cannot add headers to a WebSocket, so its key goes among the protocols.
    return bool(words & _CREDENTIAL_WORDS) or name.lower() == "sec-websocket-protocol"


def is_credential_field(name: str, parent: str = "") -> bool:
    """Of a member of a JSON object. MCP tools carry the `headers` for their server."""
    if parent.lower().endswith("headers"):
        return is_credential(name)
    return _CREDENTIAL_FIELD.search(name[-32:]) is not None


def scheme_of(credential: str) -> str:
    """The `Bearer ` before a key, if there is one."""
    return scheme[0] if (scheme := _SCHEME.match(credential)) else ""


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Longest first, in case one holds another.
        self._secrets = sorted(set(secrets), key=len, reverse=True)
        self._may_learn = _MOST_LEARNT
        #: Texts that break off in what may be a secret, and how many characters of it they have.
        self._endings: dict[str, int] = {}

    @classmethod
    def of(cls, config: Config) -> Self:
        held = [each for each in _held_by(config) if len(each) >= _SHORTEST_HELD]
        named = [os.environ, *(getattr(each.instance, "__dict__", {}) for each in config.plugins)]
        held += (secret for values in named for secret in _named_as_secret(values))
        return cls(spelling for secret in held for spelling in _spellings(secret))

    def copy(self) -> "Masker":
        """For one exchange, whose own credentials it then learns."""
        return Masker(self._secrets)

    @property
    def longest(self) -> int:
        return len(self._secrets[0]) if self._secrets else 0

    def credential(self, value: str) -> str:
        """Also learns the value, since servers quote a wrong key in their errors."""
        scheme = scheme_of(value)
        secret = value[len(scheme) :].strip()
        if len(secret) >= _SHORTEST_GUESSED and self._may_learn and secret not in self._secrets:
            self._may_learn -= 1
            self._secrets = sorted({*self._secrets, *_spellings(secret)}, key=len, reverse=True)
        return scheme + MASK

    def learn(self, sent: headers.Headers) -> None:
        for name, value in sent.items():
            if is_credential(name):
                self.credential(value)

    def learn_fields(self, text: str) -> None:
        """From a body that cannot be parsed."""
        for name, value in (found.groups() for found in _FIELD.finditer(text)):
            if is_credential_field(name):
                self.credential(value)

    def learn_ending(self, text: str, is_unfinished: bool) -> None:
        """A text may end with the start of a secret.

        A few such characters are often just the end of a word. So they are masked only in a text
        that is still coming or was cut off, and only there at its end.
        """
        for secret in self._secrets:
            at = max(len(text) - len(secret), 0) - 1
            while (at := text.find(secret[:1], at + 1)) >= 0:
                if not secret.startswith(start := text[at:]):
                    continue
                if len(start) >= _SHORTEST_GUESSED:
                    self.credential(start)
                elif is_unfinished and start != secret:
                    self._endings[text] = max(len(start), self._endings.get(text, 0))
                break

    def header(self, name: str, value: str) -> str:
        return self.credential(value) if is_credential(name) else self.url(value)

    def url(self, url: str) -> str:
        def masked(parameter: re.Match[str]) -> str:
            name, value = parameter.groups()
            is_secret = is_credential(unquote(name))
            return f"{name}={self.credential(unquote(value))}" if is_secret else parameter[0]

        return self.text(_PARAMETER.sub(masked, _LOGIN.sub(f"{MASK}@", url)))

    def text(self, text: str) -> str:
        if self._endings and text in self._endings:
            return self.pieces([text])[0]
        if not self._secrets or len(text) < len(self._secrets[-1]):
            return text
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def pieces(self, pieces: list[str]) -> list[str]:
        """The pieces of one text, over several of which a secret may be spread."""
        masked = whole = "".join(pieces)
        for secret in self._secrets:
            masked = masked.replace(secret, MASK[0] * len(secret))
        if hidden := self._endings.get(whole):
            masked = masked[:-hidden] + MASK[0] * hidden
        if masked == whole:
            return pieces
        ends = itertools.accumulate(map(len, pieces), initial=0)
        return [masked[start:end] for start, end in itertools.pairwise(ends)]


def _spellings(secret: str) -> set[str]:
    """Also as it is in a URL, and in JSON within a string, as a call's arguments are."""
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", "\\/"), quote(secret, safe="", errors="replace")}


def _held_by(config: Config) -> Iterator[str]:
    for key in config.keys.by_name.values():
        yield from key.key
    urls = [config.redis or ""]
    for options in config.backends.values():
        if isinstance(options, UpstreamOptions):
            yield options.api_key or ""
            for name, value in options.headers.items():
                if is_credential(name) or len(value) >= _SHORTEST_GUESSED:
                    yield value.removeprefix(scheme_of(value))
            yield from ((each.basic_auth or "").partition(" ")[2] for each in options.addresses)
            urls += options.url
    for url in urls:
        found = [value for name, value in _PARAMETER.findall(url) if is_credential(name)]
        found.append(urlsplit(url if "://" in url else f"//{url}").password or "")
        yield from (*found, *map(unquote, found))


def _named_as_secret(values: Mapping[str, object]) -> Iterator[str]:
    for name, value in values.items():
        # A path only says where a secret is.
        is_text = isinstance(value, str) and not value.startswith("/")
        if is_text and is_credential(name) and len(secret := str(value)) >= _SHORTEST_GUESSED:
            yield secret
