"""write a plugin package to start from, with its test"""

import argparse
import keyword
import re
import string
from pathlib import Path

import tokenweir
from tokenweir.config.plugins import installed
from tokenweir.util.errors import StartupError

_TEMPLATES = Path(__file__).with_name("templates")
_FILES = {
    "pyproject.toml": "pyproject.toml.template",
    "README.md": "README.md.template",
    ".gitignore": "gitignore.template",
    "config.yaml": "config.yaml.template",
    "tokenweir_$name/__init__.py": "plugin.py.template",
    "tests/test_$name.py": "test.py.template",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=Path, help="the plugin's name, and the folder to make for it")


def run(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.name
    names = _names_from(folder.name)
    try:
        if folder.exists() and any(folder.iterdir()):
            raise StartupError(f"{folder} is there already and is not empty; choose another name")
        for path, template in _FILES.items():
            file = folder / string.Template(path).substitute(names)
            file.parent.mkdir(parents=True, exist_ok=True)
            text = (_TEMPLATES / template).read_text(encoding="utf-8")
            file.write_text(string.Template(text).substitute(names), encoding="utf-8")
            print(f"wrote {file}")
    except OSError as error:
        raise StartupError(f"cannot write {folder}: {error.strerror}") from None
    print(f"\nNext, in {folder}:\n  pytest\n  pip install -e .\n  tokenweir serve config.yaml")


def _names_from(given: str) -> dict[str, str]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", given):
        raise StartupError(
            f"{given!r} cannot be a plugin's name; start with a letter, "
            "and join words of letters and digits with - or _"
        )
    words = re.split(r"[-_]|(?<=[a-z])(?=[A-Z])", given)
    if len(words) > 1 and words[0].lower() == "tokenweir":
        del words[0]
    name = "_".join(words).lower()
    # The package of a plugin called `plugins` would take the place of the built-ins'.
    if name in (*installed(), "defaults", "plugins"):
        raise StartupError(f"the name {name} is taken; see `tokenweir plugins`, and choose another")
    class_name = "".join(map(str.capitalize, words))
    if not class_name.isidentifier() or class_name in (*keyword.kwlist, *tokenweir.__all__):
        class_name = f"My{class_name}"
    return {"name": name, "project": f"tokenweir-{name.replace('_', '-')}", "Class": class_name}
