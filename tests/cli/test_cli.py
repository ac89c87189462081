"""The commands, run as a user runs them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DONE, FINISH, client_for, eventually, text
from servers import TOKENWEIR, free_port, started
from tokenweir.config.plugins import DEFAULTS

EXAMPLE = Path(__file__).parents[2] / "config.example.yaml"


def run(*arguments, command=TOKENWEIR, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )


def only_message(done):
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def test_check_prints_the_chains_and_no_secret(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("""
        backends:
          a: {url: "http://user:secret@localhost:1/v1?key=secret", api_key: secret}
        routes:
          - {model: "x*", backend: a, without: [validate, trim_empty]}
    """)
    printed = run("check", config).stdout
    assert f"  chain: {' > '.join(DEFAULTS)}\n  route x*: a\n    chain: merge_nvext >" in printed
    assert "http://localhost:1/v1" in printed
    assert "secret" not in printed
    assert run("check", EXAMPLE).returncode == 0


def test_an_installed_plugin_is_listed_and_not_enabled(tmp_path):
    (tmp_path / "greeter.py").write_text(
        "from tokenweir import hookimpl\n@hookimpl\ndef on_finish(): pass"
    )
    info = tmp_path / "greeter-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: greeter\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[tokenweir]\ngreet = greeter\nbroken = gone")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = run("plugins", env=environment).stdout
    assert "greet (greeter 1.0)\n  hooks: on_finish" in printed
    assert "broken (greeter 1.0)\n  does not load" in printed
    assert '  when: requested or always (default "requested")' in printed
    assert "greet" not in run("check", EXAMPLE, env=environment).stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["serve"], "say what to serve"),
        (["serve", "gone.yaml"], "cannot read gone.yaml: No such file"),
        (["serve", "--model", "gone.gguf"], "there is no model at"),
        (["serve", "--upstream", "not a url"], "not an http or https URL"),
        (["serve", "--upstream", "localhost:1", "--port", "99999"], "--port: must be between"),
        (["serve", EXAMPLE, "--upstream", "localhost:1"], "leave out --upstream"),
    ],
)
def test_a_mistake_is_one_line(arguments, said):
    assert said in only_message(run(*arguments))


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("serve", EXAMPLE, "--port", taken.getsockname()[1])
    assert "the port is in use" in only_message(done)


def test_standing_in_front_of_itself():
    port = free_port()
    done = run("serve", "--upstream", f"localhost:{port}", "--port", port)
    assert "where tokenweir itself would listen" in only_message(done)


def test_a_missing_extra():
    without = "import sys; sys.modules['llama_cpp'] = None; from tokenweir.cli import main; main()"
    done = run("serve", EXAMPLE, command=[sys.executable, "-c", without])
    assert "needs the `embedded` extra" in only_message(done)


@pytest.mark.parametrize("signals", [1, 2])
async def test_one_signal_lets_a_stream_finish_and_a_second_does_not_wait(upstream, stack, signals):
    finish = asyncio.Event()
    upstream.streams(text("a"), finish, FINISH, DONE)
    starting = started(*TOKENWEIR, "serve", "--upstream", upstream.url)
    server = await asyncio.to_thread(stack.enter_context, starting)
    async with client_for(server.url) as client:
        call = asyncio.create_task(client.stream())
        await eventually(lambda: upstream.requests)
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            await asyncio.sleep(0.3)
        if signals == 1:
            finish.set()
        await eventually(lambda: server.process.poll() is not None)
        (result,) = await asyncio.gather(call, return_exceptions=True)
    assert getattr(result, "body", b"").endswith(DONE) == (signals == 1)
    assert server.process.returncode == 0
    assert f"backend upstream: {upstream.url}" in server.output
    assert "Traceback" not in server.output


def during_imports(number):
    """The command, which gets this signal as it begins to import its slowest library."""
    script = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
class Signalling:
    def find_spec(self, name, *_):
        if name == "aiohttp":
            os.kill(os.getpid(), {number})
sys.meta_path.insert(0, Signalling())
from tokenweir.cli import main
main()
"""
    return [sys.executable, "-c", script]


async def test_sighup_during_imports_reloads_once_serving():
    command = [*during_imports(signal.SIGHUP), "serve", "--upstream", "localhost:1"]
    with started(*command, ready_path=None) as up:
        await eventually(lambda: "Reloaded" in up.output)


@pytest.mark.parametrize(("command", "status"), [("serve", 0), ("check", 130)])
def test_ctrl_c_during_imports_prints_nothing(command, status):
    done = run(command, EXAMPLE, command=during_imports(signal.SIGINT))
    assert (done.returncode, done.stderr) == (status, "")


def test_a_plugin_that_exits_as_it_loads_is_a_mistake(tmp_path):
    (tmp_path / "exiting.py").write_text("raise SystemExit")
    (config := tmp_path / "c.yaml").write_text("plugins: [exiting.py]")
    done = run("serve", config, "--upstream", "localhost:1")
    assert "did not load: SystemExit" in only_message(done)


def test_importing_the_library_leaves_signal_handlers_alone():
    script = """
import signal
def handlers(): return [signal.getsignal(each) for each in signal.valid_signals()]
before = handlers()
from tokenweir import *
import tokenweir.cli, tokenweir.testing
assert handlers() == before and set(tokenweir.__all__) <= set(dir(tokenweir))
"""
    assert run(command=[sys.executable, "-c", script]).returncode == 0
