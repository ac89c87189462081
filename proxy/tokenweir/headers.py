"""Which headers cross the proxy."""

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
_NOT_FOR_BACKENDS = _FRAMING | {"host", "expect", "accept-encoding"}
CREDENTIALS = tuple(
    map(istr, ("Authorization", "api-key", "x-api-key", "x-goog-api-key", "Cookie"))
)
#: What aiohttp unpacks, or fails on.
UNPACKED_ENCODINGS = frozenset({"", "identity", "gzip", "deflate", "br", "zstd"})


MAX_LINE = 64 * 1024


def for_backend(headers: Headers) -> Headers:
    return _without(headers, _NOT_FOR_BACKENDS)


def without_handshake(headers: Headers) -> Headers:
    """Each hop of a WebSocket has its own handshake."""
    own = ("sec-websocket-", "upgrade")
    return CIMultiDict([pair for pair in headers.items() if not pair[0].lower().startswith(own)])


def for_client(headers: Headers | CIMultiDictProxy[str]) -> Headers:
    return _without(headers, _FRAMING)


def credentials_in(headers: Headers | CIMultiDictProxy[str]) -> Headers:
    return CIMultiDict([(name, headers[name]) for name in CREDENTIALS if name in headers])


def is_json(headers: Headers | CIMultiDictProxy[str]) -> bool:
    return media_type(headers).endswith(("/json", "+json"))


def media_type(headers: Headers | CIMultiDictProxy[str]) -> str:
    return headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _without(headers: Headers | CIMultiDictProxy[str], names: frozenset[str]) -> Headers:
    kept = CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in names])
    for listed in headers.getall("Connection", ()):
        for name in listed.split(","):
            kept.popall(name.strip(), None)
    return kept
