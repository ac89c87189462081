"""Measure the CPU time that the proxy, with the default chain, spends on a request or a chunk.

Linux only. The proxy gets one core; the load and a mock upstream share another.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
from asyncio import gather
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from mock_upstream import CHUNKS, PACED_CHUNKS, encode
from servers import TOKENWEIR, free_port, started


@dataclass
class Case:
    name: str
    body: dict
    requests: int
    clients: int = 16
    #: How many times the marker must be in each reply. The figure is for one of these.
    units: int = 1
    marker: bytes = b" word"
    path: str = "/v1/chat/completions"
    #: A plain router has no such feature, so is not measured on it.
    needs_plugins: bool = False


def chat(content, **fields):
    return {"model": "mock", "messages": [{"role": "user", "content": content}], **fields}


def agent_request(turns):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    function = {"description": "Reads a file. " * 20, "parameters": parameters}
    tools = [{"type": "function", "function": {"name": f"t{n}", **function}} for n in range(20)]
    messages = [{"role": "user", "content": "Fix the failing test."}]
    for turn in range(turns):
        arguments = {"name": "t0", "arguments": '{"path": "src/main.py"}'}
        call = {"id": f"call{turn}", "type": "function", "function": arguments}
        result = '    if total > limit:\n        raise ValueError("over")\n' * 36
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"model": "mock", "messages": messages, "tools": tools}


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000_000}}]
BURST = chat("burst", stream=True)
CASES = [
    Case("small request", chat("Hello"), 3000),
    Case("agent request", agent_request(50), 600),
    Case("2,000 messages", agent_request(1000), 30, clients=2),
    Case("image", chat(IMAGE), 6, clients=1),
    Case(
        "embeddings, 256 rows of 1,024",
        {"model": "mock", "input": ["a"] * 256},
        20,
        clients=2,
        marker=b'"usage"',
        path="/v1/embeddings",
    ),
    Case("a chunk, 128 at once", BURST, 400, units=CHUNKS),
    Case(
        "the same, with metric comments",
        BURST | {"nvext": {"annotations": ["llm_metrics"]}},
        300,
        units=CHUNKS,
        needs_plugins=True,
    ),
    Case(
        "the same, with response_fields",
        BURST | {"response_fields": ["choices/message/content"]},
        200,
        units=CHUNKS,
        needs_plugins=True,
    ),
    Case("a chunk, 200 streams paced at 20 ms", chat("paced", stream=True), 400, 200, PACED_CHUNKS),
]


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


async def measure(server, case):
    """Microseconds of CPU for each unit."""
    body, remaining = encode(case.body), iter(range(case.requests))
    headers = {"Content-Type": "application/json"}

    async def client(session):
        for _ in remaining:
            data = io.BytesIO(body) if len(body) > 2**20 else body
            async with session.post(server.url + case.path, data=data, headers=headers) as response:
                reply = await response.read()
            if response.status != 200 or reply.count(case.marker) != case.units:
                raise RuntimeError(f"{case.name}: {response.status} {reply[:300]}")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = cpu_seconds(server.process.pid)
        await gather(*(client(session) for _ in range(case.clients)))
        return (cpu_seconds(server.process.pid) - before) * 1e6 / case.requests / case.units


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-router", metavar="COMMAND", help="measure this peer as well")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases with this in their name")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    pinned = ("taskset", "-c", cores[-1])

    with contextlib.ExitStack() as stack:
        mock = Path(__file__).with_name("mock_upstream.py")
        url = stack.enter_context(started(sys.executable, mock)).url
        commands = {"tokenweir": (*TOKENWEIR, "serve", "--upstream", url)}
        if arguments.vllm_router:
            quiet = (
                "--host",
                "127.0.0.1",
                "--log-level",
                "warning",
                "--prometheus-port",
                free_port(),
            )
            commands["vllm-router"] = (arguments.vllm_router, "--worker-urls", url, *quiet)
        servers = {
            name: stack.enter_context(started(*pinned, *command))
            for name, command in commands.items()
        }
        print(f"| µs of CPU | {' | '.join(servers)} |")
        for case in (case for case in CASES if arguments.only in case.name):
            rounds = {name: [] for name in servers if name == "tokenweir" or not case.needs_plugins}
            for _ in range(arguments.rounds + 1):
                for name, figures in rounds.items():
                    figures.append(uvloop.run(measure(servers[name], case)))
            # The first round warms up.
            medians = [f"{statistics.median(figures[1:]):,.1f}" for figures in rounds.values()]
            size = len(encode(case.body)) // 1000
            name = f"{case.name} ({size:,} kB)" if size > 9 else case.name
            print(f"| {name} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
