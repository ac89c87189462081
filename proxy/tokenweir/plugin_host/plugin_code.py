"""The operator's own Python files that plugins came from, which a reload reads anew."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_PYTHON_AND_WE = {Path(contextlib.__file__).parent, Path(__file__).parents[1]}

#: Including those that failed to load, since mending them is the next change to expect.
files: set[Path] = set()
_modules: dict[str, str | None] = {}


@contextlib.contextmanager
def noting_imports() -> Iterator[None]:
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            spec = getattr(sys.modules[name], "__spec__", None)
            path = Path(spec.origin) if spec and spec.origin else Path()
            is_fixed = _LIBRARY_FOLDERS & set(path.parts) or _PYTHON_AND_WE & set(path.parents)
            if spec and path.suffix == ".py" and not is_fixed:
                files.add(path)
                _modules[name] = spec.cached


def forget() -> None:
    """The plugins that are running keep the code that they have."""
    while _modules:
        name, bytecode = _modules.popitem()
        sys.modules.pop(name, None)
        # Python would miss an edit of the same length within the same second.
        if bytecode:
            with contextlib.suppress(OSError):
                Path(bytecode).unlink()
    importlib.invalidate_caches()
