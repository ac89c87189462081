"""The ways in which people name a model on Hugging Face."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

_HUB = re.compile(r"hf:(//)?|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_NAME = re.compile(
    r"(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?::(?P<tag>[\w.-]+)|/(?:blob|resolve|tree|raw)/(?P<revision>[^/]+)(?:/(?P<path>.+))?"
    r"|/(?P<file>.+\.gguf))?"
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    file: str | None = None
    #: Such as Q4_K_M.
    quantization: str | None = None
    #: Where in the repository to look, if no file is named.
    folder: str = ""
    #: None is the main branch.
    revision: str | None = None

    @property
    def model_id(self) -> str:
        if self.file:
            return PurePosixPath(self.file).name.removesuffix(".gguf")
        return ":".join(filter(None, (self.repo, self.quantization or self.folder)))


def hub_source(model: str) -> HubSource | None:
    """None for a local path. Raises ValueError for a name that is neither."""
    start = _HUB.match(model)
    if start is None and not re.match(r"https?://", model):
        return None
    link = urlsplit("/" + model[start.end() if start else 0 :])
    name = start and _NAME.fullmatch(link.path.strip("/"))
    if not name:
        raise ValueError(
            f"{model} should be hf:OWNER/REPO, hf:OWNER/REPO:QUANTIZATION, "
            "hf:OWNER/REPO/FILE.gguf, or a link to a model on huggingface.co"
        )
    tag, path = name["tag"] or "", unquote(name["path"] or name["file"] or "")
    # The model's page opens a file's details without leaving the page.
    path = parse_qs(link.query).get("show_file_info", [path])[0]
    revision = None if name["revision"] in (None, "main") else unquote(name["revision"])
    if (file := tag or path).endswith(".gguf"):
        return HubSource(name["repo"], file, revision=revision)
    folder = path if link.path.split("/")[3:4] == ["tree"] else ""
    quantization = None if tag in ("", "latest") else tag
    return HubSource(name["repo"], None, quantization, folder, revision)
