"""tokenweir with its default chain beside the peers in .tools, each on one core."""

import argparse
import asyncio
import functools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import uvloop

from caller import AGENT, BURST, COMMENTED, PACED, SMALL, Caller, Case, chat
from chart import write_chart
from contest import PEERS, Contest, cpu_for_a_unit, medians, print_row, resident_bytes
from servers import TOOLS

ROUTERS = ("vllm-router", "sglang-router")
MOST_DELAY_MS = 20


def p99(values):
    return statistics.quantiles(values, n=100)[-1]


def compare_cpu(servers, arguments):
    rows = {}
    for case in (SMALL, AGENT, BURST, PACED, COMMENTED):
        if arguments.only not in case.name:
            continue
        # The peers have no comments to add, so get the same stream without asking for them.
        plain = BURST if case is COMMENTED else case
        cases = dict.fromkeys(servers, plain) | {"tokenweir": case}
        row = rows[case.name] = medians(
            {n: functools.partial(cpu_for_a_unit, s, cases[n], 1) for n, s in servers.items()},
            arguments.rounds,
        )
        best = min((row[name] for name in ROUTERS if name in row), default=None)
        ratio = f"{row['tokenweir'] / best:.2f}" if best else ""
        print_row(f"{case.name}, µs of CPU", [*row.values(), ratio])
    return rows


async def first_tokens(url, case):
    caller, request, times = await Caller.to(url), case.request(), []
    until = time.monotonic() + 0.5
    while time.monotonic() < until or len(times) < 20:
        await caller.call(request, case.units)
        times.append(caller.first_token_ms * 1000)
    caller.transport.close()
    return times


def compare_latency(servers, upstream, rounds):
    for title, case in (("latency", SMALL), ("time to first token", BURST)):
        times = {server.url: [] for server in (upstream, *servers.values())}
        for _ in range(rounds):
            for url, so_far in times.items():
                so_far += uvloop.run(first_tokens(url, case))
        for name, of in (("p50", statistics.median), ("p99", p99)):
            direct, *others = map(of, times.values())
            print_row(
                f"added {title} at one client, {name}, µs", [each - direct for each in others]
            )


async def p99_delay(url, streams):
    """Over three seconds, the first of which the streams take to start."""
    case = Case("", chat("mock:paced100", stream=True), units=100)
    callers = [await Caller.to(url) for _ in range(streams)]

    async def run(number, caller):
        await asyncio.sleep(number / streams)
        await caller.call(case.request(), case.units)
        caller.transport.close()

    began = time.monotonic()
    await asyncio.gather(*(run(*each) for each in enumerate(callers)))
    # If the mock cannot keep its pace, the streams are not what they claim to be.
    return p99([d for each in callers for d in each.delays_ms]), time.monotonic() - began < 3.35


def most_streams(url):
    """Within a tenth. With "+", it was the load's own core that gave out."""
    held, failed, is_load_bound = 0, None, False
    while failed is None or failed - held > max(1, held / 10):
        streams = (4 * held or 32) if failed is None else (held + failed) // 2
        for _ in range(3):  # One hiccup of the machine is enough to spoil a p99.
            delay, kept_pace = uvloop.run(p99_delay(url, streams))
            if delay < MOST_DELAY_MS and kept_pace:
                held = streams
                break
        else:
            failed, is_load_bound = streams, delay < MOST_DELAY_MS
    return f"{held:,}{'+' if is_load_bound else ''}"


async def footprint(server):
    """Megabytes resident when idle, and kilobytes for each of 500 open streams."""
    first = await Caller.to(server.url)
    await first.call(BURST.request(), BURST.units)
    idle, callers = resident_bytes(server.process.pid), []
    for _ in range(500):
        callers.append(caller := await Caller.to(server.url))
        caller.send(Case("", chat("mock:held", stream=True)).request())
        while not caller.pieces:
            await asyncio.sleep(0.001)
    added = resident_bytes(server.process.pid) - idle
    for caller in (first, *callers):
        caller.transport.close()
    return idle / 1e6, added / 500 / 1e3


def compare_footprints(contest, names):
    rows = []
    for name in names:
        began = time.monotonic()
        with contest.start(name) as server:
            rows.append((f"{time.monotonic() - began:.2f}", *uvloop.run(footprint(server))))
    titles = ("start-up, s", "resident when idle, MB", "memory a stream, kB")
    for title, cells in zip(titles, zip(*rows, strict=True), strict=True):
        print_row(title, cells)
    ours = contest.folder / "tokenweir"
    subprocess.run([sys.executable, "-m", "venv", ours], check=True)
    install = [ours / "bin/pip", "install", "-q", "--no-compile", Path(__file__).parent.parent]
    subprocess.run(install, check=True, stderr=subprocess.DEVNULL)
    print_row("installed, MB", [megabytes(ours if n == "tokenweir" else TOOLS / n) for n in names])


def megabytes(folder):
    """Without Python's own installers and bytecode."""
    left_out = ("pip", "setuptools", "pkg_resources", "__pycache__")
    files = [each for each in folder.rglob("*") if each.is_file() and not each.is_symlink()]
    return round(sum(f.stat().st_size for f in files if not set(f.parts) & set(left_out)) / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=[n for n in PEERS if (TOOLS / n).exists()])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", default="", help="just the CPU and stream rows with this in their names"
    )
    parser.add_argument("--chart", type=Path, help="write the CPU figures to this SVG file")
    arguments = parser.parse_args()
    names = ["tokenweir", *arguments.peers]
    with Contest() as contest:
        print_row("", [*names, "over the better Rust router"])
        servers = {name: contest.enter_context(contest.start(name)) for name in names}
        rows = compare_cpu(servers, arguments)
        if arguments.chart:
            write_chart(arguments.chart, rows)
        if not arguments.only:
            compare_latency(servers, contest.upstream, arguments.rounds)
        title = f"streams of 50 tokens/s with p99 delay under {MOST_DELAY_MS} ms"
        if arguments.only in title:
            print_row(title, [most_streams(server.url) for server in servers.values()])
        if not arguments.only:
            compare_footprints(contest, names)


if __name__ == "__main__":
    main()
