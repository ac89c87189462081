"""A `url` backend whose server tokenweir starts and stops."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import CHAT, REQUEST, Upstream, children_of, eventually, is_running
from running_command import alone_and_with_workers
from servers import TOKENWEIR, free_port
from tokenweir.config.describe import describe_config
from tokenweir.config.load import load_config
from tokenweir.process import child, keeper
from tokenweir.util.errors import StartupError

TOY = Path(__file__).parents[1] / "support" / "toy_server.py"


def toy(name, *behaviours, port=None, **options):
    port = port or free_port()
    command = [sys.executable, "-S", str(TOY), port, name, *behaviours]
    return {"url": f"http://127.0.0.1:{port}", "command": command, **options}


@pytest.fixture
def events(tmp_path):
    """The lines that the servers have noted, of one kind."""

    def read(kind):
        path = tmp_path / "events"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [(words[0], *words[2:]) for words in lines if words[1] == kind]

    return read


@pytest.fixture
def pids(events):
    return lambda: [int(pid) for _, pid in events("start") + events("child")]


def gone(pids):
    return not any(map(is_running, pids))


async def said(client, model, **fields):
    result = await client.chat(model=model, **fields)
    assert result.status == 200, result.body
    return result.json["choices"][0]["message"]["content"]


async def test_it_starts_once_on_first_use_and_not_for_a_look(proxy, events):
    backend = toy("a", 1.10, "$HOME", "two words", env={"SUFFIX": 1})
    client = await proxy(backends={"a": backend, "b": toy("b", models=["x", "y"])})
    for path in ("/health", "/metrics", "/v1/models/a"):
        assert (await client.get(path)).status == 200
    assert [each["id"] for each in (await client.get("/v1/models")).json["data"]] == list("axy")
    assert (await client.get("/props?model=a")).error["code"] == "backend_asleep"
    assert (await client.chat(model="unknown")).status == 404
    assert await client.series("replica_up") == 2
    assert not children_of(os.getpid())
    assert await asyncio.gather(*(said(client, "a") for _ in range(5))) == ["a1"] * 5
    assert (await client.chat(model="a")).json["arguments"][2:] == ["1.1", "$HOME", "two words"]
    assert len(events("start")) == 1


async def test_looks_do_not_keep_it_running_and_asleep_it_is_healthy(proxy, pids, events):
    client = await proxy(backends={"a": toy("a", "forks", idle_unload=0.5)})
    assert await said(client, "a", sleep=0.8) == "a"
    async with asyncio.timeout(20):
        while not gone(pids()):
            for path in ("/health", "/metrics", "/v1/models"):
                assert (await client.get(path)).status == 200
    assert len(pids()) == 3 and events("term") == [("a",)]
    (listed,) = (await client.get("/v1/models")).json["data"]
    assert (listed["id"], listed["max_model_len"]) == ("a", 512)
    assert await client.series("replica_up") == 1
    assert await said(client, "a") == "a"


async def test_a_request_waits_until_the_server_has_loaded(proxy, pids, events, tmp_path):
    client = await proxy(backends={"a": toy("a", "loads", idle_unload=0.1)})
    impatient = asyncio.create_task(said(client, "a"))
    await eventually(pids)
    impatient.cancel()
    await asyncio.sleep(0.5)
    asking = asyncio.create_task(said(client, "a"))
    await asyncio.sleep(0.2)
    assert not events("POST")
    (tmp_path / "loaded").touch()
    assert await asking == "a" and len(pids()) == 1


@pytest.mark.parametrize("shared", ["port", "cap"])
async def test_two_servers_take_turns_and_no_request_reaches_the_wrong_one(proxy, pids, shared):
    port, most = (free_port(), None) if shared == "port" else (None, 1)
    backends = {name: toy(name, port=port) for name in "ab"}
    backends["b"]["url"] = backends["b"]["url"].replace("127.0.0.1", "localhost")
    client = await proxy(backends=backends, max_loaded_models=most)

    async def converse(model):
        return [await said(client, model, sleep=0.05) for _ in range(2)]

    assert await asyncio.gather(*map(converse, "abab")) == [[name] * 2 for name in "abab"]
    assert sum(map(is_running, pids())) == 1


async def test_it_counts_in_the_same_cap_as_embedded_models(proxy, pids, random_gguf):
    backends = {"a": toy("a"), "b": {"model": str(random_gguf), "threads": 1, "preload": False}}
    client = await proxy(backends=backends, max_loaded_models=1)
    assert await said(client, "a") == "a"
    assert (await client.chat(model="b", max_tokens=1)).status == 200
    assert gone(pids())


async def test_finding_out_what_a_server_speaks_costs_no_swap(proxy, events):
    client = await proxy(backends={name: toy(name) for name in "ab"}, max_loaded_models=1)
    asked = (client.post("/v1/responses", {"model": name, "input": "hi"}) for name in "ab")
    texts = [each.json["output"][0]["content"][0]["text"] for each in await asyncio.gather(*asked)]
    assert texts == ["a", "b"] and len(events("start")) == 2


async def test_a_stranger_on_the_port_gets_nothing(proxy, upstream, events):
    client = await proxy(backends={"a": toy("a", port=upstream.port, api_key="sk-secret")})
    failed = await client.post("/v1/responses", {"input": "hi"})
    assert failed.status == 503 and "another program has its port" in failed.error["message"]
    for path in ("/health", "/metrics", "/v1/models", "/props"):
        await client.get(path)
    assert not (upstream.requests or upstream.page_requests or events("start"))


async def test_nor_does_one_that_takes_the_port_during_the_start(proxy, pids, stack):
    stranger = Upstream()
    stranger.port, stranger.pages["/health"] = free_port(), {}
    client = await proxy(backends={"a": toy("a", "waits", port=stranger.port)})
    asking = asyncio.create_task(client.chat())
    await eventually(pids)
    stack.push_async_callback((await stranger.start()).stop)
    assert "another program has its port" in (await asking).error["message"]
    assert not stranger.requests and gone(pids())


async def test_a_failed_start_shows_its_output_in_the_log_alone(proxy, upstream, caplog, capfd):
    backend = toy("a", "fails", "--api-key", "sk-in-a-flag", env={"HF_TOKEN": "hf-in-the-env"})
    routes = [{"model": "alone", "backend": "a"}, {"model": "*", "backend": "a", "fallback": "up"}]
    client = await proxy(backends={"a": backend, "up": {"url": upstream.url}}, routes=routes)
    failed = await client.chat(model="alone")
    assert (failed.status, failed.headers["Retry-After"]) == (503, "1")
    assert "exited with status 1" in failed.error["message"] and b"memory" not in failed.body
    assert "its last output:\nout of memory" in caplog.text
    shown = capfd.readouterr().err
    assert "[a] out of memory" in shown
    assert "in-a-flag" not in shown + caplog.text and "in-the-env" not in shown + caplog.text
    assert await said(client, "other") == "Hello"
    assert await client.series("replica_up", backend="a") == 0


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        (["--api-key", "sk-other,sk-hidden"], {}),
        (["-hft", "sk-hidden"], {}),
        ([], {"headers": {"Authorization": "Bearer sk-hidden"}}),
    ],
)
async def test_a_key_is_masked_however_it_is_given(proxy, capfd, arguments, keys):
    client = await proxy(backends={"a": toy("a", "fails", "sk-hidden", *arguments, **keys)})
    assert (await client.chat()).status == 503
    shown = capfd.readouterr().err
    assert "[a] out of memory" in shown and "sk-hidden" not in shown


async def test_a_variable_may_start_with_the_home_folder(proxy):
    client = await proxy(backends={"a": toy("a", env={"SUFFIX": "~/models"})})
    assert await said(client, "a") == f"a{os.path.expanduser('~')}/models"


async def test_a_failed_start_is_not_repeated_for_nobody(proxy, pids, caplog):
    client = await proxy(backends={"a": toy("a", "idles", start_timeout=0.7)})
    impatient = asyncio.create_task(client.chat())
    await eventually(pids)
    impatient.cancel()
    await eventually(lambda: "not ready within 0.7 s (start_timeout)" in caplog.text)
    await asyncio.sleep(1.5)
    assert len(pids()) == 1 and gone(pids())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": ["no-such-server"]}, r"cannot be run \(no-such-server: No such file"),
        ({"command": ["true"]}, "status 0; it must stay in the foreground"),
        (toy("a", "fails"), "status 1; its last output:\nout of memory"),
        ({"command": toy("a")["command"], "start_timeout": 2}, r"listens on port \d+, and `url`"),
    ],
)
async def test_a_preloaded_server_that_fails_stops_the_start_up(proxy, options, words):
    with pytest.raises(StartupError, match=words):
        await proxy(backends={"a": toy("a", preload=True) | options})


@pytest.mark.parametrize("victim", ["server", "keeper"])
async def test_after_a_crash_nothing_is_left_and_it_starts_again(proxy, pids, victim):
    client = await proxy(backends={"a": toy("a", "forks", preload=True)})
    server, in_group, orphan = first = pids()
    os.kill(server if victim == "server" else children_of(os.getpid())[0], signal.SIGKILL)
    await eventually(lambda: gone([server]))
    assert await said(client, "a") == "a"
    assert gone(first if victim == "server" else [server, in_group])
    if victim == "keeper":
        os.kill(orphan, signal.SIGKILL)


async def test_during_a_restart_requests_go_to_the_fallback(proxy, pids, upstream, tmp_path):
    (tmp_path / "loaded").touch()
    upstream.lists("m", owner="llamacpp")
    routes = [{"model": "*", "backend": "a", "fallback": "up"}]
    backends = {"a": toy("a", "waits"), "up": {"url": upstream.url}}
    client = await proxy(backends=backends, routes=routes)
    assert await said(client, "m", guided_choice=["a"]) == "a"
    (tmp_path / "loaded").unlink()
    os.kill(*pids(), signal.SIGKILL)
    await eventually(lambda: len(pids()) == 2)
    assert [await said(client, "m"), await said(client, "m", guided_choice=["a"])] == ["Hello"] * 2


async def test_a_frozen_server_is_replaced(proxy, pids, monkeypatch, caplog):
    monkeypatch.setattr(child, "_HUNG", 2)
    client = await proxy(backends={"a": toy("a", preload=True, health_interval=0.1)})
    os.kill(*(first := pids()), signal.SIGSTOP)
    await eventually(lambda: "stopped answering" in caplog.text)
    assert await said(client, "a") == "a" and gone(first)


async def test_so_is_one_that_dies_inside_a_script(proxy, pids):
    backend = toy("a", preload=True, health_interval=0.1)
    backend["command"] = ["sh", "-c", '"$@"; sleep 60', "sh", *backend["command"]]
    client = await proxy(backends={"a": backend})
    os.kill(*pids(), signal.SIGKILL)
    await eventually(lambda: len(pids()) == 2)
    assert await said(client, "a") == "a"


async def test_one_that_ignores_sigterm_is_killed_before_the_next_starts(proxy, pids, monkeypatch):
    monkeypatch.setattr(keeper, "STOP_GRACE", 0.5)
    port = free_port()
    client = await proxy(backends={name: toy(name, "stubborn", port=port) for name in "ab"})
    assert [await said(client, name) for name in "ab"] == ["a", "b"]
    assert gone(pids()[:1])


async def test_a_flood_of_output_is_cut_down(proxy, capfd):
    client = await proxy(backends={"a": toy("a", "floods")})
    assert await said(client, "a") == "a"
    assert 2**19 < len(capfd.readouterr().err) < 2**21


@alone_and_with_workers
async def test_a_reload_restarts_only_a_changed_command(serve, pids, events, workers):
    port = free_port()
    run = await serve(backends={"a": toy("old", "forks", port=port)}, workers=workers)

    async def answers():
        return {each.json["choices"][0]["message"]["content"] for each in await run.fresh(6)}

    assert await answers() == {"old"}
    run.configure(backends={"a": toy("old", "forks", port=port, idle_unload=60, start_timeout=9)})
    await run.reload()
    assert await answers() == {"old"} and len(events("start")) == 1

    running = asyncio.create_task(run.client.post(CHAT, REQUEST | {"sleep": 3}))
    await eventually(lambda: len(events("POST")) == 13)
    run.configure(backends={"a": toy("new", "forks", port=port)})
    await run.reload()
    assert await answers() == {"new"}
    assert (await running).json["choices"][0]["message"]["content"] == "old"

    run.server.process.send_signal(signal.SIGKILL if workers > 1 else signal.SIGTERM)
    assert len(pids()) == 6
    await eventually(lambda: gone(pids()))
    assert events("term") == [("old",), ("new",)]


async def test_a_preloaded_command_changes_under_traffic_and_a_broken_one_is_refused(serve, pids):
    port = free_port()
    run = await serve(backends={"a": toy("old", port=port, preload=True)})
    heard = []

    async def keep_asking():
        while heard[-3:] != ["new"] * 3:
            heard.append(await said(run.client, "a", sleep=0.05))

    asking = asyncio.create_task(keep_asking())
    for name, *behaviours in (("broken", "fails"), ("new",)):
        run.configure(backends={"a": toy(name, *behaviours, port=port, preload=True)})
        await run.reload()
    await asking
    assert set(heard) == {"old", "new"} and run.server.output.count("Not reloaded") == 1
    assert sum(map(is_running, pids())) == 1


async def test_a_server_that_is_still_starting_dies_with_the_proxy_and_its_keeper(serve, pids):
    run = await serve(backends={"a": toy("a", "idles", "stubborn")})
    asking = asyncio.create_task(run.client.chat())
    await eventually(pids)
    for pid in (run.server.process.pid, *run.descendants()):
        os.kill(pid, signal.SIGKILL)
    await asyncio.gather(asking, return_exceptions=True)
    await eventually(lambda: gone(pids()))


@pytest.mark.parametrize("flags", [[], ["--send"]])
def test_explain_starts_a_server_only_to_send(tmp_path, pids, flags):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"backends": {"a": toy("a")}}))
    command = [*TOKENWEIR, "explain", tmp_path / "config.yaml", "-", *flags]
    ran = subprocess.run(command, input=b'{"input": "hi"}', capture_output=True, check=True)
    assert (b"would get" in ran.stdout, len(pids())) == (not flags, len(flags))
    assert gone(pids())


def load(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("url: h, command: vllm serve --api-key hunter22", "command: no shell splits it"),
        ("url: h, command: [vllm serve, --port, 1]", "command: no shell splits it"),
        ("url: h, command: []", "command: is empty"),
        ("url: h, command: [A=1, vllm]", "put variables under `env`"),
        ("url: h, command: [vllm, [a]]", r"command\[1\]: expected text"),
        ('url: h, command: [vllm, "\\0"]', "null character"),
        ("url: h, command: [vllm], env: {A=1: b}", "as `NAME: value`"),
        ("url: [h, g], command: [vllm]", "needs one url"),
        ("command: [vllm]", "url is missing"),
        ("url: h, idle_unload: 5", "idle_unload: needs `command`"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, words):
    with pytest.raises(StartupError, match=words) as raised:
        load(tmp_path, f"backends: {{a: {{{settings}}}}}")
    assert "hunter22" not in str(raised.value)


def test_two_on_one_port_cannot_both_be_preloaded(tmp_path):
    backends = {name: toy(name, port=9001, preload=True) for name in "ab"}
    with pytest.raises(StartupError, match="only one of them can have preload"):
        load(tmp_path, yaml.safe_dump({"backends": backends}))


def test_arguments_stay_as_typed_and_check_shows_none_of_them(tmp_path):
    config = load(tmp_path, "backends: {a: {url: h, command: [absent, 010, 1.10, on, ~/m]}}")
    assert config.backends["a"].server.arguments[1:] == ["010", "1.10", "on", f"{Path.home()}/m"]
    assert "runs absent on first use, but there is no such program" in describe_config(config)
    assert "010" not in describe_config(config)
