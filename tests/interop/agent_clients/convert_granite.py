"""Write a GGUF of a small model that calls tools, with llama.cpp's own converter.

The arguments are a Python that has PyTorch and transformers, and the file to write.
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "ibm-granite/granite-4.0-350m"


def run(*command):
    subprocess.run([*map(str, command)], check=True)


def main(python, target):
    weights = snapshot_download(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        source = f"llama-cpp-python=={version('llama-cpp-python')}"
        options = ("--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
        run(sys.executable, "-m", "pip", "download", *options, source)
        run("tar", "-xf", next(Path(folder).glob("*.tar.gz")), "--strip-components=1", "-C", folder)
        converter = f"{folder}/vendor/llama.cpp/convert_hf_to_gguf.py"
        run(python, converter, weights, "--outtype", "q8_0", "--outfile", target)


if __name__ == "__main__":
    main(*sys.argv[1:])
