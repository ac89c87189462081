"""An upstream that costs next to nothing: canned answers, chosen by the model's name."""

import argparse
import asyncio
import json
import re

import uvloop

CHUNKS = 128
PACED_CHUNKS = 50
PACE = 0.02
ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1798867398, "model": "mock"}


def encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def whole(value):
    body = encode(value)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def http_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = {**ENVELOPE, "object": "chat.completion.chunk", "choices": [choice]}
    return http_chunk(b"data: %s\n\n" % encode(chunk))


USAGE = {"prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21}
MESSAGE = {
    "index": 0,
    "message": {"role": "assistant", "content": " word"},
    "finish_reason": "stop",
}
REPLY = whole({**ENVELOPE, "object": "chat.completion", "choices": [MESSAGE], "usage": USAGE})
MODELS = whole({"object": "list", "data": [{"id": "mock", "owned_by": "bench"}]})
ROWS = [{"index": n, "embedding": [n / 7919 - 0.1] * 1024} for n in range(256)]
EMBEDDINGS = whole({"object": "list", "data": ROWS, "usage": USAGE})
OPENING = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    + event({"role": "assistant", "content": ""})
)
TOKEN = event({"content": " word"})
ENDING = event({}, "stop") + http_chunk(b"data: [DONE]\n\n") + b"0\r\n\r\n"


class Mock(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.request = bytearray()

    def data_received(self, data):
        self.request += data
        head_size = self.request.find(b"\r\n\r\n") + 4
        length = re.search(rb"(?i)content-length: (\d+)", self.request[:head_size])
        if head_size < 4 or len(self.request) < head_size + (int(length[1]) if length else 0):
            return
        request, self.request = self.request, bytearray()
        self.answer(request)

    def answer(self, request):
        if request.startswith(b"GET"):
            self.transport.write(MODELS)
        elif request.startswith(b"POST /v1/embeddings"):
            self.transport.write(EMBEDDINGS)
        elif len(request) < 2000 and b'"burst"' in request:
            self.transport.write(OPENING + TOKEN * CHUNKS + ENDING)
        elif len(request) < 2000 and b'"paced"' in request:
            self.transport.write(OPENING)
            self.send_paced(PACED_CHUNKS)
        else:
            self.transport.write(REPLY)

    def send_paced(self, left):
        self.transport.write(TOKEN if left else ENDING)
        if left:
            asyncio.get_running_loop().call_later(PACE, self.send_paced, left - 1)


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Mock, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(serve(parser.parse_args().port))
