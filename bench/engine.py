"""Time the embedded engine, behind the default chain, beside other servers on the same GGUF.

llama-server is taken from $LLAMA_SERVER, .tools or the PATH, and runs once for each set of flags.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

import engine_editing
import engine_loads
from servers import TOKENWEIR, find_llama_server, started
from tokenweir.engine.llama.hardware import cpu_cores
from tokenweir.engine.weights.download import gguf_for

NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15"
#: Each set of flags, with words from the names of the loads that it may be the best for.
FLAGS = {
    "-np {slots} -kvu": [""],
    "-np {slots} -kvu {ngram}": ["busy", "rename", "paragraph", "stor", "agents"],
    "-np {slots} -kvu --spec-type ngram-mod": ["rename", "paragraph", "agents"],
    "-np {slots}": ["streams", "stories", "agents"],
    "-np 1": ["1 streams", "shared", "JSON", "stor"],
    "-np 1 -t 1": ["busy"],
}


def start_servers(stack, arguments):
    model, slots = gguf_for(arguments.model), 2 if arguments.agents else max(8, *arguments.clients)
    config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
    local = {"model": str(model)} | ({"slots": slots} if slots > 8 else {})
    config.write_text(json.dumps({"backends": {"local": local}}))
    servers = {"tokenweir": stack.enter_context(started(*TOKENWEIR, "serve", config))}
    print(*(line for line in servers["tokenweir"].output.splitlines() if "  backend" in line))
    loads = {"tokenweir": [""]}
    for flags in arguments.flags if (program := find_llama_server()) else ():
        name = f"llama-server {flags.format(slots=slots, ngram='ngram-simple')}"
        usual = (
            "-m",
            model,
            "-c",
            (6144 if arguments.agents else 2048) * slots,
            "-ngl",
            999,
            "-t",
            cpu_cores(),
        )
        given = flags.format(slots=slots, ngram=NGRAM).split()
        servers[name] = stack.enter_context(started(program, *usual, *given))
        loads[name] = FLAGS.get(flags, [""])
    return servers, loads


async def measure(load, url, seed):
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        return await load(session, url, random.Random(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--words", type=int, default=16, help="in each stream's prompt")
    parser.add_argument("--system-words", type=int, default=1000, help="in the shared prompt")
    parser.add_argument("--flags", nargs="*", default=list(FLAGS), help="for llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=10, help="seconds a load and server")
    parser.add_argument("--only", nargs="*", help="the loads that have any of these in their names")
    parser.add_argument("--agents", action="store_true", help="the agent run, and no other load")
    parser.add_argument("--seed", default="", help="for other texts")
    arguments = parser.parse_args()
    streams = functools.partial(engine_loads.streams, words=arguments.words)
    loads = {
        **{
            f"{n} streams, tokens/s": functools.partial(streams, clients=n)
            for n in arguments.clients
        },
        "1 stream beside a busy process, tokens/s": functools.partial(
            engine_loads.beside_a_busy_process, words=arguments.words
        ),
        "shared prompt, s": functools.partial(
            engine_loads.shared_prompt, words=arguments.system_words
        ),
        "JSON object, s": engine_loads.json_object,
        "a function with a rename, tokens/s": engine_editing.rename,
        "a paragraph with a word changed, tokens/s": engine_editing.copy,
        "a story, tokens/s": engine_editing.story,
        "two stories together, tokens/s": engine_editing.two_stories,
    }
    if arguments.agents:
        loads = {"two agents, ten turns each, s": engine_editing.two_agents}
    with contextlib.ExitStack() as stack:
        servers, suited = start_servers(stack, arguments)
        for server in servers.values():
            asyncio.run(measure(engine_loads.warm_up, server.url, "warm"))
        for title, load in loads.items():
            if any(part in title for part in arguments.only or [""]):
                names = [name for name, parts in suited.items() if any(p in title for p in parts)]
                compare(
                    title, load, {name: servers[name] for name in names}, arguments, arguments.seed
                )


def compare(title, load, servers, arguments, texts=""):
    """Interleaved rounds. A server that has used up its patience sits the rest out."""
    figures, spent = {name: [] for name in servers}, dict.fromkeys(servers, 0.0)
    for number in range(arguments.rounds):
        seed = f"{title} {number}{texts}"
        for name, server in servers.items():
            if spent[name] < arguments.patience:
                began = time.monotonic()
                figures[name].append(asyncio.run(measure(load, server.url, seed)))
                spent[name] += time.monotonic() - began
    print(title)
    for name, each in figures.items():
        median = statistics.median(each)
        # Round by round, since both the text and the machine's speed differ between rounds.
        ratios = [ours / its for ours, its in zip(figures["tokenweir"], each, strict=False)]
        ahead = statistics.median(ratios) ** (1 if "tokens/s" in title else -1)
        spread = f"{min(each):.4g} to {max(each):.4g} in {len(each)} rounds"
        print(f"  {name:46} {median:8.4g}  tokenweir is {ahead:.2f}x  ({spread})", flush=True)


if __name__ == "__main__":
    main()
