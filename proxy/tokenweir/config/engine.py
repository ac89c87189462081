"""An embedded backend's settings. The proxy reads them too, so this imports nothing heavy."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from tokenweir.config.backend import IdleTime, Queueing
from tokenweir.config.model_source import hub_source
from tokenweir.util.units import Count, Mebibytes, Tokens

#: What the engine answers, by the path that is POSTed to.
ENDPOINTS = {
    "/v1/chat/completions": "chat",
    "/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
}
#: The proxy names each request's client in this header, so that clients can take turns.
CLIENT_HEADER = "X-Tokenweir-Client"
# llama.cpp has 256 sequence ids, and cached prefixes need some too.
_Slots = Annotated[int, Meta(ge=1, le=120)]
_Tokens = Annotated[Tokens, Meta(ge=16)]
_NEEDED_MODULES = ("llama_cpp", "gguf", "huggingface_hub", "jinja2", "llguidance")


@dataclass
class EngineOptions(Queueing):
    model: str
    gpu_layers: Annotated[int, Meta(ge=-1)] | Literal["auto"] = "auto"
    #: Each GPU's share of the model.
    gpu_split: list[float] = field(default_factory=list)
    split_mode: Literal["layer", "row"] = "layer"
    flash_attention: bool | Literal["auto"] = "auto"
    kv_type: Literal["f16", "bf16", "f32", "q8_0", "q4_0"] = "f16"
    #: The most tokens of one request, prompt and reply together.
    context: _Tokens | None = None
    #: The size of the KV cache, which all requests share.
    cache_tokens: _Tokens | None = None
    #: Host memory for prefixes that have left the KV cache. 0 keeps none.
    host_cache_mib: Annotated[Mebibytes, Meta(ge=0)] | None = None
    #: How many requests generate at once.
    slots: _Slots | None = None
    threads: Count | None = None
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    pooling: Literal["mean", "cls", "last"] | None = None
    #: Load at start-up, not on first use. The default for a sole model.
    preload: bool | None = None
    #: Seconds without a request, after which the model is unloaded.
    idle_unload: IdleTime | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_tokens and self.cache_tokens < (self.context or 0):
            raise ValueError(f"cache_tokens: must be at least the context, {self.context}")
        if self.gpu_split and (min(self.gpu_split) < 0 or not any(self.gpu_split)):
            raise ValueError("gpu_split: needs shares of 0 or more, not all 0, as in [3, 1]")
        if self.gpu_split and self.gpu_layers == 0:
            raise ValueError("gpu_split: there is nothing to split with gpu_layers: 0")
        if self.kv_type.startswith("q") and self.flash_attention is False:
            raise ValueError(f"kv_type: {self.kv_type} needs flash_attention")

    @property
    def model_id(self) -> str:
        """The name that the model is listed under."""
        source = hub_source(self.model)
        return source.model_id if source else Path(self.model).name.removesuffix(".gguf")


def check_can_run(model: str) -> None:
    """Raise ValueError for whatever can be known to be wrong without a download."""
    if not hub_source(model) and not Path(model).exists():
        raise ValueError(
            f"there is no model at {model}; for one on Hugging Face, write hf:OWNER/REPO"
        )
    if sys.platform == "win32":
        raise ValueError("the embedded engine needs Unix sockets; on Windows, run it under WSL")
    if not all(importlib.util.find_spec(module) for module in _NEEDED_MODULES):
        raise ValueError(
            "running a model here needs the `embedded` extra: in a clone of tokenweir, "
            "run `make run`, or `pip install '.[embedded]'`"
        )
