"""A request's system prompt and tools, read and edited the same way on every API."""

import copy
import itertools
from typing import Any

from tokenweir.apis.base import Api, Json
from tokenweir.apis.prompts import SYSTEM_ROLES
from tokenweir.apis.texts import Text, texts_at
from tokenweir.apis.usage import as_object
from tokenweir.util.errors import Reject

_GAP = "\n\n"


def system_prompt(api: Api, body: Json) -> str:
    return _GAP.join(text.value for text in _system_texts(api, body))


def set_system_prompt(api: Api, body: Json, prompt: str) -> None:
    """The parts that `prompt` still begins with stay, so that a server's cache of them holds."""
    texts = _system_texts(api, body)
    if not texts and prompt and _has_turns(api, "a system prompt"):
        _add_system_prompt(api, body, prompt)
    while len(texts) > 1 and (prompt + _GAP).startswith(start := texts[0].value + _GAP):
        if prompt == start:  # The gap alone can be no part.
            break
        prompt, texts = prompt[len(start) :], texts[1:]
    if texts and prompt:
        # The last part is the one that a client marks for caching.
        texts.pop().value = prompt
    for text in reversed(texts):
        _remove(api, body, text)


def _system_texts(api: Api, body: Json) -> list[Text]:
    found = texts_at(((body, api.system_field),)) if api.system_field in body else []
    turns = body.get(api.turns_field)
    for position, turn in enumerate(itertools.takewhile(_is_system, _list(turns))):
        if "content" in turn:
            found += texts_at(((turns, position), (turn, "content")))
    return [text for text in found if not text.is_json]


def _is_system(turn: Any) -> bool:
    return str(as_object(turn).get("role")).lower() in SYSTEM_ROLES


def _add_system_prompt(api: Api, body: Json, prompt: str) -> None:
    if api.system_field:
        body[api.system_field] = prompt
    elif (turns := _list(body.get(api.turns_field))) and _is_system(turns[0]):
        turns[0]["content"] = prompt  # Some templates refuse a second system message.
    else:
        body[api.turns_field] = [{"role": "system", "content": prompt}, *turns]


def _remove(api: Api, body: Json, text: Text) -> None:
    """With the part and the message that it leaves empty."""
    for holder, key in reversed(text._trail):
        if holder is body or isinstance(holder, list):
            del holder[key]
            if holder:
                return
        elif holder.get("tools"):
            holder[key] = ""
            return


def _has_turns(api: Api, what: str) -> bool:
    if api.generates and not api.turns_field:
        # Going on without it would let a client get round the plugin by this path.
        message = f"A plugin adds {what}, which {api.path} has no place for. Use chat instead."
        raise Reject(message, code="unsupported_endpoint")
    return bool(api.turns_field)


class Tools(tuple[Json, ...]):
    """Copies of the tools that a request had when they were asked for, in chat's shape."""

    _api: Api
    _body: Json

    @classmethod
    def _of(cls, api: Api, body: Json) -> "Tools":
        self = cls(
            copy.deepcopy(_as_chat(api, name, tool))
            for holder, name in _tool_lists(api, body)
            for tool in holder[name]
            if isinstance(tool, dict) and not isinstance(tool.get("tools"), list)
        )
        self._api, self._body = api, body
        return self

    def add(self, tool: Json) -> None:
        """It takes the place of any tool with the same name."""
        if _name(tool) in (None, "function", "custom"):
            raise ValueError('a tool is like {"type": "function", "function": {"name": ...}}')
        if _has_turns(self._api, "a tool"):
            self._take_out(_name(tool))
            added = self._api.tool_from_chat(copy.deepcopy(tool))
            self._body["tools"] = [*_list(self._body.get("tools")), added]

    def remove(self, name: str) -> None:
        """A tool that has no name goes by its type. A choice of it goes with it."""
        body = self._body
        if not self._take_out(name):
            return
        choice = as_object(body.get("tool_choice"))
        allowing = as_object(choice.get("allowed_tools")) or choice
        if allowed := _list(allowing.get("tools")):
            allowing["tools"] = [each for each in allowed if _name(each) != name]
            if not allowing["tools"]:
                body["tool_choice"] = "none"
        for field in ("tool_choice", "function_call"):
            if _name(body.get(field)) == name:
                del body[field]
        if not any(holder[key] for holder, key in _tool_lists(self._api, body)):
            # Servers refuse these where there are no tools.
            for field in ("tool_choice", "function_call", "parallel_tool_calls"):
                body.pop(field, None)

    def _take_out(self, name: str) -> bool:
        was_there = False
        # The inner lists first, so that a namespace goes when its last tool has.
        for holder, key in reversed(_tool_lists(self._api, self._body)):
            kept = [t for t in holder[key] if _name(t) != name and as_object(t).get("tools") != []]
            was_there |= len(kept) < len(holder[key])
            holder[key] = kept
            if holder is self._body and not kept:
                del holder[key]
        return was_there


def _tool_lists(api: Api, body: Json) -> list[tuple[Json, str]]:
    """A message may bring tools too, and a namespace is a tool that holds others."""
    if not api.turns_field:
        return []
    turns = map(as_object, _list(body.get(api.turns_field)))
    holders = [body, *(turn for turn in turns if turn.get("type") != "mcp_list_tools")]
    for holder in holders:
        holders += map(as_object, _list(holder.get("tools")))
    places = [*((holder, "tools") for holder in holders), (body, "functions")]
    return [(holder, name) for holder, name in places if isinstance(holder.get(name), list)]


def _as_chat(api: Api, listed_in: str, tool: Json) -> Json:
    if listed_in == "functions":
        return {"type": "function", "function": tool}
    return {**tool, "type": "function"} if "function" in tool else api.tool_as_chat(tool)


def _name(tool: Any) -> Any:
    tool = as_object(tool)
    named = as_object(tool.get("function") or tool.get("custom")) or tool
    return named.get("name") or tool.get("type")


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
