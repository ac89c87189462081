"""Rewrite a conversation for a template that would refuse or drop some of it."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenweir.engine.chat.messages import Message

_GENERIC_INSTRUCTIONS = """\
You can call these tools, each given with the JSON Schema of its arguments:

{tools}

When you need a tool, reply with only the call, in exactly this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Otherwise, and once you have a tool's result, answer the user in plain words."""


def with_generic_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Tools, calls and results as the plain text of system, assistant and user messages."""
    plain: list[Message] = []
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    names = {call["id"]: call["function"]["name"] for call in calls}
    for are_results, group in itertools.groupby(messages, key=lambda m: m["role"] == "tool"):
        if are_results:
            # In words: small models imitate any tag that is put around a result.
            results = [
                f"The result of {names.get(each['tool_call_id'], 'the tool')}:\n{each['content']}"
                for each in group
            ]
            plain.append({"role": "user", "content": "\n\n".join(results)})
        else:
            plain += map(_with_calls_as_text, group)
    if not tools:
        return plain
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = {"role": "system", "content": _GENERIC_INSTRUCTIONS.format(tools=listed)}
    if plain[0]["role"] == "system":
        return [_joined([plain[0], instructions]), *plain[1:]]
    return [instructions, *plain]


def _with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    calls = [
        f"<tool_call>\n{_json(call['function'])}\n</tool_call>"
        for call in rest.pop("tool_calls", ())
    ]
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}


def one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        for call in message["tool_calls"]:
            yield {**message, "tool_calls": [call]}
            if own := results.get(call["id"]):
                yield own.pop(0)
            message = {"role": "assistant", "content": ""}
        yield from itertools.chain.from_iterable(results.values())


def without_system_role(messages: list[Message], keeps_first: bool) -> list[Message]:
    """System messages as the user's, but for those at the start if the template takes one."""
    leading = list(itertools.takewhile(lambda m: keeps_first and m["role"] == "system", messages))
    rest = [{**m, "role": "user"} if m["role"] == "system" else m for m in messages[len(leading) :]]
    return [_joined(leading), *rest] if leading else rest


def alternating(messages: list[Message]) -> Iterator[Message]:
    """Each run of the user's messages as one."""
    for is_user, group in itertools.groupby(messages, key=lambda m: m["role"] == "user"):
        run = list(group)
        yield from [_joined(run)] if is_user else run


def with_text_as_part(message: Message) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _as_thinking(message: Message) -> Message:
    if "tool_calls" in message and message["content"]:
        # gpt-oss's template refuses a call with both, and shows either as reasoning.
        return {**message, "content": f"{message['reasoning_content']}\n\n{message['content']}"}
    return {**message, "thinking": message["reasoning_content"]}


def _as_parts(message: Message) -> Message:
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return {**message, "content": [thinking, {"type": "text", "text": message["content"]}]}


# The places in which templates look for a message's reasoning.
REASONING_SHAPES: tuple[Callable[[Message], Message], ...] = (dict, _as_thinking, _as_parts)


def _joined(messages: list[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(each["content"] for each in messages)}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
