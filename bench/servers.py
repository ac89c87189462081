"""Start servers on loopback and stop them again. The tests use this too."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

TOKENWEIR = [sys.executable, "-m", "tokenweir"]
TOOLS = Path(__file__).parent.parent / ".tools"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_llama_server():
    """One that `make bench` built from the engine's own source comes first."""
    folders = [TOOLS / "llama-server" / "bin", os.environ["PATH"], TOOLS / "llama" / "bin"]
    found = shutil.which("llama-server", path=os.pathsep.join(map(str, folders)))
    return os.environ.get("LLAMA_SERVER") or found


@contextlib.contextmanager
def started(*command, ready_path="/health", port_flag="--port", port=None, patience=280, **popen):
    """Run a command with a free port added, unless it has `port`, until `ready_path` answers."""
    added = [] if port else [port_flag, str(port := free_port())]
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*map(str, command), *added]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, **popen)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + patience
            while not (_answers(server.url + ready_path) if ready_path else _listens(port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{arguments} did not start:\n{server.output[-3000:]}")
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _listens(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


def _answers(url):
    try:
        with _DIRECT.open(url, timeout=5):
            return True
    except urllib.error.HTTPError as refusal:
        refusal.close()
    except OSError:
        pass
    return False
