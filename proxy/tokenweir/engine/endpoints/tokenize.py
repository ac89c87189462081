"""/tokenize and /detokenize, for the clients of llama-server and of vLLM."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from tokenweir.engine.endpoints.prompts import PromptReader
from tokenweir.engine.endpoints.replies import Json
from tokenweir.engine.endpoints.request import read_fields
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

# A text that cannot be longer than this is not measured before it is joined.
_FEW_BYTES = 32 * 2**20


class _TokenizeRequest(msgspec.Struct):
    # llama-server's.
    content: str | list[str | int] | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    # vLLM's.
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class Tokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompts: PromptReader,
        chat_prompt: Callable[[Json], str] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._prompts = prompts
        self._chat_prompt = chat_prompt
        token_id = Annotated[int, msgspec.Meta(ge=0, lt=vocabulary.size)]
        fields = [("tokens", list[token_id] | None, None)]
        self._detokenize_request: Any = msgspec.defstruct("DetokenizeRequest", fields)
        #: By token, its bytes as Latin-1 text, which joins three times as fast. None until needed.
        self._spellings: list[Any] = [None] * vocabulary.size
        self._with_piece = functools.cache(self._describe)
        self._stored_text = functools.cache(vocabulary.stored_text)

    def tokenize(self, body: Json) -> Json:
        request = read_fields(body, _TokenizeRequest)
        if body.get("messages") is None:
            tokens = self._of_text(request)
        elif self._chat_prompt:
            tokens = self._prompts.all_of(self._chat_prompt(body))
        else:
            raise unsupported("messages", "messages on a model that does not generate text")
        listed = list(map(self._with_piece, tokens)) if request.with_pieces else tokens
        reply: Json = {
            "tokens": listed,
            "count": len(tokens),
            "max_model_len": self._prompts.context,
        }
        if request.return_token_strs:
            reply["token_strs"] = list(map(self._stored_text, tokens))
        return reply

    def _of_text(self, request: _TokenizeRequest) -> list[int]:
        is_vllms = request.content is None
        param, given = ("prompt", request.prompt) if is_vllms else ("content", request.content)
        if given is None:
            raise Reject("content, prompt or messages is required", param="content")
        asked = (request.add_special, request.add_special_tokens, is_vllms)
        adds_special = next(each for each in asked if each is not None)
        parts = [given] if isinstance(given, str) else given
        self._prompts.check_size("".join([each for each in parts if isinstance(each, str)]), param)
        tokens: list[int] = []
        for at, part in enumerate(parts):
            if isinstance(part, str):
                parses_special = request.parse_special is not False
                tokens += self._vocabulary.encode(part, adds_special and not at, parses_special)
            else:
                tokens.append(self._prompts.token_id(part, param))
        return tokens

    def _describe(self, token: int) -> msgspec.Raw:
        data = self._vocabulary.spelling(token)
        piece: Any
        try:
            piece = data.decode()
        except UnicodeDecodeError:  # A part of a character.
            piece = list(data)
        return msgspec.Raw(jsonio.dumps({"id": token, "piece": piece}))

    def detokenize(self, body: Json) -> Json:
        tokens = read_fields(body, self._detokenize_request).tokens
        if tokens is None:
            raise Reject("tokens is required", param="tokens")
        try:
            data = self._spell(tokens)
        except TypeError:  # Catching a missing spelling is quicker than looking for one.
            for token in set(tokens):
                self._spellings[token] = self._vocabulary.spelling(token).decode("latin-1")
            data = self._spell(tokens)
        self._prompts.check_bytes(len(data), "tokens")
        text = data.decode(errors="replace")
        # llama-server keeps the space that some tokenizers put before a text, and vLLM does not.
        prompt = text.removeprefix(" ") if self._vocabulary.adds_space else text
        return {"content": text, "prompt": prompt}

    def _spell(self, tokens: list[int]) -> bytes:
        spellings = self._spellings
        pieces = [spellings[token] for token in tokens]
        if len(tokens) * self._vocabulary.longest_token > _FEW_BYTES:
            self._prompts.check_bytes(sum(map(len, pieces)), "tokens")
        return "".join(pieces).encode("latin-1")
