"""An embedded backend's settings. The proxy reads them too, so this imports nothing heavy."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from tokenweir.config.backend import IdleTime, Queueing
from tokenweir.config.model_source import hub_source
from tokenweir.util.units import Count, Mebibytes, Size, Tokens

_BY_PATH = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/completion": "native",
    "/infill": "infill",
    **dict.fromkeys(("/embeddings", "/embedding"), "embeddings"),
    **dict.fromkeys(("/rerank", "/reranking"), "rerank"),
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
    "/apply-template": "apply-template",
    "/chat/completions/input_tokens": "count",
}
#: What the engine answers, by the path that is POSTed to. Cohere's clients use /v2.
ENDPOINTS = {base + path: name for base in ("/v1", "", "/v2") for path, name in _BY_PATH.items()}
#: The proxy names each request's client in this header, so that clients can take turns.
CLIENT_HEADER = "X-Tokenweir-Client"
# llama.cpp has 256 sequence ids, and cached prefixes need some too.
_Slots = Annotated[int, Meta(ge=1, le=120)]
_Tokens = Annotated[Tokens, Meta(ge=16)]
_NEEDED_MODULES = ("llama_cpp", "gguf", "huggingface_hub", "jinja2", "llguidance")


@dataclass
class AdapterOptions:
    #: The adapter's GGUF.
    model: str
    #: How strongly it applies.
    scale: Annotated[float, Meta(ge=-100, le=100)] = 1.0

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(text)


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
    #: Speculative decoding: `auto`, `off`, or a small model with the same vocabulary.
    draft: Literal["auto", "off"] | str = "auto"
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    pooling: Literal["mean", "cls", "last", "rank"] | None = None
    #: The GGUF of a vision model's projector. `auto` looks beside the model.
    mmproj: Literal["auto", "off"] | str = "auto"
    #: The most images in one request.
    max_images: Count = 100
    max_image_mib: Size = 20
    max_image_pixels: Count = 50_000_000
    #: Larger images are scaled down to this, on a model that takes images of any size.
    max_image_tokens: _Tokens | None = None
    #: LoRA adapters, by the model names that ask for them.
    adapters: dict[str, AdapterOptions] = field(default_factory=dict)
    #: Load at start-up, not on first use. The default for a sole model.
    preload: bool | None = None
    #: Seconds without a request, after which the model is unloaded.
    idle_unload: IdleTime | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # The engine's process gets its options as JSON.
        self.adapters = msgspec.convert(self.adapters, dict[str, AdapterOptions])
        if self.adapters and self.model_id in self.adapters:
            raise ValueError(f"adapters: {self.model_id} is the name of the model itself")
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

    @property
    def files(self) -> list[str]:
        """What the engine reads besides the model, for a reload to notice a change."""
        adapters = (each.model for each in self.adapters.values())
        named = (self.chat_template, self.mmproj, self.draft, *adapters)
        return [str(each) for each in named if each]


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
