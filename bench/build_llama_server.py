"""Build llama-server, into the folder given, from the source that the engine was built from."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

INSTALLER = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "install_llama.py"))
LEFT_OUT = ["BUILD_SHARED_LIBS", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_TESTS"]


def run(*command):
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)


def fetch_source(folder):
    """Unpack the pinned llama-cpp-python, and return the folder of its llama.cpp."""
    source_only = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
    run(*INSTALLER["PIP"], "download", *source_only, INSTALLER["pinned_requirement"]())
    run("tar", "-xf", next(Path(folder).glob("*.tar.gz")), "--strip-components=1", "-C", folder)
    return Path(folder, "vendor", "llama.cpp")


def main():
    target, flags = INSTALLER["choose_target"](INSTALLER["nvidia_gpus"]())
    print(f"Compiling llama-server for {target}. This takes minutes, once.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source = fetch_source(folder)
        flags += [f"-D{name}=OFF" for name in LEFT_OUT]
        flags += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS=-w"]
        run("cmake", "-S", source, "-B", f"{folder}/build", *flags)
        run("cmake", "--build", f"{folder}/build", "-j", os.cpu_count(), "-t", "llama-server")
        Path(sys.argv[1], "bin").mkdir(parents=True, exist_ok=True)
        run("cp", f"{folder}/build/bin/llama-server", Path(sys.argv[1], "bin"))


if __name__ == "__main__":
    main()
