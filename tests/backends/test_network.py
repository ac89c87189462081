"""TLS, HTTP proxies and the reuse of connections."""

import asyncio
import http.server
import io
import json
import os
import ssl
import threading
import time

import pytest
import trustme

from harness import CHAT, CUT, DONE, FINISH, REQUEST, completion, text
from tokenweir.backends.client import common
from tokenweir.net.proxy_env import proxy_for
from tokenweir.util.errors import StartupError

pytestmark = pytest.mark.usefixtures("each_client")


@pytest.fixture(autouse=True)
def no_proxies_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("issued_for", "trusted", "status"),
    [("127.0.0.1", True, 200), ("127.0.0.1", False, 502), ("another.test", True, 502)],
)
async def test_https_is_verified(proxy, new_upstream, tmp_path, issued_for, trusted, status):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(issued_for).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = await new_upstream(tls)
    backend = {"url": f"https://127.0.0.1:{secure.port}", "ca_file": "ca.pem" if trusted else None}
    result = await (await proxy(backend=backend)).chat()
    assert (result.status, len(secure.requests)) == (status, status == 200)
    assert status == 200 or "certificate is not trusted" in result.error["message"]


@pytest.fixture
def tls(tmp_path):
    """A server's context. Its authority is in ca.pem."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tls


@pytest.fixture
async def secure(new_upstream, tls):
    server = await new_upstream(tls)
    server.options = {"url": f"https://127.0.0.1:{server.port}", "ca_file": "ca.pem"}
    return server


async def test_a_server_without_tls_fails_the_handshake(proxy, upstream):
    result = await (await proxy(backend={"url": upstream.url.replace("http", "https")})).chat()
    assert (result.status, upstream.requests) == (502, [])
    assert "the TLS handshake failed" in result.error["message"]


@pytest.mark.parametrize("resolve", [False, True])
async def test_https_names_the_host_and_not_its_address(proxy, secure, tls, resolve):
    names = []
    tls.sni_callback = lambda _, name, __: names.append(name)
    backend = {"url": f"https://localhost:{secure.port}", "resolve": resolve}
    assert (await (await proxy(backend=secure.options | backend)).chat()).status == 200
    assert set(names) == {"localhost"}


async def test_streams_over_https_share_a_connection_and_a_cut_shows(proxy, secure):
    client = await proxy(backend=secure.options)
    secure.streams(text("a"), 0.01, text("b"), 0.01, FINISH, DONE)
    for _ in range(2):
        assert (await client.stream()).text == "ab"
        await asyncio.sleep(0.02)
    assert len({seen.peer for seen in secure.requests}) == 1
    secure.streams(text("a"), 0.01, text("b"), CUT)
    cut = await client.stream()
    assert text("b") in cut.body and cut.events[-1]["error"]["code"] == "backend_reply_cut"


@pytest.fixture
def abrupt(tls, stack):
    """An HTTPS server that closes as Python's `ssl` does, without TLS's own notice."""

    def start(answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                answer(self, int(self.headers["Content-Length"]))

        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        url = f"https://127.0.0.1:{server.server_port}"
        return {"url": url, "ca_file": "ca.pem", "dialect": "generic"}

    return start


def sending(data):
    return lambda request, length: request.rfile.read(length) and request.wfile.write(data)


@pytest.mark.parametrize("tokens", [15, 25, 35, 60, 150])
async def test_what_came_before_an_https_server_closed_is_not_lost(proxy, plugin, abrupt, tokens):
    is_late = plugin("""
        @hookimpl
        async def on_stream(events):
            await asyncio.sleep(0.1)
            async for event in events:
                yield event
                await asyncio.sleep(0.001)
    """)
    stream = text("a" * 20_000) * tokens + FINISH + DONE
    backend = abrupt(
        sending(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + stream)
    )
    result = await (await proxy([str(is_late)], backend=backend)).stream()
    assert len(result.body) == len(stream) and result.body == stream


async def test_an_https_reply_may_end_with_the_connection(proxy, abrupt):
    backend = abrupt(sending(b'HTTP/1.0 429 No\r\nContent-Type: application/json\r\n\r\n{"a":1}'))
    result = await (await proxy(backend=backend)).chat()
    assert (result.status, result.json) == (429, {"a": 1})


async def test_no_request_follows_a_body_that_an_https_server_left_unread(proxy, abrupt, stack):
    is_over = threading.Event()
    reply = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"

    def answer(request, length):
        if length < 10**6:
            return sending(reply % 200)(request, length)
        time.sleep(0.2)  # For the proxy to hand all of the body to its transport.
        request.wfile.write(reply % 413)
        return is_over.wait(20)

    client = await proxy(backend=abrupt(answer), timeouts={"first_byte": 5})
    stack.callback(is_over.set)
    large = io.BytesIO(json.dumps(REQUEST | {"user": "a" * 12_000_000}).encode())
    assert (await client.send("POST", CHAT, data=large)).status == 413
    assert (await client.chat()).status == 200


@pytest.mark.parametrize(
    ("file", "problem"), [("gone.pem", "cannot read"), ("config.yaml", "no PEM")]
)
async def test_a_bad_ca_file_stops_start_up(proxy, file, problem):
    with pytest.raises(StartupError, match=f"backends.up.ca_file: .*{problem}"):
        await proxy(backend={"ca_file": file})


async def test_the_environments_proxy_is_used_but_not_for_loopback(
    proxy, upstream, new_upstream, monkeypatch
):
    gateway = await new_upstream()
    gateway.replies(completion("by proxy"))
    monkeypatch.setenv("HTTP_PROXY", gateway.url.replace("//", "//me:secret@"))
    # The name is the gateway's to resolve, and the gateway answers by itself.
    assert b"by proxy" in (await (await proxy(backend={"url": "http://model.invalid"})).chat()).body
    assert gateway.last.headers["Host"] == "model.invalid"
    assert gateway.last.headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    await (await proxy()).chat()
    assert (len(gateway.requests), len(upstream.requests)) == (1, 1)


@pytest.mark.parametrize(
    ("url", "proxied"),
    [
        ("http://localhost:1", False),
        ("http://127.8.0.1", False),
        ("http://[::1]:1", False),
        ("http://a.corp.test", False),
        ("http://notcorp.test", True),
        ("http://192.0.2.7", False),
        ("http://198.51.100.7", True),
        ("http://gpu.test:8001", False),
        ("https://gpu.test", True),
    ],
)
def test_which_hosts_go_through_the_proxy(monkeypatch, url, proxied):
    monkeypatch.setenv("all_proxy", "gateway.test:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.test, 192.0.2.0/24,gpu.test:8001")
    assert str(proxy_for(url)) == ("http://gateway.test:3128" if proxied else "None")


async def test_a_connection_is_given_up_before_servers_close_it(proxy, upstream):
    client = await proxy()
    await client.chat()
    await client.chat()
    assert common.KEEP_IDLE_CONNECTIONS < 5
    await asyncio.sleep(common.KEEP_IDLE_CONNECTIONS + 0.2)
    await client.chat()
    first, second, late = (seen.peer for seen in upstream.requests)
    assert first == second != late


async def test_a_shorter_keep_alive_that_the_server_announces_is_heeded(proxy, upstream):
    client = await proxy()
    upstream.replies(completion(), headers={"Keep-Alive": "timeout=1, max=5"})
    await client.chat()
    await asyncio.sleep(0.9)
    await client.chat()
    assert upstream.requests[0].peer != upstream.requests[1].peer
