"""The `tokenweir` command. It imports little at first, since a signal may come at any moment."""

import sys

from tokenweir.process.signals import signals


def main() -> None:
    try:
        if sys.argv[1:2] == ["serve"]:
            signals.install()
        from tokenweir.cli import dispatch

        dispatch.run()
    except KeyboardInterrupt:
        sys.exit(130)
