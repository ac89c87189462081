"""Start proxies on one core, with the load and a mock upstream on another, and weigh their CPU."""

import asyncio
import contextlib
import getpass
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from caller import Caller
from servers import TOKENWEIR, TOOLS, free_port, started

NGINX = """daemon off; master_process off; user {user}; pid {folder}/pid; error_log stderr;
events {{ worker_connections 20000; }}
http {{
  access_log off; client_max_body_size 0; client_body_buffer_size 1m; keepalive_requests 1000000;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream mock {{ server {upstream}; keepalive 4096; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://mock; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_request_buffering off; proxy_buffer_size 64k;
      proxy_buffers 4 64k;
    }}
  }}
}}"""
PEERS = ("nginx", "vllm-router", "sglang-router", "litellm")


class Contest(contextlib.ExitStack):
    """Linux only."""

    def __enter__(self):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[:1])
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.pinned = ("taskset", "-c", cores[-1])
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.mock = Path(__file__).with_name("mock_upstream.py")
        self.upstream = self.enter_context(started(sys.executable, self.mock))
        return self

    def tokenweir(self, backend=None, flags=(), **config):
        """With the default chain and the access log, unless `config` says otherwise."""
        path = self.folder / f"{free_port()}.yaml"
        backends = {"up": {"url": self.upstream.url, **(backend or {})}}
        path.write_text(json.dumps({"backends": backends, **config}))
        ready_path = None if "listen" in config else "/health"
        return started(*self.pinned, *TOKENWEIR, "serve", path, *flags, ready_path=ready_path)

    def start(self, name):
        url, program = self.upstream.url, (*self.pinned, TOOLS / name / "bin" / name)
        if name == "tokenweir":
            return self.tokenweir()
        if name == "claude-code-router":
            return self._claude_code_router()
        if name == "nginx":
            places = {"folder": self.folder, "upstream": url[7:], "port": (port := free_port())}
            (config := self.folder / "nginx.conf").write_text(
                NGINX.format(**places, user=getpass.getuser())
            )
            return started(*program, "-e", "stderr", "-c", config, port=port)
        if name == "litellm":
            settings = {"model": "hosted_vllm/mock", "api_base": f"{url}/v1", "api_key": "none"}
            settings["use_chat_completions_api"] = True  # For Responses, which the mock lacks.
            config = {"model_list": [{"model_name": "mock", "litellm_params": settings}]}
            config["general_settings"] = {"master_key": "sk-bench"}
            (path := self.folder / "litellm.yaml").write_text(json.dumps(config))
            quiet = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
            options = ("--config", path, "--host", "127.0.0.1", "--telemetry", "False")
            return started(*program, *options, ready_path="/health/liveliness", env=quiet)
        options = ["--worker-urls", url, "--host", "127.0.0.1", "--policy", "round_robin"]
        options += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        if name == "sglang-router":
            return started(
                *program, "launch", *options, "--log-level", "warn", ready_path="/readiness"
            )
        return started(*program, *options, "--log-level", "warning")

    def _claude_code_router(self):
        """It reads its config from the home folder, and by default logs every chunk there."""
        provider = {"name": "up", "api_base_url": f"{self.upstream.url}/v1/chat/completions"}
        provider |= {"api_key": "none", "models": ["mock"]}
        config = {"HOST": "127.0.0.1", "PORT": (port := free_port()), "LOG": False}
        config |= {"Providers": [provider], "Router": {"default": "up,mock"}}
        (home := self.folder / ".claude-code-router").mkdir()
        (home / "config.json").write_text(json.dumps(config))
        environment = {"PATH": os.environ["PATH"], "HOME": self.folder, "NODE_ENV": "production"}
        program = TOOLS / "claude-code-router" / "node_modules" / ".bin" / "ccr"
        return started(*self.pinned, program, "start", port=port, env=environment)


def threads_of(pid):
    """Of the process's whole tree."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        yield thread
        for child in (thread / "children").read_text().split():
            yield from threads_of(child)


def cpu_seconds(pid):
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads_of(pid)) / 1e9


def resident_bytes(pid):
    processes = {thread.parent.parent for thread in threads_of(pid)}
    pages = sum(int((each / "statm").read_text().split()[1]) for each in processes)
    return pages * resource.getpagesize()


async def cpu_for_a_unit(server, case, seconds, tls=None):
    """Microseconds. Each client keeps calling for that long, and at least once."""
    request, until, calls = case.request(), time.monotonic() + seconds, 0
    callers = await asyncio.gather(*(Caller.to(server.url, tls) for _ in range(case.clients)))

    async def keep_calling(number, caller):
        nonlocal calls
        await asyncio.sleep(0.02 * number / len(callers))  # Out of step, as real streams are.
        while True:
            await caller.call(request, case.units, case.mark)
            calls += 1
            if time.monotonic() > until:
                return caller.transport.close()

    before = cpu_seconds(server.process.pid)
    await asyncio.gather(*(keep_calling(*each) for each in enumerate(callers)))
    await asyncio.sleep(0.06)  # For work that is put off, such as the access log.
    return (cpu_seconds(server.process.pid) - before) * 1e6 / calls / case.units


def medians(measures, rounds):
    """Interleaved, after a round that warms up. `measures` maps names to async functions."""
    figures = {name: [] for name in measures}
    for _ in range(rounds + 1):
        for name, measure in measures.items():
            figures[name].append(uvloop.run(measure()))
    return {name: statistics.median(each[1:]) for name, each in figures.items()}


def print_row(title, cells):
    def shown(cell):
        return f"{cell:,.{1 if abs(cell) < 100 else 0}f}" if isinstance(cell, float) else str(cell)

    print(f"| {title} | {' | '.join(map(shown, cells))} |", flush=True)
