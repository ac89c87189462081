"""Which headers cross the proxy."""

import functools
import re

from aiohttp.http_writer import _serialize_headers
from multidict import CIMultiDict, CIMultiDictProxy, istr

Headers = CIMultiDict[str]

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# Bodies are unpacked on the way in and may change size, so these are set anew for each hop.
_FRAMING = _HOP_BY_HOP | {"content-length", "content-encoding"}
NOT_FOR_BACKENDS = _FRAMING | {"host", "expect", "accept-encoding"}
# The proxy has approved the page already, and Ollama would refuse it.
_NOT_SENT_ON = NOT_FOR_BACKENDS | {"origin"}
CREDENTIALS = tuple(
    map(istr, ("Authorization", "api-key", "x-api-key", "x-goog-api-key", "Cookie"))
)
_CONTENT_TYPE, _CONNECTION = istr("Content-Type"), istr("Connection")
_DIGESTS = tuple(map(istr, ("Content-Digest", "Repr-Digest", "Digest", "Content-MD5")))


MAX_LINE = 64 * 1024
#: A first line and headers, as bytes. Raises ValueError for a control character in either.
head = _serialize_headers


def for_backend(headers: Headers) -> Headers:
    return sendable(_without(headers, _NOT_SENT_ON))


def without_framing(headers: Headers) -> Headers:
    return sendable(_without(headers, NOT_FOR_BACKENDS))


def for_client(headers: Headers | CIMultiDictProxy[str]) -> Headers:
    return _without(headers, _FRAMING)


def for_probe(client: Headers, with_credentials: bool) -> Headers:
    """A client's headers for a question of our own, without those about its request's content."""
    sent = without_prefixes(
        for_backend(client), ("content-", "accept", "if-", "range", "idempotency-")
    )
    for name in () if with_credentials else CREDENTIALS:
        sent.popall(name, None)
    return sent


def offer_key_as_bearer(headers: Headers) -> None:
    """Anthropic's clients send their key where a chat server does not look."""
    if key := headers.get("x-api-key"):
        headers.setdefault("Authorization", f"Bearer {key}")


def forget_digests(headers: Headers) -> None:
    """For a body that was written anew."""
    for name in filter(headers.__contains__, _DIGESTS):
        del headers[name]


def sendable(headers: Headers) -> Headers:
    """Plugins put numbers, and users' text with line ends, in headers. Make each value one line."""
    try:
        if "".join(headers.values()).isprintable():
            return headers
    except TypeError:
        pass
    return CIMultiDict([(k, _one_line(v)) for k, v in headers.items() if v is not None])


def _one_line(value: object) -> str:
    # aiohttp would drop the bytes that were not UTF-8; as Latin-1, they at least keep their sense.
    text = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), str(value))
    return re.sub("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]", " ", text)


def without_prefixes(headers: Headers, prefixes: tuple[str, ...]) -> Headers:
    return CIMultiDict(
        [pair for pair in headers.items() if not pair[0].lower().startswith(prefixes)]
    )


def is_json(headers: Headers | CIMultiDictProxy[str]) -> bool:
    return media_type(headers).endswith(("/json", "+json"))


def media_type(headers: Headers | CIMultiDictProxy[str]) -> str:
    return _media_type(headers.get(_CONTENT_TYPE, ""))


@functools.lru_cache(maxsize=64)
def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _without(headers: Headers | CIMultiDictProxy[str], names: frozenset[str]) -> Headers:
    kept = headers.copy()
    if _CONNECTION in kept:
        for listed in ",".join(kept.getall(_CONNECTION)).split(","):
            kept.popall(listed.strip(), None)
    for name in names.intersection(map(str.lower, headers)):
        kept.popall(name, None)
    return kept
