"""Whether a model takes images, and a prompt's tokens with its images among them."""

import logging
from typing import TYPE_CHECKING, NamedTuple

from tokenweir.engine.images.marks import Marks
from tokenweir.engine.images.tokens import stand_ins
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.tile import ProjectorError, Tile
from tokenweir.engine.weights.download import projector_for
from tokenweir.util.errors import Reject, StartupError

# These need libraries that an engine for text can do without.
if TYPE_CHECKING:
    from tokenweir.engine.images.pictures import Picture
    from tokenweir.engine.llama.projector import Projector

log = logging.getLogger("tokenweir")


class Span(NamedTuple):
    """A tile's place in a prompt."""

    start: int
    end: int
    tile: Tile
    picture: "Picture"
    #: Which of the picture's tiles it is.
    number: int
    #: llama.cpp's position at its start.
    origin: int


class Vision:
    def __init__(self, model: Model) -> None:
        self._options = options = model.options
        self._tokenize = model.vocabulary.tokenize
        self.projector: Projector | None = None
        path = projector_for(options.model, model.path, options.mmproj)
        if path is None:
            self._problem = "it has no projector; if it is a vision model, name one with mmproj"
            return
        try:
            from tokenweir.engine.images import pictures
            from tokenweir.engine.llama import projector

            self._pictures = pictures.PictureReader(options)
            self.projector = projector.Projector(path, model)
            return
        except ImportError:
            self._problem = "Pillow is missing; run `make run`, or `pip install '.[embedded]'`"
        except FileNotFoundError:
            self._problem = (
                "llama-cpp-python was built without libmtmd; "
                "run `make run`, or `python scripts/install_llama.py`"
            )
        except StartupError as error:
            if options.mmproj != "auto":
                raise
            self._problem = "the projector beside it cannot be used; the log says why"
            log.warning("%s", error)
        log.warning("%s takes no images: %s", options.model_id, self._problem)

    def check(self, marks: Marks) -> None:
        """Refuse what can be refused without looking at the images."""
        count, most = len(marks.images), self._options.max_images
        if count and self.projector is None:
            message = f"This model does not support images: {self._problem}."
            raise Reject(message, param=marks.images[0].param, code="unsupported_parameter")
        if count > most:
            message = f"The request has {count} images, and max_images is {most}."
            raise Reject(message, param="messages", code="too_many_images")

    def tokenize(self, marks: Marks, prompt: str, salt: object) -> tuple[list[int], list[Span]]:
        """`salt` is as for the prefix cache."""
        self.check(marks)
        assert self.projector
        texts, numbers = marks.split(prompt)
        read = [self._pictures.read(each, salt) for each in marks.images]
        pictures = [read[number] for number in numbers]
        try:
            layouts = self.projector.lay_out([picture.size for picture in pictures])
        except ProjectorError as error:
            message = f"The model cannot take these images: {error}"
            raise Reject(message, param="messages", code="invalid_image") from None
        tokens, lag = self._tokenize(texts[0]), 0
        spans: list[Span] = []
        for picture, parts, text in zip(pictures, layouts, texts[1:], strict=True):
            first = len(spans)
            for part in parts:
                if isinstance(part, int):
                    tokens.append(part)
                    continue
                if not self.projector.is_causal and part.tokens > self.projector.least_step:
                    message = (
                        f"An image of {part.tokens} tokens is too much for this model at once."
                    )
                    raise Reject(message, param="messages", code="image_too_large")
                start, number = len(tokens), len(spans) - first
                tokens += stand_ins(b"%b%d" % (picture.digest, number), part.tokens, part.advance)
                spans.append(Span(start, len(tokens), part, picture, number, start - lag))
                lag += part.tokens - part.advance
            tokens += self._tokenize(text, is_start=False)
        if tokens[-1] < 0:
            raise Reject("The prompt cannot end with an image; add some text", param="messages")
        return tokens, spans
