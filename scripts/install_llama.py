"""Install llama-cpp-python into the running Python, compiled once for this machine.

The wheel is cached, so further checkouts and environments install in seconds. CMAKE_ARGS adds
flags of your own (for example -DGGML_VULKAN=ON) and turns the CUDA detection off.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenweir" / "wheels"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The engine loads libllama, ggml and, for images, libmtmd: no video and no command-line helpers.
LEAN_FLAGS = ["-DMTMD_VIDEO=OFF", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_ALL_WARNINGS=OFF"]
#: What CMake includes in each of these projects.
INCLUDES = {"llama.cpp": HERE / "lean.cmake", "ggml": HERE / "prefetch.cmake"}


def pinned_requirement() -> str:
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]
    extra: list[str] = project["optional-dependencies"]["embedded"]
    return next(line for line in extra if line.startswith("llama-cpp-python"))


def nvidia_gpus() -> list[str]:
    """One 'name, compute capability' for each GPU that the driver answers for."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return sorted(set(answer.stdout.splitlines())) if answer.returncode == 0 else []


def choose_target(gpus: list[str]) -> tuple[str, list[str]]:
    """What to build for, in words and as CMake flags."""
    if own := os.environ.get("CMAKE_ARGS"):
        return f"CMAKE_ARGS={own}", shlex.split(own)
    if sys.platform == "darwin":
        return "Metal", []
    if not gpus:
        return "the CPU (no NVIDIA GPU found)", []
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    if not nvcc:
        return f"the CPU ({gpus[0]} is here, but the CUDA toolkit's nvcc is not)", []
    return f"CUDA ({'; '.join(gpus)})", ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}"]


def cpu_features() -> str:
    """The build uses this processor's own instructions, and a home folder may be shared."""
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.M)
    return found[0] if found else platform.processor()


def compile_wheel(requirement: str, flags: list[str], folder: Path) -> None:
    includes = [f"-DCMAKE_PROJECT_{name}_INCLUDE={path}" for name, path in INCLUDES.items()]
    flags = [*LEAN_FLAGS, *includes, *flags]
    environment = {**os.environ, "CMAKE_ARGS": shlex.join(flags)}
    log_path = folder.with_suffix(".log")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch, log_path.open("w") as log:
        command = [*PIP, "wheel", "-v", "--no-deps", "--no-cache-dir", "-w", scratch]
        command += ["--no-binary", "llama-cpp-python", requirement]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as build:
            shown = 0
            for line in build.stdout or ():
                log.write(line)
                step = re.match(r"\s*\[(\d+)/(\d+)\]", line)
                if step and (tenths := 10 * int(step[1]) // int(step[2])) > shown:
                    shown = tenths
                    seconds = time.monotonic() - started
                    print(f"  {step[1]} of {step[2]} files, {seconds:.0f} s", flush=True)
        if build.returncode:
            log.flush()
            print(*log_path.read_text().splitlines()[-25:], sep="\n", file=sys.stderr)
            sys.exit(
                f"llama-cpp-python did not compile; the whole log is {log_path}. It needs a C++17 "
                "compiler. CMAKE_ARGS=-DGGML_CUDA=OFF builds for the CPU alone."
            )
        folder.mkdir(exist_ok=True)
        for wheel in Path(scratch).glob("*.whl"):
            wheel.replace(folder / wheel.name)


def main() -> None:
    requirement = pinned_requirement()
    gpus = nvidia_gpus()
    target, flags = choose_target(gpus)
    recipe = [requirement, LEAN_FLAGS, flags, *(path.read_text() for path in INCLUDES.values())]
    identity = repr((recipe, gpus, platform.libc_ver(), cpu_features()))
    folder = CACHE / hashlib.sha256(identity.encode()).hexdigest()[:16]
    stamp = Path(sys.prefix, "llama-cpp-python.build")
    if stamp.exists() and stamp.read_text() == folder.name:
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.whl")):
        print(f"Installing llama.cpp for {target} from {folder}", flush=True)
    else:
        print(f"Compiling llama.cpp for {target}.", flush=True)
        print(f"This takes minutes, once; the result is kept in {folder}", flush=True)
        compile_wheel(requirement, flags, folder)
    wheel = next(folder.glob("*.whl"))
    subprocess.run([*PIP, "install", "-q", "--no-deps", "--force-reinstall", wheel], check=True)
    stamp.write_text(folder.name)


if __name__ == "__main__":
    main()
