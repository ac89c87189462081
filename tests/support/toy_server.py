"""A server for a backend's `command`: `toy_server.py PORT NAME [BEHAVIOUR...]`.

It notes each start, request and SIGTERM in the file `events` of its working directory.
"""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, name, *behaviours = sys.argv[1:]


def note(event):
    with open("events", "a") as events:
        events.write(f"{name} {event}\n")


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path == "/v1/models":
            model = {"id": "/weights.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 512}}
            self.answer(200, {"data": [model]})
        else:
            is_loading = "loads" in behaviours and not os.path.exists("loaded")
            self.answer(503 if is_loading else 404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(f"POST {self.path}")
        if self.path != "/v1/chat/completions":
            return self.answer(404, {})
        time.sleep(body.get("sleep", 0))
        message = {"role": "assistant", "content": name + os.environ.get("SUFFIX", "")}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self.answer(200, {"choices": [choice], "arguments": sys.argv[1:]})

    def log_message(self, *_):
        pass


def on_term(*_):
    note("term")
    if "stubborn" not in behaviours:
        os._exit(0)


signal.signal(signal.SIGTERM, on_term)
note(f"start {os.getpid()}")
if "forks" in behaviours:
    # One child in the process group, and an orphan that has left it.
    note(f"child {subprocess.Popen(['sleep', '60']).pid}")
    script = f"sleep 60 & echo {name} child $! >> events"
    subprocess.run(["sh", "-c", script], start_new_session=True, check=True)
if "fails" in behaviours:
    sys.exit(f"out of memory, with {sys.argv[1:]} and {os.environ.get('HF_TOKEN')}")
if "floods" in behaviours:
    for _ in range(40):
        sys.stdout.write(f"{'x' * 99}\n" * 5000)
while "waits" in behaviours and not os.path.exists("loaded"):
    time.sleep(0.02)
if "idles" in behaviours:
    time.sleep(60)
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
