import subprocess
import sys
import tomllib

import pytest


def python(*arguments, cwd):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("given", "name", "target"),
    [
        ("deep/tokenweir-pirateTalk", "pirate_talk", "tokenweir_pirate_talk:PirateTalk"),
        ("rewrite", "rewrite", "tokenweir_rewrite:MyRewrite"),
    ],
)
def test_the_package_passes_its_tests_and_its_config_loads(tmp_path, given, name, target):
    assert python("tokenweir", "new-plugin", given, cwd=tmp_path).returncode == 0
    folder = tmp_path / given
    assert "2 passed" in python("pytest", cwd=folder).stdout
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"tokenweir": {name: target}}
    # What installing it would leave behind.
    (info := folder / "made-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: made\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[tokenweir]\n{name} = {target}\n")
    checked = python("tokenweir", "check", "config.yaml", cwd=folder)
    assert f"translate_dialect > {name}" in checked.stdout


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("2fast", "start with a letter"),
        ("cache", "is taken"),
        ("plugins", "is taken"),
        ("mine", "not empty"),
    ],
)
def test_nothing_is_written_for_a_name_that_will_not_do(tmp_path, given, said):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("kept")
    result = python("tokenweir", "new-plugin", given, cwd=tmp_path)
    assert result.returncode == 1 and said in result.stderr
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["kept"]
