"""A backend's answer, as the rest of the proxy sees it."""

import abc
import math
from collections.abc import Callable

from tokenweir.net import compression, sse
from tokenweir.net.headers import Headers
from tokenweir.util.errors import StreamCut

#: How long a closed answer's last bytes are awaited, so that its connection can be kept.
WAIT_FOR_END = 1.0
BROKE_OFF = "The backend's reply broke off before its end."


def fell_silent(seconds: float) -> StreamCut:
    return StreamCut(f"The backend sent nothing for {seconds:g} s (timeouts.idle).", 504)


class UpstreamResponse(abc.ABC):
    """A status, headers, and a body to read."""

    status: int
    #: Those that the client should get.
    headers: Headers
    #: The size of the body, if it is known.
    length: int | None
    #: False when only the closing of the connection ends the body, as a cut would too.
    end_is_marked = True
    #: Set by whoever has looked at it, since its label may be wrong.
    is_event_stream = False
    #: What cuts it into events, if they are not to be taken as they are.
    framer: sse.Framer | None = None
    #: Each is called once, when it is closed.
    on_close: tuple[Callable[[], None], ...] = ()
    _is_closed = False

    @abc.abstractmethod
    async def read(self) -> bytes:
        """The bytes that have arrived; b"" at the end. Raises StreamCut if the body breaks off."""

    async def read_past(self, uses_up: Callable[[bytes], bool]) -> bytes:
        """Show each read to `uses_up`, and return the first that it does not use up."""
        while (data := await self.read()) and uses_up(data):
            pass
        return data

    @property
    @abc.abstractmethod
    def at_end(self) -> bool:
        """Whether the whole body is known to have been read."""

    @abc.abstractmethod
    def expect_end(self) -> None:
        """Nothing more of interest will come, so `close()` need not interrupt the backend."""

    def close(self) -> None:
        """Let go of the backend. If it is still working on the answer, that stops it."""
        if not self._is_closed:
            self._is_closed = True
            self._let_go()
            for call in self.on_close:
                call()

    @abc.abstractmethod
    def _let_go(self) -> None: ...

    @abc.abstractmethod
    def unread(self, data: bytes) -> None:
        """Put back what was read, for the next `read()`."""

    def interrupt(self, reason: StreamCut) -> None:  # noqa: B027 (most have nothing to interrupt)
        """Make the read that waits for the backend, or the next one, raise `reason`."""

    async def read_all(self, enough: float = math.inf) -> bytes:
        """The rest of the body, or less if that is more than `enough`."""
        pieces, size = [], 0
        while size <= enough and not self.at_end and (piece := await self.read()):
            pieces.append(piece)
            size += len(piece)
        return b"".join(pieces)


class BufferedResponse(UpstreamResponse):
    """An answer that is already in memory."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status = status
        self.headers = headers
        self.length = len(body)
        self._body = body

    async def read(self) -> bytes:
        body, self._body = self._body, b""
        return body

    @property
    def at_end(self) -> bool:
        return not self._body

    def unread(self, data: bytes) -> None:
        self._body = data + self._body

    def expect_end(self) -> None:
        pass

    def _let_go(self) -> None:
        self._body = b""


class DecompressedResponse(UpstreamResponse):
    """A compressed answer, as it was before."""

    def __init__(self, packed: UpstreamResponse, encoding: str) -> None:
        """Raises KeyError for an unknown encoding."""
        self._unpack = compression.unpacking(encoding, packed.read)
        self._packed = packed
        self._put_back = b""
        self.status, self.headers, self.length = packed.status, packed.headers, None
        self.end_is_marked = packed.end_is_marked

    async def read(self) -> bytes:
        data, self._put_back = self._put_back, b""
        try:
            return data or await self._unpack()
        except compression.BadCoding:
            raise StreamCut("The backend's compressed reply is damaged or cut short.") from None

    @property
    def at_end(self) -> bool:
        return False

    def unread(self, data: bytes) -> None:
        self._put_back = data

    def expect_end(self) -> None:
        self._packed.expect_end()

    def interrupt(self, reason: StreamCut) -> None:
        self._packed.interrupt(reason)

    def _let_go(self) -> None:
        self._packed.close()
