"""A replica for the chaos run. Each token names its request, so a misdelivered one shows."""

import argparse
import asyncio
import json

import uvloop

from mock_upstream import ENDING, MODELS, OPENING, Mock, event, whole


class Replica(Mock):
    timer = None

    def answer(self, request):
        if request.startswith(b"GET"):
            return self.transport.write(MODELS)
        body = json.loads(request.partition(b"\r\n\r\n")[2])
        token, count = body["user"], body["max_tokens"]
        later = asyncio.get_running_loop().call_later
        if not body["stream"]:
            choice = {"message": {"content": token * count}, "finish_reason": "stop"}
            self.timer = later(
                count * self.pace, self.transport.write, whole({"choices": [choice]})
            )
            return None
        self.transport.write(OPENING)
        # As if reading the prompt: the time in which a death can still be hidden from the client.
        self.timer = later(1, self.send, event({"content": token}), count)
        return None

    def send(self, token, left):
        self.transport.write(token if left else ENDING)
        if left:
            self.timer = asyncio.get_running_loop().call_later(
                self.pace, self.send, token, left - 1
            )

    def connection_lost(self, error):
        if self.timer:
            self.timer.cancel()


async def serve(port):
    loop = asyncio.get_running_loop()
    await (await loop.create_server(Replica, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--pace", type=float, required=True)
    arguments = parser.parse_args()
    Replica.pace = arguments.pace
    uvloop.run(serve(arguments.port))
