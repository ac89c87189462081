"""Tiny random vision models, one for each way in which llama.cpp feeds an image to a model."""

import base64
import io

import gguf
import numpy as np
from PIL import Image

from odd_models import WIDTH, write_odd_model
from random_model import finish, write_changed

PATCH, SEEING_WIDTH = 4, 32
#: For each kind, the model's memory and its projector.
KINDS = {
    "tiled": ("attention", "idefics3"),  # As SmolVLM: many tiles, with text between them.
    "grid": ("grid", "qwen2vl_merger"),  # As Qwen-VL: M-RoPE gives each token a row and a column.
    "non-causal": ("sliding", "gemma3"),  # As Gemma 3: an image's tokens all see each other.
    "hybrid": ("hybrid", "idefics3"),  # As LFM2-VL: a state that cannot be cut.
}
_AROUND_TILES = ("ĊĊ", "<fake_token_around_image>", "<global-img>")
_SQUARE, _ROW, _PATCHES = (SEEING_WIDTH, SEEING_WIDTH), (SEEING_WIDTH,), (SEEING_WIDTH, 3, 4, 4)
_LAYER = {f"{name}.weight": _SQUARE for name in ("attn_q", "attn_k", "attn_v", "attn_out")}
_LAYER |= {"ffn_up.weight": (64, SEEING_WIDTH), "ffn_down.weight": (SEEING_WIDTH, 64)}
_LAYER |= {f"{name}.bias": _ROW for name in ("attn_q", "attn_k", "attn_v", "ln1", "ln2")}
_LAYER |= {"ln1.weight": _ROW, "ln2.weight": _ROW}
_POSITIONS = {"v.position_embd.weight": (64, SEEING_WIDTH)}
_OWN_TENSORS = {
    "idefics3": _POSITIONS | {"mm.model.fc.weight": (WIDTH, 4 * SEEING_WIDTH)},
    "gemma3": _POSITIONS
    | {"mm.input_projection.weight": (SEEING_WIDTH, WIDTH), "mm.soft_emb_norm.weight": _ROW},
    "qwen2vl_merger": {
        "v.patch_embd.weight.1": _PATCHES,
        "mm.0.weight": (4 * SEEING_WIDTH, 4 * SEEING_WIDTH),
        "mm.0.bias": (4 * SEEING_WIDTH,),
        "mm.2.weight": (WIDTH, 4 * SEEING_WIDTH),
        "mm.2.bias": (WIDTH,),
    },
}


def write_vision_model(kind, folder):
    """The model's path. Its projector is beside it."""
    memory, projector = KINDS[kind]
    write_projector(projector, folder / "mmproj-F32.gguf")
    plain = write_odd_model(memory, folder / "plain")
    marked = {"tokenizer.ggml.tokens": lambda tokens: [*tokens[:-3], *_AROUND_TILES]}
    return write_changed(plain, folder / "model.gguf", marked)


def write_projector(kind, path):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_image_size(8 * PATCH)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(SEEING_WIDTH)
    writer.add_vision_feed_forward_length(64)
    writer.add_vision_block_count(2)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_preproc_image_size(16 * PATCH)
    shapes = {"v.patch_embd.weight": _PATCHES, "v.post_ln.weight": _ROW, "v.post_ln.bias": _ROW}
    shapes |= {f"v.blk.{n}.{name}": shape for n in range(2) for name, shape in _LAYER.items()}
    random = np.random.default_rng(1)
    for name, shape in (shapes | _OWN_TENSORS[kind]).items():
        if len(shape) == 1:
            data = np.full(shape, float(name.endswith("weight")))
        else:
            data = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        writer.add_tensor(name, data.astype(np.float32))
    return finish(writer, path)


def noise(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part_of(image):
    """A message's part, for an image or for the bytes of its file."""
    file = image if isinstance(image, bytes) else file_of(image)
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    """A user's message of texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else part_of(p) for p in parts]
    return {"role": "user", "content": content}
