"""A worker's process: `python -m tokenweir.worker LINK SOCKET...`, with inherited descriptors."""

import signal
import socket
import sys

from tokenweir import child, eventloop, output
from tokenweir.watchdog import watchdog


def main() -> None:
    child.tie_to_parent(watchdog.is_well)
    # How the main process calls off a reload that blocks this one's event loop.
    signal.signal(signal.SIGHUP, lambda *_: watchdog.give_up())
    output.set_up()
    from tokenweir import process, worker_calls  # Slow, so the pulse starts first.

    process.set_up()
    inherited = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
    for each in inherited:
        each.set_inheritable(False)
    eventloop.run_server(worker_calls.answer(*inherited))


if __name__ == "__main__":
    main()
