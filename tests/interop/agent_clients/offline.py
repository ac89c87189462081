"""Run a coding agent, tokenweir and its backend where nothing but loopback can be reached.

`run` starts this file again in new network and process namespaces, which end with it.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

from scripted_server import ScriptedServer
from servers import TOKENWEIR, started

#: Those that the docs name. They are free, since the namespace is new.
PORT, BACKEND_PORT = 8000, 8001
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def run(commands, environment, folder, script=(), serve=None, patience=60):
    """Run each command in turn, with only `environment`, and interrupt one whose reply stalls.

    `serve` holds arguments for tokenweir, in place of `--upstream` and the scripted server.
    """
    given = {"commands": commands, "environment": environment, "folder": folder}
    given |= {"script": script, "serve": serve, "patience": patience}
    done = subprocess.run(
        [*UNSHARE, sys.executable, __file__],
        input=json.dumps(given, default=str),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return SimpleNamespace(**json.loads(done.stdout))


async def _run_agent(command, server, **options):
    agent = await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )
    ended = asyncio.create_task(agent.communicate())
    stalled = asyncio.create_task(server.stalled.wait())
    await asyncio.wait([ended, stalled], return_when=asyncio.FIRST_COMPLETED)
    if not stalled.cancel():
        server.stalled.clear()
        agent.send_signal(signal.SIGINT)
        await server.hung_up.wait()
    output, errors = await ended
    return {"status": agent.returncode, "output": output.decode(), "errors": errors.decode()}


async def _main(commands, environment, folder, script, serve, patience):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ScriptedServer(script)
    server.port = BACKEND_PORT
    await server.start()
    arguments = ["serve", *(serve or ["--upstream", server.url])]
    with contextlib.ExitStack() as stack:
        starting = started(*TOKENWEIR, *arguments, port=PORT)
        proxy = await asyncio.to_thread(stack.enter_context, starting)
        try:
            async with asyncio.timeout(patience):
                runs = [await _run_agent(c, server, env=environment, cwd=folder) for c in commands]
        except TimeoutError:
            sys.exit(f"The agent did not finish. The proxy said:\n{proxy.output}")
        await asyncio.to_thread(proxy.process.terminate)
        await asyncio.to_thread(proxy.process.wait)
        requests = [seen.json for seen in server.requests]
        record = {"runs": runs, "requests": requests, "unused": server.script, "log": proxy.output}
    await server.stop()
    return record


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_main(**json.load(sys.stdin)))))
