"""Conversations over two real llama-servers, under each way of balancing."""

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

from engine_loads import text
from servers import TOKENWEIR, find_llama_server, started
from tokenweir.engine.weights.download import gguf_for


async def turn(session, url, messages):
    """The reply's text, the seconds to its start, and its usage."""
    body = {"messages": messages, "max_tokens": 12, "ignore_eos": True, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, first, said = time.perf_counter(), None, ""
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                said += "".join(each["delta"].get("content") or "" for each in chunk["choices"])
                first = first or time.perf_counter() - began
    return said, first, chunk["usage"]


async def converse(url, arguments):
    """Two users at a time speak, in a random order. Returns the figures of all later turns."""
    order, results, at_once = random.Random(0), [], asyncio.Semaphore(2)
    chats = [[] for _ in range(arguments.conversations)]

    async def speak(messages):
        async with at_once:
            messages.append({"role": "user", "content": text(order, arguments.words)})
            said, first, usage = await turn(session, url, messages)
            messages.append({"role": "assistant", "content": said})
            if len(messages) > 2:
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                results.append((first, cached, usage["prompt_tokens"]))

    async with aiohttp.ClientSession() as session:
        for _ in range(arguments.turns):
            await asyncio.gather(*map(speak, order.sample(chats, len(chats))))
    return zip(*results, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--words", type=int, default=100, help="in each of the user's turns")
    arguments = parser.parse_args()
    model, slots = gguf_for("hf:HuggingFaceTB/SmolLM2-135M-Instruct"), arguments.conversations
    command = (find_llama_server(), "-m", model, "-t", 1, "-np", slots, "-c", 2048 * slots)
    print("| balance | cached share of later prompts | first token, mean ms | slowest |")
    for balance in ("round_robin", "least_busy", "prefix"):
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(started(*command)).url for _ in range(2)]
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
            config.write_text(json.dumps({"backends": {"two": {"url": urls, "balance": balance}}}))
            proxy = stack.enter_context(started(*TOKENWEIR, "serve", config))
            firsts, cached, prompts = asyncio.run(converse(proxy.url, arguments))
        share, mean = sum(cached) / sum(prompts), statistics.mean(firsts) * 1000
        print(f"| {balance} | {share:.0%} | {mean:.0f} | {max(firsts) * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    main()
