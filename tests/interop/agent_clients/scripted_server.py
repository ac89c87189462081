"""A server that speaks only chat, and answers each request with the next step of a script."""

import asyncio
import json

from aiohttp import web

from harness import DONE, ENVELOPE, Upstream, frame
from responses_kit import call, split, whole

#: Steps that are no reply: llama-server's refusal of a long prompt, a stream that stops until
#: the client hangs up, and one whose connection breaks in the middle of a call.
OVERFLOW, STALL, CUT = "overflow", "stall", "cut"
_TOO_LONG = {
    "type": "exceed_context_size_error",
    "message": "request (33000 tokens) exceeds the available context size (32768 tokens)",
    "n_prompt_tokens": 33000,
    "n_ctx": 32768,
}


def says(text, **message):
    return whole(content=text, **message)


def calls(*made, **message):
    """Each is a name and its arguments. Like some real servers, this one reuses its ids."""
    listed = [call(name, json.dumps(given), f"call:{n}", n) for n, (name, given) in enumerate(made)]
    return whole("tool_calls", tool_calls=listed, **message)


class ScriptedServer(Upstream):
    def __init__(self, script=()):
        super().__init__()
        self.speaks = set()
        self.handler = self._answer
        self.script = list(script)
        self.stalled = asyncio.Event()

    async def _answer(self, request):
        if not self.script:
            return web.json_response({"error": {"message": "The script has ended."}}, status=400)
        step = self.script.pop(0)
        if step == OVERFLOW:
            return web.json_response({"error": _TOO_LONG}, status=400)
        if not self.last.json.get("stream"):
            return web.json_response(ENVELOPE | step)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        is_unfinished = step in (STALL, CUT)
        chunks = self._start_of_a_call() if is_unfinished else split(step, 7)
        for chunk in chunks:
            await response.write(frame(ENVELOPE | chunk))
        if step == STALL:
            self.stalled.set()
            await asyncio.Future()
        elif step == CUT:
            request.transport.close()
        else:
            await response.write(DONE)
        return response

    def _start_of_a_call(self):
        name = self.last.json["tools"][0]["function"]["name"]
        return split(calls((name, {"unfinished": "for good"}), content="Let me see."), 7)[:-4]
