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
# For a turn that a template demands and the conversation lacks. Some refuse an empty one.
_NOTHING = "..."
_NO_RESULT = {"role": "tool", "content": "The call gave no result."}


def with_generic_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Tools, calls and results as the plain text of system, assistant and user messages."""
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, key=lambda m: m["role"] == "tool"):
        if are_results:
            plain.append(_joined(list(map(_result_as_text, group))))
        else:
            plain += map(_with_calls_as_text, group)
    if not tools:
        return plain
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = {"role": "system", "content": _GENERIC_INSTRUCTIONS.format(tools=listed)}
    if plain[0]["role"] == "system":
        return [_joined([plain[0], instructions]), *plain[1:]]
    return [instructions, *plain]


def _result_as_text(result: Message) -> Message:
    # In words: small models imitate any tag that is put around a result.
    heading = {"role": "user", "content": f"The result of {result.get('name', 'the tool')}:"}
    return _joined([heading, result], "\n")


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


def in_order(messages: list[Message]) -> list[Message]:
    """Each call's result right after it. A result that answers no call becomes the user's text."""
    runs: list[list[Message]] = []
    waiting: dict[str, tuple[list[Message], int]] = {}
    for message in messages:
        if message["role"] != "tool":
            runs.append(run := [message])
            for call in message.get("tool_calls", ()):
                waiting[call["id"]] = run, len(run)
                name = call["function"]["name"]
                run.append({**_NO_RESULT, "tool_call_id": call["id"], "name": name})
        elif place := waiting.pop(message["tool_call_id"], None):
            place[0][place[1]] = message
        else:
            runs.append([_result_as_text(message)])
    return list(itertools.chain.from_iterable(runs))


def taking_turns(messages: list[Message]) -> list[Message]:
    """The user first, and then one message from each side in turn, as the strictest demand."""
    turns: list[Message] = []
    for message in alternating([each for each in messages if not _says_nothing(each)]):
        role, last = message["role"], turns[-1]["role"] if turns else "system"
        if role == "assistant" and last == "system" and not any(map(_is_users, turns)):
            turns.append({"role": "user", "content": _NOTHING})
        elif role == "user" and last == "tool":
            turns.append({"role": "assistant", "content": _NOTHING})
        elif role == "assistant" == last:
            earlier = turns.pop()
            texts = [each for each in (earlier, message) if each["content"]]
            message = {**earlier, **message, "content": _joined(texts)["content"] if texts else ""}
        turns.append(message)
    if not any(map(_is_users, turns)):
        turns.append({"role": "user", "content": _NOTHING})
    return turns


def _is_users(message: Message) -> bool:
    return bool(message["role"] == "user")


def _says_nothing(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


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


def _joined(messages: list[Message], gap: str = "\n\n") -> Message:
    return {**messages[0], "content": gap.join(each["content"] for each in messages)}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
