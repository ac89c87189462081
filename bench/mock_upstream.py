"""An upstream that costs next to nothing: canned answers, chosen by `mock:WORD` in a request."""

import argparse
import asyncio
import functools
import json
import random
import re
import ssl
import time

import uvloop

CHUNKS = 128
PACE = 0.02
ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1798867398, "model": "mock"}
USAGE = {"prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21}
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def whole(value):
    body = encode(value)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def http_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(delta, finish_reason=None, logprobs=None, **more):
    choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
    chunk = {**ENVELOPE, "object": "chat.completion.chunk", "choices": [choice], **more}
    return http_chunk(b"data: %s\n\n" % encode(chunk))


def typed(kind, **fields):
    return http_chunk(
        b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))
    )


OPENING = STREAM + event({"role": "assistant", "content": ""})
ENDING = event({}, "stop") + http_chunk(b"data: [DONE]\n\n") + LAST_CHUNK
TOKEN = event({"content": " word"})


def adding_arguments(text, **function):
    return event({"tool_calls": [{"index": 0, "function": {**function, "arguments": text}}]})


def responses_delta(text):
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return typed("response.output_text.delta", **place, delta=text)


def messages_delta(text):
    return typed("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


#: For each kind of stream: its start, what makes a token's event, and its end.
SHAPES = {
    b"": (OPENING, lambda text: event({"content": text}), ENDING),
    b"calls": (OPENING + adding_arguments("", name="write"), adding_arguments, ENDING),
    b"responses": (
        STREAM + typed("response.created", response={}),
        responses_delta,
        typed("response.completed", response={"usage": USAGE}) + LAST_CHUNK,
    ),
    b"messages": (
        STREAM + typed("message_start", message={"usage": {"input_tokens": 20}}),
        messages_delta,
        typed("message_stop") + LAST_CHUNK,
    ),
}


@functools.cache
def stamped(shape):
    return SHAPES[shape][1](f" word@{0:020}").replace(b"0" * 20, b"%020d")


def burst(**fields):
    """Each token's text is different, and so is its length."""
    texts = (f" word{'s' * (number % 7)}{number}" for number in range(CHUNKS))
    return OPENING + b"".join(event({"content": text}, **fields) for text in texts) + ENDING


@functools.cache
def canned(word):
    if word == b"burst":
        return burst()
    if word == b"usage":
        return burst(usage=USAGE)
    if word == b"logprobs":
        entry = {"token": " x", "logprob": -1.2345678, "bytes": [32, 120]}
        return burst(logprobs={"content": [entry | {"top_logprobs": [entry] * 5}]})
    if word in SHAPES:
        opening, token, ending = SHAPES[word]
        return opening + token(" word") * CHUNKS + ending
    if word == b"embeddings":
        vector = [round(random.gauss(0, 0.03), 9) for _ in range(1024)]
        rows = [{"object": "embedding", "index": n, "embedding": vector} for n in range(2048)]
        return whole({"object": "list", "data": rows, "model": " word", "usage": USAGE})
    if word == b"held":
        return OPENING + TOKEN
    said = {"role": "assistant", "content": " word"}
    choices = [{"index": 0, "message": said, "finish_reason": "stop"}]
    return whole({**ENVELOPE, "object": "chat.completion", "choices": choices, "usage": USAGE})


MODELS = whole({"object": "list", "data": [{"id": "mock", "owned_by": "bench"}]})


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
        asked = re.search(rb"mock:([a-z]+)(\d*)", request[:2000])
        if request.startswith(b"GET"):
            self.transport.write(MODELS)
        elif asked and asked[1].startswith(b"paced"):
            shape = bytes(asked[1]).removeprefix(b"paced")
            self.transport.write(SHAPES[shape][0])
            self.send_paced(int(asked[2]), stamped(shape), SHAPES[shape][2])
        else:
            self.transport.write(canned(asked and bytes(asked[1])))

    def send_paced(self, left, token, ending):
        """Each token carries the time at which it was sent."""
        if not self.transport.is_closing():
            self.transport.write(token % time.monotonic_ns() if left else ending)
            if left:
                asyncio.get_running_loop().call_later(
                    PACE, self.send_paced, left - 1, token, ending
                )


async def serve(port, certificate):
    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Mock, "127.0.0.1", port, backlog=4096, ssl=tls)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--certificate", help="a PEM file with its key, for HTTPS")
    uvloop.run(serve(**vars(parser.parse_args())))
