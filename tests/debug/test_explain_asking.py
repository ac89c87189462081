"""`explain` shows a further request under the hook that made it."""

import json
import subprocess
from pathlib import Path

from harness import REQUEST
from servers import TOKENWEIR

CASCADE = Path(__file__).parents[2] / "examples" / "cascade.py"


def test_a_further_request_is_shown_under_its_parent(tmp_path):
    config = {"backends": {"m": {"mock": True}}, "plugins": [{str(CASCADE): {"cheap": "small"}}]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    def explain(*flags):
        command = [*TOKENWEIR, "explain", tmp_path / "config.yaml", "-", *flags]
        return subprocess.check_output(command, input=json.dumps(REQUEST), text=True)

    held = explain()
    assert held.count("would get") == 2 and '|         "model": "small"' in held
    trace = json.loads(explain("--send", "--json"))
    (further,) = trace["further"]
    (step,) = [each for each in trace["sections"][0]["steps"] if each["what"] == "asks"]
    assert (step["who"], step["further"]) == (str(CASCADE), further["summary"]["id"])
    assert further["summary"]["parent"] == trace["summary"]["id"]
    assert (further["summary"]["outcome"], trace["summary"]["outcome"]) == ("ok", "answered")
