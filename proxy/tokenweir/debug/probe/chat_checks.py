"""What a server honours in chat. A "yes" needs an effect that the model alone would not have."""

import secrets
from typing import Any

from tokenweir.apis.base import Json
from tokenweir.apis.shapes import carries_output
from tokenweir.apis.usage import as_object, read_counts
from tokenweir.debug.probe.subject import Finding, Subject, Turn, first_of, unclear
from tokenweir.util import jsonio

_FUNCTION = "get_weather"
_CITY = {"type": "string", "enum": ["Paris", "Tokyo"]}
_TOOL = {
    "type": "function",
    "function": {
        "name": _FUNCTION,
        "description": "Get the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": _CITY}, "required": ["city"]},
    },
}
_NEED_NO_TOOL = ("Reply with the one word OK.", "Write one line of a poem about cats.")
# Room for a call, and for a little reasoning before it.
_ROOM = 128
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")
# Hosted APIs cache nothing under 1,024 tokens. On a server of one's own, that many may be slow.
_CACHED_WORDS, _CACHED_WORDS_IF_HOSTED = 300, 1300


async def streamed_usage(subject: Subject) -> Finding:
    body = subject.chat_body("Say hello.", 4) | {"stream_options": {"include_usage": True}}
    events = await subject.whole_stream("chat", body)
    if not any(map(carries_output, events)):
        return unclear("no output came") if events else Finding("no", "the reply was no stream")
    if counts := [each for each in map(read_counts, events) if each.input and each.output]:
        return Finding("yes", f"{counts[-1].input} tokens in, {counts[-1].output} out")
    return Finding("no", "the stream had no counts, so the proxy estimates them")


async def tools(subject: Subject) -> Finding:
    prompt = "What is the weather in Paris? Use the tool."
    turn = await subject.chat(prompt, _ROOM, tools=[_TOOL])
    if _has_call(turn):
        return Finding("yes", "the model called one")
    if turn.message.get("tool_calls"):
        return unclear("a call came, but with the wrong name or arguments")
    if _FUNCTION in turn.text and ("{" in turn.text or "<" in turn.text):
        return Finding("no", "the model's call came as text")
    offered, bare = turn.counts.input, (await subject.chat(prompt, 1)).counts.input
    if not (offered and bare):
        return unclear("the model made no call")
    if offered <= bare:
        return Finding("no", "ignored: the prompt is no longer with tools than without")
    return unclear("they reach the prompt, but the model made no call")


async def required_call(subject: Subject) -> Finding:
    doubt = f"no call within {_ROOM} tokens"
    for prompt in _NEED_NO_TOOL:
        turn = await subject.chat(prompt, _ROOM, tools=[_TOOL], tool_choice="required")
        if not (_has_call(turn) or turn.is_cut):
            return Finding("no", "ignored: the reply ended without a valid call")
        free = await subject.chat(prompt, _ROOM, tools=[_TOOL])
        if free.message.get("tool_calls"):
            doubt = "the model may make a call even when none is required"
        elif _has_call(turn) and (free.text or not free.is_cut):
            return Finding("yes", "the model made a call only when it had to")
        elif not free.is_cut and _is_prose(turn):
            # As on llama-server, which lets any text come before the call.
            return Finding("no", f"it only keeps the reply from ending: {_ROOM} tokens, no call")
    return unclear(doubt)


def _is_prose(turn: Turn) -> bool:
    """Whether it is text that is neither reasoning nor the start of a call."""
    is_other = turn.message.get("tool_calls") or turn.text.lstrip().startswith(("<", "{", "["))
    return bool(turn.text.strip()) and not is_other


def _has_call(turn: Turn) -> bool:
    function = as_object(first_of(turn.message, "tool_calls").get("function"))
    return function.get("name") == _FUNCTION and isinstance(_parse(function.get("arguments")), dict)


async def json_schema(subject: Subject) -> Finding:
    """The only valid answer is not in the prompt, which asks for something else."""
    code = secrets.token_hex(3)
    schema: Json = {"type": "object", "properties": {"code": {"type": "string", "enum": [code]}}}
    schema |= {"required": ["code"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
    prompt = "Reply with the one word hello, and no JSON."
    turn = await subject.chat(prompt, _ROOM, response_format=wanted)
    if (given := _parse(turn.text)) == {"code": code}:
        return Finding("yes", "the reply followed the schema against the prompt")
    if turn.is_cut and f'{{"code":"{code}"}}'.startswith("".join(turn.text.split())):
        return unclear(f"no whole answer within {_ROOM} tokens")
    if turn.is_cut and "<think>" in turn.text:
        return unclear(f"the model was still reasoning after {_ROOM} tokens")
    return Finding("no", f"ignored: the reply is {'not JSON' if given is None else 'other JSON'}")


def _parse(text: Any) -> Any:
    try:
        return jsonio.loads(text.encode()) if isinstance(text, str) else None
    except ValueError:
        return None


async def reasoning_field(subject: Subject) -> Finding:
    turn = await subject.chat("Is 391 a prime?", 32, thinks=True)
    if fields := [name for name in _REASONING_FIELDS if turn.message.get(name)]:
        return Finding("yes", f"in {' and '.join(fields)}")
    if "<think>" in turn.text or "</think>" in turn.text:
        return Finding("no", "it comes inside the text, in <think> tags")
    return unclear("the model showed no reasoning")


async def prefix_cache(subject: Subject) -> Finding:
    """Two turns of a conversation that the server has never seen. Timing would prove nothing."""
    is_hosted = (subject.replica.url or "").startswith("https:")
    words = _CACHED_WORDS_IF_HOSTED if is_hosted else _CACHED_WORDS
    words = min(words, (subject.context or 8192) // 4)
    text = f"{secrets.token_hex(4)} {'the cat and a dog ' * (words // 5)}"
    messages = [{"role": "user", "content": text}]
    first = (await subject.chat(messages, 1)).counts
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    second = (await subject.chat(messages, 1)).counts
    if second.cached is None or not second.input:
        return unclear("it does not report cached tokens")
    seen = f"{second.cached} of a second turn's {second.input} tokens were cached"
    # A few tokens of the chat template are shared by all conversations.
    return Finding("yes" if second.cached - (first.cached or 0) > words // 4 else "no", seen)
