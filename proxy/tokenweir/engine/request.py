"""Read a request for the engine. It may not have passed `validate`, so nothing is assumed."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenweir.errors import Reject

_HUGE = 1e30  # Within a C float.
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-_HUGE, le=_HUGE)]
_Factor = Annotated[float, Meta(ge=1e-6, le=_HUGE)]
_Limit = Annotated[int, Meta(ge=-1)]

# Fields that would change the answer, with the values at which they do not. Null is always one.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "typical_p", "length_penalty"), (1,)),
    **dict.fromkeys(("top_logprobs", "n_probs", "mirostat", "dry_multiplier"), (0,)),
    **dict.fromkeys(("xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tools", "functions", "logit_bias", "chat_template_kwargs"), ([], {})),
    **dict.fromkeys(("guided_choice", "stop_token_ids", "bad_words", "lora"), ([],)),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_grammar", "json_schema"), ()),
    **dict.fromkeys(("structured_outputs", "regex", "ebnf", "allowed_token_ids"), ()),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "prompt_embeds"), ()),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens"), ()),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ("text",),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(msgspec.Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    prompt: str | list[Any] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: str | Annotated[list[str], Meta(max_length=1024)] | None = None
    max_completion_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    n_predict: _Limit | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=_HUGE)] | None = None
    top_k: _Limit | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None

    @property
    def limit(self) -> int | None:
        given = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((each for each in given if each is not None), -1)
        return None if limit == -1 else limit

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def prompt_text(self) -> str:
        match self.prompt:
            case str(text) | [str(text)]:
                return text
            case None | []:
                raise Reject("prompt is required", param="prompt")
        raise unsupported("prompt", "several prompts or token arrays")


def read_request(body: dict[str, Any]) -> Request:
    for name, harmless in _UNSUPPORTED.items():
        value = body.get(name)
        if name == "response_format" and isinstance(value, dict):
            value = value.get("type")
        tools_are_off = name == "tools" and body.get("tool_choice") == "none"
        if value is not None and value not in harmless and not tools_are_off:
            raise unsupported(name, "n above 1" if name == "n" else name)
    # Apart from the table, where 0 would pass for false: on completions it asks for logprobs.
    if body.get("logprobs") is not None and body["logprobs"] is not False:
        raise unsupported("logprobs", "logprobs")
    nvext = body.get("nvext")
    for name, value in nvext.items() if isinstance(nvext, dict) else ():
        is_read_at_root = name in Request.__struct_fields__ or name in _UNSUPPORTED
        if value is not None and is_read_at_root:
            message = f"nvext.{name} needs the merge_nvext plugin; without it, send it at the root."
            raise Reject(message, param=f"nvext.{name}", code="unsupported_parameter")
    try:
        known = {name: body[name] for name in Request.__struct_fields__ if name in body}
        # Not strict, so that 64.0 passes for 64.
        return msgspec.convert(known, Request, strict=False)
    except msgspec.ValidationError as error:
        place = re.search(r" - at `\$\.(.+)`$", str(error))
        if place is None:
            raise Reject(str(error)) from None
        raise Reject(f"{place[1]}: {str(error)[: place.start()]}", param=place[1]) from None


def unsupported(param: str, what: str) -> Reject:
    message = f"The embedded engine does not support {what}."
    return Reject(message, param=param, code="unsupported_parameter")
