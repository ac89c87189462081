"""Tell which server is at the other end, from what it says about itself."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from tokenweir.reply import Reply

_BY_OWNER = {"llamacpp": "llamacpp", "sglang": "sglang", "tokenweir": "tokenweir"}
_FIRST_VLLM_WITHOUT_GUIDED = (0, 12)


def models_in(listing: Reply) -> list[dict[str, Any]]:
    json = listing._peek()
    entries = json.get("data") if isinstance(json, dict) else json
    if listing.status != 200 or not isinstance(entries, list):
        return []
    return [each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)]


async def recognise(url: str, listing: Reply, get: Callable[[str], Awaitable[Reply]]) -> str | None:
    """The dialect of a server that answered /v1/models with `listing`. None: ask again later."""
    if listing.headers.get("Server") == "llama.cpp":
        return "llamacpp"
    if url.startswith("https://api.openai.com"):
        return "openai"
    if listing.status >= 500 or listing.status in (401, 403, 429):
        return None
    models = models_in(listing)
    owners = {str(model.get("owned_by")) for model in models}
    if len(owners) == 1 and (owner := owners.pop()) in (*_BY_OWNER, "vllm", "nvidia"):
        if owner == "vllm":
            return _vllm_generation(_version(await get("/version")))
        if owner != "nvidia":
            return _BY_OWNER[owner]
        # NVIDIA's hosted API has the same owner.
        if "context_window" in models[0] or b"dynamo_" in ((await get("/metrics"))._bytes or b""):
            return "dynamo"
    # Open WebUI has this path too, but Ollama's reply holds nothing else.
    ollama = await get("/api/version")
    return "ollama" if _version(ollama) and len(ollama._peek()) == 1 else "generic"


def _version(reply: Reply) -> str:
    json = reply._peek()
    version = json.get("version") if reply.status == 200 and isinstance(json, dict) else None
    return version if isinstance(version, str) else ""


def _vllm_generation(version: str) -> str:
    # A build from source without tags calls itself 0.1.devN.
    release = re.match(r"v?(\d+)\.(\d+)\.\d", version)
    if not release:
        return "vllm-any"
    is_new = (int(release[1]), int(release[2])) >= _FIRST_VLLM_WITHOUT_GUIDED
    return "vllm" if is_new else "vllm-legacy"
