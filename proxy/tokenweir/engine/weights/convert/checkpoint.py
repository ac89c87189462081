"""A model's folder as transformers saves it, and what each architecture must say about one."""

import abc
import json
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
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


class Checkpoint(abc.ABC):
    architecture: ClassVar[gguf.MODEL_ARCH]
    #: How the names end of the tensors that llama.cpp has no use for.
    left_out: ClassVar[tuple[str, ...]]

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.config = config

    def read(self, file: str) -> Any:
        return read_json(self.folder / file)

    @abc.abstractmethod
    def problem(self) -> str | None:
        """Why this would not convert faithfully, going by all but the weights."""

    @abc.abstractmethod
    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Write the vocabulary, and the metadata that not every architecture has."""

    def added_tensors(self) -> dict[str, NDArray[np.float32]]:
        return {}

    def arrange(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """A tensor's rows in llama.cpp's order."""
        return rows
