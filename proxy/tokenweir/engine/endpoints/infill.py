"""Prompts that ask a model for the text between a prefix and a suffix."""

from array import array
from typing import Any

import msgspec
from llama_cpp import llama_cpp

from tokenweir.engine.endpoints.prompts import MOST_PROMPTS, Prompt, PromptReader
from tokenweir.engine.endpoints.request import read_fields
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import Reject

# Editors send whole files to /infill, and count on llama-server to keep this many tokens around
# the cursor, three quarters of them before it.
_WINDOW = 2048


class _Chunk(msgspec.Struct):
    text: str
    filename: str | None = None


class _InfillRequest(msgspec.Struct):
    input_prefix: str | None = None
    input_suffix: str | None = None
    #: The start of the cursor's line.
    prompt: str | None = None
    #: Parts of other files.
    input_extra: list[_Chunk] | None = None


class Infill:
    def __init__(self, vocabulary: Vocabulary, prompts: PromptReader, context: int) -> None:
        self._vocabulary = vocabulary
        self._prompts = prompts
        self._context = context
        self._prefix, self._suffix, self._middle, self._repository, self._file = (
            int(getattr(llama_cpp, f"llama_vocab_fim_{name}")(vocabulary.handle))
            for name in ("pre", "suf", "mid", "rep", "sep")
        )

    def with_suffix(self, given: Any, suffix: str, reply: int) -> list[Prompt]:
        """For completions, where nothing is cut."""
        self._check_model("suffix")
        texts = given if isinstance(given, list) else [given or ""]
        if not 0 < len(texts) <= MOST_PROMPTS or not all(isinstance(each, str) for each in texts):
            message = f"with a suffix, prompt must be a text or up to {MOST_PROMPTS} texts"
            raise Reject(message, param="prompt")
        after = self._prompts.plain(suffix, "suffix")
        prompts = []
        for text in texts:
            tokens = self._around(self._prompts.plain(text, "prompt"), after, [])
            self._prompts.check_fits(len(tokens), "prompt", "prompt with suffix", reply)
            prompts.append(Prompt(array("i", tokens), text))
        return prompts

    def read(self, body: dict[str, Any], limit: int | None, reply: int) -> Prompt:
        """For /infill, which keeps what is nearest to the cursor and leaves room for `limit`."""
        self._check_model("model")
        request, part = read_fields(body, _InfillRequest), self._prompts.part
        if request.input_prefix is None and request.input_suffix is None:
            raise Reject("input_prefix and input_suffix are required", param="input_prefix")
        for_reply = max(reply, min(self._context // 4, self._context if limit is None else limit))
        room = max(0, self._context - for_reply - len(self._around([], [], [])))
        window = min(room, _WINDOW)
        line = self._prompts.plain(request.prompt or "", "prompt")
        most_before, most_after = window * 3 // 4, window // 4
        # One token more than can be kept shows whether any were cut.
        before = part(request.input_prefix or "", most_before + 1, from_end=True) + line
        after = part(request.input_suffix or "", most_after + 1)
        is_cut = len(before) > most_before or len(after) > most_after
        before, after = _last(before, most_before), after[:most_after]
        room -= len(before) + len(after)
        extra = self._other_files(request.input_extra or [], room + 1)
        tokens = self._around(before, after, _last(extra, room))
        self._prompts.check_fits(len(tokens), "input_prefix", "the prompt", reply)
        return Prompt(array("i", tokens), None, is_cut or len(extra) > room)

    def _check_model(self, param: str) -> None:
        if min(self._prefix, self._suffix, self._middle) < 0:
            message = "This model has no fill-in tokens, so it cannot write up to a suffix."
            raise Reject(message, param=param, code="unsupported_parameter")

    def _around(self, before: list[int], after: list[int], extra: list[int]) -> list[int]:
        opening = self._vocabulary.opening
        return [*opening, *extra, self._prefix, *before, self._suffix, *after, self._middle]

    def _other_files(self, chunks: list[_Chunk], enough: int) -> list[int]:
        """Laid out as llama-server does. Earlier chunks are not read once there is `enough`."""
        part = self._prompts.part

        def heading(name: str) -> list[int]:
            if self._file < 0:
                return part("\n\n--- snippet ---\n\n", enough)
            return [self._file, *part(f"{name}\n", enough)]

        tokens = [] if self._file < 0 else heading("filename")
        for chunk in reversed(chunks):
            if len(tokens) >= enough:
                return tokens
            text = part(chunk.text, enough, from_end=True)
            tokens[:0] = heading(chunk.filename or "tmp") + text
        if self._repository >= 0:
            tokens[:0] = [self._repository, *part("myproject\n", enough)]
        return tokens


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
