"""What the two HTTP clients have in common: the way to a server, and the words for failures."""

import errno
import functools
import os
import re
import socket
import ssl
import time
from typing import NamedTuple

from aiohttp import hdrs
from yarl import URL

from tokenweir.net.headers import Headers
from tokenweir.util.errors import Failure, Unreachable

#: uvicorn and llama-server close an idle connection after five seconds; we let go of it first.
KEEP_IDLE_CONNECTIONS = 4.0
#: llama-server also closes one after each stream, having promised to keep it. A close that crossed
#: our request shows within this time, and the request goes again. A later one is its own doing.
_CROSSING_TIME = 1.0


_SHORTAGES: dict[int | None, str] = {
    errno.EMFILE: "file descriptors (see ulimit -n)",
    errno.ENFILE: "file descriptors (see the system's limit)",
    errno.EADDRNOTAVAIL: "local ports, or has no address of the backend's IP version",
    errno.EADDRINUSE: "local ports",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
}


class Exhausted(Unreachable):
    """The proxy lacks what a connection needs, which says nothing about the server."""


class Peer(NamedTuple):
    #: As in "Backend local".
    name: str
    socket_path: str | None = None
    tls: ssl.SSLContext | None = None
    proxy: URL | None = None
    #: An IP address to use in place of the URL's host name.
    pinned: str = ""


def is_sent_once(sent: Headers) -> bool:
    """Such a request gets a connection of its own, so no close can cross it and cause a resend."""
    return sent.get(hdrs.CONNECTION) == "close"


class Crossed(Exception):
    """The server closed a kept connection just as the request set out on it."""


def hung_up(name: str, reused_at: float | None) -> Exception:
    if reused_at is not None and time.monotonic() - reused_at <= _CROSSING_TIME:
        return Crossed()
    return no_answer(name, "it hung up")


@functools.lru_cache(maxsize=16)
def seconds_to_keep(keep_alive: str) -> float:
    """Less than the server's Keep-Alive header announces."""
    seconds = re.search(r"timeout=(\d{1,6})", keep_alive)
    return min(KEEP_IDLE_CONNECTIONS, 0.8 * int(seconds[1])) if seconds else KEEP_IDLE_CONNECTIONS


def exhaustion(name: str, error: OSError) -> Exhausted | None:
    lacking = _SHORTAGES.get(error.errno)
    try:
        # Without a descriptor, a look-up fails as if the name were unknown.
        socket.socket().close()
    except OSError as own:
        lacking = _SHORTAGES.get(own.errno)
    if lacking is None:
        return None
    message = f"{name} was not contacted: the proxy has run out of {lacking}."
    return Exhausted(message, 503, code="proxy_overloaded", headers={"Retry-After": "1"})


def why_no_connection(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "its host name does not resolve"
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = error.verify_message
        return f"its TLS certificate is not trusted ({problem}); for a private one, set ca_file"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if error.errno:
        return os.strerror(error.errno).lower()
    is_late = isinstance(error, TimeoutError)
    return "connecting took too long (timeouts.connect)" if is_late else "the connection failed"


def unreachable(name: str, reason: str) -> Unreachable:
    return Unreachable(f"{name} cannot be reached: {reason}.", 502, code="backend_unreachable")


def too_slow(name: str, seconds: float) -> Failure:
    message = f"{name} did not answer within {seconds:g} s (timeouts.first_byte)."
    return Failure(message, 504, code="backend_timeout")


def slow_probe(name: str) -> Failure:
    return Failure(f"{name} was slow to say what it is.", 504, code="backend_timeout")


def no_answer(name: str, instead: str) -> Failure:
    return Failure(f"{name} gave no HTTP answer ({instead}).", 502, code="backend_error")
