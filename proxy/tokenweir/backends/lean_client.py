"""A client for the usual case alone: a POST that is in memory, over plain HTTP or a Unix socket.

It takes a fraction of the CPU that aiohttp's does.
"""

import asyncio
import functools
import socket
import time
from typing import Any

import aiohappyeyeballs
from yarl import URL

from tokenweir.backends import transport
from tokenweir.backends.answer import Answer
from tokenweir.backends.transport import CROSSING_TIME, Path
from tokenweir.backends.wire import Wire, WireAnswer
from tokenweir.config import Config
from tokenweir.headers import Headers

_TRUST_ADDRESSES = 10.0


class LeanClient:
    def __init__(self, path: Path, config: Config) -> None:
        self._path = path
        self._timeouts = config.timeouts
        #: The most recently used is last, and is used next.
        self._free: dict[Wire, None] = {}
        self._open: set[Wire] = set()
        self._addresses: asyncio.Task[Any] | None = None
        self._look_up_after = 0.0
        #: How often the last open connection has ended. A server that is replaced ends them all.
        self.breaks = 0

    async def post(self, url: URL, sent: Headers, body: bytes) -> tuple[Answer, str]:
        """The answer, and its Content-Encoding."""
        fields = "".join([f"{name}: {value}\r\n" for name, value in sent.items()])
        if fields.count("\n") != len(sent) or fields.count("\r") != len(sent):
            raise ValueError("a header holds a line break")
        head = f"{_opening(url)}{fields}Content-Length: {len(body)}\r\n\r\n".encode()
        is_once = transport.is_sent_once(sent)
        is_reused = bool(self._free) and not is_once
        while True:
            wire = self._free.popitem()[0] if is_reused else await self._connect(url)
            began = wire.loop.time()
            try:
                if not wire.is_lost:
                    wire.send(head, body, is_last=is_once)
                while not (wire.status or wire.is_lost):
                    await wire.wait(began + self._timeouts.first_byte)
            except BaseException:
                wire.abort()
                raise
            if wire.status:
                return WireAnswer(wire, self._timeouts.idle), wire.head.get("Content-Encoding", "")
            if wire.timed_out:
                raise transport.too_slow(self._path.name, self._timeouts.first_byte)
            if wire.has_heard or not is_reused or wire.loop.time() - began > CROSSING_TIME:
                instead = "what it sent was not one" if wire.has_heard else "it hung up"
                raise transport.no_answer(self._path.name, instead)
            transport.log_resend(self._path.name)
            is_reused = False

    async def _connect(self, url: URL) -> Wire:
        loop = asyncio.get_running_loop()
        new_wire = functools.partial(Wire, self._free.setdefault, self._forget)
        try:
            async with asyncio.timeout(self._timeouts.connect):
                if self._path.socket_path:
                    _, wire = await loop.create_unix_connection(new_wire, self._path.socket_path)
                else:
                    connected = await aiohappyeyeballs.start_connection(
                        await asyncio.shield(self._look_up(url)), happy_eyeballs_delay=0.25
                    )
                    _, wire = await loop.create_connection(new_wire, sock=connected)
        except OSError as error:
            self._look_up_after = 0.0
            name, reason = self._path.name, transport.why_no_connection(error)
            raise transport.exhaustion(name, error) or transport.unreachable(name, reason) from None
        if not wire.is_lost:
            self._open.add(wire)
        return wire

    def _look_up(self, url: URL) -> asyncio.Task[Any]:
        """Once for all the connections of a burst."""
        if self._addresses is None or time.monotonic() > self._look_up_after:
            self._look_up_after = time.monotonic() + _TRUST_ADDRESSES
            host, loop = self._path.pinned or url.raw_host, asyncio.get_running_loop()
            finding = loop.getaddrinfo(host, url.port, type=socket.SOCK_STREAM)
            self._addresses = asyncio.ensure_future(finding)
        return self._addresses

    def _forget(self, wire: Wire) -> None:
        self._free.pop(wire, None)
        self._open.discard(wire)
        self.breaks += not self._open

    def close(self) -> None:
        for wire in list(self._open):
            wire.abort()


@functools.lru_cache(maxsize=256)
def _opening(url: URL) -> str:
    return f"POST {url.raw_path_qs} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n"
