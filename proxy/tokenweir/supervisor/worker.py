"""A worker's process. Its arguments are inherited descriptors: the RPC socket, then listeners."""

import signal
import socket
import sys

from tokenweir.process import child, eventloop, output
from tokenweir.process.watchdog import watchdog


def main() -> None:
    child.tie_to_parent(watchdog.is_well)
    # How the main process calls off a reload that blocks this one's event loop.
    signal.signal(signal.SIGHUP, lambda *_: watchdog.give_up())
    output.set_up()
    from tokenweir.process import tuning
    from tokenweir.supervisor import worker_calls  # Slow, so the pulse starts first.

    tuning.set_up()
    inherited = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
    for each in inherited:
        each.set_inheritable(False)
    eventloop.run_server(worker_calls.answer(*inherited))


if __name__ == "__main__":
    main()
