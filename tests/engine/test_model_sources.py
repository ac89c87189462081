"""Model sources and conversion, on a tiny checkpoint made here and a mock of the hub."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from aiohttp import web
from gguf.vocab import bytes_to_unicode
from huggingface_hub import hf_hub_download

from harness import EMBEDDING_MODEL
from servers import TOKENWEIR, started
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.llama.model import Model
from tokenweir.engine.weights.download import gguf_for
from tokenweir.util.errors import StartupError

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY, THETA = 64, 4, 2, 16, 80, 272, 500.0
BYTE_LEVEL = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "model": {
        "type": "BPE",
        "vocab": {text: n for n, text in enumerate([*bytes_to_unicode().values(), "ab"])},
        "merges": ["a b"],
    },
}
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *"abc", "bc", "ab"]
SENTENCEPIECE = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {text: n for n, text in enumerate(PIECES)},
        "merges": [["b", "c"], ["a", "b"]],
    },
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GRANITE = {
    "architectures": ["GraniteForCausalLM"],
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.3,
    "logits_scaling": 4,
}
GRANITE_4 = GRANITE | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "intermediate_size": 8,
    "shared_intermediate_size": HIDDEN,
    "layer_types": ["attention"],
    "position_embedding_type": "rope",
}
TOKENS = list(range(40, 140))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenweir" / "models"


def write_checkpoint(folder, tokenizer=BYTE_LEVEL, **config):
    layer = {
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    if "shared_intermediate_size" in config:
        layer = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
        layer["shared_mlp.input_linear"] = (2 * HIDDEN, WIDTH)
        layer["shared_mlp.output_linear"] = (WIDTH, HIDDEN)
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}
    shapes |= {"model.norm": (WIDTH,)}
    chance = np.random.default_rng(0)
    weights, header, data = {}, {}, b""
    for name, shape in shapes.items():
        stored = chance.normal(len(shape) == 1, 0.2, shape).astype(np.float16)
        weights[name.rpartition(".")[2]] = stored.astype(float)
        offsets = [len(data), len(data) + stored.nbytes]
        header[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += stored.tobytes()
    folder.mkdir(exist_ok=True)
    index = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(index).to_bytes(8, "little") + index + data)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    usual = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "max_position_embeddings": 256,
        "num_attention_heads": HEADS,
        "num_hidden_layers": 1,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5,
        "rope_theta": THETA,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(usual | config))
    return weights


def reference_logits(w, tokens, scaling, embedding=1, attention=HEAD**-0.5, residual=1):
    """The last token's logits, computed on the checkpoint's own layout."""

    def norm(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

    def frequency(pair):
        plain = THETA ** (-2 * pair / HEAD)
        if not scaling:
            return plain
        turns = 32 * plain / (2 * np.pi)
        if scaling["rope_type"] == "linear" or turns < 1:
            return plain / scaling["factor"]
        return plain if turns > 4 else plain * ((turns - 1) / 3 + (4 - turns) / 3 / 8)

    angles = np.outer(range(len(tokens)), [frequency(pair) for pair in range(HEAD // 2)])
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    x = w["embed_tokens"][tokens] * embedding
    h = norm(x, w["input_layernorm"])
    q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(tokens), -1, HEAD) for name in "qkv")
    k, v = (np.repeat(each, HEADS // KV_HEADS, axis=1) for each in (rotate(k), v))
    scores = np.exp(np.einsum("hd,thd->ht", rotate(q)[-1], k) * attention)
    attended = np.einsum("ht,thd->hd", scores / scores.sum(-1, keepdims=True), v)
    x = x[-1] + residual * w["o_proj"] @ attended.ravel()
    h = norm(x, w["post_attention_layernorm"])
    gate = w["gate_proj"] @ h
    x = x + residual * w["down_proj"] @ (gate / (1 + np.exp(-gate)) * (w["up_proj"] @ h))
    return w["lm_head"] @ norm(x, w["norm"])


def load(folder):
    return Model(gguf_for(str(folder)), EngineOptions("", gpu_layers=0))


def logits_of(folder):
    layout = Layout(context=128, capacity=128, slots=1, step_tokens=128, ids=1)
    context = Context(load(folder), layout)
    context.add(0, 0, TOKENS, outputs=1)
    context.step()
    return context.logits()[0].copy()


@pytest.mark.parametrize("scaling", [None, LLAMA_3_ROPE, {"rope_type": "linear", "factor": 4.0}])
def test_a_converted_model_computes_what_the_checkpoint_does(tmp_path, scaling):
    weights = write_checkpoint(tmp_path / "model", rope_scaling=scaling)
    expected = reference_logits(weights, TOKENS, scaling)
    assert np.corrcoef(logits_of(tmp_path / "model"), expected)[0, 1] > 0.998


@pytest.mark.parametrize("config", [GRANITE, GRANITE_4], ids=["3", "4"])
def test_dense_granite_converts(tmp_path, config):
    weights = write_checkpoint(tmp_path / "model", **config)
    if "input_linear" in weights:
        weights["gate_proj"], weights["up_proj"] = np.split(weights["input_linear"], 2)
        weights["down_proj"] = weights["output_linear"]
    expected = reference_logits(weights, TOKENS, None, embedding=3, attention=0.1, residual=0.3)
    assert logits_of(tmp_path / "model") == pytest.approx(expected / 4, abs=0.03)


def test_sentencepiece_merges_keep_their_order(tmp_path):
    write_checkpoint(tmp_path / "model", SENTENCEPIECE)
    tokens = load(tmp_path / "model").vocabulary.tokenize("abc é")
    assert [PIECES[token] for token in tokens] == ["▁", "a", "bc", "▁", "<0xC3>", "<0xA9>"]


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(folder)
    first = gguf_for(str(folder))
    written = first.stat().st_mtime_ns
    assert gguf_for(str(folder)).stat().st_mtime_ns == written
    write_checkpoint(folder, rope_theta=10_000.0)
    assert gguf_for(str(folder)) != first


def test_a_failed_conversion_leaves_no_model_behind(tmp_path, cache):
    write_checkpoint(tmp_path / "model")
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5000])
    with pytest.raises(StartupError, match="may be damaged"):
        gguf_for(str(tmp_path / "model"))
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "its architecture is Qwen3ForCausalLM"),
        (GRANITE_4 | {"layer_types": ["mamba"]}, "it has Mamba layers"),
        (GRANITE_4 | {"num_local_experts": 8}, "a mixture of experts"),
        ({"architectures": ["BertForSequenceClassification"]}, "sorts texts into 2 classes"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic RoPE"),
        ({"tokenizer": BYTE_LEVEL | {"pre_tokenizer": {"type": "Whitespace"}}}, "its tokenizer"),
    ],
)
def test_what_would_not_convert_faithfully_is_refused(tmp_path, change, problem):
    write_checkpoint(tmp_path / "model", **change)
    with pytest.raises(StartupError, match=f"{problem}.*name a GGUF"):
        gguf_for(str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        ({"pooling_mode": "mean", "include_prompt": True}, gguf.PoolingType.MEAN),
        ({"pooling_mode": ["cls"]}, gguf.PoolingType.CLS),
        ({"pooling_mode_cls_token": False, "pooling_mode_lasttoken": True}, gguf.PoolingType.LAST),
    ],
)
@pytest.mark.model
def test_pooling_is_read_as_any_version_saved_it(tmp_path, settings, pooling):
    wanted = ["config.json", "modules.json", "tokenizer.json", "model.safetensors"]
    for file in wanted:
        (tmp_path / file).symlink_to(hf_hub_download(EMBEDDING_MODEL.removeprefix("hf:"), file))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    assert load(tmp_path).pooling == pooling


@pytest.fixture
def hub_files():
    return ["tiny-Q4.gguf", "tiny-Q8.gguf"]


@pytest.fixture
def hub(upstream, random_gguf, tmp_path, hub_files):
    """The environment for a hub that has one repository."""
    data, files = random_gguf.read_bytes(), hub_files

    async def handler(request):
        path = request.path
        if "/owner/repo" not in path:
            return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            return web.json_response(
                [{"type": "file", "path": f, "size": 1, "oid": ""} for f in files]
            )
        if path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            return web.json_response({"id": "owner/repo", "siblings": siblings})
        if path.split("/", 5)[-1] not in files:
            return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        return web.Response(body=data, headers=headers)

    upstream.handler = handler
    own = {"HF_ENDPOINT": upstream.url, "HF_HOME": str(tmp_path / "hf")}
    return os.environ | own | {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "TQDM_POSITION": "-1"}


async def test_a_gguf_on_the_hub_downloads_with_progress_and_then_starts_offline(hub, upstream):
    def start():
        with started(
            *TOKENWEIR, "serve", "--model", "hf:owner/repo/tiny-Q8.gguf", env=hub
        ) as server:
            return server.output

    assert "100%" in await asyncio.to_thread(start)
    asked = len(upstream.requests)
    assert "Downloading" not in await asyncio.to_thread(start)
    assert len(upstream.requests) == asked


@pytest.mark.parametrize(
    "model", ["hf:owner/repo:q5_k_m", "https://huggingface.co/owner/repo/tree/main/Q5_K_M"]
)
async def test_a_projector_is_put_beside_its_model_and_both_are_found_offline(
    hub, hub_files, upstream, model
):
    parts = [f"tiny-Q5_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub_files += ["mmproj-F32.gguf", "mmproj-F16.gguf", *(f"Q5_K_M/{part}" for part in parts)]

    async def find(with_projector=True):
        code = "from tokenweir.engine.weights.download import gguf_for\n"
        code += f"print(gguf_for({model!r}, {with_projector}), end='')"
        command = [sys.executable, "-c", code]
        return Path(await asyncio.to_thread(subprocess.check_output, command, env=hub, text=True))

    alone = await find(with_projector=False)
    assert sorted(each.name for each in alone.parent.iterdir()) == parts
    path, asked = await find(), len(upstream.requests)
    assert path.name == parts[0]
    beside = sorted(each.name for each in path.parent.iterdir() if each.exists())
    assert beside == ["mmproj-F16.gguf", *parts]
    assert (await find(), len(upstream.requests)) == (path, asked)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ("hf:owner/repo", "has several models; add one of /tiny-Q4.gguf, /tiny-Q8.gguf"),
        ("hf:owner/repo/tiny-q8.gguf", "has no file tiny-q8.gguf; did you mean tiny-Q8.gguf?"),
        ("hf:owner/repo:Q6_K", "has no Q6_K; choose from Q4, Q8"),
        ("hf:owner/repo/mmproj-F16.gguf", "is a projector for images; name the model"),
        ("hf:owner/other", "there is no such repository"),
    ],
)
async def test_a_wrong_name_on_the_hub_is_explained(hub, model, problem):
    command = [*TOKENWEIR, "serve", "--port", "0", "--model", model]
    done = await asyncio.to_thread(subprocess.run, command, env=hub, capture_output=True, text=True)
    assert done.returncode == 1
    assert problem in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


async def failure_of(model, env, limit=""):
    command = ["sh", "-c", f'{limit} exec "$@"', "sh", *TOKENWEIR, "serve", "--port", "0"]
    command += ["--model", model]
    done = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


async def test_a_download_that_cannot_be_stored_names_the_cause_and_the_folder(hub, tmp_path):
    model, cache = "hf:owner/repo/tiny-Q8.gguf", hub["HF_HUB_CACHE"]
    full = await failure_of(model, hub, "ulimit -f 64;")
    assert f"cannot write to the model cache {cache}: File too large" in full
    (tmp_path / "file").touch()
    misplaced = await failure_of(model, hub | {"HF_HUB_CACHE": str(tmp_path / "file" / "hub")})
    assert "file/hub: Not a directory; set HF_HUB_CACHE" in misplaced
    assert "Hugging Face" not in full + misplaced


async def test_a_conversion_that_cannot_be_stored_names_the_cause_and_the_folder(tmp_path, cache):
    write_checkpoint(tmp_path / "model")
    problem = await failure_of(str(tmp_path / "model"), os.environ, "ulimit -f 32;")
    assert f"cannot write to the model cache {cache}: File too large" in problem
    assert not list(cache.glob("*.partial"))


def test_missing_weights_are_named(tmp_path):
    write_checkpoint(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"cannot read the weights .*model\.safetensors"):
        gguf_for(str(tmp_path / "model"))


@pytest.mark.parametrize("is_in_files", [True, False])
async def test_a_separate_template_for_tools_is_converted_and_used(tmp_path, engine, is_in_files):
    write_checkpoint(folder := tmp_path / "model", max_position_embeddings=4096)
    texts = {name: name + " {{ messages[-1].content }}" for name in ("default", "tool_use")}
    settings = {"chat_template": [{"name": n, "template": text} for n, text in texts.items()]}
    if is_in_files:
        (folder / "chat_template.jinja").write_text(texts["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(texts["tool_use"])
        settings = {"model_max_length": 4096}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    client = await engine(model=str(folder))
    for name, tools in (("default", []), ("tool_use", [{"function": {"name": "f"}}])):
        body = {"messages": [{"role": "user", "content": "a"}], "tools": tools}
        assert (await client.post("/apply-template", body)).json["prompt"] == f"{name} a"
