"""What is particular to BERT: as a sentence-transformers model, and as a cross-encoder."""

from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from tokenweir.engine.weights import reranker_keys
from tokenweir.engine.weights.convert.checkpoint import Checkpoint, as_floats

# By the value of `pooling_mode`, and by the switches that older versions saved in its place.
_POOLING = {
    **dict.fromkeys(("mean", "pooling_mode_mean_tokens"), gguf.PoolingType.MEAN),
    **dict.fromkeys(("cls", "pooling_mode_cls_token"), gguf.PoolingType.CLS),
    **dict.fromkeys(("lasttoken", "pooling_mode_lasttoken"), gguf.PoolingType.LAST),
}
_POOLING_FILE = "1_Pooling/config.json"
_SETTINGS_FILE = "config_sentence_transformers.json"


class _Bert(Checkpoint):
    architecture = gguf.MODEL_ARCH.BERT

    def problem(self) -> str | None:
        tokenizer = self.read("tokenizer.json")
        if self.config.get("hidden_act", "gelu") != "gelu":
            return f"it uses the activation {self.config['hidden_act']}"
        if self.config.get("position_embedding_type", "absolute") != "absolute":
            return "its positions are not absolute"
        if (tokenizer.get("normalizer") or {}).get("type") != "BertNormalizer":
            return "its tokenizer is not BERT's WordPiece"
        return None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_layer_norm_eps(self.config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_token_type_count(self.config["type_vocab_size"])
        self._add_vocabulary(writer)

    def respelt(self, name: str, tensor: LocalTensor) -> dict[str, LocalTensor]:
        return {name.removeprefix("bert."): tensor}

    def _add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, size = self.read("tokenizer.json"), self.vocabulary_size
        ids = tokenizer["model"]["vocab"]
        specials = {each["id"] for each in tokenizer["added_tokens"] if each["special"]}
        tokens, types = [f"[PAD{n}]" for n in range(size)], [gguf.TokenType.UNUSED] * size
        for text, number in ids.items():
            # WordPiece marks where a word goes on, and llama.cpp where one starts.
            marked = text[2:] if text.startswith("##") else f"▁{text}"
            is_special = number in specials
            tokens[number] = text if is_special else marked
            types[number] = gguf.TokenType.CONTROL if is_special else gguf.TokenType.NORMAL
        writer.add_tokenizer_model("bert")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_bos_token_id(ids["[CLS]"])
        writer.add_sep_token_id(ids["[SEP]"])
        writer.add_unk_token_id(ids["[UNK]"])
        writer.add_pad_token_id(ids["[PAD]"])
        normalizer = tokenizer["normalizer"]
        for name in ("lowercase", "strip_accents"):
            if normalizer[name] is not None:
                writer.add_bool(f"tokenizer.ggml.normalizer.{name}", normalizer[name])


class SentenceEncoder(_Bert):
    left_out = ("position_ids", "pooler.dense.weight", "pooler.dense.bias")

    def problem(self) -> str | None:
        if not all((self.folder / file).exists() for file in ("modules.json", _POOLING_FILE)):
            return "it is not a sentence-transformers model, which says how to pool its tokens"
        stages = [module["type"].rpartition(".")[2] for module in self.read("modules.json")]
        if others := set(stages) - {"Transformer", "Pooling", "Normalize"}:
            return f"it has a {others.pop()} stage"
        if self._pooling() is None:
            return "it pools its tokens neither by their mean nor by the first or the last"
        return super().problem()

    def _pooling(self) -> gguf.PoolingType | None:
        settings = self.read(_POOLING_FILE)
        modes = settings.get("pooling_mode") or [
            name for name, is_on in settings.items() if is_on and name.startswith("pooling_mode")
        ]
        modes = [modes] if isinstance(modes, str) else modes
        return _POOLING.get(modes[0]) if len(modes) == 1 else None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_pooling_type(self._pooling() or gguf.PoolingType.NONE)
        super().describe(writer)


class CrossEncoder(_Bert):
    left_out = ("position_ids",)

    @property
    def _has_segments(self) -> bool:
        return bool(self.config["type_vocab_size"] > 1)

    @property
    def vocabulary_size(self) -> int:
        return super().vocabulary_size * (2 if self._has_segments else 1)

    def problem(self) -> str | None:
        labels = self.config.get("id2label")
        if (count := len(labels) if labels else self.config.get("num_labels", 2)) != 1:
            return f"it sorts texts into {count} classes, where a reranker gives one score"
        if self._activation() not in ("Identity", "Sigmoid"):
            return f"it puts its score through {self._activation()}"
        return super().problem()

    def _activation(self) -> str:
        """Each version of sentence-transformers saves it in another place."""
        settings = self.read(_SETTINGS_FILE) if (self.folder / _SETTINGS_FILE).exists() else {}
        named = (
            settings.get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
        )
        return str(named or "Sigmoid").rpartition(".")[2]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_bool(reranker_keys.HAS_SIGMOID, self._activation() == "Sigmoid")
        if self._has_segments:
            writer.add_uint32(reranker_keys.DOCUMENT_OFFSET, self.config["vocab_size"])
        super().describe(writer)

    def added_tensors(self) -> dict[str, NDArray[np.floating[Any]]]:
        if not self._has_segments:
            return {}
        stored = self.stored_tensors()
        words = as_floats(stored["bert.embeddings.word_embeddings.weight"])
        query, document = as_floats(stored["bert.embeddings.token_type_embeddings.weight"])[:2]
        both = np.concatenate([words, words + (document - query)], dtype=np.float16)
        return {"token_embd.weight": both}

    def respelt(self, name: str, tensor: LocalTensor) -> dict[str, LocalTensor]:
        # llama.cpp knows these two layers by the names that they have in RoBERTa.
        name = name.replace("classifier.", "classifier.out_proj.")
        return super().respelt(name.replace("bert.pooler.", "classifier."), tensor)
