"""A client that costs little enough to load a Rust proxy from one core, and that checks replies."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

from mock_upstream import CHUNKS, encode

_STAMP = re.compile(rb"@(\d{20})")


@dataclass
class Case:
    name: str
    body: dict
    clients: int = 16
    #: How many tokens each reply must have. A figure is for one of these.
    units: int = 1
    path: str = "/v1/chat/completions"
    headers: dict = field(default_factory=dict)
    #: What a reply has once for each token.
    mark: bytes = b"word"

    def request(self):
        body = encode(self.body)
        sent = {"Host": "127.0.0.1", "Content-Type": "application/json", "Accept": "*/*"}
        sent |= {"User-Agent": "bench", "Authorization": "Bearer sk-bench"}
        sent |= {"Content-Length": len(body), **self.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
        return f"POST {self.path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Caller(asyncio.Protocol):
    @classmethod
    async def to(cls, url, tls=None):
        place, loop = urlsplit(url), asyncio.get_running_loop()
        return (await loop.create_connection(cls, place.hostname, place.port, ssl=tls))[1]

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.done = asyncio.get_running_loop().create_future()

    def send(self, request):
        #: Each piece of the body, with the time of the read that it came in.
        self.pieces = []
        self.done = asyncio.get_running_loop().create_future()
        self.sent_at = time.monotonic_ns()
        self.transport.write(request)

    async def call(self, request, units, mark=b"word"):
        self.send(request)
        await self.done
        reply = b"".join(piece for _, piece in self.pieces)
        if self.parser.get_status_code() != 200 or reply.count(mark) != units:
            raise RuntimeError(f"a wrong reply: {self.parser.get_status_code()} {reply[:300]}")

    def data_received(self, data):
        self.read_at = time.monotonic_ns()
        self.parser.feed_data(data)

    def on_body(self, piece):
        self.pieces.append((self.read_at, piece))

    def on_message_complete(self):
        self.done.set_result(None)

    def connection_lost(self, error):
        self.done.cancel()

    @property
    def first_token_ms(self):
        return (next(at for at, piece in self.pieces if b" word" in piece) - self.sent_at) / 1e6

    @property
    def delays_ms(self):
        """How long each paced token took to get here."""
        return [
            (at - int(sent)) / 1e6 for at, piece in self.pieces for sent in _STAMP.findall(piece)
        ]


def chat(content, **fields):
    return {"model": "mock", "messages": [{"role": "user", "content": content}], **fields}


def agent_request(turns):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    function = {"description": "Reads a file. " * 20, "parameters": parameters}
    tools = [{"type": "function", "function": {"name": f"t{n}", **function}} for n in range(20)]
    messages = [{"role": "user", "content": "Fix the failing test."}]
    for turn in range(turns):
        arguments = {"name": "t0", "arguments": '{"path": "src/main.py"}'}
        call = {"id": f"call{turn}", "type": "function", "function": arguments}
        result = '    if total > limit:\n        raise ValueError("over")\n' * 36
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"model": "mock", "messages": messages, "tools": tools}


SMALL = Case("small request", chat("Hello"))
AGENT = Case("124 kB agent request", agent_request(50))
BURST = Case("a chunk, 128 at once", chat("mock:burst", stream=True), units=CHUNKS)
PACED = Case("a chunk, 200 streams paced at 20 ms", chat("mock:paced50", stream=True), 200, 50)
COMMENTED = Case(
    "a chunk with a metrics comment, 128 at once",
    BURST.body | {"nvext": {"annotations": ["llm_metrics"]}},
    units=CHUNKS,
)
