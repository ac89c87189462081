"""HTTP towards clients."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tokenweir import headers
from tokenweir.config import Config


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with the line that it stopped at, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("tokenweir.http")
_http_log.addFilter(_is_our_fault)


def http_server(
    handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], config: Config
) -> web.Server:
    return web.Server(
        handler,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        logger=_http_log,
        # This also ends a connection whose headers never finish.
        keepalive_timeout=config.timeouts.request,
        max_line_size=headers.MAX_LINE,
        max_field_size=headers.MAX_LINE,
    )
