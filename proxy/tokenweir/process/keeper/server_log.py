"""A server's output: copied to the proxy's stderr at a bounded rate, and its last lines kept."""

import collections
import os
import re
import sys
import threading
import time
from typing import IO

_LONGEST_LINE, _LAST_LINES = 2000, 20
# In characters. A start prints a lot at once, and after that a server has little to say.
_BURST, _A_SECOND = 2**20, 2**14
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_READ_SIZE = 2**16


class ServerLog:
    def __init__(self, backend: str, output: IO[bytes], secrets: list[str]) -> None:
        self._prefix = f"[{backend}] "
        self._output = output
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._last: collections.deque[bytes] = collections.deque(maxlen=_LAST_LINES)
        self._allowance, self._topped_up_at = float(_BURST), time.monotonic()
        self._left_out = 0
        self._reading = threading.Thread(target=self._read, name="log", daemon=True)
        self._reading.start()

    def last_lines(self) -> str:
        """Once the server has ended."""
        self._reading.join(1)
        return "\n".join(map(self._text, list(self._last)))

    def _read(self) -> None:
        unfinished = b""
        while piece := os.read(self._output.fileno(), _READ_SIZE):
            # A progress bar ends its lines with a carriage return.
            *lines, unfinished = (unfinished + piece).replace(b"\r", b"\n").split(b"\n")
            unfinished = unfinished[:_READ_SIZE]
            self._copy(list(filter(None, lines)))
            if self._left_out:
                # Or a server that prints without end would cost a core of ours too.
                time.sleep(0.01)
        self._copy([unfinished] if unfinished else [])

    def _copy(self, lines: list[bytes]) -> None:
        self._last.extend(lines[-_LAST_LINES:])
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._topped_up_at) * _A_SECOND)
        self._topped_up_at = now
        if self._left_out and self._allowance >= _A_SECOND:
            self._write(f"({self._left_out} lines came too fast, and are left out)")
            self._left_out = 0
        for written, line in enumerate(lines):
            if self._left_out or self._allowance <= 0:
                self._left_out += len(lines) - written
                break
            self._write(self._text(line))

    def _write(self, text: str) -> None:
        self._allowance -= sys.stderr.write(f"{self._prefix}{text}\n")

    def _text(self, line: bytes) -> str:
        text = _ESCAPES.sub("", line.decode(errors="replace"))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:_LONGEST_LINE]
