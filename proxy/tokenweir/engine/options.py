"""An embedded backend's settings. The proxy reads them too, so this imports nothing heavy."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HUB_SOURCE = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<file>.+\.gguf))?")
_MAX_SEQUENCES = 256  # llama.cpp's own limit.
_NEEDED_MODULES = ("llama_cpp", "gguf", "huggingface_hub", "jinja2")


@dataclass
class EngineOptions:
    model: str
    gpu_layers: int | Literal["auto"] = "auto"
    #: The most tokens of one request, prompt and reply together.
    context: int | None = None
    #: How many requests generate at once.
    slots: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("gpu_layers", -1), ("context", 16), ("slots", 1), ("threads", 1)):
            value = getattr(self, name)
            if isinstance(value, int) and value < least:
                raise ValueError(f"{name}: must be at least {least}, got {value}")
        if self.slots and self.slots > _MAX_SEQUENCES:
            raise ValueError(f"slots: must be at most {_MAX_SEQUENCES}, got {self.slots}")

    @property
    def model_id(self) -> str:
        """The name that the model is listed under."""
        source = HUB_SOURCE.fullmatch(self.model)
        if source and not source["file"]:
            return source["repo"]
        return Path(self.model).name.removesuffix(".gguf")


def check_can_run(model: str) -> None:
    """Raise ValueError for whatever can be known to be wrong without a download."""
    if model.startswith("hf:"):
        if not HUB_SOURCE.fullmatch(model):
            raise ValueError(f"{model} should be hf:OWNER/REPO or hf:OWNER/REPO/FILE.gguf")
    elif not Path(model).exists():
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
