"""What both clients need in order to make up for uvloop's TLS transport."""

import contextlib
import ssl

_PIECE = 64 * 1024
# A socket takes a request up to this size at once, whether or not the server reads it.
_SENT_AT_ONCE = 64 * 1024


def may_be_unsent(size: int, status: int) -> bool:
    """Whether a body may have been refused unread. TLS hides how much of it is still buffered."""
    return size > _SENT_AT_ONCE and status >= 300


def left_unread(session: ssl.SSLObject) -> bytes:
    """At a close, uvloop drops what arrived while reading was paused, such as a reply's end."""
    pieces = []
    with contextlib.suppress(ssl.SSLError):
        while piece := session.read(_PIECE):
            pieces.append(piece)
    return b"".join(pieces)
