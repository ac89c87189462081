"""A vision model's projector, which turns pixels into the embeddings that the model reads.

Importing this raises OSError if llama-cpp-python was built without libmtmd.
"""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from llama_cpp import llama_cpp, mtmd_cpp
from numpy.typing import NDArray

from tokenweir.engine.llama import bindings
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.tile import ProjectorError, Tile
from tokenweir.util.errors import StartupError

Size = tuple[int, int]
# A vision layer has some thirty operations, most of them brief.
_OPERATIONS_A_PAUSE = 8
_EXTREME_SIZES = ((8192, 8192), (8192, 4096), (8192, 1024), (1024, 8192))
# Its embeddings depend on where in the prompt the image is, so they cannot be made ahead or kept.
_UNSUPPORTED = ("deepseek4v",)


class _Chunks:
    """mtmd's list of texts and tiles. It is freed when the last tile that refers to it goes."""

    def __init__(self) -> None:
        self.handle: Any = mtmd_cpp.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunks_free, self.handle)


class Projector:
    def __init__(self, path: Path, model: Model) -> None:
        mtmd_cpp.mtmd_log_set(bindings.keep_errors, ctypes.c_void_p())
        self.name = path.name
        self._vocabulary = model.vocabulary
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._operations = itertools.count(1)
        self._pause: Callable[[], bool] = lambda: True
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._after_operation)
        settings = mtmd_cpp.mtmd_context_params_default()
        settings.print_timings = False
        settings.n_threads = model.threads
        settings.image_max_tokens = model.options.max_image_tokens or -1
        settings.use_gpu = bool(model.gpus)
        if model.gpus:
            settings.device = model.gpus[0].handle
        else:  # A GPU is done with a tile too soon to be worth interrupting.
            settings.cb_eval = self._callback
        self._handle: Any = mtmd_cpp.mtmd_init_from_file(os.fsencode(path), model.handle, settings)
        if not self._handle:
            reason = " ".join(bindings.failure_reason().split())
            raise StartupError(f"cannot load the projector {path}: {reason}")
        try:
            self._check_kind(path)
            parts = itertools.chain.from_iterable(self.lay_out(_EXTREME_SIZES))
        except ProjectorError as error:
            mtmd_cpp.mtmd_free(self._handle)
            raise StartupError(f"cannot use the projector {path}: {error}") from None
        self._has_grid = mtmd_cpp.mtmd_decode_use_mrope(self._handle)
        #: If not, a tile's tokens all attend to each other, and must be computed in one step.
        self.is_causal = not mtmd_cpp.mtmd_decode_use_non_causal(self._handle, None)
        largest = max(part.tokens for part in parts if isinstance(part, Tile))
        #: How many tokens a step must be able to hold. Other shapes may round up a little more.
        self.least_step = 0 if self.is_causal else largest + largest // 8

    def _check_kind(self, path: Path) -> None:
        if not mtmd_cpp.mtmd_support_vision(self._handle):
            raise ProjectorError("it is not for images")
        fields = gguf.GGUFReader(path).fields
        names = [fields.get(f"clip.{each}projector_type") for each in ("", "vision.")]
        if kinds := [name.contents() for name in names if name and name.contents() in _UNSUPPORTED]:
            raise ProjectorError(f"the engine does not support its kind, {kinds[0]}")

    def lay_out(self, sizes: Sequence[Size]) -> list[list[int | Tile]]:
        """For each image of a prompt, its tiles and the tokens around them. Needs no pixels."""
        # In one call, since some models number the images.
        images: list[list[int | Tile]] = [[]]
        for part in self._tokenize([(size, None) for size in sizes]):
            if part == self._vocabulary.eos:
                images.append([])
            else:
                images[-1].append(part)
        if len(images) != len(sizes):
            raise ProjectorError("the model's end token does not keep its images apart")
        return images

    def cut_up(self, size: Size, pixels: bytes) -> list[Tile]:
        """Scale RGB pixels and cut them into tiles to encode. Any thread may call this."""
        return [part for part in self._tokenize([(size, pixels)]) if isinstance(part, Tile)]

    def _tokenize(self, images: list[tuple[Size, bytes | None]]) -> list[int | Tile]:
        between = self._vocabulary.spelling(self._vocabulary.eos)
        text = between.join([mtmd_cpp.mtmd_default_marker()] * len(images))
        prompt = mtmd_cpp.mtmd_input_text(text, len(text), add_special=False, parse_special=True)
        chunks, as_pixels = _Chunks(), ctypes.POINTER(ctypes.c_uint8)
        bitmaps: list[Any] = []
        try:
            for size, pixels in images:
                data: Any = ctypes.cast(ctypes.c_char_p(pixels), as_pixels)
                bitmaps.append(mtmd_cpp.mtmd_bitmap_init(*size, data))
            listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
            if mtmd_cpp.mtmd_tokenize(self._handle, chunks.handle, prompt, listed, len(listed)):
                raise ProjectorError(bindings.failure_reason())
        finally:
            for bitmap in bitmaps:
                mtmd_cpp.mtmd_bitmap_free(bitmap)
        parts: list[int | Tile] = []
        for at in range(mtmd_cpp.mtmd_input_chunks_size(chunks.handle)):
            chunk: Any = mtmd_cpp.mtmd_input_chunks_get(chunks.handle, at)
            count = ctypes.c_size_t()
            if tokens := mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count)):
                if min(around := tokens[: count.value]) < 0:
                    raise ProjectorError("the model lacks the tokens that go around an image")
                parts += around
            else:
                cells = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
                parts.append(Tile(chunk, chunks, cells, mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)))
        return parts

    def encode(self, tile: Tile, pause: Callable[[], bool]) -> NDArray[np.float32] | None:
        """A row for each token of a tile from `cut_up`. Only the computing thread may call this.

        On a CPU this takes seconds, so it keeps calling `pause`, which may run the model. If that
        returns False, this gives up and returns None.
        """
        is_wanted = True
        errors: list[BaseException] = []

        def guarded() -> bool:
            nonlocal is_wanted
            try:
                is_wanted = is_wanted and pause()
            except BaseException as error:  # It cannot pass through llama.cpp.
                errors.append(error)
                is_wanted = False
            return is_wanted

        self._pause, self._operations = guarded, itertools.count(1)
        status = mtmd_cpp.mtmd_encode_chunk(self._handle, tile.chunk)
        self._pause = lambda: True
        if errors:
            raise errors[0]
        if status:
            raise ProjectorError(bindings.failure_reason())
        rows: Any = mtmd_cpp.mtmd_get_output_embd(self._handle)
        return np.ctypeslib.as_array(rows, (tile.tokens, self._width)).copy() if is_wanted else None

    def _after_operation(self, _tensor: int, is_asking: bool, _data: int) -> bool:
        """ggml first asks of each operation whether to stop after it, and calls again if so."""
        return next(self._operations) % _OPERATIONS_A_PAUSE == 0 if is_asking else self._pause()

    def positions(self, tile: Tile, origin: int, tokens: range) -> NDArray[np.int32]:
        """Of some tokens of a tile that starts at `origin`: a row for each of the model's axes."""
        if not self._has_grid:
            return origin + np.array([tokens], np.int32)
        image: Any = mtmd_cpp.mtmd_input_chunk_get_tokens_image(tile.chunk)
        places = (mtmd_cpp.mtmd_image_tokens_get_decoder_pos(image, origin, at) for at in tokens)
        return np.array([(each.t, each.y, each.x, each.z) for each in places], np.int32).T.copy()
