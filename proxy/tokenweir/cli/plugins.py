"""list the installed plugins, with hooks and options"""

import argparse

from tokenweir.config.describe import describe_installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    print(describe_installed())
