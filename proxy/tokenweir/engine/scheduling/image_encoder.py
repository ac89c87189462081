"""Get each sequence the embeddings of the next tile in its prompt.

Pixels are decoded on other threads. The projector runs on the computing thread, since a second
team of threads would fight the first for the cores, and stops now and then for the model's steps.
"""

import collections
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray

from tokenweir.engine.llama.hardware import give_way
from tokenweir.engine.llama.tile import ProjectorError, Tile
from tokenweir.engine.scheduling.rota import Rota
from tokenweir.engine.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from tokenweir.engine.images.pictures import Picture
    from tokenweir.engine.llama.projector import Projector

# How long the projector works before the other sequences get as long.
_SLICE_SECONDS = 0.1
_KEPT_BYTES = 256 * 2**20
# An image's tiles take tens of megabytes. One is being encoded, and the next is made ready.
_IMAGES_A_CLIENT = 2


class _Cutting(NamedTuple):
    picture: "Picture"
    tiles: Future[list[Tile]]


class ImageEncoder:
    def __init__(
        self,
        projector: "Projector",
        serve_others: Callable[[float], object],
        wake: Callable[[], object],
    ) -> None:
        """`serve_others` runs the model for up to some seconds. `wake` says there is work."""
        self.projector = projector
        self._serve_others = serve_others
        self._wake = wake
        self._threads = ThreadPoolExecutor(2, "images", initializer=give_way)
        self._cuttings: dict[Sequence, _Cutting] = {}
        self._rota = Rota()
        self._kept = cachetools.LRUCache[Hashable, NDArray[np.float32]](
            _KEPT_BYTES, getsizeof=lambda rows: rows.nbytes
        )

    def prepare(self, running: list[Sequence]) -> None:
        """Hand out the embeddings that are kept, and start on the pixels for the others."""
        for sequence, cutting in list(self._cuttings.items()):
            span = sequence.span
            if sequence not in running or span is None or span.picture is not cutting.picture:
                self._cuttings.pop(sequence).tiles.cancel()
        held = collections.Counter(each.client for each in self._cuttings)
        for sequence in running:
            if sequence.span is None or sequence.embeddings is not None:
                continue
            sequence.embeddings = self._kept.get(_identity(sequence))
            is_due = sequence.embeddings is None and sequence not in self._cuttings
            if is_due and held[sequence.client] < _IMAGES_A_CLIENT:
                held[sequence.client] += 1
                tiles = self._threads.submit(self._cut_up, sequence.span.picture)
                tiles.add_done_callback(lambda _: self._wake())
                self._cuttings[sequence] = _Cutting(sequence.span.picture, tiles)

    def _cut_up(self, picture: "Picture") -> list[Tile]:
        with picture.pixels() as pixels:
            return self.projector.cut_up(picture.size, pixels)

    def next_to_encode(self, running: list[Sequence]) -> Sequence | None:
        self.prepare(running)
        wanting = [
            sequence
            for sequence, cutting in self._cuttings.items()
            if sequence.embeddings is None and cutting.tiles.done()
        ]
        return self._rota.next_among(wanting)[0] if wanting else None

    def encode(self, sequence: Sequence) -> str | None:
        """One tile. Returns why it failed, if it did. The sequence may lose its slot meanwhile."""
        span, identity, tiles = sequence.span, _identity(sequence), self._cuttings[sequence].tiles
        assert span
        if error := tiles.exception():
            return str(error) or repr(error)
        tile = tiles.result()[span.number]
        if tile.tokens != span.tile.tokens:
            return f"it came to {tile.tokens} tokens, and {span.tile.tokens} were expected"
        resumed = time.monotonic()

        def pause() -> bool:
            nonlocal resumed
            if (seconds := time.monotonic() - resumed) >= _SLICE_SECONDS:
                sequence.note_encoding(seconds)
                self._serve_others(seconds)
                resumed = time.monotonic()
            return not sequence.job.abandoned

        try:
            rows = self.projector.encode(tile, pause)
        except ProjectorError as failure:
            return str(failure)
        if rows is not None and rows.nbytes <= _KEPT_BYTES:
            self._kept[identity] = rows
        if sequence.span is span:
            sequence.embeddings = rows
        return None


def _identity(sequence: Sequence) -> Hashable:
    """With the salt, since a quick answer shows that someone has sent the image before."""
    assert sequence.span
    return sequence.job.salt, sequence.span.picture.digest, sequence.span.number
