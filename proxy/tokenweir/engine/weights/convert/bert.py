"""What is particular to a sentence-transformers model on BertModel."""

import gguf

from tokenweir.engine.weights.convert.checkpoint import Checkpoint

_POOLING = {
    "pooling_mode_mean_tokens": gguf.PoolingType.MEAN,
    "pooling_mode_cls_token": gguf.PoolingType.CLS,
}
_POOLING_FILE = "1_Pooling/config.json"


class Bert(Checkpoint):
    architecture = gguf.MODEL_ARCH.BERT
    left_out = ("position_ids", "pooler.dense.weight", "pooler.dense.bias")

    def problem(self) -> str | None:
        if not all((self.folder / file).exists() for file in ("modules.json", _POOLING_FILE)):
            return "it is not a sentence-transformers model, which says how to pool its tokens"
        stages = [module["type"].rpartition(".")[2] for module in self.read("modules.json")]
        tokenizer = self.read("tokenizer.json")
        if others := set(stages) - {"Transformer", "Pooling", "Normalize"}:
            return f"it has a {others.pop()} stage"
        if self._pooling() is None:
            return "it pools its tokens neither by their mean nor by the first"
        if self.config.get("hidden_act", "gelu") != "gelu":
            return f"it uses the activation {self.config['hidden_act']}"
        if self.config.get("position_embedding_type", "absolute") != "absolute":
            return "its positions are not absolute"
        if (tokenizer.get("normalizer") or {}).get("type") != "BertNormalizer":
            return "its tokenizer is not BERT's WordPiece"
        return None

    def _pooling(self) -> gguf.PoolingType | None:
        settings = self.read(_POOLING_FILE).items()
        modes = [name for name, is_on in settings if is_on and name.startswith("pooling_mode")]
        return _POOLING.get(modes[0]) if len(modes) == 1 else None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_layer_norm_eps(self.config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling() or gguf.PoolingType.NONE)
        writer.add_token_type_count(self.config["type_vocab_size"])
        self._add_vocabulary(writer)

    def _add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, size = self.read("tokenizer.json"), self.config["vocab_size"]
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
