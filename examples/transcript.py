import json
from dataclasses import dataclass
from pathlib import Path

from tokenweir import Assembler, hookimpl


@dataclass
class Transcript:
    """Append each request and its reply, streamed or not, to a file of JSON lines."""

    file: Path

    @hookimpl
    def on_response(self, exchange, reply):
        exchange.state["reply"] = reply

    @hookimpl
    async def on_stream(self, exchange, events):
        exchange.state["reply"] = assembler = Assembler()
        async for event in events:
            assembler.add(event)
            yield event

    @hookimpl
    def on_finish(self, exchange):
        reply = exchange.state.get("reply")
        line = {
            "outcome": exchange.outcome,
            "request": exchange.body,
            "reply": reply and reply.json,
        }
        with self.file.open("a") as log:
            log.write(json.dumps(line) + "\n")
