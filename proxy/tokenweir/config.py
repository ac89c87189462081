"""The configuration file: its keys, their defaults, and the checks between them."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tokenweir.backends import network
from tokenweir.backends.address import Address
from tokenweir.chain import Chain, Plugin
from tokenweir.engine.options import EngineOptions, check_can_run
from tokenweir.errors import StartupError, suggest
from tokenweir.loader import load_plugins
from tokenweir.settings import Setting, options_of

Dialect = Literal[
    "auto", "openai", "vllm", "vllm-legacy", "sglang", "llamacpp", "dynamo", "ollama", "generic"
]


@dataclass
class Listen:
    host: str = "127.0.0.1"
    port: int = 8000

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port: must be between 0 and 65535, got {self.port}")
        if not self.host:
            raise ValueError("host: is empty; for every interface, write 0.0.0.0")


@dataclass
class Timeouts:
    """In seconds."""

    request: float = 300
    connect: float = 10
    first_byte: float = 3600
    idle: float = 600
    keepalive: float = 15
    shutdown: float = 30

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if seconds <= 0:
                raise ValueError(f"{name}: must be more than 0 seconds, got {seconds:g}")


@dataclass
class UpstreamOptions:
    url: list[str] = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    dialect: Dialect = "auto"
    models: list[str] = field(default_factory=list)
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        if not self.url:
            raise ValueError("url: needs at least one URL")
        try:
            self.addresses = [Address.parse(url) for url in self.url]
            self.proxies = [network.proxy_for(address.url) for address in self.addresses]
        except ValueError as error:
            raise ValueError(f"url: {error}") from None
        try:
            self.tls = network.trusting(self.ca_file) if self.ca_file else None
        except ValueError as error:
            raise ValueError(f"ca_file: {error}") from None
        if self.api_key is not None:
            self.api_key = self.api_key.strip()
            if not re.fullmatch(r"[ -~]+", self.api_key):
                raise ValueError("api_key: is empty, or holds characters that a header cannot")


@dataclass
class Destination:
    backend: str
    upstream_model: str | None = None


@dataclass
class Route:
    #: Glob patterns for the model that the client names.
    models: list[str]
    #: The backend, then its fallbacks.
    destinations: list[Destination]
    chain: Chain


@dataclass
class Config:
    listen: Listen
    backends: dict[str, UpstreamOptions | EngineOptions]
    routes: list[Route]
    chain: Chain
    passthrough: list[str]
    timeouts: Timeouts
    max_body: int
    max_loaded_models: int | None

    @property
    def chains(self) -> list[Chain]:
        return [self.chain, *(route.chain for route in self.routes)]

    @property
    def plugins(self) -> list[Plugin]:
        """Every entry of every chain, once."""
        return list(dict.fromkeys(plugin for chain in self.chains for plugin in chain.plugins))


@dataclass
class _RouteKeys:
    model: list[str]
    backend: Setting
    upstream_model: str | None = None
    fallback: list[Setting] = field(default_factory=list)
    without: list[Setting] = field(default_factory=list)
    plugins: list[Setting] = field(default_factory=list)


@dataclass
class _FileKeys:
    listen: Listen = field(default_factory=Listen)
    backends: dict[str, Setting] = field(default_factory=dict)
    routes: list[Setting] = field(default_factory=list)
    plugins: list[Setting] | None = None
    passthrough: list[str] = field(default_factory=list)
    timeouts: Timeouts = field(default_factory=Timeouts)
    max_body_mib: float = 64
    max_loaded_models: int | None = None

    def __post_init__(self) -> None:
        if self.max_body_mib <= 0:
            raise ValueError("max_body_mib: must be more than 0")
        if self.max_loaded_models is not None and self.max_loaded_models < 1:
            raise ValueError("max_loaded_models: must be at least 1")
        for pattern in self.passthrough:
            if not pattern.startswith(("/", "*")):
                raise ValueError(f"passthrough: {pattern!r} is not a path; write /{pattern}")


def load_config(
    file: Path | None, *, upstream: str | None = None, model: str | None = None
) -> Config:
    """Read a config file and load its plugins. `upstream` or `model` stands for `backends`."""
    try:
        source = file.read_bytes() if file else b""
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    try:
        return _config(Setting.parse(source, file), upstream, model)
    except StartupError as error:
        # Text pasted from a web page has these, and no one can see them.
        before, found, _ = source.partition("\N{NO-BREAK SPACE}".encode())
        if not found:
            raise
        line = before.count(b"\n") + 1
        hint = f"line {line} has a no-break space, which YAML does not take for a space"
        raise StartupError(f"{error} ({hint})") from None


def _config(root: Setting, upstream: str | None, model: str | None) -> Config:
    keys = root.build(_FileKeys)
    if upstream or model:
        if keys.backends:
            raise root.error("this file has backends, so leave out --upstream and --model")
        given = {"upstream": {"url": upstream}} if upstream else {"local": {"model": model}}
        setting = Setting.parse(json.dumps(given, ensure_ascii=False).encode())
        keys.backends = setting.read(dict[str, Setting])
    if not keys.backends:
        raise root.error("no backends; add `backends: {NAME: {url: URL}}` or `{model: MODEL}`")
    backends = {name: _backend(setting) for name, setting in keys.backends.items()}
    _settle_preloading(root, backends, keys.max_loaded_models)
    entries = [Setting.parse(b"defaults")] if keys.plugins is None else keys.plugins
    chain = Chain(load_plugins(entries))
    routes = [_route(setting, list(backends), chain) for setting in keys.routes]
    return Config(
        keys.listen,
        backends,
        routes,
        chain,
        keys.passthrough,
        keys.timeouts,
        max_body=int(keys.max_body_mib * 2**20),
        max_loaded_models=keys.max_loaded_models,
    )


def _settle_preloading(
    root: Setting, backends: dict[str, UpstreamOptions | EngineOptions], most: int | None
) -> None:
    engines = [options for options in backends.values() if isinstance(options, EngineOptions)]
    if len(engines) == 1 and engines[0].preload is None:
        engines[0].preload = True
    if most and (preloaded := sum(bool(options.preload) for options in engines)) > most:
        problem = f"is {most}, but {preloaded} models have preload: true"
        raise root.members()["max_loaded_models"][1].error(problem)


def _backend(setting: Setting) -> UpstreamOptions | EngineOptions:
    members = setting.members()
    known = options_of(UpstreamOptions) | options_of(EngineOptions)
    for name, (key, _) in members.items():
        if name not in known:
            raise key.error(f"unknown key; {suggest(name, known)}")
    if ("url" in members) == ("model" in members):
        raise setting.error(
            "give either url, for a server, or model, to run one here; "
            "a route's upstream_model names the model on a server"
        )
    if "url" in members:
        return setting.build(UpstreamOptions)
    options = setting.build(EngineOptions)
    if not options.model.startswith("hf:"):
        options.model = str(members["model"][1].read(Path))
    try:
        check_can_run(options.model)
    except ValueError as error:
        raise members["model"][1].error(str(error)) from None
    if options.chat_template and not os.path.isfile(options.chat_template):
        raise members["chat_template"][1].error("must be the path of a file with a Jinja template")
    return options


def _route(setting: Setting, backends: list[str], shared: Chain) -> Route:
    keys = setting.build(_RouteKeys)
    destinations = []
    for entry in [keys.backend, *keys.fallback]:
        if entry is keys.backend or not entry.is_mapping:
            destination = Destination(entry.read(str))
        else:
            destination = entry.build(Destination)
        if destination.backend not in backends:
            hint = suggest(destination.backend, backends)
            raise entry.error(f"there is no backend {destination.backend}; {hint}")
        destinations.append(destination)
    destinations[0].upstream_model = keys.upstream_model

    left_out: list[Plugin] = []
    for entry in keys.without:
        name = entry.read(str)
        named = [
            each for each in shared.plugins if name in (each.name, type(each.instance).__name__)
        ]
        if not named:
            hint = suggest(name, {plugin.name for plugin in shared.plugins})
            raise entry.error(f"the chain has no {name}; {hint}")
        left_out += named
    kept = [plugin for plugin in shared.plugins if plugin not in left_out]
    return Route(keys.model, destinations, Chain(kept + load_plugins(keys.plugins)))
