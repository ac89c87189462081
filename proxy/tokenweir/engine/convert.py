"""Convert a Llama-architecture safetensors folder to a Q8_0 GGUF, one tensor at a time."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from tqdm import tqdm

from tokenweir.engine.convert_vocab import add_vocabulary, tokenizer_kind
from tokenweir.errors import StartupError

Config = dict[str, Any]
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_STORED_TYPES = {name: gguf.GGMLQuantizationType[name] for name in ("BF16", "F16", "F32")}
_ADVICE = "name a GGUF of this model instead, as hf:OWNER/REPO/FILE.gguf or a path"
_ROWS_AT_ONCE = 4096


def check_convertible(folder: Path) -> Config:
    """The model's config, if it is of a kind that converts faithfully."""
    config = _read_json(folder / "config.json")
    architecture = (config.get("architectures") or [config.get("model_type")])[0]
    if architecture not in ("LlamaForCausalLM", "llama"):
        problem = f"its architecture is {architecture}, and only LlamaForCausalLM converts"
    elif config.get("quantization_config"):
        problem = "its weights are already quantized"
    elif (scaling := _rope(config)["rope_type"]) not in ("default", "linear", "llama3"):
        problem = f"it uses {scaling} RoPE scaling"
    elif config.get("hidden_act", "silu") != "silu":
        problem = f"it uses the activation {config['hidden_act']}"
    elif not (folder / "tokenizer.json").exists():
        problem = "it has no tokenizer.json"
    elif tokenizer_kind(_read_json(folder / "tokenizer.json")) is None:
        problem = "its tokenizer splits text in a way that the converter does not know"
    else:
        return config
    raise StartupError(f"cannot convert this model: {problem}; {_ADVICE}")


def convert(folder: Path, target: Path, name: str) -> None:
    config = check_convertible(folder)
    writer = gguf.GGUFWriter(target, "llama")
    try:
        writer.add_name(name)
        _add_hyperparameters(writer, config)
        _add_sampling_defaults(writer, folder)
        add_vocabulary(writer, folder, _read_json(folder / "tokenizer.json"), config["vocab_size"])
        _write_tensors(writer, _tensors(folder, config), config)
    except KeyError as error:
        raise StartupError(f"cannot convert {folder}: its files lack {error}") from None
    except ValueError as error:
        raise StartupError(f"cannot convert {folder}, which may be damaged: {error}") from None
    finally:
        writer.close()


def _read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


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
    query_heads, key_heads, head_size = _heads(config)
    rope = _rope(config)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(query_heads)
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


def _tensors(folder: Path, config: Config) -> dict[str, LocalTensor]:
    """The stored tensors, by their names in GGUF."""
    index = folder / "model.safetensors.index.json"
    files = set(_read_json(index)["weight_map"].values()) if index.exists() else None
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for file in sorted(files or ["model.safetensors"]):
        for name, tensor in SafetensorsLocal(folder / file).tensors.items():
            if name.endswith("rotary_emb.inv_freq"):
                continue
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if renamed is None or tensor.dtype not in _STORED_TYPES:
                raise StartupError(f"cannot convert the {tensor.dtype} tensor {name}; {_ADVICE}")
            tensors[renamed] = tensor
    return tensors


def _write_tensors(
    writer: gguf.GGUFWriter, tensors: dict[str, LocalTensor], config: Config
) -> None:
    stretch = _rope_stretch(config)
    if stretch is not None:
        writer.add_tensor_info("rope_freqs.weight", stretch.shape, stretch.dtype, stretch.nbytes)
    for name, tensor in tensors.items():
        kind = _Q8_0 if _can_quantize(tensor.shape) else gguf.GGMLQuantizationType.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if stretch is not None:
        writer.write_tensor_data(stretch)
    query_heads, key_heads, _ = _heads(config)
    for name, tensor in tqdm(tensors.items(), "Converting", unit=" tensors", disable=None):
        data = _converted_rows(tensor)
        if ".attn_q." in name or ".attn_k." in name:
            data = _interleave_halves(data, query_heads if ".attn_q." in name else key_heads)
        writer.write_tensor_data(data)


def _can_quantize(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[1] % gguf.GGML_QUANT_SIZES[_Q8_0][0] == 0


def _converted_rows(tensor: LocalTensor) -> NDArray[Any]:
    stored = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    kind = _STORED_TYPES[tensor.dtype]
    if not _can_quantize(tensor.shape):
        return gguf.dequantize(stored, kind)
    pieces = (stored[at : at + _ROWS_AT_ONCE] for at in range(0, len(stored), _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(gguf.dequantize(each, kind), _Q8_0) for each in pieces])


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
