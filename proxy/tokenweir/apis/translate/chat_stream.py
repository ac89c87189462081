"""Reads a chat reply, streamed or whole, as a run of blocks, each closed before the next opens."""

import abc
import collections
import hashlib
import re
from typing import Any, Literal

from tokenweir.apis.translate.base import Json, StreamTranslator
from tokenweir.apis.translate.chat_blocks import Block, Kind, add_detail
from tokenweir.apis.translate.chat_request import estimate_tokens
from tokenweir.apis.usage import BYTES_PER_TOKEN, Counts, as_object, read_counts
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure

Finish = Literal["stop", "length", "tool_calls", "content_filter"]

#: Roughly, the bytes of memory that one reply may take.
MOST_HELD = 64 * 1024 * 1024
_PIECE_COST, _BLOCK_COST = 56, 1024
_REASONING_NAMES = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "max_output_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "refusal"), "content_filter"),
}
_BROKEN_FINISHES = ("error", "abort", "cancelled", "insufficient_system_resource")
_is_clean_id = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


class ChatStream(StreamTranslator):
    """An API implements the five `on_` methods for a stream, and `reply` with `read_whole`.

    `feed`, `text`, `reasoning`, `end` and `read_whole` raise Failure for a reply that is too large
    or that the server broke off. `fail` may be called after that.
    """

    def __init__(self, body: Json, id: str) -> None:
        super().__init__(body, id)
        #: Those opened so far.
        self.blocks: list[Block] = []
        #: `request` adds the call ids of the history, so that no new call repeats one.
        self.call_ids: set[str] = set()
        self.finish: Finish = "stop"
        self.stop_string: str | None = None
        self.counts = Counts()
        self.reasoning_tokens: int | None = None
        #: As the server names it.
        self.model: str | None = None
        self._is_started = False
        self._is_silent = False
        self._held = 0
        self._open: Block | None = None
        #: The open block, if it is of that kind and nothing waits behind it.
        self._open_text: Block | None = None
        self._open_reasoning: Block | None = None
        self._waiting: collections.deque[Block] = collections.deque()
        self._calls: dict[int | str | None, Block] = {}
        self._blank = ""
        self._state: Json = {}
        self._call_states: dict[Block, Any] = {}

    @abc.abstractmethod
    def on_start(self) -> bytes:
        """The opening events."""

    @abc.abstractmethod
    def on_open(self, block: Block) -> bytes:
        """A call has its name and id by now. All its text comes through `on_add`."""

    @abc.abstractmethod
    def on_add(self, block: Block, text: str) -> bytes:
        """More of the open block. This runs for every token."""

    @abc.abstractmethod
    def on_close(self, block: Block) -> bytes:
        """A reasoning block may have no text, and exist only for its `state`."""

    @abc.abstractmethod
    def on_end(self) -> bytes:
        """Every block is closed, and `finish`, `stop_string` and the counts are final."""

    def read_whole(self, chat_reply: Json) -> list[Block]:
        """The blocks of a whole reply. No `on_` method is called."""
        self._is_started = self._is_silent = True
        self.feed(chat_reply)
        self._close_all()
        return self.blocks

    def open(self) -> bytes:
        if self._is_started:
            return b""
        self._is_started = True
        return self.on_start()

    def text(self, text: str) -> bytes:
        if (block := self._open_text) is None or not text:
            return self.open() + self._say("text", text)
        self._held += len(text) + _PIECE_COST
        if self._held > MOST_HELD:
            raise _too_large()
        block.pieces.append(text)
        return self.on_add(block, text)

    def reasoning(self, text: str) -> bytes:
        if (block := self._open_reasoning) is None or not text:
            return self.open() + self._say("reasoning", text)
        self._held += len(text) + _PIECE_COST
        if self._held > MOST_HELD:
            raise _too_large()
        block.pieces.append(text)
        return self.on_add(block, text)

    def feed(self, chunk: Json) -> bytes:
        if self.model is None and type(model := chunk.get("model")) is str and model:
            self.model = model
        self._read_usage(chunk)
        frames = self.open()
        for choice in _objects(chunk.get("choices")):
            if not choice.get("index"):
                try:
                    return frames + self.read_choice(choice)
                except Failure:
                    if frames:  # They were never sent, so `fail` must begin with them.
                        self._is_started = False
                    raise
        return frames

    def end(self) -> bytes:
        return self.open() + self._close_all() + self.on_end()

    def hold(self, size: int) -> None:
        """Count bytes that are kept until the reply ends."""
        self._held += size
        if self._held > MOST_HELD:
            raise _too_large()

    def read_choice(self, choice: Json) -> bytes:
        is_whole = type(choice.get("delta")) is not dict
        delta = as_object(choice.get("message" if is_whole else "delta"))
        frames = [self._say("reasoning", self._read_reasoning(delta))]
        if type(content := delta.get("content")) is list:
            frames += [self._say(*_read_part(part)) for part in content]
        else:
            frames.append(self._say("text", _string(content)))
        frames.append(self._say("refusal", _string(delta.get("refusal"))))
        calls = _objects(delta.get("tool_calls"))
        if not calls and delta.get("function_call"):
            calls = [{"function": delta["function_call"]}]
        for place, call in enumerate(calls):
            frames.append(self._read_call(call | {"index": place} if is_whole else call))
        if reason := _string(choice.get("finish_reason")).lower():
            if reason in _BROKEN_FINISHES:
                raise _broken(f"The backend broke off its reply, with the reason {reason!r}.")
            self.finish, self.has_finish_reason = _FINISHES.get(reason, self.finish), True
        # vLLM's name and SGLang's. A number there is a token's id.
        if stop := _string(choice.get("stop_reason")) or _string(choice.get("matched_stop")):
            self.stop_string = stop
        return b"".join(frames)

    def _read_usage(self, chunk: Json) -> None:
        counts = read_counts(chunk)
        if counts.input is None and counts.output is None:
            return
        old = self.counts
        cached = old.cached if counts.cached is None else counts.cached
        self.counts = Counts(
            counts.input or old.input or counts.input,
            cached,
            counts.output or old.output or counts.output,
        )
        usage = as_object(chunk.get("usage"))
        for holder in (usage, as_object(usage.get("completion_tokens_details"))):
            if type(tokens := holder.get("reasoning_tokens")) is int and tokens > 0:
                self.reasoning_tokens = tokens

    def _read_reasoning(self, delta: Json) -> str:
        """Servers that send it under several names send the same text under each."""
        text = next(filter(None, (_string(delta.get(name)) for name in _REASONING_NAMES)), "")
        if extra := delta.get("extra_content"):
            self._state["extra_content"] = extra
        details = _objects(delta.get("reasoning_details"))
        for detail in details:
            self.hold(len(jsonio.dumps(detail)))
            add_detail(self._state.setdefault("reasoning_details", []), detail)
        return text or "".join(_string(each.get("text") or each.get("summary")) for each in details)

    def _say(self, kind: Kind, text: str) -> bytes:
        if not text:
            return b""
        self.hold(len(text) + _PIECE_COST)
        last = self._waiting[-1] if self._waiting else self._open
        if last is not None and last.kind == kind:
            return self._add(last, text)
        if kind == "text":
            # The blank lines that models put around their calls are not worth a block.
            text, self._blank = self._blank + text, ""
            if text.isspace() and len(text) < 100:
                self._blank = text
                return b""
        self._enqueue(Block(kind, pieces=[text]))
        return self._advance()

    def _read_call(self, entry: Json) -> bytes:
        function = as_object(entry.get("function"))
        id, name = _string(entry.get("id")), _string(function.get("name"))
        arguments = function.get("arguments")
        if type(arguments) is not str:
            arguments = "" if arguments is None else jsonio.dumps(arguments).decode()
        self.hold(len(name) + len(arguments) + _PIECE_COST)
        key: int | str | None = entry["index"] if type(entry.get("index")) is int else id or None
        call = self._calls.get(key)
        if call is None and type(key) is str and not name:
            call = self._calls.get(None)
        if call is not None and id and id == call.server_id and _repeats(call, name, arguments):
            arguments = ""
        if call is None or _is_another(call, id, name, arguments):
            call = Block("call")
            self._enqueue(call)
        self._calls[key] = self._calls[None] = call
        call.server_id = call.server_id or id
        if extra := entry.get("extra_content"):
            self.hold(len(jsonio.dumps(extra)))
            self._call_states[call] = extra
        was_ready = _is_ready(call)
        if call.index < 0 and name != call.name:
            call.name = name if name.startswith(call.name) else call.name + name
        if call.is_closed and arguments.strip():
            raise _broken("The backend added to a tool call whose arguments were complete.")
        is_padding = call.is_closed or (not call.pieces and arguments.isspace())
        frames = self._add(call, arguments) if arguments and not is_padding else b""
        return frames if was_ready else frames + self._advance()

    def _enqueue(self, block: Block) -> None:
        self.hold(_BLOCK_COST)
        self._waiting.append(block)
        self._open_text = self._open_reasoning = None

    def _add(self, block: Block, text: str) -> bytes:
        block.pieces.append(text)
        return self.on_add(block, text) if block is self._open and not self._is_silent else b""

    def _advance(self) -> bytes:
        """Open what waits, unless more of the open call's arguments may still come."""
        frames = []
        while self._waiting and _is_ready(self._waiting[0]):
            if (block := self._open) and block.kind == "call" and not block.is_whole_json():
                break
            frames += [self._close(), self._open_next()]
        return b"".join(frames)

    def _open_next(self) -> bytes:
        block = self._open = self._waiting.popleft()
        block.index = len(self.blocks)
        self.blocks.append(block)
        if block.kind == "call":
            block.id = self._new_call_id(block)
        if self._is_silent:
            return b""
        if not self._waiting:
            self._open_text = block if block.kind == "text" else None
            self._open_reasoning = block if block.kind == "reasoning" else None
        frames = self.on_open(block)
        return frames + self.on_add(block, block.text) if block.pieces else frames

    def _new_call_id(self, call: Block) -> str:
        id = call.server_id
        if id in self.call_ids or not _is_clean_id(id):
            seed = f"{self.id} {call.index} {len(self.call_ids)}".encode()
            id = "call_" + hashlib.blake2b(seed, digest_size=12).hexdigest()
        self.call_ids.add(id)
        return id

    def _close(self) -> bytes:
        block, self._open = self._open, None
        self._open_text = self._open_reasoning = None
        if block is None:
            return b""
        block.is_closed = True
        if block.kind == "reasoning":
            block.state, self._state = self._state, {}
        return b"" if self._is_silent else self.on_close(block)

    def _close_all(self) -> bytes:
        calls = self._settle_calls()
        if self._blank and not calls:
            self._enqueue(Block("text", pieces=[self._blank]))
        last = self._waiting[-1] if self._waiting else self._open
        if last and last.kind != "call" and self.finish in ("length", "content_filter"):
            last.is_cut = True
        frames = []
        while self._waiting:
            frames += [self._close(), self._open_next()]
        frames.append(self._close())
        if of_calls := {call.id: extra for call, extra in self._call_states.items() if call.id}:
            self._state["calls"] = of_calls
        if self._state:
            self._enqueue(Block("reasoning"))
            frames += [self._open_next(), self._close()]
        if self.prompt is not None and not self.counts.input:
            # Agents go by these counts to compact in time, which with zeros they never would.
            said = sum(len(block.text) for block in self.blocks)
            output = self.counts.output or -(-said // BYTES_PER_TOKEN)
            self.counts = Counts(estimate_tokens(self.prompt), None, output)
        return b"".join(frames)

    def _settle_calls(self) -> list[Block]:
        """Decide the finish. Servers say `stop` after calls, and `tool_calls` after half of one."""
        calls = [each for each in (*self.blocks, *self._waiting) if each.kind == "call"]
        nameless = [call for call in calls if not call.name]
        if self.finish == "stop" and any(call.pieces for call in nameless):
            raise _broken("The backend sent a tool call without a name.")
        self._waiting = collections.deque(b for b in self._waiting if b.kind != "call" or b.name)
        calls = [call for call in calls if call.name]
        for call in calls:
            if not call.is_closed and not call.is_whole_json():
                call.is_cut = self.finish != "stop" or (bool(call.pieces) and call.is_cut_json())
        if calls and self.finish == "stop":
            self.finish = "length" if any(call.is_cut for call in calls) else "tool_calls"
        if self.finish != "stop":
            self.stop_string = None
        return calls


def _is_ready(block: Block) -> bool:
    """A name may come late or in fragments, so a call waits for the start of its arguments."""
    return block.kind != "call" or bool(block.name and block.pieces)


def _is_another(call: Block, id: str, name: str, arguments: str) -> bool:
    """Some servers give every call the same index, or none."""
    if not name or not call.name:
        return False
    if id and call.server_id and id != call.server_id and (name != call.name or not call.pieces):
        return name != call.name or not arguments or arguments.lstrip().startswith("{")
    if name != call.name:
        return bool(call.pieces)
    has_new_id = bool(id) and id != call.server_id
    return (has_new_id or arguments.lstrip().startswith("{")) and call.is_whole_json()


def _repeats(call: Block, name: str, arguments: str) -> bool:
    """Some servers send the whole call once more, after its fragments."""
    is_likely = name == call.name and arguments.startswith("{") and arguments.endswith("}")
    return is_likely and arguments == call.text


def _read_part(part: Any) -> tuple[Kind, str]:
    if type(part) is not dict:
        return "text", _string(part)
    if part.get("type") in ("thinking", "reasoning"):
        said = part.get("thinking") or part.get("reasoning") or part.get("text")
        inner = "".join(_string(each.get("text")) for each in _objects(said))
        return "reasoning", _string(said) or inner
    if part.get("type") == "refusal":
        return "refusal", _string(part.get("refusal"))
    return "text", _string(part.get("text"))


def _too_large() -> Failure:
    message = f"The backend's reply is too large to translate (over {MOST_HELD >> 20} MiB)."
    return Failure(message, 502, code="backend_reply_too_large")


def _broken(message: str) -> Failure:
    return Failure(message, 502, code="backend_reply_cut")


def _string(value: Any) -> str:
    return value if type(value) is str else ""


def _objects(value: Any) -> list[Json]:
    return [each for each in value if type(each) is dict] if type(value) is list else []
