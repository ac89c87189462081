"""Subcommands that come with plugins: `tokenweir NAME CONFIG` gets the config's NAME entries."""

import argparse
import importlib.metadata
from pathlib import Path

from tokenweir.config.load import read_source
from tokenweir.config.plugins import plugins_named
from tokenweir.config.typed_yaml import Node
from tokenweir.util.errors import StartupError


class PluginCommand:
    """It looks like a module of this folder."""

    def __init__(self, point: importlib.metadata.EntryPoint) -> None:
        self._name, self._module = point.name, point.load()
        self.__doc__ = self._module.__doc__

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("config", type=Path, help="a YAML config file")
        self._module.add_arguments(parser)

    def run(self, arguments: argparse.Namespace) -> None:
        file = arguments.config
        if not (entries := plugins_named(Node.parse(read_source(file), file), self._name)):
            raise StartupError(f"{file} does not list {self._name} among its plugins")
        self._module.run(arguments, entries)


def installed() -> dict[str, PluginCommand]:
    points = importlib.metadata.entry_points(group="tokenweir.commands")
    return {point.name: PluginCommand(point) for point in points}
