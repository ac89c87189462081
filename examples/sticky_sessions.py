import hashlib

from tokenweir import Backend, Exchange, hookimpl


@hookimpl
def on_pick(exchange: Exchange, replicas: list[Backend]) -> Backend | None:
    """Keep each X-Session-Id on one replica. If that fails, only its own sessions move."""
    session = exchange.headers.get("X-Session-Id")
    if session is None:
        return None

    def affinity(replica: Backend) -> bytes:
        return hashlib.sha256(ascii((session, replica.url)).encode()).digest()

    return max(replicas, key=affinity)
