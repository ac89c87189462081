"""HTTP towards clients, who get a limited time to send a request and to read its reply."""

import asyncio
import contextlib
import logging
import socket
import struct
import sys
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tokenweir.config.model import Config
from tokenweir.net import headers

log = logging.getLogger("tokenweir")
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_LOOKS_A_TIMEOUT = 4


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with the line that it stopped at, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("tokenweir.http")
_http_log.addFilter(_is_our_fault)


class Connection(web.RequestHandler):
    """Is dropped when its client stops reading. That cancels the request, as a hang-up does."""

    send_timeout: float
    #: In place of aiohttp's property, since it is read for every token.
    writing_paused = False
    #: Whether the proxy is stopping, so that no request may follow the present one.
    is_last = False
    _send_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self.writing_paused = True
        self._watch(self.transport)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.writing_paused = False
        self._stop_watching()

    def force_close(self) -> None:
        # A transport closes only once it has sent all that it holds.
        if (transport := self.transport) and transport.get_write_buffer_size():
            self._watch(transport)
        super().force_close()

    def connection_lost(self, error: BaseException | None) -> None:
        super().connection_lost(error)
        self._stop_watching()

    def _watch(self, transport: asyncio.Transport | None) -> None:
        if transport is not None and self._send_timer is None:
            self._look(transport, None, 0)

    def _look(
        self, transport: asyncio.Transport, before: tuple[int, int] | None, idle: int
    ) -> None:
        # Our own buffer may grow meanwhile, by keep-alives.
        ours, kernels = now = transport.get_write_buffer_size(), _unacknowledged(transport)
        idle = 0 if before is None or ours < before[0] or kernels != before[1] else idle + 1
        if idle < _LOOKS_A_TIMEOUT:
            self._send_timer = asyncio.get_running_loop().call_later(
                self.send_timeout / _LOOKS_A_TIMEOUT, self._look, transport, now, idle
            )
            return
        log.warning("A client read nothing for %g s (timeouts.send)", self.send_timeout)
        reset(transport)

    def _stop_watching(self) -> None:
        if self._send_timer is not None:
            self._send_timer.cancel()
            self._send_timer = None


def _unacknowledged(transport: asyncio.Transport) -> int:
    """Linux buffers megabytes, so a slow reader's progress shows here long before it does to us."""
    if sys.platform == "linux" and (connected := transport.get_extra_info("socket")):
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            count = fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(count, sys.byteorder)
    return 0


class HttpServer(web.Server):
    connection_class = Connection

    def __init__(self, handler: Handler, config: Config) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.timeouts = config.timeouts

    def __call__(self) -> Connection:
        connection = self.connection_class(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            logger=_http_log,
            # This also ends a connection whose headers never finish.
            keepalive_timeout=self.timeouts.request,
            max_line_size=headers.MAX_LINE,
            max_field_size=headers.MAX_LINE,
        )
        connection.send_timeout = self.timeouts.send
        return connection


def http_server(handler: Handler, config: Config) -> web.Server:
    return HttpServer(handler, config)


def reset(transport: asyncio.Transport) -> None:
    """End a connection so that the client cannot take it for the end of a complete reply."""
    if connected := transport.get_extra_info("socket"):
        with contextlib.suppress(OSError):
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
