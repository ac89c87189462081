"""Each of zod's types, as a format and as a tool."""

import json
import shutil
import subprocess
from pathlib import Path

from schema_kit import WAYS, Held


def test_a_value_that_zod_takes_can_be_written_and_passes_the_check(tool, subtests):
    # Node looks for packages beside the script.
    script = shutil.copy(Path(__file__).with_name("zod_schemas.mjs"), tool("node"))
    cases = json.loads(subprocess.check_output(["node", script]))
    assert cases
    for case in cases:
        for way in WAYS:
            with subtests.test(f"{case['name']}, {way}"):
                held = Held(case["schema"], way)
                if case["value"]:
                    held.assert_takes(case["value"])
