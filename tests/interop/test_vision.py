"""A real vision model on drawn pictures, beside llama-server. `make test-vision` converts it."""

import json
import re

import pytest
from PIL import Image, ImageDraw, ImageFont

from engine_images import with_longest_side
from harness import client_for
from servers import TOKENWEIR, TOOLS, find_llama_server, started
from vision_models import asking, file_of

pytestmark = pytest.mark.vision
MODEL = TOOLS / "smolvlm" / "smolvlm.gguf"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A wide picture takes three tiles at this size, and nine at the model's own."""
    folder = tmp_path_factory.mktemp("vision")
    projector = with_longest_side(MODEL.with_name("mmproj-smolvlm.gguf"), 1024, folder / "p.gguf")
    local = {"model": str(MODEL), "mmproj": str(projector)}
    (folder / "config.yaml").write_text(json.dumps({"backends": {"local": local}}))
    with (
        started(*TOKENWEIR, "serve", folder / "config.yaml") as ours,
        started(find_llama_server(), "-m", MODEL, "--mmproj", projector, "-c", 4096) as theirs,
    ):
        yield ours, theirs


def circle(colour):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).ellipse((120, 20, 280, 180), colour)
    return image


def sign(word, background="white"):
    image = Image.new("RGBA" if background is None else "RGB", (400, 200), background or 0)
    ImageDraw.Draw(image).text((200, 100), word, "black", ImageFont.load_default(80), "mm")
    return image


async def answer(server, *messages):
    async with client_for(server.url) as client:
        options = {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 1}
        reply = (await client.chat(messages=messages, **options)).json
    return reply["choices"][0], reply["usage"]


@pytest.mark.parametrize(
    ("picture", "question", "expected"),
    [
        (circle("red"), "What color is the circle?", "red"),
        (circle("blue"), "What color is the circle?", "blue"),
        (sign("HELLO"), "What does the text say?", "hello"),
    ],
    ids=["red", "blue", "text"],
)
async def test_both_see_the_same(servers, picture, question, expected):
    replies = [await answer(server, asking(picture, question)) for server in servers]
    (ours, our_usage), (theirs, their_usage) = replies
    assert our_usage["prompt_tokens"] == their_usage["prompt_tokens"]
    for choice in (ours, theirs):
        assert re.search(rf"\b{expected}\b", choice["message"]["content"].lower())
    first, their_first = (choice["logprobs"]["content"][0] for choice in (ours, theirs))
    assert first["logprob"] == pytest.approx(their_first["logprob"], abs=0.3)


async def test_a_turned_picture_on_a_transparent_ground_is_read_once(servers):
    exif = Image.Exif()
    exif[0x0112] = 3  # Orientation: upside down.
    talk = [asking(file_of(sign("RIVER", None).rotate(180), exif=exif), "What does the text say?")]
    choice, usage = await answer(servers[0], *talk)
    assert "river" in choice["message"]["content"].lower()
    _, later = await answer(servers[0], *talk, choice["message"], asking("What color is it?"))
    assert later["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"]
