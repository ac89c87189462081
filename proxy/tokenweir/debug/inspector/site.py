"""The inspector's own HTTP server.

It has a port apart from the proxy's. So nothing that publishes the proxy publishes this too, and
no page that a backend serves through the proxy shares its origin.
"""

import asyncio
import contextlib
import hmac
import importlib.resources
import logging
import re
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from yarl import URL

from tokenweir.config.model import Config, Listen
from tokenweir.debug.inspector import replay
from tokenweir.debug.inspector.background import in_background
from tokenweir.debug.inspector.curl import curl_command
from tokenweir.debug.inspector.entry import Entry
from tokenweir.debug.inspector.history import History, Source
from tokenweir.debug.inspector.notices import Notices
from tokenweir.debug.inspector.recorder import Setup, recording
from tokenweir.debug.inspector.search import terms_of
from tokenweir.debug.tracing.masking import Masker
from tokenweir.pipeline.client_connection import http_server
from tokenweir.server import listener
from tokenweir.server.server import Server
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, StartupError

log = logging.getLogger("tokenweir")
_HOST = "127.0.0.1"
_STATIC = importlib.resources.files(__package__) / "static"
_KINDS = {"html": "text/html", "css": "text/css", "svg": "image/svg+xml", "js": "text/javascript"}
_FILES = {f"/{file.name}".removesuffix("index.html"): file for file in _STATIC.iterdir()}
_SAFETY = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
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


class Site:
    def __init__(
        self, config: Config, proxy_url: str, sources: Callable[[], list[Source]], port: int
    ) -> None:
        self._token = secrets.token_urlsafe(24)
        url = URL(proxy_url)
        local = {"0.0.0.0": _HOST, "::": "::1"}.get(url.host or "")
        self._proxy_url = str(url.with_host(local)) if local else proxy_url
        self._first_setup = Setup("MODEL", [], [], config.max_body, Masker.of(config))
        self.history = History(sources)
        #: This process's own log, if it is not one that serves.
        self.notices = Notices(lambda: self._setup.masker.copy())
        # A browser sends a fragment nowhere: not in the request, and not in Referer.
        self.link = f"http://{_HOST}:{port}/#{self._token}"

    @property
    def _setup(self) -> Setup:
        setups = self.history.setups
        recent = (setups[source] for source in self.history.answering() if source in setups)
        return next(recent, next(iter(setups.values()), self._first_setup))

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
            file = _FILES[request.path]
            kind = _KINDS[file.name.rpartition(".")[2]]
            return _response(file.read_bytes(), kind=f"{kind}; charset=utf-8")
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            return _refusal(401, "This needs the token of the link that tokenweir gave at start.")
        match request.method, *request.path.split("/")[1:]:
            case "GET", "api", "exchanges":
                return _json(await self._overview(terms_of(request.query.get("q", ""))))
            case "GET", "api", "exchanges", id, *view:
                if not view:
                    await self._bring_up_to_date(id)
                if (entry := self.history.entries.get(id)) is None:
                    return _refusal(404, "It is no longer kept.")
                return await self._view(entry, "/".join(view))
            case "DELETE", "api", "exchanges":
                await self.history.refresh()
                self.history.clear()
                return _json({})
            case "POST", "api", "send":
                return await self._send(request)
        return _refusal(404, "There is no such page.")

    async def _overview(self, terms: list[str]) -> dict[str, object]:
        history = self.history
        await history.refresh(wants_all=bool(terms))
        history.note(self.notices.take())
        entries = [entry for entry in history.newest_first() if entry.extras is not None]
        unread = len(history.entries) - len(entries)
        matches = await in_background(lambda: [e.find(terms) for e in entries]) if terms else []
        rows = [entry.row() | {"is_silent": entry.source in history.silent} for entry in entries]
        for row, match in zip(rows, matches, strict=False):
            row["match"] = match
        states = [state for setup in history.setups.values() for state in setup.replicas]
        return {
            "url": self._proxy_url,
            "model": self._setup.model,
            "keys": self._setup.keys,
            # Each worker has its own view of a replica.
            "down": sorted({(backend, url) for backend, url, is_up in states if not is_up}),
            "silent_workers": len(history.silent),
            "reload": history.last_reload and history.last_reload._asdict(),
            "notices": [notice._asdict() for notice in sorted(history.notices, reverse=True)],
            "skipped": history.skipped,
            "unread": unread,
            "terms": terms,
            "exchanges": rows,
        }

    async def _bring_up_to_date(self, id: str) -> None:
        if (entry := self.history.entries.get(id)) is None or not entry.is_settled:
            await self.history.refresh(wanted=id)
        if id not in self.history.entries:
            # That may only have waited for a report that was asked for before the request began.
            await self.history.refresh(wanted=id)

    async def _view(self, entry: Entry, name: str) -> web.Response:
        recording, keys = entry.recording, self._setup.keys
        last = self.history.entries.get(entry.previous or "")
        problem = replay.why_not_replayable(recording)
        views: dict[str, Callable[[], object]] = {
            "": lambda: entry.detail() | {"not_replayable": problem},
            "conversation": lambda: entry.conversation(last),
            "curl": lambda: curl_command(recording, self._proxy_url)._asdict(),
            "draft": lambda: replay.draft_of(recording, keys),
        }
        if name not in views:
            return _refusal(404, "There is no such page.")
        if name == "draft" and problem:
            return _refusal(409, problem)
        try:
            return await in_background(lambda: _json(views[name]()))
        except Exception:
            log.exception("The inspector could not show request %s", entry.id)
            return _refusal(500, "The inspector failed on it. The proxy's output says how.")

    async def _send(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answers with the exchange's id at once, and ends with it. A hang-up is passed on."""
        history = self.history
        await history.refresh()
        if not (sources := history.answering()):
            return _refusal(503, "no worker is answering")
        try:
            data = await request.clone(client_max_size=2 * self._setup.max_body).read()
            draft = msgspec.json.decode(data, type=replay.Draft)
            entry = history.entries.get(draft.replays or "")
            original = entry.recording if entry else None
            outgoing = await in_background(replay.outgoing, draft, original, self._setup.keys)
            hang_up, id = await sources[0].send(outgoing)
        except (ValueError, msgspec.DecodeError, Failure) as error:
            return _refusal(400, str(error))
        try:
            response = web.StreamResponse(headers={**_SAFETY, "Exchange-Id": id})
            await response.prepare(request)
            await response.write(b"\n")  # Firefox gives a page no headers until the body begins.
            with contextlib.suppress(Failure):  # The worker has ended, as the exchange will show.
                await sources[0].sent(id)
            return response
        finally:
            hang_up()


@contextlib.asynccontextmanager
async def inspecting(server: Server, port: int) -> AsyncIterator[Site]:
    """Trace the exchanges of a server in this process, under this config and later ones."""
    with recording(server) as recorder:
        async with _open(server.app.config, server.url, lambda: [recorder], port) as site:
            yield site


@contextlib.asynccontextmanager
async def inspecting_workers(
    config: Config, url: str, recorders: Callable[[], list[Source]], port: int
) -> AsyncIterator[Site]:
    opening = _open(config, url, recorders, port)
    del config
    async with opening as site:
        with site.notices.listening():
            yield site


@contextlib.asynccontextmanager
async def _open(
    config: Config, url: str, sources: Callable[[], list[Source]], port: int
) -> AsyncIterator[Site]:
    sock = _bind(port)
    site = Site(config, url, sources, sock.getsockname()[1])
    http = http_server(site.handle, config)
    del config  # Or its plugins would stay in memory after a reload.
    accepting = await asyncio.get_running_loop().create_server(http, sock=sock)
    try:
        yield site
    finally:
        accepting.close()
        http.pre_shutdown()
        await http.shutdown(0.1)
        await site.history.close()


def _bind(port: int) -> socket.socket:
    try:
        return listener.bind(Listen(_HOST, port))[0]
    except ValueError as error:
        raise StartupError(f"--inspect-{error}") from None
    except StartupError as error:
        raise StartupError(str(error).replace("--port", "--inspect-port")) from None


def _response(body: bytes, status: int = 200, kind: str = "application/json") -> web.Response:
    return web.Response(body=body, status=status, headers={**_SAFETY, "Content-Type": kind})


def _json(value: Any, status: int = 200) -> web.Response:
    # msgspec does not write subclasses of str, which the names of headers may be.
    return _response(jsonio.dumps(msgspec.to_builtins(value, enc_hook=str)), status)


def _refusal(status: int, message: str) -> web.Response:
    return _json({"error": message}, status)
