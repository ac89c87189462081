"""A model's folder as transformers saves it, and what each architecture must say about one."""

import abc
import json
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from tokenweir.util.errors import StartupError

Config = dict[str, Any]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


def as_floats(tensor: LocalTensor, rows: slice = slice(None)) -> NDArray[np.float32]:
    stored = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(stored[rows], gguf.GGMLQuantizationType[tensor.dtype])


class Checkpoint(abc.ABC):
    architecture: ClassVar[gguf.MODEL_ARCH]
    #: How the names end of the tensors that llama.cpp has no use for.
    left_out: ClassVar[tuple[str, ...]]

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.config = config

    @property
    def vocabulary_size(self) -> int:
        return int(self.config["vocab_size"])

    def read(self, file: str) -> Any:
        return read_json(self.folder / file)

    def stored_tensors(self) -> dict[str, LocalTensor]:
        index = self.folder / "model.safetensors.index.json"
        files = set(read_json(index)["weight_map"].values()) if index.exists() else None
        tensors: dict[str, LocalTensor] = {}
        for path in (self.folder / file for file in sorted(files or ["model.safetensors"])):
            try:
                tensors |= SafetensorsLocal(path).tensors
            except OSError as error:
                raise StartupError(f"cannot read the weights {path}: {error.strerror}") from None
        return tensors

    @abc.abstractmethod
    def problem(self) -> str | None:
        """Why this would not convert faithfully, going by all but the weights."""

    @abc.abstractmethod
    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Write the vocabulary, and the metadata that not every architecture has."""

    def added_tensors(self) -> dict[str, NDArray[np.floating[Any]]]:
        """By their names in GGUF. They take the place of stored ones."""
        return {}

    def respelt(self, name: str, tensor: LocalTensor) -> dict[str, LocalTensor]:
        """A stored tensor, or its parts, under names that the gguf package knows."""
        return {name: tensor}

    def arrange(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """A tensor's rows in llama.cpp's order."""
        return rows
