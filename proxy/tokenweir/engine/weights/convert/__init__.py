"""Convert a safetensors folder to a Q8_0 GGUF, one tensor at a time."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray
from tqdm import tqdm

from tokenweir.engine.weights.convert.bert import CrossEncoder, SentenceEncoder
from tokenweir.engine.weights.convert.checkpoint import Checkpoint, as_floats, read_json
from tokenweir.engine.weights.convert.granite import Granite, Granite4
from tokenweir.engine.weights.convert.llama import Llama
from tokenweir.util.errors import StartupError

_KINDS: dict[str, type[Checkpoint]] = {
    "LlamaForCausalLM": Llama,
    "GraniteForCausalLM": Granite,
    "GraniteMoeHybridForCausalLM": Granite4,
    "BertModel": SentenceEncoder,
    "BertForSequenceClassification": CrossEncoder,
}
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_STORED_TYPES = ("BF16", "F16", "F32")
_ADVICE = "name a GGUF of this model instead, as hf:OWNER/REPO:Q4_K_M or a path"
_ROWS_AT_ONCE = 4096
# llama.cpp adds up the first two as they are stored. The others are small, and make a whole score.
_NEVER_QUANTIZED = ("position_embd.weight", "token_types.weight", "cls.weight", "cls.output.weight")


def check_convertible(folder: Path) -> Checkpoint:
    """The model, if it is of a kind that converts faithfully."""
    config = read_json(folder / "config.json")
    name = (config.get("architectures") or [config.get("model_type")])[0]
    name = "LlamaForCausalLM" if name == "llama" else name
    problem: str | None
    if name not in _KINDS:
        problem = f"its architecture is {name}, and only {', '.join(_KINDS)} convert"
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
        _add_sizes(writer, checkpoint)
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


def _add_sizes(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(checkpoint.vocabulary_size)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])


def _tensors(checkpoint: Checkpoint) -> dict[str, LocalTensor]:
    """The stored tensors, by their names in GGUF."""
    layers = checkpoint.config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(checkpoint.architecture, layers)
    tensors = {}
    for stored_as, whole in checkpoint.stored_tensors().items():
        if stored_as.endswith(checkpoint.left_out):
            continue
        for name, tensor in checkpoint.respelt(stored_as, whole).items():
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if renamed is None or tensor.dtype not in _STORED_TYPES:
                raise StartupError(f"cannot convert the {tensor.dtype} tensor {name}; {_ADVICE}")
            tensors[renamed] = tensor
    return tensors


def _write_tensors(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tensors, added = _tensors(checkpoint), checkpoint.added_tensors()
    for name, data in added.items():
        tensors.pop(name, None)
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
    if not _can_quantize(name, tensor):
        return as_floats(tensor)
    pieces = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, tensor.shape[0], _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(as_floats(tensor, rows), _Q8_0) for rows in pieces])
