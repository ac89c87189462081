"""A model's weights, on the devices that the options choose, and what its GGUF says about it."""

import ctypes
import hashlib
import importlib.metadata
import os
from pathlib import Path

from llama_cpp import llama_cpp

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama import bindings, hardware
from tokenweir.engine.llama.draft_head import has_draft_head
from tokenweir.engine.llama.gguf_header import names_in
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import StartupError

# The end of the file is weights, and reading all of it would take long.
_FINGERPRINTED_BYTES = 2**22


class Model:
    def __init__(self, path: Path, options: EngineOptions) -> None:
        bindings.start()
        self.path = path
        self.options = options
        self.gpus = _choose_gpus(options)
        self.threads = options.threads or hardware.cpu_cores()
        self._gpu_layers = -1 if options.gpu_layers == "auto" else options.gpu_layers
        self.is_all_on_gpu = bool(self.gpus) and self._gpu_layers < 0
        #: Whether its own multi-token head is loaded, to draft with.
        self.has_head = options.draft == "auto" and has_draft_head(path)
        self.handle = self._load(path)
        self.width = llama_cpp.llama_model_n_embd_out(self.handle)
        self.vocabulary = Vocabulary(self.handle)
        self.trained_context = llama_cpp.llama_model_n_ctx_train(self.handle)
        #: How far back a sliding window reaches; 0 without one.
        self.window = llama_cpp.llama_model_n_swa(self.handle)
        self.pooling = self._pooling()
        self.embeds = self.pooling > llama_cpp.LLAMA_POOLING_TYPE_NONE
        self.ranks = self.pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        if options.pooling == "rank" and not self._has_classifier():
            raise StartupError(f"pooling is rank, but {path.name} has no layer that gives a score")
        if not self.embeds and not self._generates():
            raise StartupError(
                f"{path.name} is not a model that generates text token by token; "
                "if it makes embeddings, set pooling"
            )

    def _load(self, path: Path) -> llama_cpp.llama_model_p:
        options, settings = self.options, llama_cpp.llama_model_default_params()
        # llama.cpp goes on reading both of these, which end in zeros.
        room = llama_cpp.llama_max_devices() + 1
        self._devices = (ctypes.c_void_p * room)(*(gpu.handle for gpu in self.gpus))
        self._shares = (ctypes.c_float * room)(*filter(None, options.gpu_split))
        settings.devices = ctypes.addressof(self._devices)
        settings.load_mtp = self.has_head
        settings.tensor_split = self._shares
        settings.split_mode = getattr(llama_cpp, f"LLAMA_SPLIT_MODE_{options.split_mode.upper()}")
        settings.n_gpu_layers = self._gpu_layers if self.gpus else 0
        model: llama_cpp.llama_model_p = llama_cpp.llama_model_load_from_file(
            os.fsencode(path), settings
        )
        if not model:
            hint = "; if it does not fit the GPU, lower gpu_layers" if self.gpus else ""
            raise StartupError(f"cannot load {path}: {bindings.failure_reason()}{hint}")
        return model

    def _pooling(self) -> int:
        if self.options.pooling:
            return int(getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{self.options.pooling.upper()}"))
        if named := self._hyperparameter("pooling_type"):
            return int(named)
        # Most GGUF files of cross-encoders name no pooling.
        ranks = not self._generates() and self._has_classifier()
        return int(
            llama_cpp.LLAMA_POOLING_TYPE_RANK if ranks else llama_cpp.LLAMA_POOLING_TYPE_NONE
        )

    def _has_classifier(self) -> bool:
        return not names_in(self.path).tensors.isdisjoint({"cls.weight", "cls.output.weight"})

    def fingerprint(self) -> str:
        """Changes with the weights, the software and the settings that bear on an answer."""
        options = self.options
        with self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _FINGERPRINTED_BYTES))
            digest = hashlib.sha256(file.read())
        template = options.chat_template and options.chat_template.read_bytes()
        versions = map(importlib.metadata.version, ("tokenweir", "llama-cpp-python"))
        settings = (options.kv_type, options.flash_attention, options.chat_template_kwargs)
        digest.update(ascii([size, template, *versions, *settings, self.device]).encode())
        return f"fp_{digest.hexdigest()[:10]}"

    def _generates(self) -> bool:
        return not (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or self._hyperparameter("attention.causal") == "false"
        )

    def _hyperparameter(self, name: str) -> str | None:
        return self.metadata(f"{self.metadata('general.architecture')}.{name}")

    def metadata(self, key: str) -> str | None:
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    @property
    def device(self) -> str:
        if not self.gpus:
            return f"CPU, {self.threads} threads"
        layers = "all" if self._gpu_layers < 0 else self._gpu_layers
        return f"GPU {', '.join(map(str, self.gpus))}, {layers} layers"

    @property
    def free_memory(self) -> int:
        """Bytes that are left, beside the weights, where the KV cache goes."""
        weights, layers = llama_cpp.llama_model_size, llama_cpp.llama_model_n_layer(self.handle)
        offloaded = 0 if not self.gpus else layers if self._gpu_layers < 0 else self._gpu_layers
        on_gpus = min(offloaded / layers, 1)
        # Each layer's part of the cache is where the layer is, so the tighter place decides.
        limits = []
        if on_gpus > 0:
            limits.append(sum(gpu.free_memory for gpu in self.gpus) / on_gpus)
        if on_gpus < 1:
            limits.append(hardware.free_memory() / (1 - on_gpus) - weights(self.handle))
        return max(0, int(min(limits)))


def _choose_gpus(options: EngineOptions) -> list[hardware.Gpu]:
    if options.gpu_layers == 0:
        return []
    found, shares = hardware.gpus(), options.gpu_split
    if not found and (shares or options.gpu_layers != "auto"):
        asked = "gpu_split is set" if shares else f"gpu_layers is {options.gpu_layers}"
        raise StartupError(
            f"{asked}, but there is no GPU that this build of llama-cpp-python can use; "
            "build it for your GPU (docs/engine.md), or leave that setting out"
        )
    if not shares:
        return found
    if len(shares) != len(found):
        names = ", ".join(map(str, found))
        raise StartupError(f"gpu_split has {len(shares)} shares; give one for each of: {names}")
    return [gpu for gpu, share in zip(found, shares, strict=True) if share]
