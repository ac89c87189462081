"""A keeper is a child process that runs a backend's `command`, and ends it when the proxy ends.

Any program can be a server, so it cannot be asked to send beats or to watch its stdin. The keeper
does both for it, and so looks to the hub like an embedded engine. The server and all that it starts
are in the keeper's process group.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import socket
from asyncio.subprocess import PIPE
from dataclasses import dataclass, field
from typing import Self

from tokenweir.process.child import Child

#: Holds the `ServerCommand`, which other users could read if it were on the keeper's command line.
VARIABLE = "TOKENWEIR_SERVER_COMMAND"
#: Seconds from SIGTERM to SIGKILL, and from then until the keeper stops waiting.
STOP_GRACE, KILL_PATIENCE = 10.0, 10.0


@dataclass
class ServerCommand:
    arguments: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    folder: str
    host: str
    port: int
    #: The host and port, spelt the same for all servers that cannot run side by side.
    address: str
    uses_tls: bool
    #: The server is ready once none of these gives a 5xx. The first is its health check.
    ready_paths: list[str]
    start_timeout: float
    health_interval: float
    preload: bool
    idle_unload: float | None
    #: Masked in the server's output.
    secrets: list[str] = field(repr=False)

    @property
    def program(self) -> str:
        return os.path.basename(self.arguments[0])


class Keeper(Child):
    @classmethod
    async def start(cls, backend: str, command: ServerCommand) -> Self:
        env = os.environ | {VARIABLE: json.dumps(dataclasses.asdict(command))}
        return await cls.spawn(__name__, backend, str(STOP_GRACE), stdout=PIPE, env=env)

    def kill(self, because: str | None = None) -> None:
        """Gently first, since `docker run` passes SIGTERM on to its container, but no SIGKILL."""
        self._killed_because = self._killed_because or because
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        self.send_signal(signal.SIGCONT)
        patience = STOP_GRACE + KILL_PATIENCE
        timer = asyncio.get_running_loop().call_later(patience, super().kill)
        self.ending.add_done_callback(lambda _: timer.cancel())

    async def _watch(self) -> str:
        ending = await super()._watch()
        # The keeper itself may have been killed, with no chance to end the others.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        return ending
