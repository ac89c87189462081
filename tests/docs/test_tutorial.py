"""Follow the tutorial in an empty folder and a new environment, as its reader would."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:Replace `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def commands_and_output(page):
    commands, output = [], []
    for file, language, text in BLOCK.findall(page):
        if file:
            commands.append(f"cat > {file} <<'END'\n{text}END")
        elif language == "console":
            lines = text.splitlines()
            commands += [line[2:] for line in lines if line.startswith("$ ")]
            output += [line for line in lines if not line.startswith("$ ")]
        else:
            commands.append(text)
    return "\n".join(commands), output


@pytest.mark.model
@pytest.mark.timeout(900)
def test_the_tutorial_ends_with_a_real_models_stream_changed(tmp_path):
    for name in ("proxy", "plugins", "scripts", "pyproject.toml", "README.md", "LICENSE"):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, tmp_path / "tokenweir" / name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    page = (ROOT / "docs" / "tutorial.md").read_text().replace(":8000", f":{port}")
    script, shown = commands_and_output(page.replace("serve config", f"serve --port {port} config"))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as shell,
    ):
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = log.read_text()
    assert shell.returncode == 0, printed[-3000:]
    assert re.findall(r'(?m)^"content".*', printed) == shown
