"""What the projector deals in. Unlike the projector itself, this needs no libmtmd."""

from dataclasses import dataclass
from typing import Any


class ProjectorError(Exception):
    """llama.cpp could not prepare or encode an image."""


@dataclass(frozen=True, slots=True)
class Tile:
    """An image, or one of the parts that the projector cuts it into. It is encoded as one."""

    chunk: Any
    #: Keeps `chunk` alive.
    owner: object
    #: The cells that it takes in the KV cache.
    tokens: int
    #: How far it moves the position of what follows. With M-RoPE that is less than `tokens`.
    advance: int
