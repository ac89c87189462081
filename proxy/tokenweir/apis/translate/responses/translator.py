"""One Responses request to a chat server, and its reply."""

from typing import Any

import msgspec

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_blocks import Block
from tokenweir.apis.translate.chat_errors import read_error
from tokenweir.apis.translate.chat_stream import ChatStream
from tokenweir.apis.translate.responses import errors
from tokenweir.apis.translate.responses.events import Events
from tokenweir.apis.translate.responses.fields import FieldError
from tokenweir.apis.translate.responses.output import Output, read_citations, read_logprobs, usage
from tokenweir.apis.translate.responses.own_items import as_listed, input_items
from tokenweir.apis.translate.responses.request import translate
from tokenweir.util.errors import Failure
from tokenweir.util.jsonio import dumps

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# While output is held back, one chunk in so many becomes a sign of life.
_CHUNKS_PER_KEEPALIVE = 200
# How many times larger than its JSON a structure of small objects is in memory.
_OBJECT_COST = 6


class ResponsesTranslator(ChatStream):
    #: Whether the model is asked for a summary, which becomes the one output item.
    is_compaction = False
    is_stored = True

    def __init__(self, body: Json, id: str) -> None:
        super().__init__(body, id)
        #: Set by `reply` or `end`.
        self.response: Json | None = None
        self._output = Output(body)
        self._events = Events(self._output)
        self._snapshot = msgspec.Raw()
        self._quiet_chunks = 0
        #: Of text that has yet to be sent.
        self._logprobs: list[Json] = []

    def request(self, server: ChatServer, is_lenient: bool = False) -> Json:
        try:
            translation = translate(self.body, server, is_lenient, self.is_compaction)
        except FieldError as error:
            raise error.as_reject() from None
        chat_request, self._output.tools, self.call_ids, self.is_compaction = translation
        return chat_request

    def reply(self, chat_reply: Json) -> Json:
        self.read_whole(chat_reply)
        self._add_message_if_empty()
        if text := next((block for block in self.blocks if block.kind == "text"), None):
            self._output.logprobs[text] = self._logprobs
        return self._finish()

    def error(self, status: int, chat_error: Any) -> tuple[int, bytes, str]:
        error = read_error(status, chat_error)
        if errors.is_context_full(error) and self.body.get("stream") is True:
            # Codex knows a full context only in this form.
            return 200, self.fail(status, chat_error), "text/event-stream"
        status, json = errors.as_http_error(status, error)
        return status, dumps(json), "application/json"

    def keepalive(self) -> bytes:
        return self.open() or self._events.event("in_progress", response=self._snapshot)

    def fail(self, status: int, chat_error: Any) -> bytes:
        """The open item gets no `done` event, since clients would take it for complete."""
        items = [] if self.is_compaction else [self._output.item(block) for block in self.blocks]
        response = self._response("failed", items)
        response["error"] = errors.as_response_error(status, read_error(status, chat_error))
        return self.open() + self._events.event("failed", response=response)

    def retained_input(self) -> list[Json]:
        """What a compaction keeps of the conversation, beside the summary."""
        roles = ("user", "developer", "system")
        return [item for item in input_items(self.body) if item.get("role") in roles]

    def read_choice(self, choice: Json) -> bytes:
        said = choice.get("delta") or choice.get("message")
        if type(said) is not dict:
            return super().read_choice(choice)
        logprobs = choice.get("logprobs")
        # A token that is part of a character has a logprob, but no text yet.
        is_of_text = said.get("content") or not any(v for k, v in said.items() if k != "role")
        if type(logprobs) is dict and is_of_text:
            self.hold(len(dumps(logprobs)) * _OBJECT_COST)
            self._logprobs += read_logprobs(logprobs.get("content"))
        frames = super().read_choice(choice)
        return frames + self._cite(said["annotations"]) if said.get("annotations") else frames

    def on_start(self) -> bytes:
        self._snapshot = msgspec.Raw(dumps(self._output.response("in_progress", self.model, [])))
        return self._events.event("created", response=self._snapshot) + self.keepalive()

    def on_open(self, block: Block) -> bytes:
        return b"" if self.is_compaction else self._events.open(block)

    def on_add(self, block: Block, text: str) -> bytes:
        events = self._events
        if self._logprobs and block.kind == "text":
            logprobs, self._logprobs = self._logprobs, []
            self._output.logprobs[block] += logprobs
            return events.delta(text, logprobs=logprobs)
        if events.template:
            events.number += 1
            return events.template % (events.number, dumps(text))
        if frames := events.delta(text):
            return frames
        self._quiet_chunks += 1
        return b"" if self._quiet_chunks % _CHUNKS_PER_KEEPALIVE else self.keepalive()

    def on_close(self, block: Block) -> bytes:
        return b"" if self.is_compaction else self._events.close(block)

    def on_end(self) -> bytes:
        empty = self._add_message_if_empty()
        frames = self.on_open(empty) + self.on_close(empty) if empty else b""
        response = self._finish()
        if self.is_compaction:
            for item in response["output"]:
                frames += self._events.added(0, item) + self._events.done(0, item)
        return frames + self._events.event(response["status"], response=response)

    def _cite(self, annotations: Any) -> bytes:
        block = next((block for block in reversed(self.blocks) if block.kind == "text"), None)
        if block is None or self.is_compaction:
            return b""
        self.hold(len(dumps(annotations)) * _OBJECT_COST)
        frames, known = [], self._output.annotations[block]
        for citation in read_citations(annotations):
            if self._events.template and not block.is_closed:
                frames.append(self._events.annotation(len(known), citation))
            known.append(citation)
        return b"".join(frames)

    def _add_message_if_empty(self) -> Block | None:
        """Without an item, the assistant's turn would be missing from the next request."""
        if self.blocks:
            return None
        self.blocks.append(Block("text", 0, is_closed=True, is_cut=self.finish in _INCOMPLETE))
        return self.blocks[0]

    def _finish(self) -> Json:
        reason = _INCOMPLETE.get(self.finish)
        if self.is_compaction:
            items = [] if reason else [self._output.compaction(self._summary())]
        else:
            items = [self._output.item(block) for block in self.blocks]
        self.response = self._response("incomplete" if reason else "completed", items)
        self.response["incomplete_details"] = reason and {"reason": reason}
        return self.response

    def _summary(self) -> str:
        summary = "".join(block.text for block in self.blocks if block.kind == "text").strip()
        if not summary or self.finish != "stop":
            raise _no_summary()
        return summary

    def _response(self, status: str, items: list[Json]) -> Json:
        response = self._output.response(status, self.model, items)
        return response | {"usage": usage(self.counts, self.reasoning_tokens)}


class CompactTranslator(ResponsesTranslator):
    """For /v1/responses/compact, which never streams and stores nothing."""

    is_compaction = True

    def __init__(self, body: Json, id: str) -> None:
        super().__init__(body | {"stream": False, "store": False}, id)

    def reply(self, chat_reply: Json) -> Json:
        response = super().reply(chat_reply)
        if not response["output"]:
            raise _no_summary()
        return {
            **{name: response[name] for name in ("id", "created_at", "usage")},
            "object": "response.compaction",
            "output": [*map(as_listed, self.retained_input()), *response["output"]],
        }


def _no_summary() -> Failure:
    message = "The model wrote no complete summary, so the conversation was not compacted."
    return Failure(message, 502, code="compaction_failed")
