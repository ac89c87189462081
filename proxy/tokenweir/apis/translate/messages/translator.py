"""The translator, and its replies and events."""

from contextlib import suppress
from typing import Any

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_blocks import Block, pack_state
from tokenweir.apis.translate.chat_request import ToolNames
from tokenweir.apis.translate.chat_stream import ChatStream
from tokenweir.apis.translate.messages.errors import messages_error
from tokenweir.apis.translate.messages.history import HIDDEN_REASONING
from tokenweir.apis.translate.messages.request import ChatRequest
from tokenweir.util.errors import Failure
from tokenweir.util.jsonio import dumps, loads

# Filled in twice: with the index and names for each block, and then with each token's text.
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)
_DELTA_NAMES = {
    "text": (b"text_delta", b"text"),
    "refusal": (b"text_delta", b"text"),
    "reasoning": (b"thinking_delta", b"thinking"),
    "call": (b"input_json_delta", b"partial_json"),
}
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_tokens", "created_cache_tokens")


class MessagesTranslator(ChatStream):
    def __init__(self, body: Json, id: str) -> None:
        super().__init__(body, id)
        self._names = ToolNames()
        self._echoed_prefill = ""
        self._cache_writes = 0
        thinking = body.get("thinking")
        self._hides_thinking = isinstance(thinking, dict) and thinking.get("display") == "omitted"
        #: The frame for more text in the open block. It is empty if that text is held back.
        self._delta = b""

    def request(self, server: ChatServer, is_lenient: bool = False) -> Json:
        request = ChatRequest(self.body, server, is_lenient)
        self._names = request.names
        self.call_ids |= request.call_ids
        # llama-server repeats the prefill in a whole reply, though not in a stream.
        self._echoed_prefill = request.prefill if server.dialect == "llamacpp" else ""
        return request.json

    def reply(self, chat_reply: Json) -> Json:
        blocks = self.read_whole(chat_reply)
        if self.body.get("max_tokens") == 0:
            blocks, self.finish = [], "length"
        content = [self._whole_block(block) for block in blocks]
        if self._echoed_prefill and (first := next((b for b in content if "text" in b), None)):
            first["text"] = first["text"].removeprefix(self._echoed_prefill)
            content = [block for block in content if block.get("text") != ""]
        return self._message(content) | self._stop()

    def error(self, status: int, chat_error: Any) -> tuple[int, bytes, str]:
        status, error = messages_error(status, chat_error, self.body.get("max_tokens"))
        return status, dumps(error), "application/json"

    def feed(self, chunk: Json) -> bytes:
        usage = chunk.get("usage")
        if type(usage) is dict and type(details := usage.get("prompt_tokens_details")) is dict:
            for name in _CACHE_WRITES:
                if type(tokens := details.get(name)) is int and tokens > 0:
                    self._cache_writes = tokens
        return super().feed(chunk)

    def keepalive(self) -> bytes:
        return self.open() + _event("ping")

    def fail(self, status: int, chat_error: Any) -> bytes:
        """The open block is not closed, since a client may run a call as soon as it is."""
        _, error = messages_error(status, chat_error, self.body.get("max_tokens"))
        return self.open() + _event("error", error=error["error"])

    def on_start(self) -> bytes:
        return _event("message_start", message=self._message([]))

    def on_open(self, block: Block) -> bytes:
        if block.kind == "call":
            # Arguments that do not begin as an object can be read only when they are complete.
            is_held = not block.text.lstrip().startswith("{")
        else:
            is_held = block.kind == "reasoning" and self._hides_thinking
        self._delta = b"" if is_held else _delta_frame(block)
        start = self._empty_block(block)
        return _event("content_block_start", index=block.index, content_block=start)

    def on_add(self, block: Block, text: str) -> bytes:
        return self._delta and self._delta % dumps(text)

    def on_close(self, block: Block) -> bytes:
        frames = b""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            frames = _event("content_block_delta", index=block.index, delta=delta)
        elif block.kind == "call":
            arguments = _read_arguments(block)
            if not self._delta:
                frames = _delta_frame(block) % dumps(dumps(arguments).decode())
        return frames + _event("content_block_stop", index=block.index)

    def on_end(self) -> bytes:
        """Chat gives its usage last. The counts here replace those of `message_start`."""
        delta = _event("message_delta", delta=self._stop(), usage=self._usage())
        return delta + _event("message_stop")

    def _message(self, content: list[Json]) -> Json:
        model = self.body.get("model")
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": model if isinstance(model, str) else self.model or "",
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _empty_block(self, block: Block) -> Json:
        if block.kind == "call":
            name, _ = self._names.restore(block.name)
            return {"type": "tool_use", "id": block.id, "name": name, "input": {}}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _whole_block(self, block: Block) -> Json:
        whole = self._empty_block(block)
        if block.kind == "call":
            whole["input"] = _read_arguments(block)
        elif block.kind == "reasoning":
            whole["thinking"] = "" if self._hides_thinking else block.text
            whole["signature"] = self._signature(block)
        else:
            whole["text"] = block.text
        return whole

    def _signature(self, block: Block) -> str:
        """Clients send it back unchanged, so it holds what the server needs in the next turn."""
        if self._hides_thinking and block.pieces:
            return pack_state(block.state | {HIDDEN_REASONING: block.text})
        return pack_state(block.state)

    def _stop(self) -> Json:
        stop: Json = {"stop_reason": "end_turn", "stop_sequence": None}
        sequences = self.body.get("stop_sequences")
        refusal = "".join(block.text for block in self.blocks if block.kind == "refusal")
        if self.finish == "content_filter" or refusal:
            details = {"type": "refusal", "category": None, "explanation": refusal or None}
            stop.update(stop_reason="refusal", stop_details=details)
        elif self.finish != "stop":
            stop["stop_reason"] = "max_tokens" if self.finish == "length" else "tool_use"
        elif self.stop_string and isinstance(sequences, list) and self.stop_string in sequences:
            stop.update(stop_reason="stop_sequence", stop_sequence=self.stop_string)
        return stop

    def _usage(self) -> Json:
        """Clients add up the three input counts, whereas chat's one count includes the others."""
        prompt = self.counts.input or 0
        read = min(self.counts.cached or 0, prompt)
        written = min(self._cache_writes, prompt - read)
        usage: Json = {
            "input_tokens": prompt - read - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
            "output_tokens": self.counts.output or 0,
        }
        if self.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": self.reasoning_tokens}
        return usage


def _event(kind: str, **members: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), dumps({"type": kind, **members}))


def _delta_frame(block: Block) -> bytes:
    return _DELTA % (block.index, *_DELTA_NAMES[block.kind])


def _read_arguments(call: Block) -> Json:
    """A call's input must be an object. One that was cut short has none that can be trusted."""
    if call.is_cut or not call.text.strip():
        return {}
    with suppress(ValueError, RecursionError):
        arguments = loads(call.text.encode(errors="surrogatepass"), errors="surrogatepass")
        if isinstance(arguments, str):  # Some models encode the object twice.
            arguments = loads(arguments.encode() or b"{}")
        if isinstance(arguments, dict) or arguments in (None, []):
            return arguments or {}
    message = f"The model called {call.name:.200} with arguments that are not a JSON object."
    raise Failure(message, 502, code="backend_reply_invalid")
