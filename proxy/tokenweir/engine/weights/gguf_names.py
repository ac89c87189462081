"""Tell a repository's GGUF files apart by their names: the models, their parts, the projectors."""

import difflib
import re
from pathlib import PurePosixPath

from tokenweir.util.errors import StartupError

#: Taken when a repository has several and none is named, as llama.cpp and Ollama do.
_USUAL_QUANTIZATION = "Q4_K_M"
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_QUANTIZATION = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d(?:_[a-z\d]{1,3}(?![a-z\d]))*|B?FP?(?:16|32)|MXFP4(?:_MOE)?)"
    r"(?![a-z\d])",
    re.IGNORECASE,
)
# Files that go with a model: a head that drafts tokens, and the statistics for quantizing.
_COMPANION = re.compile(r"(^|/)(mtp-[^/]*|imatrix[^/]*)$")
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")


def is_projector(file: str) -> bool:
    return file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name.lower()


def parts_of(file: str) -> list[str]:
    """Every file of a split model, given any one of them."""
    if not (shard := _SHARD.search(file)):
        return [file]
    stem, count = file[: shard.start()], shard[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def choose_model(source: str, files: list[str], quantization: str | None = None) -> str:
    """The first part of the model that is meant. `source` is what errors call the place."""
    models = sorted(
        file
        for file in files
        if file.endswith(".gguf") and parts_of(file)[0] == file
        if not (is_projector(file) or _COMPANION.search(file))
    )
    if not models:
        raise StartupError(f"{source} has neither a GGUF model nor config.json with safetensors")
    fitting = _quantized_as(quantization or _USUAL_QUANTIZATION, models)
    if quantization and not fitting:
        # All are listed, since the name most like it may be of quite another precision.
        there = sorted({_quantization_of(each) or each for each in models})
        raise StartupError(f"{source} has no {quantization}; choose from {', '.join(there)}")
    models = fitting or models
    if len(models) > 1:
        raise StartupError(f"{source} has several models; add one of /{', /'.join(models)}")
    return models[0]


def choose_projector(model: str, files: list[str]) -> str | None:
    """The nearest to the model by folder and then by name, at the usual precision."""
    path = PurePosixPath(model)

    def distance(file: str) -> tuple[int, float, int]:
        likeness = difflib.SequenceMatcher(None, _bare_name(file), _bare_name(model)).ratio()
        kinds = [*_PROJECTOR_TYPES, kind := _quantization_of(file)]
        return path.parents.index(PurePosixPath(file).parent), -likeness, kinds.index(kind)

    near = [f for f in sorted(files) if is_projector(f) and PurePosixPath(f).parent in path.parents]
    return min(near, key=distance, default=None)


def projector_beside(model: str, files: list[str]) -> str | None:
    """In a folder that may hold any models. Another model's would load, and give nonsense.

    So a projector must have the model's name, or have none and no other model beside it.
    """
    name = _bare_name(model)
    models = [f for f in files if f.endswith(".gguf") and not is_projector(f)]
    is_alone = all(_bare_name(f) == name or _COMPANION.search(f) for f in models)
    names = {each: _bare_name(each).removesuffix("model") for each in files if is_projector(each)}
    fitting = [each for each, own in names.items() if (own in name if own else is_alone)]
    return choose_projector(model, fitting)


def _quantized_as(wanted: str, models: list[str]) -> list[str]:
    # Unsloth puts UD- before some, and people leave it out.
    for name in (_usual_spelling(wanted), f"UD-{_usual_spelling(wanted)}"):
        if found := [each for each in models if _quantization_of(each) == name]:
            return found
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
    return [each for each in models if ending.search(each)]


def _quantization_of(file: str) -> str:
    found = _QUANTIZATION.findall(file)
    return _usual_spelling(found[-1]) if found else ""


def _usual_spelling(quantization: str) -> str:
    return quantization.upper().replace("FP16", "F16").replace("FP32", "F32")


def _bare_name(file: str) -> str:
    stem = PurePosixPath(_SHARD.sub(".gguf", file)).stem
    return re.sub(r"mmproj|[\W_]", "", _QUANTIZATION.sub("", stem).lower())
