"""load a config and its plugins; serve nothing"""

import argparse
from pathlib import Path

from tokenweir.config.describe import describe_config
from tokenweir.config.load import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML config file")


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    config.check_exposure()
    print(f"{arguments.config} is valid\n{describe_config(config)}")
