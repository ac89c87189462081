"""The tokens that stand in for an image, so that the caches can treat it like any other prefix.

Each is negative and holds a part of the image's hash, so two prompts agree on a whole tile only if
they have the same image. Two bits of each say whether it is its tile's last, and whether it moves
the position on. With those, a list of tokens alone says where llama.cpp can cut it.
"""

import hashlib
from array import array
from collections.abc import Sequence

import numpy as np

_IS_LAST, _KEEPS_POSITION = 1, 2
_SIGN = np.int32(-(2**31))


def stand_ins(identity: bytes, count: int, advance: int) -> list[int]:
    """For a tile of `count` tokens, after which the position is `advance` further on."""
    noise = np.frombuffer(hashlib.shake_256(identity).digest(4 * count), np.int32)
    tokens = (noise | _SIGN) & ~(_IS_LAST | _KEEPS_POSITION)
    tokens[advance:] |= _KEEPS_POSITION
    tokens[-1] |= _IS_LAST
    return list(tokens.tolist())


def whole_tiles(tokens: Sequence[int], length: int) -> int:
    """The longest prefix, up to this length, that does not end inside a tile."""
    while length > 0 and tokens[length - 1] < 0 and not tokens[length - 1] & _IS_LAST:
        length -= 1
    return length


def position_after(tokens: "array[int]", length: int) -> int:
    """llama.cpp's position for what follows a prefix of whole tiles."""
    flags = _SIGN | _KEEPS_POSITION
    return length - int(np.count_nonzero(np.frombuffer(tokens, np.int32, length) & flags == flags))
