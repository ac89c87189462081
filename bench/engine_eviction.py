"""Time the next turn of a conversation that others have pushed out of the KV cache."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

from engine import compare
from engine_loads import stream, text, timed
from servers import TOKENWEIR, find_llama_server, started
from tokenweir.engine.llama.hardware import cpu_cores
from tokenweir.engine.weights.download import gguf_for

CACHE_TOKENS, WORDS = 2048, 1450


async def next_turn(session, url, chance):
    """Seconds to the one token of its reply."""
    talk, other = ([{"role": "user", "content": text(chance, WORDS)}] for _ in range(2))
    for each in (talk, other):
        await stream(session, url, each, 1)
    talk += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    return await timed(stream(session, url, talk, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=20, help="seconds a server")
    arguments = parser.parse_args()
    model = gguf_for(arguments.model)
    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
        local = {"model": str(model), "cache_tokens": CACHE_TOKENS}
        config.write_text(json.dumps({"backends": {"local": local}}))
        servers = {"tokenweir": stack.enter_context(started(*TOKENWEIR, "serve", config))}
        if program := find_llama_server():
            # Its own host cache is on by default.
            flags = ("-m", model, "-c", CACHE_TOKENS, "-np", 1, "-ngl", 999, "-t", cpu_cores())
            servers["llama-server"] = stack.enter_context(started(program, *flags))
        compare("the next turn of an evicted conversation, s", next_turn, servers, arguments)


if __name__ == "__main__":
    main()
