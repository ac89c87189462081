"""Tell which server is at the other end, from what it says about itself."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from tokenweir.core.reply import Reply
from tokenweir.net import hosts
from tokenweir.net.url import Address

#: Several kinds of server are behind one gateway, so no spelling is right for every model.
MIXED = "mixed"
_SERVERS = frozenset({"vllm", "llamacpp", "sglang", "tokenweir"})
_FIRST_VLLM_WITH_VERSION, _FIRST_VLLM_WITHOUT_GUIDED = 4, 12
# Older versions refuse `stream_options` and `max_completion_tokens`.
_FIRST_CURRENT_AZURE = "2024-08-01"


def models_in(listing: Reply) -> list[dict[str, Any]]:
    json = listing._peek()
    entries = json.get("data") if isinstance(json, dict) else json
    if listing.status != 200 or not isinstance(entries, list):
        return []
    return [each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)]


def by_address(address: Address) -> str | None:
    """The dialect of a hosted API that needs no asking."""
    if not hosts.is_openai(address.url):
        return None
    return "generic" if (address.api_date or "9") < _FIRST_CURRENT_AZURE else "openai"


def owners_in(listing: Reply) -> set[str]:
    """An adapter is run by the server of the model that it adapts, whoever it is said to be by."""
    models = models_in(listing)
    bases = [model for model in models if not model.get("parent")]
    return {str(model.get("owned_by")) for model in bases or models}


def checks_model_names(models: list[dict[str, Any]]) -> bool:
    """vLLM, Dynamo and Ollama refuse a name that they do not list, even with a single model."""
    return any(model.get("owned_by") in ("vllm", "nvidia", "library") for model in models)


async def recognise(listing: Reply, get: Callable[[str], Awaitable[Reply]]) -> str | None:
    """The dialect of a server that answered /v1/models with `listing`. None: ask again later."""
    if listing.headers.get("Server") == "llama.cpp":
        return "llamacpp"
    if listing.status >= 500 or listing.status in (401, 403, 408, 429):
        return None
    models, owners = models_in(listing), owners_in(listing)
    servers = owners & _SERVERS
    if len(servers) > 1:
        return MIXED
    if servers == {"vllm"}:
        # With other owners beside it, this is a gateway, and /version would be the gateway's.
        return _vllm_generation(await get("/version")) if owners == servers else "vllm-any"
    if servers:
        return servers.pop()
    # NVIDIA's hosted API has the same owner.
    if owners == {"nvidia"} and (
        any("context_window" in model for model in models)
        or b"dynamo_" in ((await get("/metrics"))._bytes or b"")
    ):
        return "dynamo"
    # Open WebUI has this path too, but Ollama's reply holds nothing else.
    if _version(await get("/api/version")) or "library" in owners:
        return "ollama"
    # A router lists nothing until its first worker is up.
    json = listing._peek()
    is_empty = listing.status == 200 and isinstance(json, dict) and json.get("data") == []
    return None if is_empty else "generic"


def _version(reply: Reply) -> str:
    """From a reply that holds the version and nothing else."""
    json = reply._peek()
    is_bare = reply.status == 200 and isinstance(json, dict) and len(json) == 1
    return json["version"] if is_bare and isinstance(json.get("version"), str) else ""


def _vllm_generation(reply: Reply) -> str:
    """Routers before vLLM give their own version, as does a build without tags: 0.1.x."""
    release = re.fullmatch(r"v?0\.(\d{1,4})\.\d+(.*)", _version(reply))
    if not release or int(release[1]) < _FIRST_VLLM_WITH_VERSION:
        return "vllm-any"
    minor, is_prerelease = int(release[1]), re.search("dev|rc", release[2])
    # The change came between two releases.
    if is_prerelease and minor in (_FIRST_VLLM_WITHOUT_GUIDED - 1, _FIRST_VLLM_WITHOUT_GUIDED):
        return "vllm-any"
    return "vllm" if minor >= _FIRST_VLLM_WITHOUT_GUIDED else "vllm-legacy"
