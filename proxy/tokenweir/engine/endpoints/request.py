"""Read a request for the engine. It may not have passed `validate`, so nothing is assumed."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from tokenweir.engine.endpoints.prediction import Prediction
from tokenweir.engine.endpoints.prompts import Cut
from tokenweir.engine.foreign_fields import in_our_spelling, unsupported
from tokenweir.engine.grammar.constraints import constraint_in
from tokenweir.util.errors import Reject

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-1000, le=1000)]
_Factor = Annotated[float, Meta(ge=0.001, le=1000)]
_Amount = Annotated[float, Meta(ge=0, le=1000)]
_Count = Annotated[int, Meta(ge=0, le=2**20)]
_Limit = Annotated[int, Meta(ge=-1)]
_Alternatives = Annotated[int, Meta(ge=0, le=100)]
_Fields = TypeVar("_Fields", bound=msgspec.Struct)

_MOST_STOP_CHARACTERS = 100_000
_UNSUPPORTED_IN_NVEXT = ("greed_sampling", "use_raw_prompt", "token_data", "max_thinking_tokens")
_NOT_ON_TEXT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
}
_NOT_ON: dict[str, dict[str, tuple[Any, ...]]] = {
    "chat": {"echo": (False,), "suffix": ("",), "truncate_prompt_tokens": ()},
    "completions": _NOT_ON_TEXT,
    "native": _NOT_ON_TEXT,
    "infill": _NOT_ON_TEXT | {"suffix": ("",), "echo": (False,)},
    "rerank": {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "instruction": ("",)},
    "embeddings": {"messages": (), "normalize": (True,), "embd_normalize": (2,)},
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(msgspec.Struct):
    """What chat and completions have in common, besides constraints."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=1024)] | None = None
    best_of: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=1024)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    n_indent: _Count | None = None
    t_max_predict_ms: float | None = None
    max_completion_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    n_predict: _Limit | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    top_k: _Limit | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    typical_p: _Share | None = None
    top_n_sigma: _Penalty | None = None
    min_keep: _Count | None = None
    xtc_probability: _Share | None = None
    xtc_threshold: _Share | None = None
    dynatemp_range: _Amount | None = None
    dynatemp_exponent: _Amount | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: _Amount | None = None
    mirostat_eta: _Amount | None = None
    adaptive_target: Annotated[float, Meta(le=1)] | None = None
    adaptive_decay: _Share | None = None
    dry_multiplier: _Amount | None = None
    dry_base: _Amount | None = None
    dry_allowed_length: _Count | None = None
    dry_penalty_last_n: _Limit | None = None
    dry_sequence_breakers: Annotated[list[str], Meta(max_length=64)] | None = None
    repetition_penalty: _Factor | None = None
    penalty_range: _Limit | None = None
    repeat_last_n: _Limit | None = None
    temperature_last: bool | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None
    logit_bias: dict[int, _Penalty | bool] | list[tuple[int, _Penalty | bool]] | None = None
    logprobs: _Alternatives | bool | None = None
    top_logprobs: _Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    cache_prompt: bool | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None

    @property
    def limit(self) -> int | None:
        given = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((each for each in given if each is not None), -1)
        return None if limit == -1 else limit

    @property
    def penalty_window(self) -> int | None:
        """0 is all tokens as a `penalty_range`, and none as llama.cpp's `repeat_last_n`."""
        if self.penalty_range is not None and (self.repeat_last_n or 0) <= 0:
            return self.penalty_range or -1
        return self.repeat_last_n

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list with each logprob. None: no logprobs."""
        if self.logprobs is None or self.logprobs is False:
            return None
        return self.top_logprobs or (0 if self.logprobs is True else self.logprobs)

    def check(self) -> None:
        """The rules that span two fields."""
        if self.limit is not None and (self.min_tokens or 0) > self.limit:
            raise Reject("min_tokens must not be above max_tokens", param="min_tokens")
        if self.top_logprobs and self.alternatives is None:
            raise Reject("top_logprobs needs logprobs to be true", param="top_logprobs")
        if sum(map(len, self.stops)) > _MOST_STOP_CHARACTERS:
            message = f"stop can have at most {_MOST_STOP_CHARACTERS} characters in all"
            raise Reject(message, param="stop")
        if self.suffix and self.echo:
            raise unsupported("echo", "echo with a suffix")
        if self.best_of and self.best_of != (self.n or 1):
            raise unsupported("best_of", "a best_of other than n")


class Truncating(msgspec.Struct):
    """The ways to ask that a long input be cut: those of vLLM, TEI, Cohere, Ollama and Voyage."""

    truncate_prompt_tokens: _Limit | None = None
    truncate: bool | Literal["END", "START", "NONE", "end", "start", "none"] | None = None
    truncation: bool | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def cut(self, context: int) -> Cut | None:
        mode, size = str(self.truncate or "none").lower(), self.truncate_prompt_tokens
        if size is None and mode == "none" and not self.truncation:
            return None
        side = (self.truncation_side or self.truncation_direction or "").lower()
        size = context if size is None or size == -1 else min(size, context)
        return Cut(size, from_end=mode == "start" or side == "left")


class EmbeddingsRequest(Truncating):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None


def read_request(body: dict[str, Any], endpoint: str, kind: type[_Fields]) -> _Fields:
    if endpoint in ("native", "infill") and (alternatives := body.pop("n_probs", None)):
        body["logprobs"] = alternatives
    given_as = in_our_spelling(body)
    for name, harmless in _NOT_ON[endpoint].items():
        if body.get(name) is not None and body[name] not in harmless:
            raise unsupported(name, f"{name} on {endpoint}")
    nvext = body.get("nvext")
    read_at_root = (*kind.__struct_fields__, "guided_whitespace_pattern")
    for name, value in nvext.items() if isinstance(nvext, dict) else ():
        if name == "cache_salt" and value is not None:
            # The salt at the root keeps keys apart, so this one must not replace it.
            body[name] = value if body.get(name) is None else ascii([body[name], value])
        elif (value is not None and name in read_at_root) or constraint_in({name: value}):
            message = f"nvext.{name} needs the merge_nvext plugin; without it, send it at the root."
            raise Reject(message, param=f"nvext.{name}", code="unsupported_parameter")
        elif value and name in _UNSUPPORTED_IN_NVEXT:
            raise unsupported(f"nvext.{name}", f"nvext.{name}")
    return read_fields(body, kind, given_as)


def read_fields(
    body: dict[str, Any], kind: type[_Fields], given_as: dict[str, str] | None = None
) -> _Fields:
    """`given_as` has the names under which the client sent fields, for errors."""
    known = {name: body[name] for name in kind.__struct_fields__ if name in body}
    try:
        # Not strict, so that 64.0 passes for 64.
        return msgspec.convert(known, kind, strict=False)
    except UnicodeEncodeError as error:
        param = next(name for name, value in known.items() if repr(error.object) in repr(value))
        raise Reject(f"{param} holds half of a surrogate pair", param=param) from None
    except msgspec.ValidationError as error:
        place = re.search(r" - at (?:`key` in )?`\$\.([\w.]+).*`$", str(error))
        if place is None:
            raise Reject(str(error)) from None
        param = (given_as or {}).get(place[1], place[1])
        raise Reject(f"{param}: {str(error)[: place.start()]}", param=param) from None
