"""LoRA adapters, which share the model's weights. A context computes with one at a time."""

import ctypes
import hashlib
import os
from pathlib import Path

from llama_cpp import llama_cpp

from tokenweir.engine.llama import bindings
from tokenweir.engine.llama.model import Model
from tokenweir.util.errors import StartupError


class Adapter:
    def __init__(self, name: str, path: Path, scale: float, model: Model) -> None:
        """To be made before the model's context, which reserves room for its operations."""
        self.name = name
        handle = llama_cpp.llama_adapter_lora_init(model.handle, os.fsencode(path))
        if not handle:
            raise StartupError(f"cannot load the adapter {name}: {bindings.failure_reason()}")
        if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(handle):
            raise StartupError(
                f"the adapter {name} is an activated LoRA, which applies to only part of a prompt; "
                "the engine does not support those"
            )
        self.handles = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(handle)
        self.scales = (ctypes.c_float * 1)(scale)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(bytes(self.scales)))
        #: To follow the model's own.
        self.fingerprint = f"_{digest.hexdigest()[:6]}"


def use_adapter(context: llama_cpp.llama_context_p, adapter: Adapter | None) -> None:
    """None is the model alone. After a change, the next step takes some milliseconds more."""
    if adapter is None:
        llama_cpp.llama_set_adapters_lora(context, None, 0, None)
    else:
        llama_cpp.llama_set_adapters_lora(context, adapter.handles, 1, adapter.scales)
