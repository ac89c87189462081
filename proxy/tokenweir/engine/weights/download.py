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

from tokenweir.config.engine import HUB_SOURCE
from tokenweir.util.errors import StartupError, suggest

log = logging.getLogger("tokenweir")
# Part of each cached file's name: raise it when the converter's output changes.
_CONVERSION = 1
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_DESCRIBES_MODEL = ("config.json", "generation_config.json", "model.safetensors.index.json")
_DESCRIBES_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_DESCRIBES_POOLING = ("modules.json", "1_Pooling/config.json")
_CANNOT_WRITE = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS),
    *(errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST),
}


def gguf_for(model: str) -> Path:
    if source := HUB_SOURCE.fullmatch(model):
        repo, file = source["repo"], source["file"]
        return _hub_gguf(repo, file) if file else _hub_repo(repo)
    path = Path(model)
    if path.is_dir() and not (path / "config.json").exists():
        return path / _only_gguf(model, [each.name for each in path.iterdir()])
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file())
        state = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        return _converted(path.resolve().name, repr(state), lambda: path)
    with path.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            raise StartupError(f"{path} is not a GGUF file; for safetensors, name their folder")
    return path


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


def _cache_path(name: str, identity: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(os.fsencode(f"{_CONVERSION} {identity}")).hexdigest()[:12]
    return home / "tokenweir" / "models" / f"{name}-{digest}-Q8_0.gguf"


def _hub_repo(repo: str) -> Path:
    name = repo.partition("/")[2]
    # Without asking the hub, so that a model that has run once starts offline.
    if os.path.exists(cached := _cache_path(name, repo)):
        return cached
    import huggingface_hub

    with _hub_errors(repo):
        info = huggingface_hub.model_info(repo)
    files = [each.rfilename for each in info.siblings or ()]
    weights = [each for each in files if re.fullmatch(r"model[^/]*\.safetensors", each)]
    if not weights or "config.json" not in files:
        return _hub_gguf(repo, _only_gguf(f"hf:{repo}", files))

    def download() -> Path:
        from tokenweir.engine.weights.convert import check_convertible

        log.info("Downloading %s", repo)
        wanted = _DESCRIBES_MODEL + _DESCRIBES_TOKENIZER + _DESCRIBES_POOLING
        described = [each for each in wanted if each in files]
        folder = _download(repo, described, info.sha).parent
        check_convertible(folder)  # Before gigabytes of weights.
        _download(repo, weights, info.sha)
        return folder

    return _converted(name, repo, download)


def _hub_gguf(repo: str, file: str) -> Path:
    import huggingface_hub

    files = [file]
    if shards := _SHARD.search(file):
        stem, count = file[: shards.start()], shards[1]
        files = [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]
    with _hub_errors(repo):
        cached = [huggingface_hub.try_to_load_from_cache(repo, each) for each in files]
    if all(isinstance(each, str) for each in cached):
        return Path(str(cached[0]))
    log.info("Downloading %s from %s", file, repo)
    return _download(repo, files)


def _download(repo: str, files: list[str], revision: str | None = None) -> Path:
    """Fetch the files, each with a progress bar, and return the path of the first."""
    import huggingface_hub

    paths = []
    with _hub_errors(repo):
        for file in files:
            try:
                paths.append(huggingface_hub.hf_hub_download(repo, file, revision=revision))
            except huggingface_hub.errors.RemoteEntryNotFoundError:
                there = [f for f in huggingface_hub.list_repo_files(repo) if f.endswith(".gguf")]
                raise StartupError(f"{repo} has no file {file}; {suggest(file, there)}") from None
    return Path(paths[0])


def _only_gguf(source: str, files: list[str]) -> str:
    models = sorted(
        file
        for file in files
        if file.endswith(".gguf") and (not _SHARD.search(file) or "-00001-of-" in file)
    )
    if not models:
        raise StartupError(f"{source} has neither a GGUF file nor config.json with safetensors")
    if len(models) > 1:
        raise StartupError(f"{source} has several models; add one of /{', /'.join(models)}")
    return models[0]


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
        else:
            problem = str(error.__cause__ or error).strip().partition("\n")[0] or repr(error)
        raise StartupError(f"cannot get {repo} from Hugging Face: {problem}") from None
