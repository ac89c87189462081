"""Load a config's plugins in a process of their own, before a reload does it for real.

They must be loaded on the event loop's thread, since some make objects that no other thread may
use, such as a SQLite connection. One that never finishes loading would stop all serving there.
"""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
from typing import TYPE_CHECKING

from tokenweir.process import child, output
from tokenweir.util.errors import StartupError

if TYPE_CHECKING:
    from tokenweir.config.source import ConfigSource

# Not 0, with which a plugin may end the process itself.
_FINISHED = 64


async def run(source: "ConfigSource", patience: float) -> None:
    """Raises if loading hangs or crashes. The real load finds and reports ordinary mistakes."""
    if os.name != "posix":
        return
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        trial = await child.Child.spawn(__name__, str(theirs.fileno()), pass_fds=[theirs.fileno()])
        theirs.close()
        try:
            async with asyncio.timeout(patience):
                order = pickle.dumps(sys.path) + pickle.dumps(source)
                await asyncio.get_running_loop().sock_sendall(ours, order)
                await asyncio.wait([trial.ending])
        except TimeoutError:
            raise StartupError(f"the plugins did not load within {patience:.0f} s") from None
        finally:
            await trial.end()
    if trial.status != _FINISHED:
        raise StartupError(f"a process that tried loading the plugins {trial.ending.result()}")


async def _load(descriptor: int) -> None:
    with open(descriptor, "rb") as file, contextlib.suppress(Exception):
        sys.path[:] = pickle.load(file)
        pickle.load(file).make()
    os._exit(_FINISHED)


if __name__ == "__main__":
    child.tie_to_parent(lambda: True)
    output.set_up()
    asyncio.run(_load(int(sys.argv[1])))
