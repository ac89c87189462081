"""Write a GGUF with a real model's shape and random weights, for timing without a download.

python bench/random_model.py llama-8b llama-8b.gguf
"""

import argparse
import itertools
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(2, 256, 512, 4, 2, 512),
    "llama-1b": Shape(16, 2048, 8192, 32, 8, 128_256),
    "llama-8b": Shape(32, 4096, 14336, 32, 8, 128_256),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


def add_vocabulary(writer, size):
    """Bytes, then made-up words. Prompts tokenize to about a token a character."""
    words = ("Ġ" + "".join(w) for w in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = ["<|im_start|>", "<|im_end|>", *bytes_to_unicode().values(), "zq"]
    tokens += itertools.islice(words, size - len(tokens))
    types = [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (size - 2)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(["z q"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def write_random_model(shape_name, path, template=None):
    shape = SHAPES[shape_name]
    width, head = shape.width, shape.width // shape.heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(head)
    add_vocabulary(writer, shape.vocabulary)
    if template is not None:
        writer.add_chat_template(template)

    random = np.random.default_rng(0)

    def matrix(name, rows, columns, gain=1.0):
        blocks = np.frombuffer(bytearray(random.bytes(rows * columns // 32 * 34)), Q8_0_BLOCK)
        # A random byte has a spread of 74, so each product keeps the size of its input.
        blocks["scale"] = gain / 74 / columns**0.5
        data = blocks.view(np.uint8).reshape(rows, -1)
        if name == "output":
            # The first tokens are controls and lone bytes; words alone make every token a chunk.
            data[:259] = 0
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    def norm(name):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    matrix("token_embd", shape.vocabulary, width, gain=width**0.5)
    for layer in range(shape.layers):
        block = f"blk.{layer}"
        norm(f"{block}.attn_norm")
        norm(f"{block}.ffn_norm")
        matrix(f"{block}.attn_q", width, width, gain=2)
        matrix(f"{block}.attn_k", shape.kv_heads * head, width)
        matrix(f"{block}.attn_v", shape.kv_heads * head, width)
        matrix(f"{block}.attn_output", width, width, gain=2)
        matrix(f"{block}.ffn_gate", shape.hidden, width)
        matrix(f"{block}.ffn_up", shape.hidden, width)
        matrix(f"{block}.ffn_down", width, shape.hidden)
    norm("output_norm")
    matrix("output", shape.vocabulary, width, gain=4)
    return finish(writer, path)


def write_random_adapter(model, path, seed=0, rank=8, gain=1.0):
    """A LoRA adapter for the attention of the GGUF at `model`."""
    base, random = gguf.GGUFReader(model), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, base.fields["general.architecture"].contents())
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    for tensor in base.tensors:
        if tensor.name.endswith(("attn_q.weight", "attn_v.weight")):
            inputs, outputs = map(int, tensor.shape)
            for part, shape in (("a", (rank, inputs)), ("b", (outputs, rank))):
                data = random.normal(0, (gain / shape[1]) ** 0.5, shape).astype(np.float32)
                writer.add_tensor(f"{tensor.name}.lora_{part}", data)
    return finish(writer, path)


def write_changed(source, path, changes):
    """A copy of a GGUF. `changes` has a function of the old value for a key's or tensor's name."""
    read = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, read.fields.pop("general.architecture").contents())
    for name, field in read.fields.items():
        if not name.startswith("GGUF."):
            value = changes.get(name, lambda same: same)(field.contents())
            writer.add_key_value(name, value, *field.types[:2])
    for tensor in read.tensors:
        data = changes.get(tensor.name, lambda same: same)(tensor.data)
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    write_random_model(arguments.shape, arguments.path)
