"""Run by the clients' Python: prints what the anthropic SDK makes of each stream on stdin."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic


class Replay(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(STREAMS[request["model"]].encode())


def read(name):
    try:
        with client.messages.stream(model=name, max_tokens=9, messages=[]) as stream:
            message = stream.get_final_message().to_dict(exclude_none=True)
    except anthropic.APIStatusError as error:
        return error.body
    anthropic.types.Message.model_validate(message)
    return message


STREAMS = json.load(sys.stdin)
server = HTTPServer(("127.0.0.1", 0), Replay)
threading.Thread(target=server.serve_forever, daemon=True).start()
client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.server_port}", api_key="none")
print(json.dumps({name: read(name) for name in STREAMS}))
