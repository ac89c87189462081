"""Which web pages and host names reach the proxy."""

import socket

import pytest

from harness import CHAT, DONE, FINISH, REQUEST, text

CALLS = [
    ("POST", CHAT),
    ("POST", "/api/delete"),
    *(("GET", path) for path in ("/slots", "/metrics", "/v1/models", "/health")),
]
FOREIGN = [
    "https://other.example",
    "null",
    "http://localhost.other.example",
    "http://127.0.0.1.other.example:8000",
    "http://192.168.1.7:3000",
    "other.example",
]
LOCAL = ["http://localhost:3000", "http://127.0.0.1:5173", "https://app.localhost", "http://[::1]"]
APPS = ["app://obsidian.md", "tauri://localhost", "vscode-webview://1a2b", "file://"]


async def call_each(client, headers):
    options = {"headers": {"Content-Type": "text/plain", **headers}, "data": b"{}"}
    return [await client.send(method, path, **options) for method, path in CALLS]


@pytest.mark.parametrize("cors", [[], ["https://chat.example"]])
@pytest.mark.parametrize("origin", FOREIGN)
async def test_a_page_on_another_site_is_refused_on_every_path(proxy, upstream, origin, cors):
    for result in await call_each(await proxy([], cors=cors), {"Origin": origin}):
        assert (result.status, result.error["code"]) == (403, "origin_not_allowed")
        assert "`cors:`" in result.error["message"]
        assert "Access-Control-Allow-Origin" not in result.headers
    assert not upstream.requests + upstream.page_requests


@pytest.mark.parametrize("origin", [*LOCAL, *APPS, "https://chat.example"])
async def test_an_approved_page_can_read_answers_and_its_origin_goes_no_further(
    proxy, upstream, origin
):
    client, page = await proxy(cors="https://chat.example"), {"Origin": origin}
    asking = page | {"Access-Control-Request-Method": "POST"}
    allowed = await client.send("OPTIONS", CHAT, headers=asking)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (204, origin)
    upstream.streams(text("a"), FINISH, DONE)
    result = await client.post(CHAT, REQUEST | {"stream": True}, headers=page)
    assert (result.text, result.headers["Access-Control-Allow-Origin"]) == ("a", origin)
    assert result.headers["Vary"] == "Origin"
    assert upstream.page_requests
    assert not any("Origin" in seen.headers for seen in upstream.requests + upstream.page_requests)


async def test_a_local_page_needs_listing_to_spend_a_held_key(proxy):
    for cors, status in (([], 403), (LOCAL[0], 200)):
        client = await proxy(backend={"api_key": "held"}, cors=cors)
        assert (await client.post(CHAT, REQUEST, headers={"Origin": LOCAL[0]})).status == status
        assert (await client.post(CHAT, REQUEST, headers={"Origin": APPS[0]})).status == 200


@pytest.mark.parametrize(
    ("mode", "destination", "referer", "status"),
    [
        ("no-cors", "image", "https://other.example/page", 403),
        ("no-cors", "script", "", 403),
        ("navigate", "iframe", "https://other.example/", 403),
        ("no-cors", "audio", "http://localhost:3000/", 200),
        ("navigate", "document", "https://other.example/", 200),
        ("cors", "empty", "", 200),
    ],
)
async def test_a_get_that_a_page_sends_without_its_origin(
    proxy, mode, destination, referer, status
):
    sent = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": mode, "Sec-Fetch-Dest": destination}
    result = await (await proxy()).get("/slots", headers=sent | {"Referer": referer})
    assert result.status == status


@pytest.mark.parametrize("cors", [[], ["*"]])
@pytest.mark.parametrize("host", ["rebound.example", "localhost.rebound.example:8000", "intranet"])
async def test_a_name_that_is_not_ours_is_refused_on_every_path(proxy, upstream, host, cors):
    for result in await call_each(await proxy([], cors=cors), {"Host": host}):
        assert (result.status, result.error["code"]) == (403, "host_not_allowed")
        assert "`allowed_hosts:`" in result.error["message"]
    assert not upstream.requests + upstream.page_requests


async def test_our_own_names_and_listed_ones_pass(proxy):
    client = await proxy(allowed_hosts=["https://LLM.example.com:8443/", "*.ts.example"])
    own = ["localhost:1", "LOCALHOST.", "a.localhost", "[::1]:80", "10.0.0.1", socket.gethostname()]
    for host in [*own, "host.docker.internal:8000", "llm.example.com", "box.ts.example:443"]:
        page = {"Host": host, "Origin": f"https://{host}"}
        assert (await client.post(CHAT, REQUEST, headers=page)).status == 200, host


async def test_with_keys_any_host_name_passes(proxy):
    client = await proxy(keys={"a": "k"})
    page = {"Host": "llm.example.com", "Origin": "https://llm.example.com", "api-key": "k"}
    assert (await client.post(CHAT, REQUEST, headers=page)).status == 200
