"""The sockets that clients connect to."""

import errno
import socket
import sys

from tokenweir.config.model import Listen
from tokenweir.util.errors import StartupError

BACKLOG = 4096


def bind(listen: Listen) -> list[socket.socket]:
    """One socket for each address of the host, as `localhost` may have two."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys((family, str(address[0])) for family, *_, address in found)
        for family, host in sorted(addresses):
            port = sockets[0].getsockname()[1] if sockets else listen.port
            try:
                sockets.append(socket.create_server((host, port), family=family, backlog=BACKLOG))
            except OSError as error:
                # IPv6 may be switched off though the name has such an address.
                if not sockets or error.errno == errno.EADDRINUSE:
                    raise
    except OSError as error:
        for opened in sockets:
            opened.close()
        if error.errno == errno.EADDRINUSE:
            problem = "the port is in use; stop what is using it, or choose another with --port"
        else:
            problem = error.strerror or str(error)
        raise StartupError(f"cannot listen on {listen.host}:{listen.port}: {problem}") from None
    return sockets


def spread(sockets: list[socket.socket], workers: int) -> list[list[socket.socket]]:
    """Sockets on the same addresses for each worker. The originals are closed.

    Linux deals connections out evenly among such sockets, while of several processes that wait on
    one, the quickest takes nearly all. Binding alone first has shown that the port was free.
    """
    shares: list[list[socket.socket]] = [[] for _ in range(workers)]
    for original in sockets:
        with original:
            address, family = original.getsockname(), original.family
            if sys.platform != "linux":
                for share in shares:
                    share.append(original.dup())
                continue
        for share in shares:
            share.append(
                socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=True)
            )
    return shares


def stop_dealing(share: list[socket.socket]) -> None:
    """Have connections go to the other workers, until one listens on this share again."""
    for index, listening in enumerate(share) if sys.platform == "linux" else ():
        with listening:
            share[index] = idle = socket.socket(listening.family)
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                idle.setsockopt(socket.SOL_SOCKET, option, 1)
            if idle.family == socket.AF_INET6:
                idle.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            idle.bind(listening.getsockname())


def url_of(listen: Listen, sockets: list[socket.socket]) -> str:
    host = f"[{listen.host}]" if ":" in listen.host else listen.host
    return f"{'https' if listen.cert_file else 'http'}://{host}:{sockets[0].getsockname()[1]}"
