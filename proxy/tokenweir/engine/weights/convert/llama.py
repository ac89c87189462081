"""What is particular to LlamaForCausalLM."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.weights.convert.bpe import add_vocabulary, tokenizer_kind
from tokenweir.engine.weights.convert.checkpoint import Checkpoint, Config


class Llama(Checkpoint):
    architecture = gguf.MODEL_ARCH.LLAMA
    left_out = ("rotary_emb.inv_freq",)

    def problem(self) -> str | None:
        if (scaling := _rope(self.config)["rope_type"]) not in ("default", "linear", "llama3"):
            return f"it uses {scaling} RoPE scaling"
        if self.config.get("hidden_act", "silu") != "silu":
            return f"it uses the activation {self.config['hidden_act']}"
        if tokenizer_kind(self.read("tokenizer.json")) is None:
            return "its tokenizer splits text in a way that the converter does not know"
        return None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        _add_hyperparameters(writer, self.config)
        _add_sampling_defaults(writer, self.folder)
        add_vocabulary(writer, self.folder, self.read("tokenizer.json"), self.config["vocab_size"])

    def added_tensors(self) -> dict[str, NDArray[np.floating[Any]]]:
        stretch = _rope_stretch(self.config)
        return {} if stretch is None else {"rope_freqs.weight": stretch}

    def arrange(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        query_heads, key_heads, _ = _heads(self.config)
        if ".attn_q." in name or ".attn_k." in name:
            return _interleave_halves(rows, query_heads if ".attn_q." in name else key_heads)
        return rows


def _rope(config: Config) -> Config:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = config.get("rope_theta", 10_000)
    return {"rope_type": given.get("type", "default"), "rope_theta": theta, **given}


def _heads(config: Config) -> tuple[int, int, int]:
    """How many query heads and key heads there are, and the size of each."""
    queries = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // queries
    return queries, config.get("num_key_value_heads") or queries, size


def _add_hyperparameters(writer: gguf.GGUFWriter, config: Config) -> None:
    _, key_heads, head_size = _heads(config)
    rope = _rope(config)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _add_sampling_defaults(writer: gguf.GGUFWriter, folder: Path) -> None:
    recommended = gguf.Metadata.load_generation_config(folder)
    for name, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_k", writer.add_sampling_top_k),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
    ):
        if recommended.get(name) is not None:
            add(recommended[name])


def _interleave_halves(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """RoPE pairs row i of a head with row i + half in transformers, and neighbours in llama.cpp."""
    order = np.arange(len(rows)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()
    return rows[order]


def _rope_stretch(config: Config) -> NDArray[np.float32] | None:
    """What Llama 3.1 divides each RoPE frequency by: long waves stretch, short ones do not."""
    rope, size = _rope(config), _heads(config)[2]
    if rope["rope_type"] != "llama3":
        return None
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unstretched = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (unstretched + (1 - unstretched) / rope["factor"]), dtype=np.float32)
