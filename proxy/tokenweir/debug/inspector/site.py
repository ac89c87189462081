"""The inspector's own HTTP server.

It has a port apart from the proxy's. So nothing that publishes the proxy publishes this too, and
no page that a backend serves through the proxy shares its origin.
"""

import asyncio
import contextlib
import glob
import hmac
import importlib.resources
import re
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from yarl import URL

from tokenweir.config.model import Listen
from tokenweir.debug.inspector.recorder import Recorder, as_json
from tokenweir.debug.tracing.inject import Injection, parse_headers, use_key
from tokenweir.pipeline.client_connection import http_server
from tokenweir.server import listener
from tokenweir.server.server import Server
from tokenweir.util.errors import StartupError

_HOST = "127.0.0.1"
_FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("app", "dom", "detail", "timeline")
    },
}
_SAFETY = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# With any port, for an SSH tunnel.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_RELAYED = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")


@dataclass
class _Order:
    """What the send box asks for."""

    path: str
    body: str = ""
    headers: str = ""
    key: str | None = None


class Site:
    def __init__(self, server: Server, port: int) -> None:
        self._server = server
        self._token = secrets.token_urlsafe(24)
        url = URL(server.url)
        local = {"0.0.0.0": _HOST, "::": "::1"}.get(url.host or "")
        self._proxy_url = str(url.with_host(local)) if local else server.url
        self.recorder = Recorder(self._proxy_url)
        # A browser sends a fragment nowhere: not in the request, and not in Referer.
        self.link = f"http://{_HOST}:{port}/#{self._token}"

    @contextlib.contextmanager
    def announced(self) -> Iterator[str]:
        """A line for the start-up message. Output that is no terminal is likely to be a log."""
        if sys.stdout.isatty():
            yield f"  inspector: {self.link}"
            return
        with tempfile.TemporaryDirectory(prefix="tokenweir-") as private:
            (file := Path(private, "inspector-link")).write_text(f"{self.link}\n")
            yield f"  inspector: its link, with a token that logs should not have, is in {file}"

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        # A page elsewhere can point its own name at this machine, but then that is its Host.
        is_ours = _OWN_HOST.fullmatch(host) and origin in (None, f"http://{host}")
        if not is_ours or any(name in request.headers for name in _RELAYED):
            return _refusal(403, "The inspector answers only a browser on its own machine.")
        if request.path in _FILES and request.method in ("GET", "HEAD"):
            name, kind = _FILES[request.path]
            file = importlib.resources.files(__package__) / "static" / name
            return _response(file.read_bytes(), kind=f"{kind}; charset=utf-8")
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            return _refusal(401, "This needs the token of the link that tokenweir gave at start.")
        match request.method, *request.path.split("/")[1:]:
            case "GET", "api", "exchanges":
                return _response(as_json(self._overview()))
            case "GET", "api", "exchanges", id:
                detail = self.recorder.detail(id)
                return _response(detail) if detail else _refusal(404, "It is no longer kept.")
            case "DELETE", "api", "exchanges":
                self.recorder.clear()
                return _response(b"{}")
            case "POST", "api", "send":
                return await self._send(request)
        return _refusal(404, "There is no such page.")

    def _overview(self) -> dict[str, object]:
        app = self._server.app
        models = [name for route in app.config.routes for name in route.models]
        models += [
            name
            for pool in app.router.pools.values()
            for name in (*pool.declared_models, *pool.listed_models, pool.name)
        ]
        usable = (name for name in models if not glob.has_magic(name) and app.router.match(name))
        return {
            "url": self._proxy_url,
            "model": next(usable, "MODEL"),
            "keys": list(app.config.keys.by_name),
            "skipped": self.recorder.skipped,
            "exchanges": self.recorder.summaries(),
        }

    async def _send(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answers with the exchange's id at once, and ends with it. A hang-up is passed on."""
        app = self._server.app
        try:
            data = await request.clone(client_max_size=2 * app.config.max_body).read()
            order = msgspec.json.decode(data, type=_Order)
            sent = parse_headers(order.headers.splitlines())
            if order.key:
                use_key(sent, app.config, order.key)
            injection = Injection(app, "POST" if order.body else "GET", order.path, sent)
        except (ValueError, msgspec.DecodeError) as error:
            return _refusal(400, str(error))
        began: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.recorder.awaited[injection] = began.set_result
        sending = asyncio.create_task(injection.send(order.body.encode()))
        try:
            either: list[asyncio.Future[Any]] = [began, sending]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not began.done():
                return _refusal(400, "the proxy answers this itself, without the chain")
            response = web.StreamResponse(headers={**_SAFETY, "Exchange-Id": began.result()})
            await response.prepare(request)
            await sending
            return response
        finally:
            sending.cancel()
            del self.recorder.awaited[injection]


@contextlib.asynccontextmanager
async def inspecting(server: Server, port: int) -> AsyncIterator[Site]:
    """Trace the server's exchanges, under this config and later ones."""
    sock = _bind(port)
    site = Site(server, sock.getsockname()[1])
    http = http_server(site.handle, server.app.config)
    accepting = await asyncio.get_running_loop().create_server(http, sock=sock)
    server.services.new_observer = site.recorder.new_observer
    try:
        yield site
    finally:
        server.services.new_observer = None
        accepting.close()
        http.pre_shutdown()
        await http.shutdown(0.1)


def _bind(port: int) -> socket.socket:
    try:
        return listener.bind(Listen(_HOST, port))[0]
    except ValueError as error:
        raise StartupError(f"--inspect-{error}") from None
    except StartupError as error:
        raise StartupError(str(error).replace("--port", "--inspect-port")) from None


def _response(body: bytes, status: int = 200, kind: str = "application/json") -> web.Response:
    return web.Response(body=body, status=status, headers={**_SAFETY, "Content-Type": kind})


def _refusal(status: int, message: str) -> web.Response:
    return _response(as_json({"error": message}), status)
