"""Time the embedded engine, behind the default chain, beside llama-server on the same GGUF.

llama-server is taken from $LLAMA_SERVER or the PATH, and left out if there is none.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from servers import TOKENWEIR, find_llama_server, started
from tokenweir.engine.sources import gguf_for

WORDS = ["river", "stone", "market", "engine", "winter", "garden", "letter", "bridge", "signal"]


async def stream_once(session, url, prompt, tokens):
    """Returns the time to the first text, and the prompt's size."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began, first, usage = time.perf_counter(), None, {}
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if first is None and b'"content":"' in line:
                first = time.perf_counter() - began
            if b'"usage"' in line:
                usage = json.loads(line[6:])["usage"]
    if usage.get("completion_tokens") != tokens:
        raise RuntimeError(f"{url} gave {usage}, not {tokens} tokens")
    return first, usage["prompt_tokens"]


async def one_round(url, clients, arguments, seed):
    # No two prompts are alike, so that neither server gains from a cache.
    chance = random.Random(seed)
    prompts = [" ".join(chance.choices(WORDS, k=arguments.words)) for _ in range(clients)]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        results = await asyncio.gather(
            *(stream_once(session, url, prompt, arguments.tokens) for prompt in prompts)
        )
        speed = clients * arguments.tokens / (time.perf_counter() - began)
    return speed, *map(statistics.median, zip(*results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--words", type=int, default=32, help="in each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, slots = gguf_for(arguments.model), max(arguments.clients)

    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
        config.write_text(
            json.dumps({"backends": {"local": {"model": str(model), "slots": slots}}})
        )
        servers = {"tokenweir": stack.enter_context(started(*TOKENWEIR, "serve", config))}
        if llama_server := find_llama_server():
            options = ("-m", model, "-np", slots, "-c", 16384, "-kvu", "-ngl", 999)
            servers["llama-server"] = stack.enter_context(started(llama_server, *options))
        print(*(line for line in servers["tokenweir"].output.splitlines() if "  backend" in line))
        print("| clients | server | prompt tokens | output tokens/s | first token, ms |")
        for clients in arguments.clients:
            rounds = {name: [] for name in servers}
            for number in range(arguments.rounds + 1):
                for name, server in servers.items():
                    seed = f"{clients} {number}"
                    rounds[name].append(
                        asyncio.run(one_round(server.url, clients, arguments, seed))
                    )
            for name, (_warm_up, *results) in rounds.items():
                speed, first, prompt = map(statistics.median, zip(*results, strict=True))
                row = f"{clients} | {name} | {prompt:.0f} | {speed:.0f} | {first * 1000:.0f}"
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
