"""Look into a GGUF before it is loaded. The gguf package would take seconds over its vocabulary."""

import ctypes
import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from tokenweir.engine.llama import bindings

_SPLIT = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class _Settings(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class Names(NamedTuple):
    keys: set[str]
    tensors: set[str]


_FILE, _INDEX = ctypes.c_void_p, ctypes.c_int64
_open = bindings.bind("gguf_init_from_file", _FILE, ctypes.c_char_p, _Settings)
_close = bindings.bind("gguf_free", None, _FILE)
_key_count = bindings.bind("gguf_get_n_kv", _INDEX, _FILE)
_key_name = bindings.bind("gguf_get_key", ctypes.c_char_p, _FILE, _INDEX)
_tensor_count = bindings.bind("gguf_get_n_tensors", _INDEX, _FILE)
_tensor_name = bindings.bind("gguf_get_tensor_name", ctypes.c_char_p, _FILE, _INDEX)


def names_in(path: Path) -> Names:
    """Those of all its parts, if it is split."""
    names = Names(set(), set())
    for part in path.parent.glob(_SPLIT.sub("-?????", glob.escape(path.name))):
        if file := _open(os.fsencode(part), _Settings(no_alloc=True)):
            names.keys.update(os.fsdecode(_key_name(file, at)) for at in range(_key_count(file)))
            tensors = range(_tensor_count(file))
            names.tensors.update(os.fsdecode(_tensor_name(file, at)) for at in tensors)
            _close(file)
    return names
