"""The settings that name a projector or an adapter."""

import os

import pytest

from tokenweir.config.engine import AdapterOptions
from tokenweir.config.load import load_config
from tokenweir.hub.hosted_engine import identity_of
from tokenweir.util.errors import StartupError


def loaded(folder, settings):
    for name in ("base.gguf", "a.gguf"):
        (folder / name).touch()
    (folder / "config.yaml").write_text(
        f"backends:\n  local:\n    model: base.gguf\n    {settings}"
    )
    return load_config(folder / "config.yaml").backends["local"]


def test_files_are_found_from_the_configs_folder(tmp_path):
    adapters = "adapters: {a: a.gguf, b: {model: 'hf:o/r/b.gguf', scale: 0.5}}"
    options = loaded(tmp_path, f"mmproj: a.gguf\n    {adapters}")
    assert options.mmproj == (path := str(tmp_path / "a.gguf"))
    assert options.adapters == {
        "a": AdapterOptions(path),
        "b": AdapterOptions("hf:o/r/b.gguf", 0.5),
    }


@pytest.mark.parametrize("settings", ["mmproj: a.gguf", "adapters: {a: a.gguf}"])
def test_a_reload_notices_a_file_that_was_replaced(tmp_path, settings):
    before = identity_of(options := loaded(tmp_path, settings))
    os.utime(tmp_path / "a.gguf", (0, 0))
    assert identity_of(options) != before


@pytest.mark.parametrize("spelling", ["off", "false", "no"])
def test_the_projector_can_be_turned_off(tmp_path, spelling):
    assert loaded(tmp_path, f"mmproj: {spelling}").mmproj == "off"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("mmproj: missing.gguf", r":4: backends.local.mmproj: .*missing.gguf must be a GGUF file"),
        ("mmproj: hf:owner/repo", "must be a GGUF file"),
        ("adapters: {a: .}", r"adapters.a: .* must be a GGUF file"),
        ("adapters: {a: {model: 'hf:x'}}", r"adapters.a.model: hf:x should be"),
        ("adapters: {a: }", "adapters.a: model is missing"),
        ("adapters: {base: a.gguf}", "base is the name of the model itself"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, settings, said):
    with pytest.raises(StartupError, match=said):
        loaded(tmp_path, settings)
