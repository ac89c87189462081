"""The settings of a `url` backend whose server tokenweir starts and stops."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from yarl import URL

from tokenweir.config.backend import IdleTime
from tokenweir.net import proxy_env
from tokenweir.net.url import Address
from tokenweir.process.keeper import ServerCommand
from tokenweir.util.units import Period

#: The keys that mean nothing without `command`.
NEED_COMMAND = ("env", "preload", "idle_unload", "start_timeout")
_SECRET_NAME = re.compile(r"(key|token|secret|password|credentials?|^-hft)$", re.IGNORECASE)
# A value may be several keys with commas between them, or a key after its scheme.
_AROUND_KEYS = re.compile(r"^(?:Bearer|Basic|Token) +|\s*,\s*", re.IGNORECASE)
_SHORTEST_SECRET = 6


@dataclass(kw_only=True)
class CommandOptions:
    #: The program that serves `url`, and its arguments. It is started on first use, with no shell.
    command: list[str] | None = field(default=None, repr=False)
    #: Environment variables for the command, besides the proxy's own.
    env: dict[str, str] = field(default_factory=dict, repr=False)
    #: Run the command at start-up, not on first use.
    preload: bool = False
    #: Seconds without a request, after which the server is stopped.
    idle_unload: IdleTime | None = None
    #: Seconds that the server may take to become ready.
    start_timeout: Period = 600

    def server_command(
        self, folder: Path, address: Address, health_path: str, interval: float, held: list[str]
    ) -> ServerCommand:
        """`held` are the backend's other secrets. Raises ValueError about the command."""
        arguments = list(map(_with_home, self.command or ()))
        env = {name: _with_home(value) for name, value in self.env.items()}
        if os.name != "posix":
            raise ValueError("needs process groups; on Windows, run tokenweir under WSL")
        if not arguments or not arguments[0]:
            raise ValueError("is empty; write a list, such as [llama-server, --port, 9001]")
        if re.search(r"\s", arguments[0]) and not os.path.isfile(folder / arguments[0]):
            raise ValueError(
                "no shell splits it, so write a list with an item for each argument, "
                "such as [llama-server, --port, 9001]"
            )
        if re.match(r"\w+=", arguments[0]):
            raise ValueError("must start with a program; put variables under `env`")
        if any("\0" in each for each in (*arguments, *self.env, *self.env.values())):
            raise ValueError("neither it nor `env` can hold a null character")
        if any(not name or "=" in name for name in self.env):
            raise ValueError("write each variable of its `env` as `NAME: value`")
        # llama-server and SGLang may list their models while they are still loading.
        paths = [health_path, "/health"] if health_path == "/v1/models" else [health_path]
        url = URL(address.url)
        host = url.raw_host or ""
        values = (*held, *_named_as_secrets(arguments, os.environ | env))
        secrets = {part for value in values for part in (value, *_AROUND_KEYS.split(value))}
        return ServerCommand(
            arguments,
            env,
            str(folder),
            host,
            url.port or 0,
            f"{'localhost' if proxy_env.is_loopback(host) else host}:{url.port}",
            url.scheme == "https",
            [address.join(path).raw_path for path in paths],
            self.start_timeout,
            interval,
            self.preload,
            self.idle_unload,
            sorted(each for each in secrets if len(each) >= _SHORTEST_SECRET),
        )


def _with_home(text: str) -> str:
    return os.path.expanduser(text) if text.startswith("~/") else text


def _named_as_secrets(arguments: list[str], env: dict[str, str]) -> Iterator[str]:
    """The values of `--api-key X`, `--api-key=X`, `HF_TOKEN=X` and the like."""
    flags = [pair for pair in itertools.pairwise(arguments) if pair[0][:1] == "-"]
    assignments = [each.partition("=")[::2] for each in arguments]
    for name, value in (*flags, *assignments, *env.items()):
        if _SECRET_NAME.search(name) and not value.startswith(("/", "--")):
            yield value


def is_installed(command: ServerCommand) -> bool:
    program = command.arguments[0]
    program = os.path.join(command.folder, program) if os.sep in program else program
    return bool(shutil.which(program, path=command.env.get("PATH")))
