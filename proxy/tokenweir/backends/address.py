"""A server's base URL, and how a client's path is joined to it."""

import base64
import functools
import ipaddress
import re
from dataclasses import dataclass, field
from typing import Self

from yarl import URL

_VERSION = re.compile(r"/v\d+[a-z0-9]*(?=/|$)")


@dataclass(frozen=True)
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
        path = re.sub(r"/+", "/", url.raw_path).rstrip("/").removesuffix("/chat/completions")
        origin = str(url.origin())
        if version := _VERSION.search(path):
            versioned, root = origin + path, origin + path[: version.start()]
        else:
            versioned, root = f"{origin}{path}/v1", origin + path
        basic_auth = None
        if url.user is not None or url.password is not None:
            login = f"{url.user or ''}:{url.password or ''}"
            basic_auth = f"Basic {base64.b64encode(login.encode()).decode()}"
        return cls(origin + path, versioned, root, url.raw_query_string, basic_auth)

    @functools.lru_cache(maxsize=256)  # noqa: B019 (an address is a small value)
    def join(self, path: str, query: str = "") -> URL:
        if path.startswith("/v1/"):
            url = self.versioned + path[3:]
        elif path == "/chat/completions" and self.url == self.versioned:
            url = self.versioned + path
        else:
            url = self.root + path
        query = "&".join(filter(None, (self.query, query)))
        return URL(f"{url}?{query}" if query else url, encoded=True)

    def is_local(self, port: int) -> bool:
        url = URL(self.url)
        try:
            address = ipaddress.ip_address(url.host or "")
        except ValueError:
            return url.host == "localhost" and url.port == port
        return str(address) in ("127.0.0.1", "::1", "0.0.0.0") and url.port == port
