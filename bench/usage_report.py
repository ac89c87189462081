"""How long `tokenweir usage` takes on a million rows, from the start of its process."""

import argparse
import contextlib
import random
import subprocess
import tempfile
import time
from pathlib import Path

from servers import TOKENWEIR
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import Database, Row

KEYS, MODELS, BATCH = 20, 10, 10_000
REPORTS = ["", "--by model", "--by day", "--since 7d", "--since 7d --by key,model,day --csv"]


def fill(folder, rows, days):
    chance, step = random.Random(0), days * 86_400_000 / rows
    first = time.time() * 1000 - rows * step

    def row(n):
        names = f"team-{chance.randrange(KEYS)}", f"model-{chance.randrange(MODELS)}"
        about = ("up", "chat", None, "ok", 200, 900, 0)
        return Row(int(first + n * step), f"{n:021x}", *names, *about, 4000, 3000, 200, 0.0002)

    with contextlib.closing(Database(Address("usage.db", folder), is_writing=True)) as database:
        for start in range(0, rows, BATCH):
            database.add([row(n) for n in range(start, min(rows, start + BATCH))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=90)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        fill(folder := Path(name), arguments.rows, arguments.days)
        size = (folder / "usage.db").stat().st_size / 1e6
        print(f"{arguments.rows:,} rows of {KEYS} keys and {MODELS} models: {size:.0f} MB")
        runs = [("UTC", flags) for flags in REPORTS] + [("Asia/Kolkata", "--by day")]
        for zone, flags in runs:
            (config := folder / "config.yaml").write_text(f"plugins: [usage: {{timezone: {zone}}}]")
            began = time.perf_counter()
            command = [*TOKENWEIR, "usage", config, *flags.split()]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{time.perf_counter() - began:5.2f} s  tokenweir usage {flags} ({zone})")


if __name__ == "__main__":
    main()
