"""The way to a server: through which HTTP proxy, and trusting which certificates."""

import ipaddress
import socket
import ssl
import urllib.request
from pathlib import Path

from yarl import URL


def proxy_for(url: str) -> URL | None:
    """What the usual environment variables say. Loopback never goes through a proxy."""
    target = URL(url)
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(target.scheme) or proxies.get("all")
    host = (target.host or "").rstrip(".")
    if not proxy or is_loopback(host) or _is_exempt(host, target.port, proxies.get("no", "")):
        return None
    parsed = URL(proxy if "://" in proxy else f"http://{proxy}")
    if parsed.scheme not in ("http", "https"):
        raise ValueError(
            f"the environment names a {parsed.scheme} proxy, and only HTTP proxies work here; "
            f"set {target.scheme}_proxy, or add {host} to no_proxy"
        )
    return parsed


def trusting(ca_file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise ValueError(f"{ca_file} holds no PEM certificate") from None
    except OSError as error:
        raise ValueError(f"cannot read {ca_file}: {error.strerror}") from None


def is_private(host: str) -> bool:
    """Whether a listener on this host can be reached from this machine alone."""
    address = _address(host)
    return is_loopback(host) and not (address and address.is_unspecified)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        # inet_aton also reads short forms such as 127.1.
        return ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    if address is None:
        return f".{host}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    address = _address(host)
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}").lstrip("*").lstrip(".")
        if entry == "*" or f".{host}".endswith(f".{name}"):
            return True
        try:
            if address is not None and address in ipaddress.ip_network(name, strict=False):
                return True
        except ValueError:
            continue
    return False
