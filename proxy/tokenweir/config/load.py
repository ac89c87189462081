"""Read a config file: its top-level keys, its plugins, and the names that refer to others."""

import importlib.util
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tokenweir.config.command import NEED_COMMAND
from tokenweir.config.engine import EngineOptions, check_can_run
from tokenweir.config.keys import Keys
from tokenweir.config.mock import MockOptions
from tokenweir.config.model import (
    AccessLogFormat,
    BackendOptions,
    Config,
    Destination,
    Listen,
    Route,
    Timeouts,
    UpstreamOptions,
)
from tokenweir.config.model_source import hub_source
from tokenweir.config.plugins import load_plugins
from tokenweir.config.typed_yaml import Node, options_of
from tokenweir.plugin_host.chain import Chain, Plugin
from tokenweir.util.errors import StartupError, suggest
from tokenweir.util.units import Count, Size

_BODY_MEMORY_MIB = 1024
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass
class RouteKeys:
    model: list[str]
    backend: Node
    upstream_model: str | None = None
    fallback: list[Node] = field(default_factory=list)
    without: list[Node] = field(default_factory=list)
    plugins: list[Node] = field(default_factory=list)


@dataclass
class FileKeys:
    listen: Listen = field(default_factory=Listen)
    backends: dict[str, Node] = field(default_factory=dict)
    routes: list[Node] = field(default_factory=list)
    plugins: list[Node] | None = None
    passthrough: list[str] = field(default_factory=list)
    timeouts: Timeouts = field(default_factory=Timeouts)
    max_body_mib: Size = 64
    max_reply_mib: Size = 256
    #: For all the bodies that one worker holds.
    body_memory_mib: Size | None = None
    max_loaded_models: Count | None = None
    keys: Node | None = None
    cors: list[str] = field(default_factory=list)
    #: Host names that clients may use for a listener without keys, besides its own.
    allowed_hosts: list[str] = field(default_factory=list)
    workers: Count = 1
    access_log: AccessLogFormat = "text"
    redis: str | None = None

    def __post_init__(self) -> None:
        if self.workers > 1 and os.name != "posix":
            raise ValueError("workers: must be 1 on Windows")
        if self.redis is not None:
            _check_redis(self.redis)
        self.cors = [origin.lower().removesuffix("/") for origin in self.cors]
        for origin in self.cors:
            if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s]+", origin):
                raise ValueError(f"cors: {origin!r} is not an origin such as https://example.com")
        # As people copy them from an address bar: with a scheme, a port or a slash.
        self.allowed_hosts = [
            re.sub(r"^\w+://|\.?(:\d+)?/?$", "", name.lower()) for name in self.allowed_hosts
        ]
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[\w*.-]+", name):
                raise ValueError(f"allowed_hosts: {name!r} is not a name such as llm.example.com")
        for pattern in self.passthrough:
            if not pattern.startswith(("/", "*")):
                raise ValueError(f"passthrough: {pattern!r} is not a path; write /{pattern}")


def _check_redis(url: str) -> None:
    if not importlib.util.find_spec("redis"):
        raise ValueError("redis: needs the `redis` extra; in a clone: pip install '.[redis]'")
    from redis.asyncio import ConnectionPool

    try:
        pool = ConnectionPool.from_url(url)
        pool.connection_class(**pool.connection_kwargs)  # It does not connect yet.
    except Exception:
        # Not the library's words, which may quote the password.
        example = "redis://:PASSWORD@localhost:6379/0, with the password percent-encoded"
        raise ValueError(f"redis: must be a URL such as {example}") from None


def load_config(
    file: Path | None, *, upstream: str | None = None, model: str | None = None
) -> Config:
    """Read a config file and load its plugins. `upstream` or `model` stands for `backends`."""
    return config_from(read_source(file), file, upstream=upstream, model=model)


def read_source(file: Path | None) -> bytes:
    try:
        return file.read_bytes() if file else b""
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None


def config_from(
    source: bytes,
    file: Path | None = None,
    *,
    upstream: str | None = None,
    model: str | None = None,
) -> Config:
    try:
        return _config(Node.parse(source, file), upstream, model)
    except StartupError as error:
        # Text pasted from a web page has these, and no one can see them.
        before, found, _ = source.partition("\N{NO-BREAK SPACE}".encode())
        if not found:
            raise
        line = before.count(b"\n") + 1
        hint = f"line {line} has a no-break space, which YAML does not take for a space"
        raise StartupError(f"{error} ({hint})") from None


def _config(root: Node, upstream: str | None, model: str | None) -> Config:
    keys = root.build(FileKeys)
    if upstream or model:
        if keys.backends:
            raise root.error("this file has backends, so leave out --upstream and --model")
        given = {"upstream": {"url": upstream}} if upstream else {"local": {"model": model}}
        node = Node.parse(json.dumps(given, ensure_ascii=False).encode())
        keys.backends = node.read(dict[str, Node])
    if not keys.backends:
        raise root.error("no backends; add `backends: {NAME: {url: URL}}` or `{model: MODEL}`")
    backends = {name: _backend(node) for name, node in keys.backends.items()}
    _settle_preloading(root, backends, keys.max_loaded_models)
    entries = [Node.parse(b"defaults")] if keys.plugins is None else keys.plugins
    chain = Chain(load_plugins(entries), keys.timeouts.hook)
    routes = [_route(node, list(backends), chain) for node in keys.routes]
    return Config(
        keys.listen,
        backends,
        routes,
        chain,
        keys.passthrough,
        keys.timeouts,
        max_body=int(keys.max_body_mib * 2**20),
        max_reply=int(keys.max_reply_mib * 2**20),
        body_memory=int((keys.body_memory_mib or _usual_body_memory(keys.workers)) * 2**20),
        max_loaded_models=keys.max_loaded_models,
        keys=Keys(root.members()["keys"][1] if "keys" in root.members() else None),
        cors=keys.cors,
        allowed_hosts=keys.allowed_hosts,
        workers=keys.workers,
        access_log=keys.access_log,
        redis=keys.redis,
    )


def _usual_body_memory(workers: int) -> float:
    """In MiB. All workers together get at most half of a container's memory."""
    try:
        return min(_BODY_MEMORY_MIB, int(_MEMORY_LIMIT.read_text()) / 2**20 / 2 / workers)
    except (OSError, ValueError):  # Without a limit, the file says "max".
        return _BODY_MEMORY_MIB


def _settle_preloading(root: Node, backends: dict[str, BackendOptions], most: int | None) -> None:
    engines = [options for options in backends.values() if isinstance(options, EngineOptions)]
    if len(engines) == 1 and engines[0].preload is None:
        engines[0].preload = True
    servers = [each.server for each in backends.values() if isinstance(each, UpstreamOptions)]
    addresses = [server.address for server in servers if server and server.preload]
    if shared := next((each for each in addresses if addresses.count(each) > 1), None):
        problem = f"those at {shared} take turns, so only one of them can have preload: true"
        raise root.members()["backends"][0].error(problem)
    if most and (preloaded := len(addresses) + sum(bool(each.preload) for each in engines)) > most:
        problem = f"is {most}, but {preloaded} models have preload: true"
        raise root.members()["max_loaded_models"][1].error(problem)


def _backend(node: Node) -> BackendOptions:
    members = node.members()
    if "mock" in members:
        return node.build(MockOptions)
    kinds = {"url": options_of(UpstreamOptions), "model": options_of(EngineOptions)}
    # Only this kind of backend's keys are worth suggesting.
    own = [name for kind, names in kinds.items() if kind in members for name in names]
    known = own or [*kinds["url"], *kinds["model"], "mock"]
    for name, (key, _) in members.items():
        if name not in known:
            other = next((kind for kind, names in kinds.items() if name in names), None)
            hint = f"it is for a backend with `{other}`" if other else suggest(name, known)
            raise key.error(f"unknown key; {hint}")
    if "command" in members and "url" not in members:
        raise node.error("url is missing; give the one that the command's server listens on")
    if ("url" in members) == ("model" in members):
        raise node.error(
            "give either url, for a server, or model, to run one here; "
            "a route's upstream_model names the model on a server"
        )
    if "url" in members:
        return _upstream(node)
    options = node.build(EngineOptions)
    options.model = _model(members["model"][1])
    if options.draft not in ("auto", "off"):
        options.draft = _model(members["draft"][1])
    if options.chat_template and not os.path.isfile(options.chat_template):
        raise members["chat_template"][1].error("must be the path of a file with a Jinja template")
    if options.mmproj not in ("auto", "off"):
        options.mmproj = _gguf_file(members["mmproj"][1])
    for name, (_, entry) in members["adapters"][1].members().items() if options.adapters else ():
        given = entry.members()["model"][1] if entry.is_mapping else entry
        options.adapters[name].model = _gguf_file(given)
    return options


def _model(node: Node) -> str:
    try:
        name: str = node.read(str)
        check_can_run(name := name if hub_source(name) else str(node.read(Path)))
    except ValueError as error:
        raise node.error(str(error)) from None
    return name


def _gguf_file(node: Node) -> str:
    name: str = node.read(str)
    try:
        source = hub_source(name)
    except ValueError as error:
        raise node.error(str(error)) from None
    if not (source.file if source else os.path.isfile(name := str(node.read(Path)))):
        raise node.error(f"{name} must be a GGUF file, by its path or as hf:OWNER/REPO/FILE.gguf")
    return name


def _upstream(node: Node) -> UpstreamOptions:
    options, members = node.build(UpstreamOptions), node.members()
    if options.command is None:
        if name := next((name for name in NEED_COMMAND if name in members), None):
            raise members[name][0].error("needs `command`, for tokenweir to run the server")
        return options
    held = [options.api_key or "", *options.headers.values()]
    try:
        options.server = options.server_command(
            node.folder, options.addresses[0], options.health_path, options.health_interval, held
        )
    except ValueError as error:
        raise members["command"][0].error(str(error)) from None
    return options


def _route(node: Node, backends: list[str], shared: Chain) -> Route:
    keys = node.build(RouteKeys)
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
    return Route(keys.model, destinations, Chain(kept + load_plugins(keys.plugins), shared.timeout))
