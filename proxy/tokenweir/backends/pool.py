"""A backend: its replicas, their health, and the models that it lists."""

import asyncio
import logging
from typing import Any

from tokenweir.backends.balancing import Balancer
from tokenweir.backends.client.common import Exhausted
from tokenweir.backends.client.dns import addresses_of
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.backends.command_server import CommandServer
from tokenweir.backends.dialects import models_in
from tokenweir.backends.embedded import Engine
from tokenweir.backends.mock import MockReplica
from tokenweir.backends.replica import Replica
from tokenweir.config.engine import EngineOptions
from tokenweir.config.mock import MockOptions
from tokenweir.config.model import Config, UpstreamOptions
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.hub.hub import Hub
from tokenweir.net.headers import Headers
from tokenweir.net.url import Address
from tokenweir.util.errors import Failure

log = logging.getLogger("tokenweir")
_CHECK_EJECTED = 1.0


class Pool:
    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.options = options = config.backends[name]
        self._config = config
        self.replicas: list[Replica] = []
        self.declared_models: list[str] = []
        #: What the server listed when it was last asked.
        self.listed_models: list[str] = []
        self.listing_failed = False
        self.is_embedded = isinstance(options, EngineOptions)
        self.retries = 0
        self.max_concurrent: int | None = getattr(options, "max_concurrent", None)
        self._balancer = Balancer("least_busy")
        self._checks: dict[Replica, asyncio.Task[None]] = {}
        self._following: asyncio.Task[None] | None = None
        #: No longer resolved to, and finishing what they have.
        self._leaving: list[Replica] = []
        if isinstance(options, EngineOptions):
            self.declared_models = [options.model_id, *options.adapters]
        elif isinstance(options, MockOptions):
            self.replicas = [MockReplica(name, options, config)]
        else:
            # Azure lists nothing under a deployment's URL.
            deployments = filter(None, (address.deployment for address in options.addresses))
            self.declared_models = list(dict.fromkeys([*options.models, *deployments]))
            if options.server and not self.declared_models:
                self.declared_models = [name]
            self.replicas = [self._upstream(options, address) for address in options.addresses]
            self.retries = options.retries
            self._balancer = Balancer(options.balance)
        self.holds_key = any(replica.holds_key for replica in self.replicas)

    def _upstream(self, options: UpstreamOptions, address: Address, at: str = "") -> Replica:
        proxy = options.proxies[address.url]
        connection = HttpClient(self.name, self._config, tls=options.tls, proxy=proxy, pinned=at)
        server = self.name, address, connection, options.api_key, options.dialect, at
        replica = (
            CommandServer(self.declared_models, *server) if options.server else Replica(*server)
        )
        replica.health_path, replica.headers = options.health_path, options.headers
        replica.holds_key |= bool(options.headers)
        if options.apis is not None:
            replica.declare_apis(options.apis)
        return replica

    async def start(self, hub: Hub, has_fallback: bool) -> None:
        options = self.options
        if isinstance(options, EngineOptions):
            kept = await hub.keep_engine(self.name, options, self._config.max_loaded_models)
            self.replicas = [Engine(self.name, options, self._config, hub, kept)]
        elif isinstance(options, MockOptions):
            return
        elif options.server and isinstance(server := self.replicas[0], CommandServer):
            # It needs no checks from here, since its keeper makes them while it runs.
            kept = await hub.keep_engine(self.name, options.server, self._config.max_loaded_models)
            server.attach(hub, kept, self._config.timeouts.first_byte, options.preload)
        elif options.resolve:
            await self._resolve(options)
            self._following = asyncio.create_task(self._follow_names(options))
        elif has_fallback or len(self.replicas) > 1:
            self._start_checks(options)

    def _start_checks(self, options: UpstreamOptions) -> None:
        for replica in self.replicas if options.health_interval else ():
            if replica not in self._checks:
                replica.health.is_checked = True
                self._checks[replica] = asyncio.create_task(_keep_checking(replica, options))

    async def _follow_names(self, options: UpstreamOptions) -> None:
        while True:
            await asyncio.sleep(options.resolve_interval)
            for replica in [each for each in self._leaving if not each.load]:
                self._leaving.remove(replica)
                self._stop_check(replica)
                await replica.close()
            await self._resolve(options)

    async def _resolve(self, options: UpstreamOptions) -> None:
        """A name that does not resolve keeps the replicas that it had."""
        for address in options.addresses:
            if not (found := await addresses_of(address.url)):
                continue
            had = {each.pinned: each for each in self.replicas if each.address is address}
            if had.keys() == set(found):
                continue
            log.info("Backend %s: %s is at %s", self.name, address.url, ", ".join(found))
            has = [
                had.pop(at) if at in had else self._upstream(options, address, at) for at in found
            ]
            self.replicas = [each for each in self.replicas if each.address is not address] + has
            self._leaving += had.values()
            # One that still has requests stays checked, in case its machine has died with them.
            for idle in (each for each in had.values() if not each.load):
                self._stop_check(idle)
        self._start_checks(options)

    def _stop_check(self, replica: Replica) -> None:
        if check := self._checks.pop(replica, None):
            check.cancel()

    async def close(self) -> None:
        tasks = [*self._checks.values(), *filter(None, [self._following])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(replica.close() for replica in self.replicas + self._leaving))

    def serves(self, model: str) -> bool:
        return model in self.declared_models or model in self.listed_models

    def listed_as(self, model: str) -> str | None:
        """Ollama and Gemini list a model under a longer name than the one that people use."""
        names = (model, f"{model}:latest", f"models/{model}")
        return next((name for name in names if self.serves(name)), None)

    def in_order(self, replicas: list[Replica], exchange: Exchange) -> list[Replica]:
        return self._balancer.order(replicas, exchange) if len(replicas) > 1 else replicas

    async def models(self, client: Headers) -> list[dict[str, Any]]:
        """What the healthy replicas list now, and what the config says that they have."""
        asked = [each for each in self.replicas if not each.health.is_ejected] or self.replicas
        listings = await asyncio.gather(*(_listing(replica, client) for replica in asked))
        entries = self.remember(*filter(None, listings))
        named = {entry["id"] for entry in entries}
        return entries + [self.entry(model) for model in self.declared_models if model not in named]

    def remember(self, *listings: Reply) -> list[dict[str, Any]]:
        """Where replicas differ on a model's context, the shortest is all that can be promised."""
        merged: dict[str, dict[str, Any]] = {}
        for entry in (entry for listing in listings for entry in models_in(listing)):
            kept = merged.setdefault(entry["id"], self.entry(entry["id"]) | entry)
            if lengths := [n for n in (_context_of(entry), _context_of(kept)) if n]:
                kept["max_model_len"] = min(lengths)
        self.listing_failed = not any(listing.status == 200 for listing in listings)
        if not self.listing_failed:
            self.listed_models = list(merged)
        return list(merged.values())

    def entry(self, model: str) -> dict[str, Any]:
        return {"id": model, "object": "model", "created": 0, "owned_by": self.name}


async def _keep_checking(replica: Replica, options: UpstreamOptions) -> None:
    while True:
        await replica.check()
        interval = options.health_interval
        await asyncio.sleep(interval if replica.health.is_up else min(interval, _CHECK_EJECTED))


async def _listing(replica: Replica, client: Headers) -> Reply | None:
    try:
        return await replica.listing(client)
    except Exhausted:
        raise
    except Failure:
        return None


def _context_of(entry: dict[str, Any]) -> int | None:
    """As vLLM and SGLang, Dynamo, hosted APIs or llama.cpp report it."""
    meta = entry["meta"] if isinstance(entry.get("meta"), dict) else {}
    names = ("max_model_len", "context_window", "context_length", "max_input_tokens")
    spellings = [entry.get(name) for name in names]
    return next((n for n in (*spellings, meta.get("n_ctx")) if type(n) is int and n > 0), None)
