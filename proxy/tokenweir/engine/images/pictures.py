"""Decode an image that a client sent, within limits."""

import binascii
import contextlib
import hashlib
import io
import re
import threading
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass

import cachetools
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.images.marks import Given
from tokenweir.util.errors import Reject

# `PictureReader` has its own limit.
Image.MAX_IMAGE_PIXELS = None
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[^,]{0,200}?;base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Projectors scale a thinner image's short side to nothing.
_MOST_ASPECT = 200
# Each scan of a progressive JPEG is a pass over all its pixels. Encoders write about ten.
_START_OF_SCAN, _MOST_SCANS = b"\xff\xda", 500
# Images with more pixels than this take turns, so that their memory does not add up.
_LARGE = 2**22
_one_large_image = threading.Lock()
_REMEMBERED = 4096


@dataclass(frozen=True)
class Picture:
    """Kept as its file, which is far smaller. Its pixels are needed only if it is not cached."""

    file: bytes
    digest: bytes
    #: Width and height, once it is upright.
    size: tuple[int, int]

    @contextlib.contextmanager
    def pixels(self) -> Iterator[bytes]:
        """In RGB. Another large image waits until the block is left."""
        with _decoded(_opened(self.file)) as image:
            yield _in_rgb(image).tobytes()


class PictureReader:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        # A conversation sends its images again in every turn. Each is checked only once.
        self._sizes = cachetools.LRUCache[tuple[object, bytes], tuple[int, int]](_REMEMBERED)
        self._lock = threading.Lock()

    def read(self, given: Given, salt: object) -> Picture:
        """Only requests with the same `salt` find an image quicker for having been sent before."""
        file = self._file(given)
        digest = hashlib.sha256(file).digest()
        with self._lock:
            size = self._sizes.get((salt, digest))
        if size is None:
            size = self._check(file, given)
            with self._lock:
                self._sizes[salt, digest] = size
        return Picture(file, digest, size)

    def _file(self, given: Given) -> bytes:
        url = given.url
        if not (start := _DATA_URL.match(url)):
            problem = "must be a data URL, as in data:image/png;base64,...; none is fetched"
            raise given.refusal(problem, "invalid_image_url")
        size, most = (len(url) - start.end()) * 3 / 4 / 2**20, self._options.max_image_mib
        if size > most:
            problem = f"has {size:.3g} MiB, and max_image_mib is {most:g}"
            raise given.refusal(problem, "image_too_large")
        text = url[start.end() :]
        with contextlib.suppress(ValueError):
            return binascii.a2b_base64(text, strict_mode=True)
        # Clients also break lines, leave out the padding, or escape it as in any other URL.
        try:
            plain = urllib.parse.unquote_to_bytes(text).translate(_URL_SAFE, b" \t\r\n=")
            return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
        except ValueError:
            raise given.refusal("is not valid base64", "invalid_image_url") from None

    def _check(self, file: bytes, given: Given) -> tuple[int, int]:
        try:
            image = _opened(file)
            (width, height), most = image.size, self._options.max_image_pixels
            if width * height > most:
                problem = f"has {width} by {height} pixels, and max_image_pixels is {most}"
                raise given.refusal(problem, "image_too_large")
            if max(image.size) > _MOST_ASPECT * min(image.size):
                problem = f"one side may be at most {_MOST_ASPECT} times the other"
                raise given.refusal(f"has {width} by {height} pixels, and {problem}")
            if image.info.get("progressive") and file.count(_START_OF_SCAN) > _MOST_SCANS:
                raise given.refusal(f"is a progressive JPEG of over {_MOST_SCANS} scans")
            with _decoded(image) as upright:
                return upright.size
        except Reject:
            raise
        except UnidentifiedImageError:
            raise given.refusal("is not a PNG, JPEG, WebP, GIF or BMP image") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise given.refusal(f"is damaged: {error}") from None


def _opened(file: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(file), formats=_FORMATS)


@contextlib.contextmanager
def _decoded(image: Image.Image) -> Iterator[Image.Image]:
    is_large = image.width * image.height > _LARGE
    with _one_large_image if is_large else contextlib.nullcontext(), contextlib.closing(image):
        image.load()
        # A phone stores a photo as its sensor saw it, with a note of which way is up.
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of gray, which Pillow would clip.
        image = image.point(lambda level: level / 257).convert("L")
    if image.has_transparency_data:
        # What is transparent is usually stored as black, which would hide black text.
        image, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")
