"""Which endpoint a path names, however it is spelt."""

import functools
import posixpath
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from tokenweir.apis.base import Api

Endpoint = Literal[
    "chat",
    "completions",
    "embeddings",
    "responses",
    "messages",
    "rerank",
    "audio",
    "tokenize",
    "native",
    "native_embeddings",
    "models",
    "other",
]

# The fields that bound the output, the usual one first.
OUTPUT_LIMIT_FIELDS: dict[Endpoint, tuple[str, ...]] = {
    "chat": ("max_tokens", "max_completion_tokens", "n_predict"),
    "completions": ("max_tokens", "max_completion_tokens", "n_predict"),
    "responses": ("max_output_tokens", "max_tokens", "max_completion_tokens", "n_predict"),
    "messages": ("max_tokens",),
    "native": ("n_predict", "max_completion_tokens", "max_tokens"),
}
GENERATING = frozenset(OUTPUT_LIMIT_FIELDS)

_INFERENCE: dict[str, Endpoint] = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/embeddings": "embeddings",
    "/responses": "responses",
    "/responses/compact": "responses",
    "/messages": "messages",
    "/rerank": "rerank",
    "/reranking": "rerank",
    "/audio/speech": "audio",
    "/audio/transcriptions": "audio",
    "/audio/translations": "audio",
    "/tts": "audio",
    "/tokenize": "tokenize",
    "/detokenize": "tokenize",
    "/apply-template": "tokenize",
    "/messages/count_tokens": "tokenize",
    "/chat/completions/input_tokens": "tokenize",
    "/responses/input_tokens": "tokenize",
    "/completion": "native",
    "/infill": "native",
    "/embedding": "native_embeddings",
}
# Other APIs' paths that only end like an inference one: Ollama's, and OpenAI's Assistants.
_LOOKALIKE = re.compile(r"^/api/embeddings$|^(/v1)?/threads/[^/]+/messages$")
_STORED = re.compile(r"/(?:responses|conversations)(?:;[^/]*)?/([^/]+)", re.IGNORECASE)
_STORED_CALLS = re.compile(
    r"(GET|DELETE) (/v1)?/responses/[^/]+"
    r"|GET (/v1)?/responses/[^/]+/input_items|POST (/v1)?/responses/[^/]+/cancel"
)
# Without /v1, llama.cpp answers these two in its own format.
_NATIVE_WHEN_BARE: dict[str, Endpoint] = {
    "/completions": "native",
    "/embeddings": "native_embeddings",
}


@dataclass(frozen=True)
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

    @functools.cached_property
    def api(self) -> "Api":
        from tokenweir.apis.base import Api

        return Api(self)

    @functools.cached_property
    def may_store(self) -> bool:
        """Whether the request or its reply may name something that the server has stored."""
        return bool(re.search("/(responses|conversations)", self.path, re.IGNORECASE))

    @functools.cached_property
    def climbs(self) -> bool:
        """Whether the path has `..` in it, which a backend might resolve differently from us."""
        return ".." in re.split(r"[/\\;]", unquote(self.wire_path))


@functools.lru_cache(maxsize=256)
def classify(method: str, raw_path: str) -> Target:
    path = posixpath.normpath("/" + unquote(raw_path).lstrip("/"))
    folded = re.sub(r";[^/]*", "", path).lower().rstrip("/")
    bare = re.sub(r"^/v\d+(?=/)", "", folded)
    if method in ("GET", "HEAD"):
        if folded in ("/v1/models", "/models") or folded.startswith("/v1/models/"):
            return Target("models", path, raw_path)
    elif method not in ("OPTIONS", "DELETE"):
        if endpoint := _NATIVE_WHEN_BARE.get(folded) or _INFERENCE.get(bare):
            return Target(endpoint, folded, folded)
        # Under another prefix, such as Azure's /openai/deployments/NAME, it is still inference.
        for ending, endpoint in _INFERENCE.items():
            if folded.endswith(ending) and not _LOOKALIKE.search(folded):
                return Target(endpoint, path, raw_path, passthrough=True)
    if stored := _STORED.search(path):
        is_known = _STORED_CALLS.fullmatch(f"{method} {path}")
        wire_path = quote(path) if is_known else raw_path
        return Target("other", path, wire_path, passthrough=not is_known, stored_id=stored[1])
    return Target("other", path, raw_path, passthrough=True)
