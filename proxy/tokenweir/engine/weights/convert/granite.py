"""Granite's dense models: Llama, with four scaling factors."""

from dataclasses import replace
from pathlib import Path

import gguf
from gguf.utility import LocalTensor

from tokenweir.engine.weights.convert.checkpoint import Config
from tokenweir.engine.weights.convert.llama import Llama


class Granite(Llama):
    architecture = gguf.MODEL_ARCH.GRANITE

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_attention_scale(self.config["attention_multiplier"])
        writer.add_embedding_scale(self.config["embedding_multiplier"])
        writer.add_residual_scale(self.config["residual_multiplier"])
        writer.add_logit_scale(self.config["logits_scaling"])


class Granite4(Granite):
    """Saved as a hybrid mixture of experts. A dense one has attention and the shared expert."""

    def __init__(self, folder: Path, config: Config) -> None:
        hidden = config.get("shared_intermediate_size")
        super().__init__(folder, config | {"intermediate_size": hidden} if hidden else config)

    def problem(self) -> str | None:
        if self.config.get("num_local_experts"):
            return "it is a mixture of experts"
        if set(self.config.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}:
            return "it has Mamba layers"
        return super().problem()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        # For Granite, llama.cpp reads this key as the switch for RoPE.
        writer.add_rope_scaling_finetuned(self.config.get("position_embedding_type") == "rope")

    def respelt(self, name: str, tensor: LocalTensor) -> dict[str, LocalTensor]:
        if "shared_mlp.input_linear" not in name:
            return {name.replace("shared_mlp.output_linear", "mlp.down_proj"): tensor}
        whole, shape = tensor.data_range, (tensor.shape[0] // 2, *tensor.shape[1:])
        size = whole.size // 2
        return {
            name.replace("shared_mlp.input_linear", part): replace(
                tensor, shape=shape, data_range=replace(whole, offset=offset, size=size)
            )
            for part, offset in (
                ("mlp.gate_proj", whole.offset),
                ("mlp.up_proj", whole.offset + size),
            )
        }
