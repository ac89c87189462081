"""A backend: its replicas, and the models that it lists."""

import contextlib
from typing import Any

from tokenweir.backends.connection import Connection
from tokenweir.backends.dialects import models_in
from tokenweir.backends.replica import Replica
from tokenweir.backends.residency import Residency
from tokenweir.backends.supervisor import Engine
from tokenweir.config import Config
from tokenweir.engine.options import EngineOptions
from tokenweir.errors import Failure
from tokenweir.headers import Headers
from tokenweir.reply import Reply


class Pool:
    def __init__(self, name: str, config: Config, residency: Residency) -> None:
        options = config.backends[name]
        self.name = name
        self.replicas: list[Replica]
        if isinstance(options, EngineOptions):
            self.replicas = [Engine(name, options, config, residency)]
            self.declared_models = [options.model_id]
        else:
            self.replicas = []
            for address, proxy in zip(options.addresses, options.proxies, strict=True):
                connection = Connection(name, config, tls=options.tls, proxy=proxy)
                self.replicas.append(
                    Replica(name, address, connection, options.api_key, options.dialect)
                )
            self.declared_models = options.models
        self.holds_key = any(replica.holds_key for replica in self.replicas)
        #: What the server listed when it was last asked.
        self.listed_models: list[str] = []
        self.listing_failed = False
        self._turn = 0

    @property
    def is_embedded(self) -> bool:
        return isinstance(self.replicas[0], Engine)

    @property
    def device(self) -> str | None:
        engine = self.replicas[0]
        return engine.process.device if isinstance(engine, Engine) else None

    def serves(self, model: str) -> bool:
        return model in self.declared_models or model in self.listed_models

    def least_busy_first(self) -> list[Replica]:
        if len(self.replicas) == 1:
            return self.replicas
        # Equally busy replicas take turns.
        self._turn = turn = (self._turn + 1) % len(self.replicas)
        return sorted(self.replicas[turn:] + self.replicas[:turn], key=Replica.busyness)

    async def models(self, client: Headers) -> list[dict[str, Any]]:
        """What the first replica to answer lists now, and what the config says that it has."""
        entries = []
        self.listing_failed = True
        for replica in self.least_busy_first():
            with contextlib.suppress(Failure):
                entries = self.remember(await replica.get("/v1/models", client))
                break
        named = {entry["id"] for entry in entries}
        return entries + [self.entry(model) for model in self.declared_models if model not in named]

    def remember(self, listing: Reply) -> list[dict[str, Any]]:
        entries = models_in(listing)
        self.listing_failed = listing.status != 200
        if not self.listing_failed:
            self.listed_models = [entry["id"] for entry in entries]
        return entries

    def entry(self, model: str) -> dict[str, Any]:
        return {"id": model, "object": "model", "created": 0, "owned_by": self.name}
