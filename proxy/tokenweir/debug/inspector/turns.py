"""A request or a reply of any API as turns for people to read.

Bodies that a server would refuse must be readable too, so nothing here insists on a shape, and
what it does not know is shown as JSON.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenweir.apis.content import choices_of
from tokenweir.apis.usage import as_object
from tokenweir.debug.tracing.display import parsed

Json = dict[str, Any]
Kind = Literal["text", "reasoning", "image", "call", "result", "other"]
_PROMPTS = ("system", "instructions", "messages", "input", "prompt", "query", "documents")
# Only what a browser draws without running or fetching anything.
_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=\r\n]+")
_LONG_DATA = re.compile(r"[A-Za-z0-9+/=_-]{400,}")
_LONGEST_JSON = 20_000
_DEEPEST = 8


@dataclass
class Block:
    kind: Kind
    text: str = ""
    #: A tool's, or what kind of thing an unknown block is.
    name: str = ""
    #: Ties a result to its call.
    id: str = ""
    #: An image that came with the request, as a data URL.
    image: str | None = None
    #: A call's arguments, each as its name and its text.
    arguments: list[tuple[str, str]] = field(default_factory=list)
    #: Of a call that has been answered.
    result: "Block | None" = None
    #: Of a result: what it holds, and where in the request it is.
    blocks: list["Block"] = field(default_factory=list)
    path: str = ""
    is_error: bool = False


@dataclass
class Turn:
    role: str
    #: Such as `messages[3]`. Responses has several items for one turn.
    paths: list[str]
    blocks: list[Block]


@dataclass
class Tool:
    name: str
    description: str
    definition: str


def request_turns(body: Json) -> list[Turn]:
    """Each result is with its call, and not where the request has it."""
    turns: list[Turn] = []
    calls: dict[str, Block] = {}
    for path, role, blocks in _items(body):
        left = []
        for block in blocks:
            if block.kind == "call":
                calls[block.id or block.name] = block
            elif block.kind == "result":
                block.path = path
                if call := calls.pop(block.id or block.name, None):
                    call.result = block
                    continue
            left.append(block)
        if blocks and not left:
            continue
        if turns and turns[-1].role == role == "assistant" and _is_same_turn(turns[-1], path):
            turns[-1].paths.append(path)
            turns[-1].blocks += left
        else:
            turns.append(Turn(role, [path], left))
    return turns


def reply_turns(reply: Any) -> list[Turn]:
    """One for each choice. None for a reply that holds nothing generated."""
    said = [each.get("message") or {"content": each.get("text")} for each in choices_of(reply)]
    if not said:
        said = [{"content": as_object(reply).get("output") or as_object(reply).get("content")}]
    found = (list(_message(as_object(message))) for message in said)
    return [Turn("assistant", [], blocks) for blocks in found if blocks]


def stop_reason(reply: Any) -> str | None:
    reply = as_object(reply)
    reasons = [choice.get("finish_reason") for choice in choices_of(reply)]
    reasons += [reply.get("stop_reason"), as_object(reply.get("incomplete_details")).get("reason")]
    return next((reason for reason in reasons if isinstance(reason, str)), None)


def tools_of(body: Json) -> list[Tool]:
    tools = []
    for tool in (*_list(body.get("tools")), *_list(body.get("functions"))):
        tool = as_object(tool)
        named = as_object(tool.get("function") or tool.get("custom")) or tool
        rest = {name: named[name] for name in named if name not in ("name", "description")}
        name = _text(named.get("name") or tool.get("type"))
        tools.append(Tool(name, _text(named.get("description")), _text(rest)))
    return tools


def settings_of(body: Json) -> list[tuple[str, str]]:
    return [
        (name, _shortened(json.dumps(value, ensure_ascii=False)))
        for name, value in body.items()
        if name not in (*_PROMPTS, "tools", "functions")
    ]


def _is_same_turn(turn: Turn, path: str) -> bool:
    """Whether this item of Responses comes right after the turn's last."""
    last = re.fullmatch(r"input\[(\d+)\]", turn.paths[-1])
    return last is not None and path == f"input[{int(last[1]) + 1}]"


def _items(body: Json) -> Iterator[tuple[str, str, list[Block]]]:
    for name in _PROMPTS:
        if (value := body.get(name)) in (None, "", []):
            continue
        is_list = isinstance(value, list) and not isinstance(value[0], int)
        if name in ("system", "instructions"):
            yield name, "system", list(_blocks(value))
        elif not is_list:
            yield name, "user" if name == "input" else name, list(_blocks(value))
        else:
            for position, item in enumerate(value):
                yield f"{name}[{position}]", *_item(item, name)


def _item(item: Any, listed_in: str) -> tuple[str, list[Block]]:
    if not (isinstance(item, dict) and "role" in item):
        blocks = list(_blocks(item))
        roles = {"call": "assistant", "reasoning": "assistant", "result": "tool"}
        return roles.get(blocks[0].kind if blocks else "", listed_in), blocks
    role = _text(item["role"])
    if role in ("tool", "function"):
        return role, [_result(item.get("tool_call_id"), item.get("content"), item)]
    return role, list(_message(item))


def _message(message: Json) -> Iterator[Block]:
    details = (as_object(each) for each in _list(message.get("reasoning_details")))
    thought = message.get("reasoning_content") or message.get("reasoning")
    if thought := _text(thought) or "".join(
        _text(d.get("text") or d.get("summary")) for d in details
    ):
        yield Block("reasoning", thought)
    for name in ("content", "refusal", "images", "audio", "tool_calls", "tools"):
        yield from _blocks(message.get(name))
    if call := as_object(message.get("function_call")):
        yield _call(None, call.get("name"), call.get("arguments"))


def _blocks(content: Any, depth: int = 0) -> Iterator[Block]:
    if content in (None, "", []):
        return
    if isinstance(content, str):
        yield Block("text", content)
    elif depth < _DEEPEST and isinstance(content, dict):
        yield from _part(content, depth + 1)
    elif depth < _DEEPEST and isinstance(content, list) and not isinstance(content[0], int | float):
        for each in content:
            yield from _blocks(each, depth + 1)
    else:
        yield Block("other", _shortened(json.dumps(content, ensure_ascii=False)), "JSON")


def _part(part: Json, depth: int) -> Iterator[Block]:
    kind = _text(part.get("type"))
    id = part.get("call_id") or part.get("tool_use_id") or part.get("id")
    if kind == "message":
        yield from _blocks(part.get("content"), depth)
    elif "reasoning" in kind or "thinking" in kind:
        said = [part.get(name) for name in ("thinking", "summary", "content", "text")]
        texts = (
            each if isinstance(each, str) else _text(as_object(each).get("text"))
            for value in said
            for each in (value if isinstance(value, list) else [value])
        )
        yield Block("reasoning", "\n\n".join(filter(None, texts)))
    elif isinstance(text := part.get("text", part.get("refusal")), str):
        yield from _blocks(text)
    elif url := _image_url(part, kind):
        yield _image(url)
    elif named := as_object(part.get("function") or part.get("custom")):
        yield _call(id, named.get("name"), named.get("arguments", named.get("input")))
    elif kind.endswith(("_call", "tool_use")):
        given = (part.get(name) for name in ("arguments", "input", "action", "operation", "code"))
        call = _call(id, part.get("name") or kind, next(filter(None, given), None))
        if part.get("output"):  # The server ran it itself.
            call.result = _result(id, part["output"], part, depth)
        yield call
    elif kind.endswith(("_call_output", "tool_result")):
        yield _result(id, part.get("output", part.get("content")), part, depth)
    else:
        yield Block("other", _text(part), kind or "JSON")


def _image_url(part: Json, kind: str) -> str:
    if kind == "image" and (source := as_object(part.get("source"))):
        if source.get("type") == "base64":
            return f"data:{source.get('media_type')};base64,{source.get('data')}"
        return _text(source.get("url") or source.get("file_id"))
    if kind == "image_generation_call" and part.get("result"):
        return f"data:image/png;base64,{part['result']}"
    url = part.get("image_url") or (part.get("file_id") if "image" in kind else None)
    return _text(as_object(url).get("url") or url)


def _image(url: str) -> Block:
    if not url.startswith("data:"):
        return Block("image", url)
    if picture := _PICTURE.fullmatch(url):
        return Block("image", f"{picture[1].upper()}, {len(url) * 3 / 4000:,.1f} kB", image=url)
    return Block("image", url.partition(",")[0][:100])


def _call(id: Any, name: Any, arguments: Any) -> Block:
    call = Block("call", name=_text(name), id=_text(id))
    read = parsed(arguments.encode(errors="replace")) if isinstance(arguments, str) else arguments
    if isinstance(read, dict):
        call.arguments = [(name, _text(value) or json.dumps(value)) for name, value in read.items()]
    else:
        call.text = _text(arguments)
    return call


def _result(id: Any, content: Any, holder: Json, depth: int = 0) -> Block:
    return Block(
        "result",
        name=_text(holder.get("name")),
        id=_text(id),
        blocks=list(_blocks(content, depth)),
        is_error=holder.get("is_error") is True,
    )


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    flat = json.dumps(value, ensure_ascii=False)
    return _shortened(flat if len(flat) <= 80 else json.dumps(value, ensure_ascii=False, indent=2))


def _shortened(text: str) -> str:
    text = _LONG_DATA.sub(
        lambda data: f"{data[0][:48]}… {len(data[0]) - 48:,} more characters", text
    )
    left = len(text) - _LONGEST_JSON
    return f"{text[:_LONGEST_JSON]}… {left:,} more characters" if left > 0 else text


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
