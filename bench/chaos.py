"""Many streams over three replicas, while replicas are killed and the config is reloaded.

Exits with status 1 unless every promise held. Linux only, since it reads /proc.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from servers import TOKENWEIR, free_port, started

KEY = {"Authorization": "Bearer chaos"}
HARMLESS = ("complete", "hung up", "cut, with an error event")
# One replica survives each round of killing, so only a request that spans two can lose all three.
BETWEEN_KILLS = 10
OUT_OF_RETRIES = "502, having lost every replica over two rounds of killing"


async def one_request(session, url, number, chance):
    """What became of it, in words."""
    token, count, streamed = f"<{number}>", chance.randrange(10, 60), chance.random() < 0.95
    body = {"messages": [{"role": "user", "content": token}], "user": token}
    body |= {"max_tokens": count, "stream": streamed}
    data, began = b"", time.monotonic()
    try:
        async with asyncio.timeout(chance.uniform(0, 2) if chance.random() < 0.1 else None):
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                async for piece in response.content.iter_any():
                    data += piece
    except TimeoutError:
        return "hung up"
    except aiohttp.ClientError as error:
        return f"broke off with {type(error).__name__}"
    tokens = re.findall(r"<\d+>", data.decode())
    if set(tokens) - {token} or len(tokens) > count:
        return "got tokens that were not its own"
    if response.status == 502 and time.monotonic() - began > BETWEEN_KILLS:
        return OUT_OF_RETRIES
    if not tokens:
        return f"failed having received nothing, with status {response.status}"
    if len(tokens) == count and (data.endswith(b"data: [DONE]\n\n") or not streamed):
        return "complete"
    last = data.splitlines()[-2]
    return "cut, with an error event" if b'"error"' in last else "cut, with no error"


async def client(session, url, numbers, until, outcomes):
    await asyncio.sleep(random.random() * 5)
    while time.monotonic() < until:
        number = next(numbers)
        outcomes[await one_request(session, url, number, random.Random(number))] += 1


class Replicas(contextlib.ExitStack):
    def __init__(self, pace):
        super().__init__()
        self.ports, self.pace, self.running = [free_port() for _ in range(3)], pace, {}
        self.callback(lambda: [self.kill(port) for port in list(self.running)])

    def start(self, port):
        script = Path(__file__).with_name("chaos_replica.py")
        self.running[port] = subprocess.Popen(
            [sys.executable, script, f"--port={port}", f"--pace={self.pace}"]
        )

    def kill(self, port):
        self.running[port].kill()
        self.running.pop(port).wait()


async def keep_killing(replicas, events):
    """One or two at a time, so that there is always one left."""
    chance = random.Random(0)
    while True:
        await asyncio.sleep(BETWEEN_KILLS)
        victims = chance.sample(replicas.ports, chance.choice([1, 1, 2]))
        for port in victims:
            replicas.kill(port)
            events["replicas killed"] += 1
            await asyncio.sleep(chance.uniform(0, 3))
        for port in victims:
            replicas.start(port)


async def keep_reloading(server, configure):
    for balance in itertools.cycle(["prefix", "round_robin", "least_busy"]):
        await asyncio.sleep(7)
        configure(balance)
        server.process.send_signal(signal.SIGHUP)


def footprint(pid):
    """Megabytes resident and open descriptors, of the proxy's whole tree."""
    tree = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    pages = sum(int(Path(f"/proc/{each}/statm").read_text().split()[1]) for each in tree)
    return pages * resource.getpagesize() / 1e6, sum(len(os.listdir(f"/proc/{p}/fd")) for p in tree)


async def run(server, replicas, configure, arguments):
    outcomes, events, samples = collections.Counter(), collections.Counter(), []
    numbers, until = itertools.count(), time.monotonic() + arguments.seconds
    options = {"connector": aiohttp.TCPConnector(limit=0), "headers": KEY}
    _, idle_descriptors = footprint(server.process.pid)
    async with aiohttp.ClientSession(**options) as session:
        trouble = asyncio.gather(keep_killing(replicas, events), keep_reloading(server, configure))
        load = asyncio.gather(
            *(
                client(session, server.url, numbers, until, outcomes)
                for _ in range(arguments.streams)
            )
        )
        while time.monotonic() < until:
            samples.append(footprint(server.process.pid))
            await asyncio.sleep(1)
        await load
        trouble.cancel()
        await asyncio.gather(trouble, return_exceptions=True)
    await asyncio.sleep(10)  # Until idle connections to the replicas have been dropped.
    async with aiohttp.ClientSession(headers=KEY) as session:
        metrics = await (await session.get(f"{server.url}/metrics")).text()
    events["reloads"] = server.output.count("Reloaded")
    events["retries"] = int(total(metrics, "retries_total"))
    return outcomes, events, samples, total(metrics, "requests_in_flight"), idle_descriptors


def total(metrics, name):
    return sum(map(float, re.findall(rf"^tokenweir_{name}\b.* (\S+)$", metrics, re.MULTILINE)))


def judge(server, outcomes, events, samples, in_flight, idle_descriptors):
    fifth = len(samples) // 5
    fifths = [samples[n * fifth : (n + 1) * fifth] for n in range(5)]
    memory, descriptors = (
        [statistics.median(sample[at] for sample in part) for part in fifths] for at in (0, 1)
    )
    _, left_open = footprint(server.process.pid)
    for name, count in [*outcomes.most_common(), *events.items()]:
        print(f"{count:8} {name}")
    print("MB resident, by fifths of the run:", *(f"{each:.0f}" for each in memory))
    print("Descriptors, by fifths of the run:", *(f"{each:.0f}" for each in descriptors))
    print(
        f"Descriptors before and after: {idle_descriptors}, {left_open}; in flight: {in_flight:g}"
    )
    promises = {
        "each request ended properly": set(outcomes) <= {*HARMLESS, OUT_OF_RETRIES},
        "running out of retries was rare": outcomes[OUT_OF_RETRIES] < outcomes.total() / 1000,
        "there was chaos": all(events.values()) and all(outcomes[each] for each in HARMLESS),
        "nothing is in flight": in_flight == 0,
        "memory is flat after the first fifth": memory[-1] < 1.1 * memory[1],
        # Health checks keep a connection to each replica, and a scrape has just used one.
        "descriptors were given back": left_open <= idle_descriptors + 10,
        "nothing went wrong inside": "Traceback" not in server.output,
    }
    for promise, held in promises.items():
        print("held  " if held else "BROKEN", promise)
    return all(promises.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--pace", type=float, default=0.2, help="seconds between tokens")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with Replicas(arguments.pace) as replicas, tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")

        def configure(balance):
            urls = [f"127.0.0.1:{port}" for port in replicas.ports]
            key = {"key": "chaos", "max_concurrent": 2 * arguments.streams}
            keys = {"backends": {"pool": {"url": urls, "balance": balance}}, "keys": {"load": key}}
            config.write_text(json.dumps(keys | {"workers": arguments.workers}))

        configure("least_busy")
        for port in replicas.ports:
            replicas.start(port)
        with started(*TOKENWEIR, "serve", config) as server:
            time.sleep(2)
            sys.exit(not judge(server, *uvloop.run(run(server, replicas, configure, arguments))))


if __name__ == "__main__":
    main()
