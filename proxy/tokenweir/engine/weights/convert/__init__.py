"""Convert a safetensors folder to a Q8_0 GGUF, one tensor at a time."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from tqdm import tqdm

from tokenweir.engine.weights.convert.bert import Bert
from tokenweir.engine.weights.convert.checkpoint import Checkpoint, Config, read_json
from tokenweir.engine.weights.convert.llama import Llama
from tokenweir.util.errors import StartupError

_KINDS: dict[str, type[Checkpoint]] = {"LlamaForCausalLM": Llama, "llama": Llama, "BertModel": Bert}
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_STORED_TYPES = {name: gguf.GGMLQuantizationType[name] for name in ("BF16", "F16", "F32")}
_ADVICE = "name a GGUF of this model instead, as hf:OWNER/REPO/FILE.gguf or a path"
_ROWS_AT_ONCE = 4096
# llama.cpp adds these up as they are stored.
_NEVER_QUANTIZED = ("position_embd.weight", "token_types.weight")


def check_convertible(folder: Path) -> Checkpoint:
    """The model, if it is of a kind that converts faithfully."""
    config = read_json(folder / "config.json")
    name = (config.get("architectures") or [config.get("model_type")])[0]
    problem: str | None
    if name not in _KINDS:
        problem = f"its architecture is {name}, and only LlamaForCausalLM and BertModel convert"
    elif config.get("quantization_config"):
        problem = "its weights are already quantized"
    elif not (folder / "tokenizer.json").exists():
        problem = "it has no tokenizer.json"
    elif not (problem := (checkpoint := _KINDS[name](folder, config)).problem()):
        return checkpoint
    raise StartupError(f"cannot convert this model: {problem}; {_ADVICE}")


def convert(folder: Path, target: Path, name: str) -> None:
    checkpoint = check_convertible(folder)
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[checkpoint.architecture])
    try:
        writer.add_name(name)
        _add_sizes(writer, checkpoint.config)
        checkpoint.describe(writer)
        _write_tensors(writer, checkpoint)
    except KeyError as error:
        raise StartupError(f"cannot convert {folder}: its files lack {error}") from None
    except ValueError as error:
        raise StartupError(f"cannot convert {folder}, which may be damaged: {error}") from None
    except OSError as error:
        if error.errno is None:
            # NumPy reports a short write without its cause, which one more write brings out.
            with target.open("ab") as file:
                file.write(bytes(2**20))
        raise
    finally:
        writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])


def _tensors(checkpoint: Checkpoint) -> dict[str, LocalTensor]:
    """The stored tensors, by their names in GGUF."""
    index = checkpoint.folder / "model.safetensors.index.json"
    files = set(read_json(index)["weight_map"].values()) if index.exists() else None
    layers = checkpoint.config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(checkpoint.architecture, layers)
    tensors = {}
    for file in sorted(files or ["model.safetensors"]):
        for name, tensor in _stored(checkpoint.folder / file).items():
            if name.endswith(checkpoint.left_out):
                continue
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if renamed is None or tensor.dtype not in _STORED_TYPES:
                raise StartupError(f"cannot convert the {tensor.dtype} tensor {name}; {_ADVICE}")
            tensors[renamed] = tensor
    return tensors


def _stored(path: Path) -> dict[str, LocalTensor]:
    try:
        return SafetensorsLocal(path).tensors
    except OSError as error:
        raise StartupError(f"cannot read the weights {path}: {error.strerror}") from None


def _write_tensors(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    added, tensors = checkpoint.added_tensors(), _tensors(checkpoint)
    for name, data in added.items():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes)
    for name, tensor in tensors.items():
        kind = _Q8_0 if _can_quantize(name, tensor) else gguf.GGMLQuantizationType.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in added.values():
        writer.write_tensor_data(data)
    for name, tensor in tqdm(tensors.items(), "Converting", unit=" tensors", disable=None):
        writer.write_tensor_data(checkpoint.arrange(name, _converted_rows(name, tensor)))


def _can_quantize(name: str, tensor: LocalTensor) -> bool:
    shape, block = tensor.shape, gguf.GGML_QUANT_SIZES[_Q8_0][0]
    return len(shape) == 2 and shape[1] % block == 0 and name not in _NEVER_QUANTIZED


def _converted_rows(name: str, tensor: LocalTensor) -> NDArray[Any]:
    stored = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    kind = _STORED_TYPES[tensor.dtype]
    if not _can_quantize(name, tensor):
        return gguf.dequantize(stored, kind)
    pieces = (stored[at : at + _ROWS_AT_ONCE] for at in range(0, len(stored), _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(gguf.dequantize(each, kind), _Q8_0) for each in pieces])
