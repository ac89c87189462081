"""A server's base URL, and how a client's path is joined to it."""

import base64
import functools
import ipaddress
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

from yarl import URL

from tokenweir.net import hosts

_VERSION = re.compile(r"/v\d+[a-z0-9]*(?=/|$)")
# People paste the URL of an endpoint where its base is wanted.
_ENDPOINT = re.compile(
    r"/((chat/)?completions|responses|messages(/count_tokens)?|models|embeddings|rerank"
    r"|audio/(speech|transcriptions|translations))$"
)
# What a client sends without /v1 when its base URL has none. The rest is at a server's root.
_UNDER_BASE = re.compile(r"/(chat|responses|messages|audio|images|moderations)(/|$)|/models$")
_ALSO_NATIVE = ("/completions", "/embeddings")
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)")
_DATED_VERSION = re.compile(r"(?:^|&)api-version=(\d{4}-\d\d-\d\d)")


@dataclass(frozen=True, eq=False)
class Address:
    #: Safe to show: it has neither the password nor the query.
    url: str
    #: What stands for a client's `/v1`.
    versioned: str
    #: Where the paths outside `/v1` are.
    root: str
    query: str = field(default="", repr=False)
    basic_auth: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        try:
            url = URL(text if "://" in text else f"http://{text}")
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", url.host or ""):
            raise ValueError("not an http or https URL; write one like http://localhost:8001/v1")
        path = re.sub(r"/+", "/", url.raw_path).rstrip("/")
        origin, base = str(url.origin()), _ENDPOINT.sub("", path)
        # Elsewhere, such an ending may be the prefix under which a gateway has the server.
        is_base = _VERSION.search(base) or _DEPLOYMENT.search(base) or base.endswith("/openai")
        path = base if is_base else path.removesuffix("/chat/completions")
        if _DEPLOYMENT.search(path) and not _VERSION.search(_DEPLOYMENT.sub("/_", path)):
            versioned = root = origin + path
        elif version := _VERSION.search(path):
            versioned, root = origin + path, origin + path[: version.start()]
        elif path.endswith(("/openai", "/models")) and _DATED_VERSION.search(url.raw_query_string):
            versioned = root = origin + path
        elif not path and hosts.is_azure(origin):
            versioned, root = f"{origin}/openai/v1", origin
        else:
            versioned, root = f"{origin}{path}/v1", origin + path
        basic_auth = None
        if url.user is not None or url.password is not None:
            login = f"{url.user or ''}:{url.password or ''}"
            basic_auth = f"Basic {base64.b64encode(login.encode()).decode()}"
        return cls(origin + path, versioned, root, url.raw_query_string, basic_auth)

    @property
    def deployment(self) -> str | None:
        """The name of the one model at such a URL of Azure's."""
        found = _DEPLOYMENT.search(self.url)
        return unquote(found[1]) if found else None

    @property
    def api_date(self) -> str | None:
        """Azure's `api-version`, if it is a date."""
        found = _DATED_VERSION.search(self.query)
        return found[1] if found else None

    @property
    def is_like_azure(self) -> bool:
        """By its host, or by its path, which gateways before Azure keep."""
        has_its_path = self.deployment or self.api_date or self.url.endswith("/openai/v1")
        return bool(has_its_path) or hosts.is_azure(self.url)

    @functools.lru_cache(maxsize=256)  # noqa: B019 (an address is a small value)
    def join(self, path: str, query: str = "", has_native_paths: bool = True) -> URL:
        """`has_native_paths` says that the server may be llama.cpp's."""
        if path.startswith("/v1/responses") and self.deployment:
            # Azure has this API beside the deployments, not under each.
            url = _DEPLOYMENT.sub("/openai", self.versioned) + path[3:]
        elif path.startswith("/v1/"):
            url = self.versioned + path[3:]
        elif self.url == self.versioned and (
            _UNDER_BASE.match(path) or (path in _ALSO_NATIVE and not has_native_paths)
        ):
            url = self.versioned + path
        else:
            url = self.root + path
        own = {pair.partition("=")[0] for pair in self.query.split("&") if pair}
        if own:
            query = "&".join(pair for pair in query.split("&") if pair.partition("=")[0] not in own)
        query = "&".join(filter(None, (self.query, query)))
        return URL(f"{url}?{query}" if query else url, encoded=True)

    def is_local(self, port: int) -> bool:
        url = URL(self.url)
        try:
            address = ipaddress.ip_address(url.host or "")
        except ValueError:
            return url.host == "localhost" and url.port == port
        return str(address) in ("127.0.0.1", "::1", "0.0.0.0") and url.port == port
