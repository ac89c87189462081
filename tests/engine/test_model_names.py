"""Models as people name them, and which of a repository's files each name means."""

import pytest

from tokenweir.config.load import config_from
from tokenweir.config.model_source import HubSource, hub_source
from tokenweir.engine.weights.gguf_names import choose_model, choose_projector
from tokenweir.util.errors import StartupError

FILES = [
    *(f"M-4B-{each}.gguf" for each in ("Q4_0", "Q4_0_4_4", "Q4_K", "Q4_K_M", "UD-Q4_K_M", "BF16")),
    *("M-4B-UD-Q4_K_XL.gguf", "M-4B.iq2_xs.gguf", "m-fp16.gguf", "M-4B-small.gguf"),
    *("Q8_0/M-4B-Q8_0-00001-of-00002.gguf", "Q8_0/M-4B-Q8_0-00002-of-00002.gguf"),
    *("mmproj-M-4B-Q8_0.gguf", "mmproj-M-4B-f16.gguf", "mtp-M-4B-Q4_0.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("model", "source", "listed_as"),
    [
        ("hf:o/r", HubSource("o/r"), "o/r"),
        ("hf://o/r/", HubSource("o/r"), "o/r"),
        ("hf:o/r:Q4_K_M", HubSource("o/r", quantization="Q4_K_M"), "o/r:Q4_K_M"),
        ("hf.co/o/r:Q8_0", HubSource("o/r", quantization="Q8_0"), "o/r:Q8_0"),
        ("hf.co/o/r:latest", HubSource("o/r"), "o/r"),
        ("hf.co/o/r:a.gguf", HubSource("o/r", "a.gguf"), "a"),
        ("hf:o/r/sub/a.gguf", HubSource("o/r", "sub/a.gguf"), "a"),
        ("https://huggingface.co/o/r?library=x#top", HubSource("o/r"), "o/r"),
        ("huggingface.co/o/r/tree/main", HubSource("o/r"), "o/r"),
        ("https://huggingface.co/o/r/blob/main/README.md", HubSource("o/r"), "o/r"),
        ("https://huggingface.co/o/r/tree/main/Q8_0", HubSource("o/r", folder="Q8_0"), "o/r:Q8_0"),
        ("https://huggingface.co/o/r?show_file_info=a.gguf", HubSource("o/r", "a.gguf"), "a"),
        ("https://hf.co/o/r/resolve/main/a%2B.gguf?download=1", HubSource("o/r", "a+.gguf"), "a+"),
        ("https://hf.co/o/r/blob/v2/a.gguf", HubSource("o/r", "a.gguf", revision="v2"), "a"),
    ],
)
def test_names_and_links(model, source, listed_as):
    assert hub_source(model) == source
    assert config_from(b"", model=model).backends["local"].model_id == listed_as


@pytest.mark.parametrize("model", ["hf:o", "https://huggingface.co/o", "https://example.com/o/r"])
def test_what_names_no_model_is_told_the_forms(model):
    with pytest.raises(StartupError, match="should be hf:OWNER/REPO, hf:OWNER/REPO:QUANT"):
        config_from(b"", model=model)


@pytest.mark.parametrize(
    ("quantization", "file"),
    [
        (None, "M-4B-Q4_K_M.gguf"),
        ("q4_0", "M-4B-Q4_0.gguf"),
        ("Q4_K", "M-4B-Q4_K.gguf"),
        ("UD-Q4_K_M", "M-4B-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "M-4B-UD-Q4_K_XL.gguf"),
        ("IQ2_XS", "M-4B.iq2_xs.gguf"),
        ("F16", "m-fp16.gguf"),
        ("small", "M-4B-small.gguf"),
        ("Q8_0", "Q8_0/M-4B-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quantization_picks_its_file(quantization, file):
    assert choose_model("hf:o/r", FILES, quantization) == file
    assert choose_projector(file, FILES) == "mmproj-M-4B-f16.gguf"


def test_fp16_is_f16_and_a_missing_quantization_lists_the_others():
    files = ["M-Q4_0.gguf", "M-Q6_K.gguf", "M-f16.gguf"]
    assert choose_model("hf:o/r", files, "fp16") == "M-f16.gguf"
    with pytest.raises(StartupError, match="no Q8_0; choose from F16, Q4_0, Q6_K"):
        choose_model("hf:o/r", files, "Q8_0")


def test_a_projector_is_never_the_model_and_goes_with_the_nearest_one():
    assert choose_model("hf:o/r", ["a.mmproj-Q4_K_M.gguf", "a-Q8_0.gguf"]) == "a-Q8_0.gguf"
    with pytest.raises(StartupError, match="has neither a GGUF model"):
        choose_model("hf:o/r", ["mmproj-F16.gguf"])
    projectors = ["mmproj-V-2B-f16.gguf", "mmproj-V-7B-Q8_0.gguf", "other/mmproj-V-7B-f16.gguf"]
    assert choose_projector("V-7B-Q4_0.gguf", projectors) == projectors[1]
    assert choose_projector("other/V-2B-Q4_0.gguf", projectors) == projectors[2]
    assert choose_projector("a.gguf", ["a.gguf"]) is None


def test_sizes_in_tokens_take_a_unit():
    source = b"backends: {a: {model: 'hf:o/r', context: 32k, cache_tokens: 0.5M}}"
    options = config_from(source).backends["a"]
    assert repr((options.context, options.cache_tokens)) == "(32768, 524288)"
    for wrong in (b"32kb", b"0.3k"):
        with pytest.raises(StartupError, match="a number of tokens, such as 4096 or 32k"):
            config_from(source.replace(b"32k", wrong))


async def test_the_names_of_embedded_backends_are_listed_as_their_models_are(proxy, random_gguf):
    backends = {name: {"model": str(random_gguf), "context": 512} for name in ("one", "two")}
    listed = (await (await proxy(backends=backends)).get("/v1/models")).json["data"]
    assert [each["id"] for each in listed] == [random_gguf.stem, "one", "two"]
    assert {each["owned_by"] for each in listed} == {"tokenweir"}
