"""From what the config names to a GGUF file on disk."""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tokenweir.config.model_source import HubSource, hub_source
from tokenweir.engine.weights.gguf_names import (
    choose_model,
    choose_projector,
    is_projector,
    parts_of,
    projector_beside,
)
from tokenweir.util.errors import StartupError, suggest

log = logging.getLogger("tokenweir")
# Part of each cached file's name: raise it when the converter's output changes.
_CONVERSION = 1
_LISTING_SECONDS = 30
_DESCRIBES_MODEL = ("config.json", "generation_config.json", "model.safetensors.index.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
_DESCRIBES_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", *_TEMPLATES)
_DESCRIBES_POOLING = ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json")
_CANNOT_WRITE = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS),
    *(errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST),
}


def gguf_for(model: str, with_projector: bool = True) -> Path:
    """`with_projector` also downloads the projector for images, if the repository has one."""
    source = hub_source(model)
    if is_projector(file := (source.file or "") if source else model):
        raise StartupError(f"{file} is a projector for images; name the model that it goes with")
    if source:
        return _from_hub(source, with_projector)
    path = Path(model)
    if path.is_dir() and not (path / "config.json").exists():
        return path / choose_model(model, [each.name for each in path.iterdir()])
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file())
        state = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        return _converted(path.resolve().name, repr(state), lambda: path)
    with path.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            raise StartupError(f"{path} is not a GGUF file; for safetensors, name their folder")
    return path


def projector_for(model: str, path: Path, mmproj: str) -> Path | None:
    """`path` is the GGUF that `model` led to."""
    if mmproj == "off":
        return None
    if mmproj != "auto":
        source = hub_source(mmproj)
        if source is None:
            return Path(mmproj)
        return _in_hub_cache(source) or _download(source.repo, [source.file or ""], source.revision)
    # A download's folder has the files of one repository alone.
    choose = choose_projector if hub_source(model) else projector_beside
    found = choose(path.name, [each.name for each in path.parent.glob("*.gguf")])
    return path.with_name(found) if found else None


def _converted(name: str, identity: str, folder: Callable[[], Path]) -> Path:
    """The cached conversion of `folder()`, which is called only if there is none yet."""
    target = _cache_path(name, identity)
    if os.path.exists(target):
        return target
    from tokenweir.engine.weights.convert import convert

    with _writing_to(target.parent, "XDG_CACHE_HOME"), _open_lock(target) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            source, partial = folder(), target.with_suffix(".partial")
            log.info("Converting %s, once, to %s", name, target)
            try:
                convert(source, partial, name)
                with partial.open("rb") as written:
                    os.fsync(written.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    return target


def _open_lock(target: Path) -> IO[str]:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_suffix(".lock").open("w")


def _cache_path(name: str, identity: str, ending: str = "-Q8_0.gguf") -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(os.fsencode(f"{_CONVERSION} {identity}")).hexdigest()[:12]
    return home / "tokenweir" / "models" / f"{name}-{digest}{ending}"


def _from_hub(source: HubSource, with_projector: bool) -> Path:
    """A model that has run once is found without asking the hub, so that it starts offline."""
    repo, name = source.repo, source.repo.partition("/")[2]
    identity = f"{repo}@{source.revision}" if source.revision else repo
    may_convert = not (source.file or source.folder) and (
        (source.quantization or "Q8_0").upper() == "Q8_0"
    )
    if may_convert and os.path.exists(converted := _cache_path(name, identity)):
        return converted
    from huggingface_hub import constants, model_info

    # A link to the file that this name led to. Its ending says whether the projector came too.
    whole = _cache_path(name, f"{source} {constants.HF_HUB_CACHE}", ".link")
    chosen = whole if with_projector else whole.with_suffix(".alone")
    if link := next(filter(os.path.exists, (whole, chosen)), None):
        return link.readlink()
    downloaded = _in_hub_cache(source)
    try:
        with _hub_errors(repo):
            info = model_info(repo, revision=source.revision, timeout=_LISTING_SECONDS)
    except StartupError:
        if downloaded:
            return downloaded
        raise
    files = [each.rfilename for each in info.siblings or ()]
    weights = [each for each in files if re.fullmatch(r"model[^/]*\.safetensors", each)]
    if weights and "config.json" in files:
        if may_convert:
            return _converted(name, identity, lambda: _checkpoint(repo, files, weights, info.sha))
        if not any(each.endswith(".gguf") for each in files) and source.quantization:
            raise StartupError(
                f"{repo} has only safetensors, which convert to Q8_0; leave out "
                f":{source.quantization}, or name a repository of GGUF files"
            )
    wanted = [each for each in files if with_projector or not is_projector(each)]
    path = _hub_gguf(source, wanted, downloaded)
    with contextlib.suppress(OSError):  # Without the link, the next start asks the hub again.
        chosen.parent.mkdir(parents=True, exist_ok=True)
        _link(chosen, path.absolute())
    return path


def _checkpoint(repo: str, files: list[str], weights: list[str], revision: str | None) -> Path:
    from tokenweir.engine.weights.convert import check_convertible

    log.info("Downloading %s", repo)
    wanted = _DESCRIBES_MODEL + _DESCRIBES_TOKENIZER + _DESCRIBES_POOLING
    folder = _download(repo, [each for each in wanted if each in files], revision).parent
    check_convertible(folder)  # Before gigabytes of weights.
    _download(repo, weights, revision)
    return folder


def _in_hub_cache(source: HubSource) -> Path | None:
    """The named file, if some program has downloaded all of its parts."""
    import huggingface_hub

    with _hub_errors(source.repo):
        cached = [
            huggingface_hub.try_to_load_from_cache(source.repo, each, revision=source.revision)
            for each in (parts_of(source.file) if source.file else ())
        ]
    is_whole = cached and all(isinstance(each, str) for each in cached)
    return Path(str(cached[0])) if is_whole else None


def _hub_gguf(source: HubSource, files: list[str], downloaded: Path | None) -> Path:
    """Download the model, and its projector for images if there is one."""
    repo, revision = source.repo, source.revision
    inside = [each for each in files if Path(each).is_relative_to(source.folder)]
    file = source.file or choose_model(f"hf:{repo}", inside, source.quantization)
    if not downloaded:
        if file not in files:
            there = [each for each in files if each.endswith(".gguf") and not is_projector(each)]
            raise StartupError(f"{repo} has no file {file}; {suggest(file, there)}")
        log.info("Downloading %s from %s", file, repo)
    path = downloaded or _download(repo, parts_of(file), revision)
    if projector := choose_projector(file, files):
        log.info("Downloading %s from %s", projector, repo)
        fetched = _download(repo, [projector], revision)
        if fetched.parent != path.parent:  # The engine looks for it beside the model.
            with _hub_errors(repo):
                _link(path.with_name(fetched.name), fetched.resolve())
    return path


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    with contextlib.suppress(FileExistsError):  # Another engine has just made the same one.
        link.symlink_to(target)


def _download(repo: str, files: list[str], revision: str | None) -> Path:
    """Fetch the files, each with a progress bar, and return the path of the first."""
    import huggingface_hub

    with _hub_errors(repo):
        paths = [huggingface_hub.hf_hub_download(repo, each, revision=revision) for each in files]
    return Path(paths[0])


@contextlib.contextmanager
def _writing_to(cache: Path, setting: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Hugging Face's Xet downloader gives the system's error only as text.
        as_text = re.search(r"\(os error (\d+)\)", str(error))
        number = int(as_text[1]) if as_text else getattr(error, "errno", None)
        if number not in _CANNOT_WRITE:
            raise
        problem = f"cannot write to the model cache {cache}: {os.strerror(number)}"
        raise StartupError(f"{problem}; set {setting} to use another folder") from None


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        with _writing_to(Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE"):
            yield
    except StartupError:
        raise
    except Exception as error:
        if isinstance(error, errors.GatedRepoError):
            problem = "it is gated; accept its terms on huggingface.co and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError):
            problem = "there is no such repository; if it is private, set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = "it has no such branch, tag or commit"
        else:
            problem = str(error.__cause__ or error).strip().partition("\n")[0] or repr(error)
        raise StartupError(f"cannot get {repo} from Hugging Face: {problem}") from None
