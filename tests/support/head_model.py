"""A tiny model in Qwen 3.5's architecture, with a multi-token head that works.

The model counts: each word is followed by the next, round a cycle, and each word's embedding is
the last one's, shifted by a place. The head shifts the hidden state and ignores the token, so its
drafts are right only if it gets the state of the right position.
"""

import gguf
import numpy as np

from odd_models import FEED_FORWARD, HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH
from random_model import add_vocabulary, finish

CYCLE = list(range(300, 300 + WIDTH))
STATE = 16
BLOCK = {name: shape for name, shape in FEED_FORWARD.items() if name != "ffn_norm.weight"}
BLOCK |= {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
ATTENTION = {f"attn_{each}.weight": (WIDTH, WIDTH) for each in ("k", "v", "output")}
ATTENTION |= {"attn_q.weight": (2 * WIDTH, WIDTH)}
ATTENTION |= {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
DELTA_NET = {
    "attn_qkv.weight": (6 * STATE, WIDTH),
    "attn_gate.weight": (2 * STATE, WIDTH),
    "ssm_conv1d.weight": (6 * STATE, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_beta.weight": (2, WIDTH),
    "ssm_alpha.weight": (2, WIDTH),
    "ssm_norm.weight": (STATE,),
    "ssm_out.weight": (WIDTH, 2 * STATE),
}
NEXT = {"nextn.enorm.weight": (WIDTH,), "nextn.hnorm.weight": (WIDTH,)}


def write_head_model(path, with_head=True, is_head_right=True):
    """Without the head, the metadata still announces one, as in many real files."""
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_context_length(4096)
    writer.add_block_count(3)
    writer.add_nextn_predict_layers(1)
    writer.add_full_attention_interval(2)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_rope_dimension_count(HEAD)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(2 * STATE)
    writer.add_ssm_state_size(STATE)
    writer.add_ssm_time_step_rank(2)
    writer.add_ssm_group_count(2)
    add_vocabulary(writer, VOCABULARY)

    random = np.random.default_rng(0)
    layers = [DELTA_NET, ATTENTION, ATTENTION | NEXT][: 2 + with_head]
    tensors = {"output_norm.weight": np.ones(WIDTH)}
    for number, layer in enumerate(layers):
        for name, shape in (BLOCK | layer).items():
            data = random.normal(0, 0.02, shape) if len(shape) == 2 else np.ones(shape)
            tensors[f"blk.{number}.{name}"] = -data if name == "ssm_a" else data
    embeddings, output = random.normal(size=(VOCABULARY, WIDTH)), np.zeros((VOCABULARY, WIDTH))
    embeddings[CYCLE] = [np.roll(embeddings[0], shift) for shift in range(WIDTH)]
    output[np.roll(CYCLE, -1)] = embeddings[CYCLE]
    tensors |= {"token_embd.weight": embeddings, "output.weight": output}
    if with_head:
        shift = np.roll(np.eye(WIDTH), 1 if is_head_right else 5, axis=0)
        tensors["blk.2.nextn.eh_proj.weight"] = np.hstack([np.zeros((WIDTH, WIDTH)), shift])
    for name, data in tensors.items():
        writer.add_tensor(name, data.astype(np.float32))
    return finish(writer, path)
