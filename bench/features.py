"""What each feature costs in the proxy's CPU, beside vllm-router where that can do the same."""

import argparse
import asyncio
import contextlib
import functools
import json
import ssl
import statistics
import subprocess
import sys
import time

import trustme

from caller import AGENT, BURST, SMALL, Case, agent_request, chat
from contest import Contest, cpu_for_a_unit, medians, print_row
from mock_upstream import CHUNKS
from servers import TOKENWEIR, TOOLS, free_port, started

IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000_000}}]
QUOTA = {"requests_per_minute": 10**7, "tokens_per_minute": 10**10, "max_concurrent": 1000}
KEYS = {"keys": {"bench": {"key": "sk-bench", **QUOTA}}}
REDACT = {"redact": {"patterns": [r"sk-\w{20,}", r"\b\d{3}-\d{2}-\d{4}\b", r"\w+@example\.com"]}}
USAGE = {"usage": {"budgets": {"bench": {"tokens": 10**12, "per": "month"}}}}
SET_PARAMS = {"set_params": {"defaults": {"temperature": 0.2}}}


ASK = """
from tokenweir import hookimpl

@hookimpl
async def on_request(exchange):
    for _ in range({times}):
        if exchange.body.get("stream"):
            async for _ in exchange.ask_stream(exchange.body):
                pass
        else:
            assert not (await exchange.ask(exchange.body)).is_error
"""
ASKS = 4


def stream(name, word, path="/v1/chat/completions", **fields):
    return Case(name, chat(f"mock:{word}", stream=True, **fields), units=CHUNKS, path=path)


def paced(name, shape, path="/v1/chat/completions", **fields):
    body = chat(f"mock:paced{shape}200", stream=True, **fields)
    return Case(f"{name}, paced", body, clients=200, units=200, path=path)


PAYLOADS = [
    Case("2,000 messages, 2.3 MB", agent_request(1000), clients=2),
    Case("a 20 MB image", chat(IMAGE), clients=1),
    Case(
        "2,048 embeddings, 26 MB",
        {"model": "mock", "input": ["mock:embeddings"] * 2048},
        clients=1,
        path="/v1/embeddings",
    ),
    stream("a chunk with five logprobs", "logprobs"),
    stream("a Responses event", "responses", "/v1/responses", input="Hello"),
    stream("a chunk of a tool call", "calls"),
    paced("a chunk", ""),
    paced("a chunk of a tool call", "calls"),
    paced("a Responses event", "responses", "/v1/responses", input="Hello"),
]
OURS_ALONE = [
    stream("a Messages event", "messages", "/v1/messages"),
    paced("a Messages event", "messages", "/v1/messages"),
    stream("a chunk with response_fields", "burst", response_fields=["choices/message/content"]),
    Case("a small request with nvext", chat("Hello", nvext={"top_k": 5, "ignore_eos": True})),
]


def settings(contest):
    """Each is measured on a small request, the agent request and a chunk."""
    authority, certificate = trustme.CA(), contest.folder / "certificate.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.cert_pem.write_to_path(ca_file := contest.folder / "authority.pem")
    yield "nothing, which shows the noise", {}, None
    yield "no plugins, no access log", {"plugins": [], "access_log": "off"}, None
    yield "set_params", {"plugins": ["defaults", SET_PARAMS]}, None
    yield "redact, three patterns", {"plugins": ["defaults", REDACT]}, None
    yield "cache, all hits", {"plugins": ["defaults", {"cache": {"when": "always"}}]}, None
    yield "the inspector", {"flags": ["--inspect"]}, None
    yield "two replicas, by prefix", {"backend": two_replicas(contest)}, None
    yield "prefix_watch", {"plugins": ["defaults", "prefix_watch"]}, None
    yield "usage", {"plugins": ["defaults", "usage"]}, None
    budgeted = {"keys": {"bench": "sk-bench"}, "plugins": ["defaults", USAGE]}
    yield "usage, with a key and its budget", budgeted, None
    yield "a key with all limits", KEYS, None
    yield "the same, two workers", KEYS | {"workers": 2}, None
    if (program := TOOLS / "redis" / "bin" / "redis-server").exists():
        options = ["--port", str(port := free_port()), "--bind", "127.0.0.1", "--save", ""]
        redis = contest.enter_context(subprocess.Popen([program, *options], stdout=subprocess.PIPE))
        contest.callback(redis.kill)
        yield "the same, Redis", KEYS | {"redis": f"redis://127.0.0.1:{port}"}, None
    trusting = ssl.create_default_context(cafile=ca_file)
    yield "TLS to the client", {"listen": {"cert_file": str(certificate)}}, trusting
    secure = started(sys.executable, contest.mock, "--certificate", certificate, ready_path=None)
    url = contest.enter_context(secure).url.replace("http", "https")
    yield "TLS to the backend", {"backend": {"url": url, "ca_file": str(ca_file)}}, None


def two_replicas(contest):
    url = contest.upstream.url
    return {"url": [url, url.replace("127.0.0.1", "localhost")], "balance": "prefix"}


def compare_payloads(contest, arguments):
    names = ["tokenweir", *(["vllm-router"] if (TOOLS / "vllm-router").exists() else [])]
    print_row("µs of CPU", names)
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(contest.start(name)) for name in names}
        vllm = stack.enter_context(contest.tokenweir({"dialect": "vllm"}))
        rows = [(case, servers) for case in PAYLOADS]
        rows += [(case, {"tokenweir": servers["tokenweir"]}) for case in OURS_ALONE]
        rows.append((stream("a chunk whose usage is taken out", "usage"), {"tokenweir": vllm}))
        for case, among in rows:
            if arguments.only in case.name:
                measures = {
                    n: functools.partial(cpu_for_a_unit, s, case, 0.5) for n, s in among.items()
                }
                print_row(case.name, medians(measures, arguments.rounds).values())


async def cost_over(default, server, case, tls):
    """Both at once on their one core, so that a change in the machine's speed cancels out."""
    usual, own = await asyncio.gather(
        cpu_for_a_unit(default, case, 0.5), cpu_for_a_unit(server, case, 0.5, tls)
    )
    return own / usual


def compare_settings(contest, arguments):
    print_row("times the default chain's CPU", [case.name for case in (SMALL, AGENT, BURST)])
    for title, config, tls in settings(contest):
        if arguments.only not in title:
            continue
        # A stored stream comes back as one chunk.
        cases = (SMALL, AGENT) if "cache" in title else (SMALL, AGENT, BURST)
        with contest.tokenweir() as default, contest.tokenweir(**config) as server:
            measures = {
                c.name: functools.partial(cost_over, default, server, c, tls) for c in cases
            }
            ratios = medians(measures, arguments.rounds).values()
            print_row(title, [f"{ratio:.2f}" for ratio in ratios])


def compare_further(contest, arguments):
    """A further request costs what a plugin adds by making one. Its plugin reads every chunk."""
    if arguments.only not in "a further request":
        return
    with contextlib.ExitStack() as stack:
        servers = {"client": stack.enter_context(contest.tokenweir())}
        for times in (0, ASKS):
            (plugin := contest.folder / f"ask_{times}.py").write_text(ASK.format(times=times))
            servers[times] = stack.enter_context(
                contest.tokenweir(plugins=[str(plugin), "defaults"])
            )
        rows = {"a client's request": [], "a further request": []}
        for case in (SMALL, AGENT, BURST):
            measures = {
                n: functools.partial(cpu_for_a_unit, s, case, 0.5) for n, s in servers.items()
            }
            cost = medians(measures, arguments.rounds)
            rows["a client's request"].append(cost["client"])
            rows["a further request"].append((cost[ASKS] - cost[0]) / ASKS)
    for title, costs in rows.items():
        print_row(title, costs)


def time_commands(folder, rounds):
    (config := folder / "config.yaml").write_text("backends: {a: {mock: true}}")
    (request := folder / "request.json").write_text(json.dumps(AGENT.body))
    print_row("command", ["seconds"])
    for command in (
        ["--version"],
        ["check", config],
        ["plugins"],
        ["schema"],
        ["explain", config, request],
    ):
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            subprocess.run([*TOKENWEIR, *command], check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - began)
        print_row(command[0], [f"{statistics.median(times):.2f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows with this in their names")
    arguments = parser.parse_args()
    with Contest() as contest:
        compare_payloads(contest, arguments)
        compare_settings(contest, arguments)
        compare_further(contest, arguments)
        if not arguments.only:
            time_commands(contest.folder, arguments.rounds)


if __name__ == "__main__":
    main()
