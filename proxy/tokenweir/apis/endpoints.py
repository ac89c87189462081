"""Which endpoint a path names, however it is spelt."""

import functools
import importlib
import pkgutil
import posixpath
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote, unquote

from tokenweir import apis
from tokenweir.apis.base import Api
from tokenweir.apis.stored import Stored

#: Each class of this folder that names an endpoint.
APIS: dict[str, type[Api]] = {
    each.endpoint: each
    for module in pkgutil.iter_modules(apis.__path__)
    if not module.ispkg and module.name not in ("endpoints", "shapes")
    for each in vars(importlib.import_module(f"{apis.__name__}.{module.name}")).values()
    if isinstance(each, type) and issubclass(each, Api) and "endpoint" in vars(each)
}
if TYPE_CHECKING:
    Endpoint = str
else:
    Endpoint = Literal[*APIS]

_BY_PATH = {path: name for name, api in APIS.items() for path in api.paths}
_BY_BARE_PATH = {path: name for name, api in APIS.items() for path in api.bare_paths}
# The longest first, since /chat/completions ends like /completions.
_ENDINGS = sorted(_BY_PATH, key=len, reverse=True)
# Other APIs' paths that only end like an inference one: Ollama's, and OpenAI's Assistants.
_LOOKALIKE = re.compile(r"^/api/embeddings$|^(/v1)?/threads/[^/]+/messages$")
_STORED = re.compile(r"/(?:responses|conversations)(?:;[^/]*)?/([^/]+)", re.IGNORECASE)
_STORED_CALLS = re.compile(
    r"(GET|DELETE) (/v1)?/responses/[^/]+"
    r"|GET (/v1)?/responses/[^/]+/input_items|POST (/v1)?/responses/[^/]+/cancel"
)


@dataclass(slots=True)
class Target:
    endpoint: Endpoint
    #: Decoded, without dot segments, doubled slashes or a trailing one.
    path: str
    #: The path to send on, percent-encoded.
    wire_path: str
    #: Whether it is served only if the passthrough rules allow it.
    passthrough: bool = False
    #: The id of the stored response or conversation that the path names.
    stored_id: str | None = None
    #: Whether the plugins rewrote that response's texts before it was stored.
    is_rewritten: bool = False
    api: Api = field(init=False, compare=False)
    #: Whether the request or its reply may name something that the server has stored.
    may_store: bool = field(init=False)
    #: Whether the path has `..` in it, which a backend might resolve differently from us.
    climbs: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.stored_id is None:
            self.api = APIS[self.endpoint](self.path)
        else:
            self.api = Stored(self.path, not self.passthrough, self.is_rewritten)
        self.may_store = bool(re.search("/(responses|conversations)", self.path, re.IGNORECASE))
        self.climbs = ".." in re.split(r"[/\\;]", unquote(self.wire_path))


def usual_path(endpoint: Endpoint) -> str:
    api = APIS[endpoint]
    return api.bare_paths[0] if api.bare_paths else f"/v1{api.paths[0]}"


@functools.lru_cache(maxsize=256)
def classify(method: str, raw_path: str) -> Target:
    path = posixpath.normpath("/" + unquote(raw_path).lstrip("/"))
    if path.startswith("/v1/v1/") and not path.startswith("/v1/v1/v1/"):
        # Anthropic's SDK adds /v1 to a base URL that has it already.
        return classify(method, quote(path[3:]))
    folded = re.sub(r";[^/]*", "", path).lower().rstrip("/")
    bare = re.sub(r"^/v\d+(?=/)", "", folded)
    if method in ("GET", "HEAD"):
        if folded in ("/v1/models", "/models") or folded.startswith("/v1/models/"):
            return Target("models", path, raw_path)
        if folded.startswith("/models/") and folded != "/models/sse":  # That is llama-server's.
            return Target("models", f"/v1{path}", quote(f"/v1{path}", safe="/:"))
    elif method not in ("OPTIONS", "DELETE"):
        if endpoint := _BY_BARE_PATH.get(folded) or _BY_PATH.get(bare):
            return Target(endpoint, folded, folded)
        # Under another prefix, such as Azure's /openai/deployments/NAME, it is still inference.
        for ending in _ENDINGS:
            if folded.endswith(ending) and not _LOOKALIKE.search(folded):
                return Target(_BY_PATH[ending], path, raw_path, passthrough=True)
    if stored := _STORED.search(path):
        is_known = _STORED_CALLS.fullmatch(f"{method} {path}")
        wire_path = quote(path) if is_known else raw_path
        return Target("other", path, wire_path, passthrough=not is_known, stored_id=stored[1])
    return Target("other", path, raw_path, passthrough=True)
