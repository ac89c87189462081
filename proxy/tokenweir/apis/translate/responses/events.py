"""The events of a Responses stream."""

from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_blocks import Block
from tokenweir.apis.translate.responses.custom_input import InputDecoder
from tokenweir.apis.translate.responses.output import Output
from tokenweir.util.jsonio import dumps

# By the kind of block: what its `delta` and `done` events are named after, and the member of the
# latter that has the whole text.
_NAMES = {
    "text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "reasoning": ("reasoning_text", "text"),
    "summary": ("reasoning_summary_text", "text"),
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}
_PARTS = {
    **dict.fromkeys(("text", "refusal", "reasoning"), ("content_part", "content_index")),
    "summary": ("reasoning_summary_part", "summary_index"),
}


class Events:
    def __init__(self, output: Output) -> None:
        self._output = output
        #: Of the last event.
        self.number = -1
        #: The open item's delta event, which lacks only its number and its text's JSON.
        self.template = b""
        self._kind = ""
        self._place: Json = {}
        self._decoder = InputDecoder()
        self._decoded: list[str] = []

    def event(self, name: str, /, **members: Any) -> bytes:
        self.number += 1
        kind = f"response.{name}"
        data = dumps({"type": kind, "sequence_number": self.number, **members})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def open(self, block: Block) -> bytes:
        """A built-in tool's call has no deltas, so it is announced only when it is complete."""
        kind = self._output.kind_of(block)
        self._kind = kind = "summary" if kind == "reasoning" and self._output.is_summary else kind
        self.template = b""
        if kind not in _NAMES:
            return b""
        item = self._output.item(block, is_new=True)
        frames = self.event("output_item.added", output_index=block.index, item=item)
        self._place = {"item_id": item["id"], "output_index": block.index}
        if kind in _PARTS:
            self._place[_PARTS[kind][1]] = 0
            frames += self._part("added", block)
        if kind == "custom":
            self._decoder, self._decoded = InputDecoder(), []
        else:
            name = f"response.{_NAMES[kind][0]}.delta".encode()
            members = dumps(self._place | {"logprobs": []} if kind == "text" else self._place)
            start = b'event: %b\ndata: {"type":"%b",%b' % (name, name, members[1:-1])
            self.template = start + b',"sequence_number":%d,"delta":%b}\n\n'
        return frames

    def delta(self, text: str, **members: Any) -> bytes:
        """For the deltas that `template` cannot give."""
        if self._kind == "custom":
            text = self._decoder.feed(text)
            self._decoded.append(text)
        return self._delta(text, **members) if text and self._kind in _NAMES else b""

    def annotation(self, index: int, annotation: Json) -> bytes:
        name = "output_text.annotation.added"
        return self.event(name, **self._place, annotation_index=index, annotation=annotation)

    def close(self, block: Block) -> bytes:
        item = self._output.item(block)
        is_held = self._kind not in _NAMES
        frames = self.added(block.index, item) if is_held else b""
        if block.kind == "call" and block.is_cut and not item.get("arguments"):
            # Codex runs a call that is done, whatever its status. Cut JSON does not parse, but
            # half of a custom tool's text, or no arguments at all, would.
            return frames
        if not is_held:
            frames += self._close_text(block, item)
        return frames + self.done(block.index, item)

    def added(self, index: int, item: Json) -> bytes:
        new = item | {"status": "in_progress"} if "status" in item else item
        return self.event("output_item.added", output_index=index, item=new)

    def done(self, index: int, item: Json) -> bytes:
        return self.event("output_item.done", output_index=index, item=item)

    def _close_text(self, block: Block, item: Json) -> bytes:
        if block.kind == "reasoning" and not block.pieces:
            return b""
        name, member = _NAMES[self._kind]
        frames, whole = b"", {member: item[member] if block.kind == "call" else block.text}
        if block.kind == "call":
            sent = "".join(self._decoded) if self._kind == "custom" else block.text
            if whole[member] != sent and whole[member].startswith(sent):
                frames = self._delta(whole[member][len(sent) :])
        if self._kind == "text":
            whole["logprobs"] = self._output.logprobs[block]
        elif self._kind == "function":
            whole["name"] = item["name"]
        frames += self.event(f"{name}.done", **self._place, **whole)
        return frames + self._part("done", block) if self._kind in _PARTS else frames

    def _delta(self, text: str, **members: Any) -> bytes:
        return self.event(f"{_NAMES[self._kind][0]}.delta", **self._place, delta=text, **members)

    def _part(self, stage: str, block: Block) -> bytes:
        if block.kind == "reasoning" and not block.pieces:
            return b""
        part = self._output.part(block, is_new=stage == "added")
        return self.event(f"{_PARTS[self._kind][0]}.{stage}", **self._place, part=part)
