"""How many of a corpus's JSON Schemas the engine accepts, and the CPU time that preparing takes.

The corpus is JSONSchemaBench's `maskbench/data`: a file for each schema, with valid and invalid
instances. No model runs.
"""

import argparse
import collections
import json
import random
import statistics
import sys
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from schema_kit import WAYS, Held
from tokenweir.engine.grammar.matcher import STACK_SIZE
from tokenweir.util.errors import Reject


def measure(files, way):
    counts, seconds = collections.Counter(), []
    for file in files:
        case = json.loads(file.read_bytes())
        # A tool's arguments are an object.
        if way != "format" and "object" not in case["schema"].get("type", "object"):
            continue
        counts["schemas"] += 1
        began = time.process_time()
        try:
            held = Held(case["schema"], way)
        except Reject as refusal:
            print(f"  {file.name}: {refusal.message}")
            continue
        seconds.append(time.process_time() - began)
        counts["accepted"] += 1
        for test in case.get("tests", ()) if way == "format" else ():
            kind = "valid" if test["valid"] else "invalid"
            allowed = held.allows(test["data"])
            counts[kind] += 1
            counts[f"{kind} past the grammar"] += allowed
            counts[f"{kind} past the check too"] += allowed and not held.miss(test["data"])
    median, slow = (statistics.quantiles(seconds, n=100)[at] * 1000 for at in (49, 98))
    print(f"{way}: {dict(counts)}; CPU ms: median {median:.1f}, 99th percentile {slow:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skip", type=int, default=1000, help="the first 1000 guided the design")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.json"))
    random.Random(1).shuffle(files)
    threading.stack_size(STACK_SIZE)
    for way in WAYS:
        thread = threading.Thread(
            target=measure, args=(files[options.skip :][: options.count], way)
        )
        thread.start()
        thread.join()


if __name__ == "__main__":
    main()
