"""OpenAI's chat completions."""

import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from tokenweir.apis.assembly import extend, items_of
from tokenweir.apis.base import Api, Call, Json, Split, in_one_piece
from tokenweir.apis.content import choice_has_output, choices_of
from tokenweir.apis.deltas import Piece, Progress, Reading, by_index, only
from tokenweir.apis.texts import Trail, texts_under
from tokenweir.apis.usage import (
    MAY_HOLD_COUNTS,
    Counts,
    as_count,
    as_object,
    estimate_chunk,
    read_counts,
)
from tokenweir.net.event import Event

DONE = b"data: [DONE]\n\n"
_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")
_MESSAGE_TEXTS = ("reasoning", "reasoning_content", "content", "refusal")


class _Function(msgspec.Struct, gc=False, frozen=True):
    arguments: str
    name: Literal[""] | None = None


class _Call(msgspec.Struct, gc=False, frozen=True):
    """One that has begun in an earlier chunk, and gets more of its arguments."""

    function: _Function


class _Delta(msgspec.Struct, gc=False, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[_Call, ...] | None = None
    function_call: None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta = _Delta()
    text: str | None = None
    finish_reason: Literal[""] | None = None


class _UsualChunk(msgspec.Struct, gc=False):
    """All that there is to know of most chunks, in half the time of a full parse."""

    choices: tuple[_Choice]
    usage: Json | None = None
    timings: Json | None = None
    error: None = None


glance = msgspec.json.Decoder(_UsualChunk).decode


class Chat(Api):
    endpoint = "chat"
    paths: tuple[str, ...] = ("/chat/completions",)
    generates = usage_is_optional = True
    signs_of_nulls: Mapping[str | None, bytes] = {
        "sglang": b'"tool_calls":',
        "dynamo": b'"system_fingerprint":null',
    }
    limit_fields = ("max_tokens", "max_completion_tokens", "n_predict")
    newer_limit_field: str | None = "max_completion_tokens"
    terminator = DONE
    turns_field = "messages"

    def as_chat(self, request: Json, id: str) -> Json:
        return request

    @staticmethod
    def recognises(json: Json) -> bool:
        return "choices" in json

    @staticmethod
    def has_output(json: Json) -> bool:
        if not isinstance(choices := json.get("choices"), list):
            return Api.has_output(json)
        for choice in choices:  # noqa: SIM110 (runs for every token; any() takes twice as long)
            if isinstance(choice, dict) and choice_has_output(choice):
                return True
        return False

    @classmethod
    def follow(cls, event: Json, progress: Progress) -> tuple[int, Counts | None]:
        choices, is_finished = event["choices"], progress.is_finished
        if not choices or type(choices) is not list:
            return super().follow(event, progress)
        output, may_report = 0, "usage" in event or "timings" in event
        for choice in choices:
            if type(choice) is dict:
                progress.last_choice = index = as_count(choice.get("index")) or 0
                if choice.get("finish_reason"):
                    is_finished[index] = True
                    may_report = may_report or not MAY_HOLD_COUNTS.isdisjoint(event)
                else:
                    is_finished.setdefault(index, False)
                may_report = may_report or "usage" in choice
                if choice_has_output(choice):
                    output += estimate_chunk(choice.get("delta") or choice.get("text"))
                    progress.flowing.add(index)
        return output, counts_beside_choice(event, progress) if may_report else None

    @classmethod
    def read_event(cls, json: Json) -> Reading:
        reading = Reading()
        for text in texts_under(json, ("choices",)):
            trail = text._trail
            choice, member = trail[2]
            holder, key = trail[-1]
            if member == "message" or not isinstance(holder[key], str):
                reading.wholes.append(text)
                continue
            name = (text.kind, *[_step(holder, key) for holder, key in trail[2:]])
            carrier = functools.partial(_chunk_with, trail)
            reading.pieces.append(Piece(text, by_index(choice), name, text.is_json, carrier))
        reading.ended = [by_index(each) for each in choices_of(json) if each.get("finish_reason")]
        return reading

    @staticmethod
    def assemble(whole: Json, event: Json) -> None:
        for piece in choices_of(event):
            choice = items_of(whole, "choices").item(piece)
            for name, value in piece.items():
                if name in ("delta", "text", "logprobs", "token_ids"):
                    extend(choice, {name: value})
                elif value or name not in choice:
                    choice[name] = value
        for name, value in event.items():
            if value and name not in ("choices", "obfuscation"):
                whole[name] = value

    @staticmethod
    def finish_assembly(whole: Json) -> None:
        for choice in choices_of(whole):
            if "delta" in choice:
                whole["object"] = "chat.completion"
                message = {"role": None, "content": None, **as_object(choice.pop("delta"))}
                choice["message"] = message | {"role": message["role"] or "assistant"}
                for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
                    call.pop("index", None)

    def text_reply(self, id: str, model: str, text: str, is_cut_off: bool = False) -> Json:
        envelope, said = self._saying(id, text)
        reason = "length" if is_cut_off else "stop"
        choices = [{"index": 0, **said, "logprobs": None, "finish_reason": reason}]
        envelope |= {"created": int(time.time()), "model": model, "choices": choices}
        return envelope | self.usage(0, 0)

    def _saying(self, id: str, text: str) -> tuple[Json, Json]:
        """The members that a reply and its choice begin with."""
        message = {"role": "assistant", "content": text}
        return {"id": f"chatcmpl-{id}", "object": "chat.completion"}, {"message": message}

    def usage(self, read: int, written: int) -> Json:
        counts = {"prompt_tokens": read, "completion_tokens": written}
        return {"usage": counts | {"total_tokens": read + written}}

    def events(self, request: Json, reply: Json, split: Split = in_one_piece) -> list[Event]:
        if not choices_of(reply):
            return super().events(request, reply)
        envelope = {name: value for name, value in reply.items() if name != "usage"}
        if self.endpoint == "chat":
            envelope["object"] = "chat.completion.chunk"
        chunks: list[Json] = []
        for position, choice in enumerate(choices_of(reply)):
            *said, closing = self._pieces(choice, split)
            said[-1] |= {name: choice[name] for name in choice if name not in ("message", "text")}
            at = {"index": choice.get("index", position)}
            chunks += [{"choices": [at | each | {"finish_reason": None}]} for each in said]
            at["finish_reason"] = choice.get("finish_reason") or "stop"
            chunks.append({"choices": [at | closing]})
        if "usage" in reply and as_object(request.get("stream_options")).get("include_usage"):
            chunks.append({"choices": [], "usage": reply["usage"]})
        return [Event(json=envelope | chunk) for chunk in chunks]

    def _pieces(self, choice: Json, split: Split) -> list[Json]:
        """What the choice says in each of its chunks. The last one closes it."""
        # openai-python counts twice the logprobs of a choice's first chunk.
        at_once = split is in_one_piece and not choice.get("logprobs")
        message = {"role": "assistant", **(choice.get("message") or {})}
        return [{"delta": each} for each in (*_deltas(message, None if at_once else split), {})]

    def sample_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}]}

    def add_to_reply(self, reply: Json, text: str, reasoning: str, calls: list[Call]) -> None:
        (choice,) = reply["choices"]
        if reasoning:
            choice["message"]["reasoning_content"] = reasoning
        if calls:
            choice["finish_reason"] = "tool_calls"
            choice["message"]["content"] = text or None
            choice["message"]["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ]

    def repeat_choice(self, reply: Json, times: int) -> int:
        reply["choices"] = [{**reply["choices"][0], "index": n} for n in range(times)]
        return times


def counts_beside_choice(chunk: Json, progress: Progress) -> Counts:
    """With n > 1, running counts are for one choice, and those at the end are totals."""
    index, counts = progress.last_choice, read_counts(chunk)
    is_running = index in progress.tokens_by_choice or not progress.is_finished.get(index)
    return counts._replace(is_of_choice=True) if is_running else counts


def without_identity(chunk: Any) -> Any:
    """Without what every chunk repeats. Anything but a chunk is returned as it is."""
    if isinstance(chunk, dict) and Chat.recognises(chunk):
        return {name: value for name, value in chunk.items() if name not in _IDENTITY}
    return chunk


def _chunk_with(trail: Trail, text: str) -> Json:
    value: Any = text
    for holder, key in reversed(trail[1:]):
        if isinstance(holder, list):
            value = [value]
        else:
            value = {**only(holder, ("index", "type")), key: value}
    value[0]["finish_reason"] = None
    return {**only(trail[0][0], _IDENTITY), "choices": value}


def _step(holder: Any, key: Any) -> Any:
    """In a delta, an item of an array says by its `index` which one it adds to."""
    item = holder[key]
    index = item.get("index") if isinstance(key, int) and isinstance(item, dict) else None
    return index if isinstance(index, int) else key


def _deltas(message: Json, split: Split | None) -> Iterator[Json]:
    calls = [{"index": n, **call} for n, call in enumerate(message.get("tool_calls") or ())]
    if split is None:
        yield {**message, "tool_calls": calls} if calls else message
        return
    texts = [name for name in _MESSAGE_TEXTS if isinstance(message.get(name), str)]
    opening = {name: value for name, value in message.items() if name != "tool_calls"}
    yield opening | dict.fromkeys(texts, "")
    for name in texts:
        yield from ({name: piece} for piece in split(message[name]) if piece)
    for call in calls:
        arguments = (call.get("function") or {}).get("arguments")
        if not isinstance(arguments, str):
            yield {"tool_calls": [call]}
            continue
        yield {"tool_calls": [{**call, "function": {**call["function"], "arguments": ""}}]}
        for piece in split(arguments):
            yield {"tool_calls": [{"index": call["index"], "function": {"arguments": piece}}]}
