"""Write a small vision model and its projector, with llama.cpp's own converter.

The arguments are a Python that has PyTorch and transformers, and the folder to write to.
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from build_llama_server import fetch_source, run


def main(python, target):
    weights = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"])
    Path(target).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        convert = (python, fetch_source(folder) / "convert_hf_to_gguf.py", weights)
        for name, flags in (("smolvlm", ()), ("mmproj-smolvlm", ("--mmproj",))):
            run(*convert, *flags, "--outtype", "q8_0", "--outfile", Path(target, f"{name}.gguf"))


if __name__ == "__main__":
    main(*sys.argv[1:])
