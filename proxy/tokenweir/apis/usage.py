"""Token counts: what a reply or a chunk reports, in any server's spelling, or else an estimate."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tokenweir.apis.content import choices_of
from tokenweir.util import jsonio

Json = dict[str, Any]

# OpenAI's chat; Responses and Messages; Bedrock; Gemini; Ollama; llama.cpp.
_INPUT = (
    *("prompt_tokens", "input_tokens", "inputTokens", "promptTokenCount"),
    *("prompt_eval_count", "tokens_evaluated"),
)
_OUTPUT = (
    *("completion_tokens", "output_tokens", "outputTokens", "candidatesTokenCount"),
    *("eval_count", "tokens_predicted"),
)
_TOTAL = ("total_tokens", "totalTokens", "totalTokenCount")
_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "prompt_token_details")
_OUTPUT_DETAILS = ("completion_tokens_details", "output_tokens_details")
# Moonshot, Together and Cohere; DeepSeek; Mistral; Anthropic; Bedrock; Gemini.
_CACHED = (
    *("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens"),
    *("cache_read_input_tokens", "cacheReadInputTokens", "cachedContentTokenCount"),
)
# Anthropic, Bedrock and Gemini leave these out of their count of the input.
_MORE_INPUT = (
    *("cache_read_input_tokens", "cache_creation_input_tokens"),
    *("cacheReadInputTokens", "cacheWriteInputTokens", "toolUsePromptTokenCount"),
)
# Events of Responses and Messages; Groq; Cohere.
_WRAPPERS = ("response", "message", "x_groq", "delta")
_OWN_MEMBERS = ("usage", "usageMetadata", "meta", "timings", *_INPUT[-2:], *_OUTPUT[-2:])
_OPENAIS = frozenset(each[0] for each in (_INPUT, _OUTPUT, _TOTAL, _INPUT_DETAILS, _OUTPUT_DETAILS))
#: The members that may hold counts, outside the choices.
MAY_HOLD_COUNTS = frozenset({*_OWN_MEMBERS, *_WRAPPERS})
_MAY_REPORT = MAY_HOLD_COUNTS | {"choices"}
_MORE_THAN_A_DELTA = _MAY_REPORT - {"delta"} | {"error"}

BYTES_PER_TOKEN = 4
#: In characters. A chunk with less is taken for one token, which from most servers it is.
SEVERAL_TOKENS = 16
# They identify, repeat the text, or hold base64.
_NOT_TEXT = frozenset(
    {"id", "type", "role", "reasoning_details", "signature", "data", "url", "extra_content"}
)


class Counts(NamedTuple):
    """Each is None if it was not reported."""

    #: The whole prompt, with what came from a cache.
    input: int | None = None
    cached: int | None = None
    #: With the reasoning.
    output: int | None = None
    #: Whether, in a stream, `output` is known to be that of one choice among several.
    is_of_choice: bool = False


_NO_COUNTS = Counts()


def read_counts(json: Json) -> Counts:
    """What a whole reply or an event of a stream reports."""
    if _MAY_REPORT.isdisjoint(json):
        return _NO_COUNTS
    if usage := usage_in(json):
        counts = _read_usage(usage)
        return counts._replace(is_of_choice=True) if "timings" in json else counts
    # Moonshot reports each choice by itself.
    usages = [as_object(choice.get("usage")) for choice in choices_of(json)]
    if each := [_read_usage(usage) for usage in usages if usage]:
        output = sum(counts.output or 0 for counts in each)
        return each[0]._replace(output=output, is_of_choice=True)
    return _read_native(json)


def running_output(usage: Json) -> int | None:
    """A short cut for the usage on every token: its output, if the total shows nothing more."""
    try:
        output = usage["completion_tokens"]
        return (
            as_count(output) if usage["prompt_tokens"] + output == usage["total_tokens"] else None
        )
    except (KeyError, TypeError):
        return None


def usage_in(json: Json) -> Json:
    if usage := as_object(json.get("usage") or json.get("usageMetadata")):
        return usage
    for name in _WRAPPERS:
        if name in json and (usage := as_object(as_object(json[name]).get("usage"))):
            return usage
    meta = as_object(json.get("meta"))
    return meta if "billed_units" in meta or "tokens" in meta else {}


def _read_usage(usage: Json) -> Counts:
    if _OPENAIS.issuperset(usage) and (output := running_output(usage)):
        cached = _detail(usage, _INPUT_DETAILS, "cached_tokens") if len(usage) > 3 else None
        return Counts(as_count(usage["prompt_tokens"]), cached, output)
    if "billed_units" in usage or "tokens" in usage:  # Cohere's
        usage = usage | as_object(usage.get("billed_units")) | as_object(usage.get("tokens"))
    prompt, output, total = _first(usage, _INPUT), _first(usage, _OUTPUT), _first(usage, _TOTAL)
    cached = _detail(usage, _INPUT_DETAILS, "cached_tokens")
    if not cached and (spelt_otherwise := _first(usage, _CACHED)) is not None:
        cached = spelt_otherwise
    if total and not prompt and not output:
        # Embeddings and reranking have nothing but input.
        return Counts(total, cached)
    # A gateway that adds OpenAI's spelling to another has done this sum already.
    if prompt is not None and "prompt_tokens" not in usage and "input_tokens_details" not in usage:
        prompt += sum(as_count(usage.get(name)) or 0 for name in _MORE_INPUT)
    if output is not None and prompt and total:
        # xAI and Gemini count reasoning in the total, but not in the output.
        output = max(output, total - prompt)
    elif output is not None:
        reasoning = _detail(usage, _OUTPUT_DETAILS, "reasoning_tokens") or 0
        output += reasoning if reasoning > output else 0
    elif total and prompt and total > prompt:
        output = total - prompt
    return Counts(prompt, cached, output)


def _read_native(json: Json) -> Counts:
    """As llama.cpp and Ollama report them outside `usage`."""
    timings = as_object(json.get("timings"))
    prompt, cached = _first(json, _INPUT[-2:]), as_count(timings.get("cache_n"))
    if not prompt and (computed := as_count(timings.get("prompt_n"))) is not None:
        prompt = computed + (cached or 0)
    output = _first(json, _OUTPUT[-2:])
    if output is None:
        output = as_count(timings.get("predicted_n"))
    return Counts(prompt, cached, output, is_of_choice=True)


def input_in_headers(headers: Mapping[str, str]) -> int | None:
    """Text Embeddings Inference has no usage in a reranking's body."""
    reported = headers.get("X-Compute-Tokens", "")
    return int(reported) if re.fullmatch("[0-9]{1,15}", reported) else None


def estimate_chunk(said: Any) -> int:
    """The tokens in a chunk's text, or in its delta."""
    return estimate_text(_text_in(said))


class _BlockDelta(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    type: str
    text: str = ""
    thinking: str = ""
    partial_json: str = ""


_absent = [(name, None, None) for name in _MORE_THAN_A_DELTA]
_members_of_delta: list[Any] = [("delta", str | _BlockDelta), ("type", str, ""), *_absent]
_PlainDelta = msgspec.defstruct("_PlainDelta", _members_of_delta, gc=False)
_plain_delta = msgspec.json.Decoder[Any](_PlainDelta).decode


def text_of_plain_delta(data: bytes) -> str | None:
    """A short cut for most events of Responses and Messages, which hold one text and no counts."""
    try:
        event = _plain_delta(data)
    except ValueError:
        return None
    said = event.delta
    text: str = said if type(said) is str else said.text or said.thinking or said.partial_json
    return None if "audio" in event.type else text


def estimate_text(text: str) -> int:
    if len(text) < SEVERAL_TOKENS:
        return 1
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


def size_of_output(json: Json) -> int:
    said = [choice.get("message") or choice.get("text") for choice in choices_of(json)]
    return len(jsonio.dumps(said or json.get("content") or json.get("output")))


def _text_in(said: Any, depth: int = 5) -> str:
    if type(said) is str:
        return said
    if type(said) is dict:
        # Some servers send the reasoning under both names.
        twin = "reasoning" if said.get("reasoning_content") else None
        said = [value for name, value in said.items() if name not in _NOT_TEXT and name != twin]
    if type(said) is not list or not depth:
        return ""
    return "".join([_text_in(each, depth - 1) for each in said if each])


class _Choice(msgspec.Struct):
    message: msgspec.Raw = msgspec.Raw()
    text: msgspec.Raw = msgspec.Raw()
    usage: msgspec.Raw = msgspec.Raw()


class _Item(msgspec.Struct):
    id: Any = None


_items = msgspec.json.Decoder(list[_Item | str | None] | None).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_choices = msgspec.json.Decoder(list[_Choice] | None).decode
_OUTLINED = (*_OWN_MEMBERS, "x_groq", "error", "object", "type")
_SMALL = 64 * 1024
_USAGE = rb'("usage": ?\{[^{}]{0,300}\})'
_USAGE_FIRST = re.compile(rb"\{[^{\[]{0,300},\s?" + _USAGE)
_USAGE_LAST = re.compile(rb",\s?" + _USAGE + rb"[^{}\]]*\}\s*$")


def usage_at_either_end(data: bytes) -> bytes | None:
    """As a JSON object of its own. That spares a pass over millions of numbers."""
    found = _USAGE_FIRST.match(data) or _USAGE_LAST.search(data[-400:])
    return b"{%b}" % found[1] if found else None


def outline(data: bytes, with_ids: bool = False) -> tuple[Json, int]:
    """The parts of a reply that metering reads, and the size in bytes of what it says.

    Logprobs and embeddings are skipped over, since as objects they take many times their size.
    `with_ids` adds a Responses object's `id` and `status`, and the ids of its `output`.
    """
    try:
        try:
            return _outline(data, with_ids)
        except ValueError:
            # Servers also send these and lone surrogates, which msgspec refuses.
            for odd, plain in ((b"Infinity", b"0"), (b"NaN", b"0"), (rb"\ud", rb"\u0")):
                data = data.replace(odd, plain)
            return _outline(data, with_ids)
    except (ValueError, RecursionError):
        return {}, 0


def _outline(data: bytes, with_ids: bool) -> tuple[Json, int]:
    members = _members(data)
    json = {name: _if_small(members[name]) for name in _OUTLINED if name in members}
    if with_ids:
        json |= {name: _if_small(members[name]) for name in ("id", "status") if name in members}
        items = _items(members["output"]) if "output" in members else None
        json["output"] = [{"id": item.id} for item in items or () if isinstance(item, _Item)]
    if "choices" in members and (choices := _choices(members["choices"])):
        json["choices"] = [
            {name: _if_small(getattr(choice, name)) for name in _Choice.__struct_fields__}
            for choice in choices
        ]
        return json, sum(len(choice.message) or len(choice.text) for choice in choices)
    said = members.get("content") or members.get("output") or msgspec.Raw()
    return json | {"content": _if_small(said)}, len(said)


def _if_small(raw: msgspec.Raw) -> Any:
    """A large value becomes True: it is there, and it is not empty."""
    if len(raw) > _SMALL:
        return True
    return jsonio.loads(bytes(raw), "replace") if len(raw) else None


def as_count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < 2**53 else None
    is_whole = type(value) is float and value.is_integer()  # Cohere writes 12.0.
    return as_count(int(value)) if is_whole else None


def _first(fields: Json, names: tuple[str, ...]) -> int | None:
    """A zero gives way to another spelling, since some gateways fill in all that they know of."""
    found = None
    for name in names:
        if name in fields and (count := as_count(fields[name])) is not None:
            if count:
                return count
            found = 0
    return found


def _detail(usage: Json, groups: tuple[str, ...], name: str) -> int | None:
    for group in groups:
        if group in usage and (count := as_count(as_object(usage[group]).get(name))) is not None:
            return count
    return None


def as_object(value: Any) -> Json:
    return value if type(value) is dict else {}
