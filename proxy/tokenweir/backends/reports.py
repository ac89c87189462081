"""What the proxy reports about its backends: their models, health and metrics."""

import asyncio
import glob
from typing import Any

from tokenweir.backends.dialects import checks_model_names
from tokenweir.backends.router import Router
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.headers import Headers, media_type
from tokenweir.telemetry.metrics import PREFIX
from tokenweir.util.errors import Failure


async def list_models(router: Router, exchange: Exchange) -> Reply:
    """Answer /v1/models or /v1/models/ID."""
    wanted = exchange.path[len("/v1/models/") :]
    entries = await _merged_models(router, exchange.headers)
    shown = [
        _without_hidden_names(entry, router, exchange)
        for entry in entries
        if router.may_see(entry["id"], exchange)
    ]
    json: Any = {"object": "list", "data": shown}
    if wanted:
        names = [wanted, *(pool.listed_as(wanted) for pool in router.pools.values())]
        json = next((entry for name in names for entry in shown if entry["id"] == name), None)
        is_backend = wanted in router.pools and not router.routes
        if json is None and is_backend and router.may_see(wanted, exchange):
            json = router.pools[wanted].entry(wanted)
        if json is None:
            raise router.not_found(wanted, exchange)
    return Reply(json)


def _without_hidden_names(
    entry: dict[str, Any], router: Router, exchange: Exchange
) -> dict[str, Any]:
    """An adapter's or an alias's entry also names the models behind it."""
    entry = dict(entry)
    for member in ("parent", "root"):
        if isinstance(entry.get(member), str) and not router.may_see(entry[member], exchange):
            del entry[member]
    if isinstance(aliases := entry.get("aliases"), list):
        entry["aliases"] = [name for name in aliases if router.may_see(str(name), exchange)]
    return entry


async def _merged_models(router: Router, client: Headers) -> list[dict[str, Any]]:
    """The names that a request can use, each described by the backend that it leads to."""
    if len(router.pools) > 1:
        client = Headers()  # Its key is for one backend at most.
    lists = await asyncio.gather(*(pool.models(client) for pool in router.pools.values()))
    described = {
        (name, entry["id"]): entry
        for name, entries in zip(router.pools, lists, strict=True)
        for entry in entries
    }
    aliases = [name for route in router.routes for name in route.models if not glob.has_magic(name)]
    # A sole backend takes every name, and a server with several models needs one of them named.
    backends = [
        name
        for (name, pool), entries in zip(router.pools.items(), lists, strict=True)
        if not (router.routes or router.is_trivial)
        and (pool.is_embedded or (len(pool.listed_models) < 2 and not checks_model_names(entries)))
    ]
    merged = []
    for model in dict.fromkeys([*aliases, *(model for _, model in described), *backends]):
        if route := router.match(model):
            stop = route.destinations[0]
            pool = router.pools[stop.backend]
            listed_as = pool.listed_as(stop.upstream_model or model)
            if listed_as is None and pool.is_embedded:  # It answers to any name.
                listed_as = pool.declared_models[0]
            entry = described.get((stop.backend, listed_as or ""))
            if entry or model in aliases or model in backends:
                merged.append({**(entry or pool.entry(model)), "id": model})
    return merged


async def health(router: Router) -> tuple[int, dict[str, Any]]:
    """The status and body of /health: 200 as soon as any backend proves to be ready."""
    checks = [asyncio.ensure_future(replica.is_ready()) for replica in router.replicas]
    try:
        for check in asyncio.as_completed(checks):
            if await check:
                return 200, {"status": "ok"}
    finally:
        for unfinished in checks:
            unfinished.cancel()
    return 503, {"status": "unavailable", **Failure("No backend is ready.", 503).json}


async def upstream_metrics(router: Router, client: Headers) -> bytes:
    """A sole upstream's own series, so that dashboards made for it keep working."""
    upstreams = [replica for replica in router.replicas if replica.url]
    if len(upstreams) != 1:
        return b""
    try:
        reply = await upstreams[0].get("/metrics", client)
    except Failure:
        return b""
    if reply.status != 200 or media_type(reply.headers) != "text/plain":
        return b""
    # If it is another tokenweir, its series would clash with ours.
    ours = tuple(start + PREFIX.encode() for start in (b"", b"# HELP ", b"# TYPE "))
    lines = (reply._bytes or b"").splitlines()
    return b"".join(line + b"\n" for line in lines if not line.startswith(ours))
