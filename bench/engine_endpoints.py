"""Time the engine's endpoints besides plain chat, behind the default chain, beside llama-server.

One client sends each request to the two servers in turn. The figures are medians.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import time

from servers import TOKENWEIR, find_llama_server, started
from tokenweir.engine.llama.hardware import cpu_cores
from tokenweir.engine.weights.download import gguf_for

CHAT = "hf:ibm-granite/granite-4.0-350m"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the of a river stone light many people city old small walks under green night".split()  # noqa: SIM905
DRY = {"dry_multiplier": 0.8, "dry_penalty_last_n": 512, "xtc_probability": 0.5}


def text(chance, words):
    return " ".join(chance.choices(WORDS, k=words))


def turns(chance, count):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text(chance, 10 + count)} for n in range(count)]
    return {"model": "m", "messages": messages}


def generating(**fields):
    return {"max_tokens": 8, "ignore_eos": True, "cache_prompt": False} | fields


def infill(chance, words):
    return generating(input_prefix=text(chance, words), input_suffix=text(chance, words // 3))


def pairs(chance, count, words):
    return {"query": text(chance, 8), "documents": [text(chance, words) for _ in range(count)]}


def sampling(chance, **fields):
    return generating(prompt=text(chance, 8), max_tokens=16, **fields)


#: By model: each load's path, its size, and what makes its body.
LOADS = {
    CHAT: [
        ("/tokenize", "10 words", lambda c: {"content": text(c, 10)}),
        ("/tokenize", "20,000 words", lambda c: {"content": text(c, 20_000)}),
        ("/detokenize", "10 tokens", lambda c: {"tokens": c.choices(range(256, 9000), k=10)}),
        (
            "/detokenize",
            "20,000 tokens",
            lambda c: {"tokens": c.choices(range(256, 9000), k=20_000)},
        ),
        ("/apply-template", "1 turn", lambda c: turns(c, 1)),
        ("/apply-template", "101 turns", lambda c: turns(c, 101)),
        ("/v1/messages/count_tokens", "1 turn", lambda c: turns(c, 1)),
        ("/v1/messages/count_tokens", "101 turns", lambda c: turns(c, 101)),
        ("/v1/responses/input_tokens", "10 words", lambda c: {"model": "m", "input": text(c, 10)}),
        ("/infill", "16 words", lambda c: infill(c, 12)),
        ("/infill", "400 words", lambda c: infill(c, 300)),
        ("/completion", "DRY and XTC", lambda c: sampling(c, **DRY)),
        ("/completion", "Mirostat", lambda c: sampling(c, mirostat=2)),
    ],
    RERANKER: [
        ("/v1/rerank", "1 of 10 words", lambda c: pairs(c, 1, 10)),
        ("/v1/rerank", "50 of 20 words", lambda c: pairs(c, 50, 20)),
        ("/v1/rerank", "16 of 300 words", lambda c: pairs(c, 16, 300)),
    ],
}
FLAGS = {CHAT: ("-c", 8192, "-cram", 0), RERANKER: ("--reranking", "-c", 4096, "-cram", 0)}


def seconds_for(connection, path, body):
    began = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    reply = response.read()
    took = time.perf_counter() - began
    assert response.status == 200, reply[:300]
    return took


def compare(servers, path, make, seconds):
    """The median milliseconds of each server."""
    chance, times = random.Random(0), [[] for _ in servers]
    with contextlib.ExitStack() as stack:
        hosts = (server.url.removeprefix("http://") for server in servers)
        opened = [http.client.HTTPConnection(host, timeout=120) for host in hosts]
        for connection in opened:
            stack.callback(connection.close)
        deadline = time.monotonic() + seconds
        while len(times[0]) < 3 or (time.monotonic() < deadline and len(times[0]) < 1000):
            body = json.dumps(make(chance)).encode()
            for connection, own in zip(opened, times, strict=True):
                own.append(seconds_for(connection, path, body))
    return [1000 * statistics.median(own[1:]) for own in times]  # The first warms up.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each load")
    parser.add_argument("--only", default="", help="the loads that have this in their paths")
    arguments = parser.parse_args()
    print(f"{'':45} {'tokenweir':>12} {'llama-server':>12}")
    for model, loads in LOADS.items():
        if not (loads := [each for each in loads if arguments.only in each[0]]):
            continue
        gguf = gguf_for(model)
        theirs = (find_llama_server(), "-m", gguf, "-ngl", 999, "-t", cpu_cores(), *FLAGS[model])
        with started(*TOKENWEIR, "serve", "--model", gguf) as ours, started(*theirs) as other:
            for path, size, make in loads:
                here, there = compare([ours, other], path, make, arguments.seconds)
                name = f"{path}, {size}"
                print(f"{name:45} {here:9.2f} ms {there:9.2f} ms {there / here:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
