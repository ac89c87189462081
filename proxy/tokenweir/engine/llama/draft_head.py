"""Whether a GGUF has a multi-token prediction head that llama.cpp can run."""

from pathlib import Path

from tokenweir.engine.llama.gguf_header import names_in

# Some other architectures store a head too, but llama.cpp has no graph for it, and would abort.
_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2")


def has_draft_head(path: Path) -> bool:
    """The metadata may announce a head that was left out, so this looks for its weights."""
    keys, tensors = names_in(path)
    is_runnable = any(f"{each}.nextn_predict_layers" in keys for each in _ARCHITECTURES)
    return is_runnable and sum(name.endswith(".nextn.eh_proj.weight") for name in tensors) == 1
