"""The JSON of chat and completions replies, whole or as chunks."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

from aiohttp import web

from tokenweir.engine.endpoints.choice import Part, Scored
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util import jsonio

Json = dict[str, Any]


class Shape:
    def __init__(
        self,
        vocabulary: Vocabulary,
        model_id: str,
        fingerprint: str,
        chat: bool,
        streamed: bool,
        logprobs: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._chat = chat
        self._logprobs = logprobs
        self._opened: set[int] = set()
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        self.envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model_id,
            "system_fingerprint": fingerprint,
        }

    def chunks(self, part: Part) -> list[Json]:
        deltas = part.deltas or ([{}] if part.scored else [])
        if self._chat and part.choice not in self._opened and (deltas or part.finish_reason):
            self._opened.add(part.choice)
            # On its own, since openai-python counts a first chunk's logprobs twice.
            deltas = [{"role": "assistant", "content": ""}, *deltas]
        choices = [self._choice(part.choice, "delta", delta) for delta in deltas]
        if part.scored:
            choices[-1]["logprobs"] = self._describe(part.scored)
        if part.finish_reason:
            choices.append(self._choice(part.choice, "delta", {}, part))
        return [{**self.envelope, "choices": [choice]} for choice in choices]

    def whole(self, parts: Iterable[Part]) -> Json:
        choices = []
        for own in by_choice(parts):
            message = _message([delta for part in own for delta in part.deltas])
            choices.append(self._choice(own[0].choice, "message", message, own[-1]))
            if self._logprobs:
                choices[-1]["logprobs"] = self._describe([s for part in own for s in part.scored])
        return {**self.envelope, "choices": choices}

    def _choice(self, index: int, member: str, said: Json, last: Part | None = None) -> Json:
        reason = last.finish_reason if last else None
        if self._chat:
            choice = {"index": index, member: said, "logprobs": None, "finish_reason": reason}
        else:
            text = said.get("content", "")
            choice = {"index": index, "text": text, "logprobs": None, "finish_reason": reason}
        if last and last.stop is not None:
            choice["stop_reason"] = last.stop  # As vLLM names it.
        return choice

    def _describe(self, scored: Sequence[Scored]) -> Json:
        if self._chat:
            content = [
                logprob_entry(self._vocabulary, token, score.logprob)
                | {"top_logprobs": [logprob_entry(self._vocabulary, *each) for each in score.top]}
                for token, score, _ in scored
                if score
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": [_name(self._vocabulary, each.token) for each in scored],
            "token_logprobs": [each.score and each.score.logprob for each in scored],
            "top_logprobs": [
                score
                and {_name(self._vocabulary, t): p for t, p in [*score.top, (token, score.logprob)]}
                for token, score, _ in scored
            ],
            "text_offset": [each.offset for each in scored],
        }


def json_response(
    json: Any, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    body = jsonio.dumps(json)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def by_choice(parts: Iterable[Part]) -> list[list[Part]]:
    groups: dict[int, list[Part]] = {}
    for part in parts:
        groups.setdefault(part.choice, []).append(part)
    return [groups[index] for index in sorted(groups)]


def logprob_entry(vocabulary: Vocabulary, token: int, logprob: float) -> Json:
    data = list(vocabulary.spelling(token))
    return {"token": _name(vocabulary, token), "logprob": logprob, "bytes": data}


def _name(vocabulary: Vocabulary, token: int) -> str:
    # Escapes keep apart the tokens that are pieces of a character.
    return vocabulary.spelling(token).decode(errors="backslashreplace")


def _message(deltas: list[Json]) -> Json:
    """The deltas of one choice, joined."""
    message: Json = {"role": "assistant", "content": _joined(deltas, "content")}
    if reasoning := _joined(deltas, "reasoning_content"):
        message["reasoning_content"] = reasoning
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        for piece in delta.get("tool_calls", ()):
            calls.setdefault(piece["index"], []).append(piece)
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(pieces) for pieces in calls.values()]
    return message


def _call(pieces: list[Json]) -> Json:
    first, arguments = pieces[0], _joined([piece["function"] for piece in pieces], "arguments")
    function = {"name": first["function"]["name"], "arguments": arguments}
    return {"id": first["id"], "type": first["type"], "function": function}


def _joined(deltas: list[Json], name: str) -> str:
    return "".join([delta.get(name, "") for delta in deltas])
