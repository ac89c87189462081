"""Many streams, while replicas are killed, processes freeze, reloads hang and clients misbehave.

Exits with status 1 unless every promise held. Linux only, since it reads /proc.
"""

import argparse
import asyncio
import json
import re
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

import chaos_trouble as trouble
from chaos_clients import SEND_TIMEOUT, Clients
from chaos_verdict import Findings, judge
from random_model import write_random_model
from servers import TOKENWEIR, started


async def run(server, replicas, configure, arguments):
    found, worker_freezes, began = Findings(), [], time.monotonic()
    events, faults, until = found.events, found.faults, began + arguments.seconds
    spans = {"engine": [], **({"worker": worker_freezes} if arguments.workers > 1 else {})}
    events.update({f"{kind}s frozen": 0 for kind in spans} | {"keys revoked": 0})
    _, found.descriptors_before = trouble.footprint(server.process.pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = Clients(session, server.url, until, worker_freezes)
        troubles = asyncio.gather(
            trouble.cap_memory(server, arguments.memory_mb, found.samples, faults),
            trouble.keep_killing(replicas, events),
            trouble.keep_reloading(server, configure, clients.status_of, events, faults),
            *(trouble.keep_freezing(server, *each, events, faults) for each in spans.items()),
        )
        load = asyncio.gather(
            clients.ask_steadily(clients.polite),
            *(clients.keep_asking(clients.load) for _ in range(arguments.streams)),
            *(clients.keep_asking(clients.engine, 0.5) for _ in range(2)),
            *(clients.keep_asking(clients.stalling) for _ in range(arguments.stalling)),
            *(clients.keep_asking(clients.large, 10) for _ in range(arguments.large)),
        )
        await asyncio.sleep(arguments.seconds)
        under_load = len(found.samples)
        await load
        if troubles.done():
            troubles.result()
        troubles.cancel()
        await asyncio.gather(troubles, return_exceptions=True)
    del found.samples[under_load:]
    found.outcomes, found.polite_times = clients.outcomes, [began, *clients.polite_served_at, until]
    if server.process.poll() is not None:
        sys.exit(f"The proxy has ended. {', '.join(faults)}\n{server.output[-3000:]}")
    configure("least_busy", "passing", [])
    server.process.send_signal(signal.SIGHUP)  # The last reload may be one that hangs.
    await asyncio.sleep(10)  # Until idle connections to the replicas have been dropped.
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer load"}) as session:
        metrics = await (await session.get(f"{server.url}/metrics")).text()
    found.log, found.in_flight = server.output, total(metrics, "requests_in_flight")
    _, found.descriptors_after = trouble.footprint(server.process.pid)
    events["reloads"] = found.log.count("Reloaded")
    events["reloads superseded"] = found.log.count("supersedes it")
    events["retries"] = int(total(metrics, "retries_total"))
    return found


def total(metrics, name):
    values = re.findall(rf"^tokenweir_{name}\b.* (\S+)$", metrics, re.MULTILINE)
    if not values:
        sys.exit(f"/metrics has no {name}")
    return sum(map(float, values))


def config_for(arguments, replicas, balance, passing_key, plugins):
    keys = {name: name for name in ("polite", "stalling", "large")}
    keys["load"] = {
        "key": "load",
        "max_concurrent": 2 * arguments.streams + 10,
        "all_metrics": True,
    }
    return {
        "backends": {
            "pool": {"url": [f"127.0.0.1:{port}" for port in replicas.ports], "balance": balance},
            "local": {"model": "tiny.gguf", "threads": 1, "context": 512},
        },
        "routes": [
            {"model": "local", "backend": "local", "fallback": ["pool"]},
            {"model": "*", "backend": "pool"},
        ],
        "keys": keys | {"passing": passing_key},
        "plugins": ["defaults", *plugins],
        "timeouts": {"send": SEND_TIMEOUT},
        "body_memory_mib": arguments.body_memory_mib,
        "workers": arguments.workers,
        "access_log": "off",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--stalling", type=int, default=4, help="clients that do not read")
    parser.add_argument("--large", type=int, default=30, help="clients with large gzip bodies")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--pace", type=float, default=0.2, help="seconds between tokens")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--body-memory-mib", type=int, default=256)
    parser.add_argument("--memory-mb", type=int, default=1500, help="the cap, for all processes")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with trouble.Replicas(arguments.pace) as replicas, tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        write_random_model("tiny", Path(folder, "tiny.gguf"))
        for name, source in trouble.HANGING_PLUGINS.items():
            Path(folder, name).write_text(source)

        def configure(*changing):
            config.write_text(json.dumps(config_for(arguments, replicas, *changing)))

        configure("least_busy", "passing-0", [])
        for port in replicas.ports:
            replicas.start(port)
        with started(*TOKENWEIR, "serve", config) as server:
            time.sleep(2)
            sys.exit(not judge(uvloop.run(run(server, replicas, configure, arguments))))


if __name__ == "__main__":
    main()
