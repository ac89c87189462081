"""Reading an image from a request: its formats, its limits, and what the model is shown."""

import base64
import random
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.chat.messages import read_messages
from tokenweir.engine.images.marks import Given, Marks
from tokenweir.engine.images.pictures import PictureReader
from tokenweir.util.errors import Reject
from vision_models import file_of, noise, part_of


def read(given, **limits):
    url = given if isinstance(given, str) else part_of(given)["image_url"]["url"]
    return PictureReader(EngineOptions("", **limits)).read(Given(url, "here", 0), None)


def shown(given):
    picture = read(given)
    with picture.pixels() as pixels:
        return np.frombuffer(pixels, np.uint8).reshape(*picture.size[::-1], 3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_each_format_is_known_by_its_content(kind):
    pixels = shown(file_of(Image.new("RGB", (30, 20), (200, 30, 90)), kind))
    assert pixels.shape == (20, 30, 3)
    assert np.allclose(pixels, (200, 30, 90), atol=4)


@pytest.mark.parametrize(
    ("mode", "stored", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, 255),
        ("LA", (0, 128), "PNG", {}, 127),
        ("P", 0, "GIF", {"transparency": 0}, 255),
        ("I;16", 257 * 100, "PNG", {}, 100),
        ("1", 1, "PNG", {}, 255),
        ("CMYK", (0, 0, 0, 155), "JPEG", {}, 100),
    ],
)
def test_the_model_sees_what_a_person_would(mode, stored, kind, options, expected):
    pixels = shown(file_of(Image.new(mode, (8, 8), stored), kind, **options))
    assert np.allclose(pixels, expected, atol=1)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn it a quarter clockwise.
    image = noise(0)
    assert (shown(file_of(image, exif=exif)) == np.rot90(np.array(image), -1)).all()


@pytest.mark.parametrize(
    "spelling",
    [
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: urllib.parse.quote(base64.b64encode(file), safe=""),
    ],
)
def test_base64_as_clients_spell_it(spelling):
    file = file_of(noise(0))
    assert read(f"DATA:image/jpeg;charset=utf-8;base64,{spelling(file)}").file == file


def with_many_scans():
    file = file_of(noise(0), "JPEG", progressive=True)
    last = file.rindex(b"\xff\xda")
    return file[:last] + file[last:-2] * 600 + file[-2:]


@pytest.mark.parametrize(
    ("given", "limits", "code", "said"),
    [
        ("http://127.0.0.1/a.png", {}, "invalid_image_url", "none is fetched"),
        ("file:///a.png", {}, "invalid_image_url", "must be a data URL"),
        ("data:image/png;base64,a!b\ud800", {}, "invalid_image_url", "not valid base64"),
        ("data:image/png;base64,", {}, "invalid_image", "not a PNG, JPEG"),
        (file_of(noise(0), "TIFF"), {}, "invalid_image", "not a PNG, JPEG"),
        (file_of(noise(0))[:2000], {}, "invalid_image", "is damaged"),
        (noise(0), {"max_image_mib": 0.001}, "image_too_large", "max_image_mib is 0.001"),
        (noise(0), {"max_image_pixels": 1535}, "image_too_large", "has 48 by 32 pixels"),
        (Image.new("1", (8000, 8000)), {}, "image_too_large", "max_image_pixels is 50000000"),
        (Image.new("1", (1, 201)), {}, "invalid_image", "at most 200 times"),
        (with_many_scans(), {}, "invalid_image", "over 500 scans"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(given, limits, code, said):
    with pytest.raises(Reject, match=said) as refusal:
        read(given, **limits)
    assert refusal.value.status == 400
    assert refusal.value.json["error"]["code"] == code
    assert refusal.value.json["error"]["param"] == "here"


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_refused_or_gives_all_its_pixels(kind):
    chance, refused = random.Random(kind), 0
    for _ in range(100):
        file = bytearray(file_of(noise(0), kind))
        for _ in range(3):
            file[chance.randrange(200)] = chance.randrange(256)
        try:
            picture = read(bytes(file), max_image_pixels=10**6)
        except Reject:
            refused += 1
            continue
        with picture.pixels() as pixels:
            assert len(pixels) == 3 * picture.size[0] * picture.size[1]
    assert refused


def test_images_are_taken_in_each_apis_shape_and_keep_their_place():
    content = [
        {"type": "text", "text": "a"},
        {"type": "text", "text": "b"},
        {"type": "image_url", "image_url": "data:0"},
        {"type": "input_image", "image_url": "data:1"},
        "c",
        {"type": "image", "source": {"type": "base64", "data": "2"}},
    ]
    gemini = {"role": "user", "parts": [{"inlineData": {"mimeType": "a", "data": "3"}}]}
    result = {"type": "tool_result", "content": [{"type": "image", "source": {"url": "data:4"}}]}
    given = [{"role": "user", "content": content}, gemini, {"role": "user", "content": [result]}]
    messages = read_messages(given, None, False, marks := Marks())
    assert [each.url[-1] for each in marks.images] == list("01234")
    text = "|".join(message["content"] for message in messages)
    assert marks.split(text) == (["a\nb", "", "c", "|", "|", ""], [0, 1, 2, 3, 4])
    with pytest.raises(Reject, match=r"Image 5, in messages\[2\].content, is left out"):
        marks.split(text[:-5])
