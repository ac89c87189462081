"""A configuration: its settings, their defaults, and the values that each may take."""

import functools
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta

from tokenweir.apis.endpoints import Endpoint
from tokenweir.config.backend import Queueing
from tokenweir.config.command import CommandOptions
from tokenweir.config.engine import EngineOptions
from tokenweir.config.keys import Keys
from tokenweir.config.mock import MockOptions
from tokenweir.net import proxy_env
from tokenweir.net.headers import NOT_FOR_BACKENDS
from tokenweir.net.url import Address
from tokenweir.plugin_host.chain import Chain, Plugin
from tokenweir.process.keeper import ServerCommand
from tokenweir.util.errors import StartupError
from tokenweir.util.units import Period, Seconds

Balance = Literal["least_busy", "round_robin", "prefix"]
AccessLogFormat = Literal["text", "json", "off"]
Dialect = Literal[
    "auto", "openai", "vllm", "vllm-legacy", "sglang", "llamacpp", "dynamo", "ollama", "generic"
]


@dataclass
class Listen:
    host: str = "127.0.0.1"
    port: int = 8000
    cert_file: Path | None = None
    key_file: Path | None = None
    #: Whoever can connect may use the keys that the proxy holds.
    allow_anonymous: bool = False

    def __post_init__(self) -> None:
        # Not by its type, since `--port` and `from_text` set it too.
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port: must be between 0 and 65535, got {self.port}")
        if not self.host:
            raise ValueError("host: is empty; for every interface, write 0.0.0.0")
        if re.fullmatch(r"[^:]*:[0-9]+|.*/.*", self.host):
            raise ValueError("host: must be a name or an address alone, with no port or scheme")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file: needs cert_file too")
        self.tls()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """`listen: 0.0.0.0:8080`, or just the host or the port."""
        text = text.removeprefix("http://").removesuffix("/")
        if re.fullmatch("[0-9]+", text):
            return cls(port=int(text))
        if address := re.fullmatch(r"(?:\[(.+)\]|([\w.-]*))(?::([0-9]+))?", text):
            host = address[1] or address[2]
            if not host:
                raise ValueError(f"name the host too: 127.0.0.1{text}, or 0.0.0.0{text} for anyone")
            if host in cls.__dataclass_fields__:
                raise ValueError("put a space after the colon")
            return cls(host, int(address[3] or cls.port))
        raise ValueError("expected HOST:PORT, such as 0.0.0.0:8080, or keys with values")

    def tls(self, renewing: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
        if self.cert_file is None:
            return None
        context = renewing or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Without a password, OpenSSL would wait for one at the terminal.
            context.load_cert_chain(self.cert_file, self.key_file, password=b"")
        except ssl.SSLError:
            problem = "must be a PEM certificate, with its unencrypted key in it or in key_file"
            raise ValueError(f"cert_file: {problem}") from None
        except OSError as error:
            raise ValueError(f"cert_file: cannot read it or key_file: {error.strerror}") from None
        return context


@dataclass
class Timeouts:
    """In seconds."""

    request: Period = 300
    queue: Period = 30
    connect: Period = 10
    first_byte: Period = 3600
    idle: Period = 600
    keepalive: Period = 15
    send: Period = 60
    hook: Period = 600
    shutdown: Period = 30


@dataclass
class UpstreamOptions(CommandOptions, Queueing):
    url: list[str] = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    #: Sent with every request, in place of the client's headers of the same names.
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    dialect: Dialect = "auto"
    #: What the server speaks. Responses and Messages are translated to chat unless they are listed.
    apis: list[Endpoint] | None = None
    models: list[str] = field(default_factory=list)
    ca_file: Path | None = None
    balance: Balance = "least_busy"
    #: Whether each address of a host name is a replica.
    resolve: bool = False
    resolve_interval: Period = 5
    health_interval: Annotated[Seconds, Meta(ge=0)] = 5
    health_path: str = "/v1/models"
    #: How many more replicas may be sent a request that failed.
    retries: Annotated[int, Meta(ge=0)] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        #: What `command` comes to, once the config's folder is known.
        self.server: ServerCommand | None = None
        if self.command is not None and (len(self.url) > 1 or self.resolve):
            raise ValueError("command: runs one server, so it needs one url, and no `resolve`")
        if not re.fullmatch(r"/[!-~]*", self.health_path):
            raise ValueError("health_path: must be a path, such as /health")
        if not self.url:
            raise ValueError("url: needs at least one URL")
        if any(re.search(r"[,;\s]https?://", url.strip()) for url in self.url):
            raise ValueError("url: for several replicas, write a list: [URL, URL]")
        try:
            self.addresses = [Address.parse(url) for url in self.url]
            self.proxies = {each.url: proxy_env.proxy_for(each.url) for each in self.addresses}
        except ValueError as error:
            raise ValueError(f"url: {error}") from None
        if self.resolve and any(self.proxies.values()):
            raise ValueError("resolve: cannot work through an HTTP proxy; add the host to no_proxy")
        try:
            self.tls = proxy_env.trusting(self.ca_file) if self.ca_file else None
        except ValueError as error:
            raise ValueError(f"ca_file: {error}") from None
        if self.api_key is not None:
            self.api_key = self.api_key.strip()
            if not re.fullmatch(r"[ -~]+", self.api_key):
                raise ValueError("api_key: is empty, or holds characters that a header cannot")
        self.headers = {name: value.strip() for name, value in self.headers.items()}
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise ValueError("headers: write each as `Name: value`, with no space in the name")
            if name.lower() in NOT_FOR_BACKENDS:
                raise ValueError(f"headers: the proxy sets {name} itself")
            if not re.fullmatch(r"[ -~]*", value):
                raise ValueError(f"headers: {name} holds characters that a header cannot")
        # Any header may be a credential, whatever it is called.
        self.holds_key = bool(
            self.api_key or self.headers or any(a.basic_auth or a.query for a in self.addresses)
        )


BackendOptions = UpstreamOptions | EngineOptions | MockOptions


@dataclass(eq=False)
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
    backends: dict[str, BackendOptions]
    routes: list[Route]
    chain: Chain
    passthrough: list[str]
    timeouts: Timeouts
    max_body: int
    max_reply: int
    body_memory: int
    max_loaded_models: int | None
    keys: Keys
    cors: list[str]
    allowed_hosts: list[str]
    workers: int
    access_log: AccessLogFormat
    redis: str | None = field(repr=False)

    def check_exposure(self) -> None:
        """Once the command line has had its say on the host."""
        holders = [name for name, each in self.backends.items() if getattr(each, "holds_key", 0)]
        is_guarded = (
            self.keys or self.listen.allow_anonymous or proxy_env.is_private(self.listen.host)
        )
        if holders and not is_guarded:
            raise StartupError(
                f"anyone who can reach {self.listen.host} could use the key of backend "
                f"{holders[0]}; give clients `keys:`, or set `listen: {{allow_anonymous: true}}`"
            )

    @functools.cached_property
    def checks_host(self) -> bool:
        """A page that points its own name at the proxy has no key, so keys need no such check."""
        return not self.keys and (
            bool(self.allowed_hosts) or proxy_env.is_private(self.listen.host)
        )

    @property
    def chains(self) -> list[Chain]:
        return [self.chain, *(route.chain for route in self.routes)]

    @property
    def plugins(self) -> list[Plugin]:
        """Every entry of every chain, once."""
        return list(dict.fromkeys(plugin for chain in self.chains for plugin in chain.plugins))
