"""print a JSON Schema of the config file, for editors"""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    from tokenweir.config.schema import config_schema  # So that `serve` does not load it.

    print(json.dumps(config_schema(), indent=2))
