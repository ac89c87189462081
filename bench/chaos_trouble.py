"""What the chaos run does to the proxy and its replicas."""

import asyncio
import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from servers import free_port

# One replica survives each round of killing, so only a request that spans two can lose all three.
BETWEEN_KILLS = 10
BETWEEN_RELOADS = 7
#: The proxy must have killed a frozen process within this time.
NOTICE_FREEZE = 16
MODULES = {"worker": "tokenweir.supervisor.worker", "engine": "tokenweir.engine"}
HANGING_PLUGINS = {
    "waits.py": """
import asyncio
from tokenweir import hookimpl

@hookimpl
async def on_startup():
    await asyncio.Event().wait()
""",
    "blocks.py": "import time\ntime.sleep(3600)",
}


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


async def keep_reloading(server, configure, status_of, events, faults):
    """Every other reload hangs. The next one supersedes it, and revokes a key."""
    balances = itertools.cycle(["prefix", "round_robin", "least_busy"])
    for number, hanging in enumerate(itertools.cycle(HANGING_PLUGINS), 1):
        balance, reloads = next(balances), server.output.count("Reloaded")
        for plugins in ([f"./{hanging}"], []):
            await asyncio.sleep(BETWEEN_RELOADS / 2)
            configure(balance, f"passing-{number}", plugins)
            server.process.send_signal(signal.SIGHUP)
        # A frozen worker may hold it up.
        if not await within(2 * NOTICE_FREEZE, has_reloaded, server, reloads):
            faults["a reload did not finish"] += 1
        elif await status_of(f"passing-{number - 1}") == 200:
            faults["a revoked key was served"] += 1
        events["keys revoked"] += 1


def has_reloaded(server, times_before):
    return server.output.count("Reloaded") > times_before


async def keep_freezing(server, kind, spans, events, faults):
    """`kind` is worker or engine. `spans` gets the start and end of each freeze."""
    chance = random.Random(kind)
    while True:
        await asyncio.sleep(chance.uniform(10, 20))
        if not (found := children_running(server.process.pid, MODULES[kind])):
            continue
        spans.append(span := [time.monotonic(), float("inf")])
        os.kill(victim := chance.choice(found), signal.SIGSTOP)
        events[f"{kind}s frozen"] += 1
        try:
            if not await within(NOTICE_FREEZE, is_gone, victim):
                faults[f"a frozen {kind} was not killed in time"] += 1
        finally:
            if not is_gone(victim):
                os.kill(victim, signal.SIGCONT)
            span[1] = time.monotonic()


async def within(seconds, condition, *arguments):
    deadline = time.monotonic() + seconds
    while not condition(*arguments) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return condition(*arguments)


async def cap_memory(server, megabytes, samples, faults):
    """Kill the proxy if its processes together pass the cap, as a container's limit would."""
    while True:
        samples.append(footprint(server.process.pid))
        if samples[-1][0] > megabytes:
            faults[f"memory passed the cap of {megabytes} MB"] += 1
            return server.process.kill()
        await asyncio.sleep(0.1)


def footprint(pid):
    """Megabytes resident and open descriptors, of the proxy's whole tree."""
    pages = descriptors = 0
    for each in (pid, *children_running(pid, "")):
        with contextlib.suppress(OSError):  # It has just ended.
            pages += int(Path(f"/proc/{each}/statm").read_text().split()[1])
            descriptors += len(os.listdir(f"/proc/{each}/fd"))
    return pages * resource.getpagesize() / 1e6, descriptors


def children_running(pid, module):
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if module in Path(f"/proc/{child}/cmdline").read_text():
                found.append(int(child))
    return found


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()
