"""A scripted upstream on a real socket, a client for the proxy, and builders for chunks."""

import asyncio
import contextlib
import json
import subprocess
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

SMALL_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "hf:ibm-granite/granite-4.0-350m"
EMBEDDING_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
CHAT = "/v1/chat/completions"
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
#: More tokens than any test would wait for.
ENDLESS = {"max_tokens": 400_000, "ignore_eos": True}
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
ENVELOPE = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
#: The APIs that the proxy translates for a server that lacks them.
TRANSLATED = {"responses", "messages"}
DONE = b"data: [DONE]\n\n"
#: In a stream's script: drop the connection without ending the body.
CUT = object()


def frame(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def chunk(delta, finish=None, index=0, **more):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return frame({**ENVELOPE, "choices": [choice], **more})


def text(content, **more):
    return chunk({"content": content}, **more)


ROLE = chunk({"role": "assistant", "content": ""})
FINISH = chunk({}, "stop")
USAGE_CHUNK = frame({**ENVELOPE, "choices": [], "usage": USAGE})


def completion(content="Hello", **more):
    message = {"role": "assistant", "content": content}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return {**ENVELOPE, "object": "chat.completion", "choices": choices, "usage": USAGE, **more}


def children_of(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, check=False)
    return [int(child) for child in found.stdout.split()]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, check=False)
    return state.stdout.strip()[:1] not in (b"", b"Z")


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes
    peer: tuple

    @property
    def json(self):
        return json.loads(self.body)


class Upstream:
    """Answers GETs from `pages`, and everything else with the last script it was given."""

    def __init__(self):
        self.requests = []
        self.page_requests = []
        self.pages = {"/api/version": None, "/version": None, "/metrics": None}
        self.hung_up = asyncio.Event()
        self.port = 0
        self.speaks = set(TRANSLATED)
        self.reads_bodies = True
        self.lists("m")
        self.replies(completion())

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def last(self):
        return self.requests[-1]

    def lists(self, *models, owner="someone", **more):
        data = [{"id": model, "object": "model", "owned_by": owner, **more} for model in models]
        self.pages["/v1/models"] = {"object": "list", "data": data}

    def replies(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()

        async def handler(request):
            sent = {"Content-Type": "application/json", **(headers or {})}
            return web.Response(body=data, status=status, headers=sent)

        self.handler = handler

    def streams(self, *script, content_type="text/event-stream"):
        """Bytes are written, a number is a pause, an asyncio.Event is waited for."""

        async def handler(request):
            response = web.StreamResponse(headers={"Content-Type": content_type})
            await response.prepare(request)
            for step in script:
                if step is CUT:
                    request.transport.close()
                elif isinstance(step, bytes):
                    await response.write(step)
                elif isinstance(step, asyncio.Event):
                    await step.wait()
                else:
                    await asyncio.sleep(step)
            return response

        self.handler = handler

    async def _handle(self, request):
        peer = request.transport.get_extra_info("peername")
        body = await request.content.read() if self.reads_bodies else b""
        seen = Seen(request.method, request.raw_path, request.headers, body, peer)
        if request.method == "GET" and request.path in self.pages:
            self.page_requests.append(seen)
            page = self.pages[request.path]
            if page is None or isinstance(page, int):
                return web.Response(status=page or 404)
            return web.Response(text=page) if isinstance(page, str) else web.json_response(page)
        if body == b"{}" and (api := request.path.removeprefix("/v1/")) in TRANSLATED:
            self.page_requests.append(seen)  # The proxy is asking whether we have the path.
            return web.json_response({"error": "no"}, status=400 if api in self.speaks else 404)
        if request.path.removeprefix("/v1/").partition("/")[0] in TRANSLATED - self.speaks:
            return web.Response(status=404)
        self.requests.append(seen)
        try:
            return await self.handler(request)
        except (asyncio.CancelledError, ConnectionError):
            self.hung_up.set()
            raise asyncio.CancelledError from None

    async def start(self, tls=None):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(
            self._runner, "127.0.0.1", self.port, backlog=1024, ssl_context=tls
        ).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()


@dataclass
class Result:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        lines = self.body.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))]

    @property
    def deltas(self):
        return [choice["delta"] for event in self.events for choice in event.get("choices", ())]

    @property
    def text(self):
        return "".join(delta.get("content") or "" for delta in self.deltas)

    @property
    def metrics(self):
        prefix = b": llm_metrics "
        lines = self.body.splitlines()
        return [json.loads(line[len(prefix) :]) for line in lines if line.startswith(prefix)]


class Client:
    def __init__(self, url):
        self.url = url
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )

    def open(self, method, path, **options):
        url = URL(self.url + path, encoded=True)
        return self.session.request(method, url, allow_redirects=False, **options)

    async def send(self, method, path, **options):
        async with self.open(method, path, **options) as response:
            return Result(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.send("GET", path, **options)

    async def post(self, path, body, **options):
        if isinstance(body, bytes):
            return await self.send("POST", path, data=body, **options)
        return await self.send("POST", path, json=body, **options)

    async def chat(self, **fields):
        return await self.post(CHAT, REQUEST | fields)

    async def stream(self, **fields):
        return await self.chat(stream=True, **fields)

    def open_stream(self, **fields):
        return self.open("POST", CHAT, json=REQUEST | {"stream": True} | fields)

    async def series(self, name, **labels):
        """The sum of the samples of tokenweir_NAME that have these labels."""
        lines = (await self.get("/metrics")).body.decode().splitlines()
        return sum(
            float(line.rpartition(" ")[2])
            for line in lines
            if line.startswith((f"tokenweir_{name}{{", f"tokenweir_{name} "))
            and all(f'{label}="{value}"' in line for label, value in labels.items())
        )


@contextlib.asynccontextmanager
async def client_for(url):
    client = Client(url)
    async with client.session:
        yield client
