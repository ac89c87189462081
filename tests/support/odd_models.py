"""Tiny random models with each kind of memory. In 32-bit floats, so that rounding hides nothing."""

import random

import gguf
import numpy as np

from random_model import add_vocabulary, finish

WIDTH, HEADS, HEAD, HIDDEN, VOCABULARY, WINDOW, STATE = 64, 2, 32, 128, 512, 16, 16
ARCHITECTURES = {"attention": "llama", "sliding": "gemma3", "hybrid": "lfm2", "recurrent": "mamba"}
# Attention whose positions have rows and columns too, for images.
GRID = "grid"
# A decoder that scores a query and a document, which it takes through a template.
RANKER = "ranker"
ATTENTION = {f"attn_{each}.weight": (WIDTH, WIDTH) for each in ("q", "k", "v", "output")}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
POST_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
FEED_FORWARD = {
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (HIDDEN, WIDTH),
    "ffn_up.weight": (HIDDEN, WIDTH),
    "ffn_down.weight": (WIDTH, HIDDEN),
}
CONVOLUTION = {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}
STATE_SPACE = {
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (4 + 2 * STATE, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 4),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, STATE),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
LAYERS = {
    "attention": [ATTENTION | FEED_FORWARD] * 2,
    # Of each six layers, the last sees everything.
    "sliding": [ATTENTION | HEAD_NORMS | POST_NORMS | FEED_FORWARD] * 6,
    "hybrid": [CONVOLUTION | FEED_FORWARD, ATTENTION | HEAD_NORMS | FEED_FORWARD] * 2,
    "recurrent": [STATE_SPACE] * 2,
    RANKER: [ATTENTION | HEAD_NORMS | FEED_FORWARD],
    GRID: [ATTENTION | {f"attn_{each}.bias": (WIDTH,) for each in "qkv"} | FEED_FORWARD] * 2,
}


def write_odd_model(kind, path):
    writer = gguf.GGUFWriter(path, {GRID: "qwen2vl", RANKER: "qwen3", **ARCHITECTURES}[kind])
    writer.add_context_length(4096)
    writer.add_block_count(len(LAYERS[kind]))
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else HIDDEN)
    writer.add_head_count(0 if kind == "recurrent" else HEADS)
    if kind == "sliding":
        writer.add_sliding_window(WINDOW)
    elif kind == RANKER:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_string("tokenizer.chat_template.rerank", "<|im_start|>Q:{query} D:{document}?")
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_tensor("cls.output.weight", np.eye(2, WIDTH, dtype=np.float32))
    elif kind == GRID:
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    elif kind == "hybrid":
        writer.add_head_count_kv([0, HEADS] * 2)
        writer.add_shortconv_l_cache(3)
    elif kind == "recurrent":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(4)
    add_vocabulary(writer, VOCABULARY)

    last_norm = "token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight"
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    shapes[last_norm] = (WIDTH,)
    for number, layer in enumerate(LAYERS[kind]):
        layer = {"attn_norm.weight": (WIDTH,), **layer}
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        data = random.normal(0, shape[-1] ** -0.5, shape) if len(shape) == 2 else np.ones(shape)
        if name.endswith("ssm_a"):
            data = -0.01 * abs(data)  # A state that fades slowly.
        if name == "output.weight":
            data *= 3
            data[:259] = 0  # Words alone, as in random_model.
        writer.add_tensor(name, data.astype(np.float32))
    return finish(writer, path)


def words(count, seed):
    """A prompt of ordinary tokens."""
    return random.Random(seed).choices(range(259, VOCABULARY), k=count)
