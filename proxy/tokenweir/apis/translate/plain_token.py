"""Tell a chat chunk that holds one piece of text and nothing else, without parsing all of it."""

import msgspec

from tokenweir.apis.translate.base import StreamTranslator


class _Delta(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    role: str | None = None
    tool_calls: None = None
    function_call: None = None
    refusal: None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta
    index: int = 0
    finish_reason: None = None
    logprobs: None = None
    stop_reason: None = None
    matched_stop: None = None
    usage: None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    usage: None = None
    timings: None = None
    error: None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def feed_token(translator: StreamTranslator, chunk: bytes) -> bytes | None:
    """What `translator.feed` would give for such a chunk. None for any other."""
    try:
        (choice,) = _decode(chunk).choices
    except ValueError:
        return None
    delta = choice.delta
    reasoning = delta.reasoning_content or delta.reasoning
    if choice.index or (reasoning and delta.content):
        return None
    if delta.content:
        return translator.text(delta.content)
    return translator.reasoning(reasoning) if reasoning else None
