"""What can be learnt at a server's port. No key is sent, since a stranger may be listening."""

import contextlib
import http.client
import ipaddress
import socket
import ssl

from tokenweir.process.keeper import ServerCommand

_PATIENCE = 3.0


class Port:
    def __init__(self, command: ServerCommand) -> None:
        self._address = command.host, command.port
        self._tls: ssl.SSLContext | None = None
        if command.uses_tls:
            # Only a status is read here. The proxy's own requests verify the certificate.
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        #: Whether the last connection led to this machine, and not to one that `ssh` reaches.
        self.is_local = True

    def is_open(self) -> bool:
        try:
            with socket.create_connection(self._address, _PATIENCE) as connected:
                here, there = connected.getsockname()[0], connected.getpeername()[0]
        except OSError:
            return False
        self.is_local = here == there or ipaddress.ip_address(there).is_loopback
        return True

    def status(self, path: str) -> int | None:
        """None without an answer."""
        connection = (
            http.client.HTTPSConnection(*self._address, timeout=_PATIENCE, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(*self._address, timeout=_PATIENCE)
        )
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", path)
            with connection.getresponse() as response:
                response.read(2**16)  # Some servers log an error if nobody does.
                return response.status
        return None
