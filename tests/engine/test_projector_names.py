"""Which projector in a folder is taken for a model's own."""

import pytest

from tokenweir.engine.weights.download import projector_for


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-Q4_K_M", "mmproj-a-f16", "mmproj-a-f16"),
        ("a-Q4_K_M", "a-Q8_0 mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("a-Q4_K_M-00001-of-00002", "a-Q4_K_M-00002-of-00002 mmproj-F16", "mmproj-F16"),
        ("ggml-model-Q4_K_M", "mmproj-model-f16", "mmproj-model-f16"),
        ("llava-7b.Q4_0", "b llava-7b-mmproj-model-f16", "llava-7b-mmproj-model-f16"),
        ("gemma-4b", "gemma-12b mmproj-gemma-12b mmproj-gemma-4b", "mmproj-gemma-4b"),
        ("Qwen2.5-7B", "mmproj-Qwen2.5-VL-7B", None),
        ("a", "b mmproj-F16", None),
        ("a", "", None),
    ],
)
def test_a_projector_is_found_only_if_it_is_the_models_own(tmp_path, model, others, expected):
    for name in (model, *others.split()):
        (tmp_path / f"{name}.gguf").touch()
    path = tmp_path / f"{model}.gguf"
    found = projector_for(str(path), path, "auto")
    assert (found and found.stem) == expected
    assert projector_for(str(path), path, "off") is None
