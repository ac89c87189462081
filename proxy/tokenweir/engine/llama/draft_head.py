"""Whether a GGUF has a multi-token prediction head that llama.cpp can run."""

import ctypes
import glob
import os
import re
from pathlib import Path

from tokenweir.engine.llama import bindings

# Some other architectures store a head too, but llama.cpp has no graph for it, and would abort.
_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2")
_SPLIT = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class _Settings(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


_FILE, _INDEX = ctypes.c_void_p, ctypes.c_int64
_open = bindings.bind("gguf_init_from_file", _FILE, ctypes.c_char_p, _Settings)
_close = bindings.bind("gguf_free", None, _FILE)
_find_key = bindings.bind("gguf_find_key", _INDEX, _FILE, ctypes.c_char_p)
_tensor_count = bindings.bind("gguf_get_n_tensors", _INDEX, _FILE)
_tensor_name = bindings.bind("gguf_get_tensor_name", ctypes.c_char_p, _FILE, _INDEX)


def has_draft_head(path: Path) -> bool:
    """The metadata may announce a head that was left out, so this looks for its weights."""
    is_runnable, heads = False, 0
    for part in path.parent.glob(_SPLIT.sub("-?????", glob.escape(path.name))):
        if file := _open(os.fsencode(part), _Settings(no_alloc=True)):
            keys = (f"{each}.nextn_predict_layers".encode() for each in _ARCHITECTURES)
            is_runnable |= any(_find_key(file, key) >= 0 for key in keys)
            names = (_tensor_name(file, at) for at in range(_tensor_count(file)))
            heads += sum(name.endswith(b".nextn.eh_proj.weight") for name in names)
            _close(file)
    return is_runnable and heads == 1
