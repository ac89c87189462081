"""A host name that stands for a replica at each of its addresses."""

import asyncio
import socket

from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL


async def addresses_of(url: str) -> list[str] | None:
    """None if the name does not resolve now."""
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, URL(url).raw_host, None)
    except OSError:
        return None
    # A server with an address of each family is still one server.
    ipv4 = [each for each in found if each[0] == socket.AF_INET]
    return sorted({str(each[4][0]) for each in ipv4 or found})


class Pinned(AbstractResolver):
    """Connects to one address, while the Host header and the certificate go by the name."""

    def __init__(self, address: str) -> None:
        self._address = address

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        flags = socket.AI_NUMERICHOST
        return [
            ResolveResult(
                hostname=host, host=self._address, port=port, family=family, proto=0, flags=flags
            )
        ]

    async def close(self) -> None:
        pass
