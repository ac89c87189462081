"""All that a config is made from, so that each process can make the same one."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tokenweir.config import plugins
from tokenweir.config.load import config_from, read_source
from tokenweir.config.model import Config
from tokenweir.plugin_host import plugin_code
from tokenweir.util.errors import StartupError


@dataclass(frozen=True)
class ConfigSource:
    file: Path | None
    upstream: str | None = field(default=None, repr=False)
    model: str | None = None
    #: What the command line says about `listen`.
    listen: dict[str, Any] = field(default_factory=dict)
    text: bytes = field(default=b"", repr=False)

    def read(self) -> Self:
        """With the file as it is now."""
        return dataclasses.replace(self, text=read_source(self.file))

    def make(self) -> Config:
        plugin_code.forget()
        plugins.installed.cache_clear()
        config = config_from(self.text, self.file, upstream=self.upstream, model=self.model)
        try:
            config.listen = dataclasses.replace(config.listen, **self.listen)
        except ValueError as error:
            raise StartupError(f"--{error}") from None
        config.check_exposure()
        return config
