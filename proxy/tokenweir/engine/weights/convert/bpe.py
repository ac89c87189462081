"""Carry a model's tokenizer.json over into its GGUF."""

import re
from pathlib import Path
from typing import Any

import gguf

Tokenizer = dict[str, Any]
_SENTENCEPIECE = "sentencepiece"
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has the rules that split text into words built in, each under a name.
_SPLITTERS: dict[tuple[str | None, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA_3_WORDS, "bytes"): "llama-bpe",
}


def tokenizer_kind(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for this tokenizer, or None. A near miss would quietly spoil answers."""
    model = tokenizer.get("model", {})
    if model.get("type") != "BPE":
        return None
    if model.get("byte_fallback") and "<0x00>" in model["vocab"] and "▁" in model["vocab"]:
        return _SENTENCEPIECE
    if _steps(tokenizer.get("normalizer")):
        return None
    kind = _SPLITTERS.get(tuple(map(_splitter, _steps(tokenizer.get("pre_tokenizer")))))
    # These two split alike, but Llama 3 takes a word that is a token without trying the merges.
    return "dbrx" if kind == "llama-bpe" and model.get("ignore_merges") is False else kind


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, tokenizer: Tokenizer, size: int) -> None:
    kind = tokenizer_kind(tokenizer)
    tokens = [f"[PAD{number}]" for number in range(size)]
    types = [gguf.TokenType.UNUSED] * size
    entries = [(text, number, None) for text, number in tokenizer["model"]["vocab"].items()]
    entries += [(each["content"], each["id"], each) for each in tokenizer.get("added_tokens", ())]
    for text, number, added in entries:
        if number < size:
            tokens[number], types[number] = text, _token_type(text, added, tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special = gguf.SpecialVocab(folder, load_merges=kind != _SENTENCEPIECE, n_vocab=size)
    if kind == _SENTENCEPIECE:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, tokenizer["model"]["merges"]))
        writer.add_add_space_prefix(_adds_a_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(kind))
    # With no post-processor nothing is added, whatever llama.cpp assumes for the kind.
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return list(stage.get("pretokenizers") or stage.get("normalizers") or ())
    return [stage] if stage else []


def _splitter(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    return str(step["pattern"].get("Regex")) if step["type"] == "Split" else None


def _token_type(text: str, added: dict[str, Any] | None, tokenizer: Tokenizer) -> gguf.TokenType:
    model = tokenizer["model"]
    if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
        return gguf.TokenType.BYTE
    if added is None:
        return gguf.TokenType.NORMAL
    if model.get("byte_fallback") and text == model.get("unk_token"):
        return gguf.TokenType.UNKNOWN
    return gguf.TokenType.CONTROL if added.get("special") else gguf.TokenType.USER_DEFINED


def _scores(tokens: list[str], merges: list[Any]) -> list[float]:
    """SentencePiece joins the best-scoring pair first, so scores follow the order of the merges."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_a_space(tokenizer: Tokenizer) -> bool:
    return any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer"))
    )
